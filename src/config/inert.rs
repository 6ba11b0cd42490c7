//! The directives of Redis and Valkey that Seawall does not act on.
//!
//! Most tune insides that Seawall does not have, and are only remembered for `CONFIG GET`. The
//! rest would promise something, so they take no value but the one that means "off".

use super::kinds::{Bool, Kind};
use crate::base::number::parse_size;

#[derive(Clone, Copy)]
pub(super) struct Inert {
    /// Spellings, joined by `|`.
    pub(super) names: &'static str,
    pub(super) default: &'static str,
    takes: Takes,
}

#[derive(Clone, Copy)]
enum Takes {
    Switch,
    Number,
    Text,
    /// Only its default, for the reason given.
    Nothing(&'static str),
}

impl Inert {
    pub(super) fn all() -> impl Iterator<Item = Self> {
        let tuning = [(SWITCHES, Takes::Switch), (NUMBERS, Takes::Number), (TEXTS, Takes::Text)];
        let tuning = tuning.into_iter().flat_map(|(rows, takes)| {
            rows.iter().map(move |&(names, default)| Self { names, default, takes })
        });
        tuning.chain(PROMISES.iter().map(|&(names, default, reason)| Self {
            names,
            default,
            takes: Takes::Nothing(reason),
        }))
    }

    pub(super) fn is_list(self) -> bool {
        matches!(self.takes, Takes::Text | Takes::Nothing(_))
    }

