# Prometheus rules for Seawall, for a scrape job named "seawall".
# Test changes with `promtool test rules alerts.test.yml`.
groups:
  - name: seawall
    rules:
      - alert: SeawallDown
        expr: up{job="seawall"} == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "Seawall cannot be scraped."}

      - alert: SeawallTrafficPattern
        expr: seawall_traffic_pattern == 1
        for: 3m
        labels: {severity: warning}
        annotations: {summary: "Traffic on {{ $labels.namespace }} looks like cache {{ $labels.pattern }}."}

      - alert: SeawallReadsUnavailable
        expr: |
          rate(seawall_unavailable_reads_total[2m])
            > 0.01 * (rate(seawall_hits_total[2m]) + rate(seawall_misses_total[2m]))
        for: 3m
        labels: {severity: critical}
        annotations: {summary: "Over 1% of reads of {{ $labels.namespace }} get an error."}

      - alert: SeawallBreakerOpen
        expr: seawall_breaker_state > 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "The source of {{ $labels.namespace }} is failing."}

      - alert: SeawallSourceSlow
        expr: histogram_quantile(0.99, rate(seawall_source_query_seconds_bucket[5m])) > 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Over 1% of queries for {{ $labels.namespace }} take more than a second."}

      - alert: SeawallFeedBehind
        expr: seawall_feed_up == 0 or seawall_feed_lag_seconds > 10
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "The change feed of {{ $labels.namespace }} is broken or behind."}

      - alert: SeawallFeedMissedChange
        expr: increase(seawall_audit_mismatches_total[15m]) > 0
        labels: {severity: warning}
        annotations: {summary: "The change feed of {{ $labels.namespace }} missed a change; the log names the key."}

      - alert: SeawallFilterLeaks
        expr: seawall_filter_false_positive_ratio > 0.02 and rate(seawall_filter_false_positives_total[5m]) > 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The filter of {{ $labels.namespace }} lets absent keys through; try SW.REBUILD."}

      - alert: SeawallRefusesWrites
        expr: seawall_store_refusing_writes == 1
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "Writes are refused; INFO persistence says why."}

      - alert: SeawallStoreDamaged
        expr: seawall_store_damaged == 1
        labels: {severity: critical}
        annotations: {summary: "The store is damaged; stop the server and run seawall check."}

      - alert: SeawallDiskFilling
        # A store that drops keys at its bound is meant to be full.
        expr: |
          seawall_store_live_bytes / seawall_store_limit_bytes > 0.9
            unless on (job, instance) rate(seawall_evicted_keys_total[1h]) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The store takes over 90% of maxdisk."}

      - alert: SeawallReplicaCutOff
        expr: seawall_replication_link_up == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "This replica is not following its primary."}

      - alert: SeawallEtcdUnreachable
        expr: seawall_cluster_etcd_up == 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "etcd does not answer, so no replica can take over."}

      - alert: SeawallSlotsDown
        # Every node reports it, and one alert is enough. Give each cluster a job of its own.
        expr: max by (job, state) (seawall_cluster_slots{state!="up"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $value }} slots are {{ $labels.state }}."}

      - alert: SeawallNodeNotServing
        expr: seawall_cluster_serving == 0 and on (job, instance) seawall_cluster_node_info{role="primary"}
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "This primary reaches neither its replicas nor etcd, and refuses commands."}

      - alert: SeawallMoveFailed
        expr: max by (job) (increase(seawall_cluster_failed_moves_total[15m])) > 0
        labels: {severity: warning}
        annotations: {summary: "A move of slots failed; CLUSTER GETSLOTMIGRATIONS says why."}
