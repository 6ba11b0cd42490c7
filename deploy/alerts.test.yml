# Ten healthy minutes, with blips that must wake nobody, and then everything goes wrong.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="seawall"}', values: 1x9 0x20}
      - {series: 'seawall_traffic_pattern{namespace="user:",pattern="penetration"}', values: 0 1 1 0x6 1x20}
      - {series: 'seawall_hits_total{namespace="user:"}', values: 0+6000x30}
      - {series: 'seawall_misses_total{namespace="user:"}', values: 0+600x30}
      - {series: 'seawall_unavailable_reads_total{namespace="user:"}', values: 0+6x9 654+600x20}
      - {series: 'seawall_breaker_state{namespace="user:"}', values: 0 2 0x7 2 1 2x18}
      - {series: 'seawall_source_query_seconds_bucket{namespace="user:",le="0.1"}', values: 0+100x9 900x20}
      - {series: 'seawall_source_query_seconds_bucket{namespace="user:",le="2.5"}', values: 0+100x30}
      - {series: 'seawall_source_query_seconds_bucket{namespace="user:",le="+Inf"}', values: 0+100x30}
      - {series: 'seawall_feed_up{namespace="user:"}', values: 1x30}
      - {series: 'seawall_feed_lag_seconds{namespace="user:"}', values: 0.3x9 60x20}
      - {series: 'seawall_feed_up{namespace="item:"}', values: 0 1x8 0x20}
      - {series: 'seawall_audit_mismatches_total{namespace="user:"}', values: 0x19 1x10}
      - {series: 'seawall_filter_false_positive_ratio{namespace="user:"}', values: 0.5x30}
      - {series: 'seawall_filter_false_positives_total{namespace="user:"}', values: 1x9 600+600x20}
      - {series: 'seawall_store_refusing_writes', values: 0x9 1x20}
      - {series: 'seawall_store_damaged', values: 0x9 1x20}
      - {series: 'seawall_store_live_bytes', values: 80x9 95x20}
      - {series: 'seawall_store_limit_bytes', values: 100x30}
      - {series: 'seawall_replication_link_up', values: 0 1x8 0x20}
      - {series: 'seawall_cluster_etcd_up', values: 0 1x8 0x20}
      - {series: 'seawall_cluster_slots{state="up",instance="a"}', values: 16384x9 8192x20}
      - {series: 'seawall_cluster_slots{state="down",instance="a"}', values: 8192 0x8 8192x20}
      - {series: 'seawall_cluster_slots{state="down",instance="b"}', values: 0x9 8192x20}
      - {series: 'seawall_cluster_serving{instance="a"}', values: 0 1x8 0x20}
      - {series: 'seawall_cluster_node_info{instance="a",role="primary"}', values: 1x30}
      - {series: 'seawall_cluster_serving{instance="b"}', values: 0x30}
      - {series: 'seawall_cluster_node_info{instance="b",role="replica"}', values: 1x30}
      - {series: 'seawall_cluster_failed_moves_total', values: 0x19 1x10}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[10m])
        eval_time: 9m
        exp_samples: []
    alert_rule_test:
      - alertname: SeawallDown
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical, job: seawall}
            exp_annotations: {summary: "Seawall cannot be scraped."}
      - alertname: SeawallTrafficPattern
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, pattern: penetration, namespace: "user:"}
            exp_annotations: {summary: "Traffic on user: looks like cache penetration."}
      - alertname: SeawallReadsUnavailable
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: "user:"}
            exp_annotations: {summary: "Over 1% of reads of user: get an error."}
      - alertname: SeawallBreakerOpen
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: "user:"}
            exp_annotations: {summary: "The source of user: is failing."}
      - alertname: SeawallSourceSlow
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: "user:"}
            exp_annotations: {summary: "Over 1% of queries for user: take more than a second."}
      - alertname: SeawallFeedBehind
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: "user:"}
            exp_annotations: {summary: "The change feed of user: is broken or behind."}
          - exp_labels: {severity: warning, namespace: "item:"}
            exp_annotations: {summary: "The change feed of item: is broken or behind."}
      - alertname: SeawallFeedMissedChange
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: "user:"}
            exp_annotations: {summary: "The change feed of user: missed a change; the log names the key."}
      - alertname: SeawallFilterLeaks
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: "user:"}
            exp_annotations: {summary: "The filter of user: lets absent keys through; try SW.REBUILD."}
      - alertname: SeawallRefusesWrites
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "Writes are refused; INFO persistence says why."}
      - alertname: SeawallStoreDamaged
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "The store is damaged; stop the server and run seawall check."}
      - alertname: SeawallDiskFilling
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "The store takes over 90% of maxdisk."}
      - alertname: SeawallReplicaCutOff
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "This replica is not following its primary."}
      - alertname: SeawallEtcdUnreachable
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "etcd does not answer, so no replica can take over."}
      - alertname: SeawallSlotsDown
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical, state: down}
            exp_annotations: {summary: "8192 slots are down."}
      - alertname: SeawallNodeNotServing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "This primary reaches neither its replicas nor etcd, and refuses commands."}
      - alertname: SeawallMoveFailed
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "A move of slots failed; CLUSTER GETSLOTMIGRATIONS says why."}