    /// Checks `text` and returns it as `CONFIG GET` shows it.
    pub(super) fn parse(self, text: &str) -> Result<String, String> {
        match self.takes {
            Takes::Switch => Bool.set(&mut false, text).map(|()| text.to_ascii_lowercase()),
            Takes::Number => (text.parse::<i64>().ok().map(|number| number.to_string()))
                .or_else(|| parse_size(text).map(|bytes| bytes.to_string()))
                .ok_or_else(|| "argument couldn't be parsed into an integer".into()),
            Takes::Text => Ok(text.into()),
            Takes::Nothing(_) if text.eq_ignore_ascii_case(self.default) => Ok(self.default.into()),
            Takes::Nothing(reason) => Err(reason.into()),
        }
    }
}

const ENCRYPTED_KEY: &str = "encrypted keys are not supported; decrypt it with `openssl pkey`";

const PROMISES: &[(&str, &str, &str)] = &[
    ("bind-source-addr", "", "Seawall does not choose the source address of its connections"),
    ("import-mode", "no", "Seawall has no import mode; use `replicaof` or an RDB file"),
    ("log-format", "legacy", "Seawall has one log format"),
    ("rdma-port", "0", "Seawall does not serve RDMA"),
    ("socket-mark-id", "0", "Seawall does not mark its sockets"),
    ("tls-auth-clients-user", "off", "a certificate does not log a client in; use AUTH"),
    (
        "tls-ciphers",
        "",
        "OpenSSL cipher lists are not read; TLS 1.2 always uses ECDHE with AES-GCM or ChaCha20",
    ),
    ("tls-client-key-file-pass", "", ENCRYPTED_KEY),
    ("tls-key-file-pass", "", ENCRYPTED_KEY),
    ("unixsocketgroup", "", "the socket takes the group of the process, or of a setgid folder"),
];

const SWITCHES: &[(&str, &str)] = &[
    ("activedefrag", "no"),
    ("activerehashing", "yes"),
    ("always-show-logo", "no"),
    ("aof-disable-auto-gc", "no"),
    ("aof-rewrite-incremental-fsync", "yes"),
    ("aof-timestamp-enabled", "no"),
    ("aof-use-rdb-preamble", "yes"),
    ("cluster-allow-pubsubshard-when-down", "yes"),
    ("cluster-allow-reads-when-down", "no"),
    ("cluster-allow-replica-migration", "yes"),
    ("cluster-require-full-coverage", "yes"),
    ("crash-log-enabled", "yes"),
    ("crash-memcheck-enabled", "yes"),
    ("disable-thp", "yes"),
    ("dual-channel-replication-enabled", "no"),
    ("dynamic-hz", "yes"),
    ("enable-debug-assert", "no"),
    ("extended-redis-compatibility", "no"),
    ("hide-user-data-from-log", "no"),
    ("io-threads-do-reads", "no"),
    ("jemalloc-bg-thread", "yes"),
    ("key-memory-histograms", "no"),
    ("lazyfree-lazy-eviction", "no"),
    ("lazyfree-lazy-expire", "no"),
    ("lazyfree-lazy-server-del", "no"),
    ("lazyfree-lazy-user-del", "no"),
    ("lazyfree-lazy-user-flush", "no"),
    ("lua-replicate-commands", "yes"),
    ("mptcp", "no"),
    ("no-appendfsync-on-rewrite", "no"),
    ("rdb-del-sync-files", "no"),
    ("rdb-save-incremental-fsync", "yes"),
    ("rdbchecksum", "yes"),
    ("rdbcompression", "yes"),
    ("repl-disable-tcp-nodelay", "no"),
    ("repl-diskless-sync", "yes"),
    ("repl-mptcp", "no"),
    ("replica-ignore-disk-write-errors", "no"),
    ("replica-ignore-maxmemory|slave-ignore-maxmemory", "yes"),
    ("replica-lazy-flush|slave-lazy-flush", "no"),
    ("set-proc-title", "yes"),
    ("stop-writes-on-bgsave-error", "yes"),
    ("use-exit-on-panic", "no"),
    ("vset-force-single-threaded-execution", "no"),
];

const NUMBERS: &[(&str, &str)] = &[
    ("active-defrag-cycle-max", "25"),
    ("active-defrag-cycle-min", "1"),
    ("active-defrag-cycle-us", "500"),
    ("active-defrag-ignore-bytes", "104857600"),
    ("active-defrag-max-scan-fields", "1000"),
    ("active-defrag-threshold-lower", "10"),
    ("active-defrag-threshold-upper", "100"),
    ("active-expire-effort", "1"),
    ("aof-load-corrupt-tail-max-size", "0"),
    ("array-slice-size", "4096"),
    ("array-sparse-kmax", "10"),
    ("array-sparse-kmin", "5"),
    ("auto-aof-rewrite-min-size", "67108864"),
    ("auto-aof-rewrite-percentage", "100"),
    ("cluster-announce-bus-port", "0"),
    ("cluster-announce-client-port", "0"),
    ("cluster-announce-client-tls-port", "0"),
    ("cluster-blacklist-ttl", "60"),
    ("cluster-compatibility-sample-ratio", "0"),
    ("cluster-databases", "1"),
    ("cluster-link-sendbuf-limit", "0"),
    ("cluster-manual-failover-timeout", "5000"),
    ("cluster-migration-barrier", "1"),
    ("cluster-ping-interval", "0"),
    ("cluster-port", "0"),
    ("cluster-replica-validity-factor|cluster-slave-validity-factor", "10"),
    ("cluster-slot-migration-handoff-max-lag-bytes", "1048576"),
    ("cluster-slot-migration-log-max-len", "1000"),
    ("cluster-slot-migration-write-pause-timeout", "10000"),
    ("commandlog-large-reply-max-len", "128"),
    ("commandlog-large-request-max-len", "128"),
    ("commandlog-reply-larger-than", "1048576"),
    ("commandlog-request-larger-than", "1048576"),
    ("events-per-io-thread", "2"),
    ("hash-max-listpack-entries|hash-max-ziplist-entries", "512"),
    ("hash-max-listpack-value|hash-max-ziplist-value", "64"),
    ("hash-max-template-entries", "0"),
    ("hash-min-template-entries", "0"),
    ("hash-rdb-load-max-template-entries", "0"),
    ("hash-rdb-load-min-template-entries", "0"),
    ("hash-rdb-load-template-disassembly-threshold", "0"),
    ("hll-sparse-max-bytes", "3000"),
    ("hz", "10"),
    ("io-threads", "1"),
    ("key-load-delay", "0"),
    ("lfu-decay-time", "1"),
    ("lfu-log-factor", "10"),
    ("list-compress-depth", "0"),
    ("list-max-listpack-size|list-max-ziplist-size", "-2"),
    ("list-max-ziplist-entries", "512"),
    ("list-max-ziplist-value", "64"),
    ("loading-process-events-interval-bytes", "2097152"),
    ("lookahead", "16"),
    ("max-new-connections-per-cycle", "10"),
    ("max-new-tls-connections-per-cycle", "1"),
    ("maxmemory-eviction-tenacity", "10"),
    ("maxmemory-samples", "5"),
    ("prefetch-batch-max-size", "16"),
    ("rdb-key-save-delay", "0"),
    ("rdma-completion-vector", "-1"),
    ("rdma-rx-size", "1048576"),
    ("repl-diskless-sync-delay", "5"),
    ("repl-diskless-sync-max-replicas", "0"),
    ("replica-full-sync-buffer-limit", "0"),
    ("set-max-intset-entries", "512"),
    ("set-max-listpack-entries", "128"),
    ("set-max-listpack-value", "64"),
    ("shutdown-timeout", "10"),
    ("slot-migration-max-failover-repl-bytes", "0"),
    ("stream-node-max-bytes", "4096"),
    ("tls-auto-reload-interval", "0"),
    ("tls-session-cache-size", "20480"),
    ("tls-session-cache-timeout", "300"),
    ("watchdog-period", "0"),
    ("zset-max-listpack-entries|zset-max-ziplist-entries", "128"),
    ("zset-max-listpack-value|zset-max-ziplist-value", "64"),
];

const TEXTS: &[(&str, &str)] = &[
    ("aof-rewrite-cpulist|aof_rewrite_cpulist", ""),
    ("availability-zone", ""),
    ("bgsave-cpulist|bgsave_cpulist", ""),
    ("bio-cpulist|bio_cpulist", ""),
    ("cluster-announce-client-ipv4", ""),
    ("cluster-announce-client-ipv6", ""),
    ("cluster-announce-human-nodename", ""),
    ("cluster-config-save-behavior", "sync"),
    ("cluster-slot-stats-enabled", "no"),
    ("debug-context", ""),
    ("enable-module-command", "no"),
    ("hash-seed", ""),
    ("ignore-warnings", ""),
    ("locale-collate", ""),
    ("log-timestamp-format", "legacy"),
    ("oom-score-adj", "no"),
    ("oom-score-adj-values", "0 200 800"),
    ("proc-title-template", "{title} {listen-addr} {server-mode}"),
    ("propagation-error-behavior", "ignore"),
    ("rdb-version-check", "strict"),
    ("rdma-bind", ""),
    ("repl-diskless-load", "disabled"),
    ("sanitize-dump-payload", "no"),
    ("server-cpulist|server_cpulist", ""),
    ("tls-dh-params-file", ""),
];
