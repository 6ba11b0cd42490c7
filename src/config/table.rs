//! The directives that Seawall acts on. One row gives the field of [`Config`], its names, default,
//! kind, and the line that `--help` prints.

use std::{collections::BTreeMap, path::PathBuf};

use super::{UserLine, kinds::*, values::*};

bitflags::bitflags! {
    #[derive(Clone, Copy)]
    pub(crate) struct Traits: u8 {
        /// Read once, at start.
        const FIXED = 1;
        /// Names a file or an address, so clients need `enable-protected-configs` to change it.
        const PROTECTED = 2;
        /// Left out of the slow log and of error messages.
        const SECRET = 4;
        /// Unknown to Redis 7 or to Valkey.
        const OWN = 8;
    }
}

pub(crate) struct Directive {
    /// The usual name first, then other spellings.
    pub(crate) names: &'static [&'static str],
    pub(crate) default: &'static str,
    pub(crate) traits: Traits,
    pub(crate) summary: &'static str,
    pub(super) is_list: bool,
    pub(super) set: fn(&mut Config, &str) -> Result<(), String>,
    pub(super) show: fn(&Config) -> String,
}

const fn is_list<T, K: Kind<Value = T>>(_: &K) -> bool {
    K::IS_LIST
}

macro_rules! directives {
    ($(
        #[doc = $summary:literal]
        $($name:literal)|+ => $field:ident: $type:ty = $default:literal, $kind:expr $(, $trait:ident)*;
    )*) => {
        /// The server's settings. Paths other than file names are absolute once loaded.
        #[derive(Clone)]
        pub(crate) struct Config {
            $(#[doc = $summary] pub(crate) $field: $type,)*
            /// The file that the settings came from.
            pub(crate) file: Option<PathBuf>,
            pub(crate) users: Vec<UserLine>,
            /// Those of included files, also if a later line has replaced them.
            pub(super) included_users: Vec<UserLine>,
            /// Each `rename-command`: the old name and the new, which is empty to remove it.
            pub(crate) renamed_commands: Vec<(String, String)>,
            /// Tells `save ""` from no `save` at all.
            pub(super) has_save_line: bool,
            /// Values given to directives that have no effect.
            pub(super) inert: BTreeMap<&'static str, String>,
        }

        impl Default for Config {
            fn default() -> Self {
                let mut config = Self {
                    $($field: Default::default(),)*
                    file: None,
                    users: Vec::new(),
                    renamed_commands: Vec::new(),
                    included_users: Vec::new(),
                    has_save_line: false,
                    inert: BTreeMap::new(),
                };
                for directive in DIRECTIVES {
                    (directive.set)(&mut config, directive.default).expect("defaults are valid");
                }
                config
            }
        }

        pub(crate) static DIRECTIVES: &[Directive] = &[$(Directive {
            names: &[$($name),+],
            default: $default,
            traits: Traits::empty()$(.union(Traits::$trait))*,
            summary: $summary.trim_ascii(),
            is_list: is_list::<$type, _>(&$kind),
            set: |config, text| $kind.set(&mut config.$field, text),
            show: |config| $kind.show(&config.$field),
        }),*];
    };
}

const PORT: Int<u16> = Int(0, u16::MAX);
const AMOUNT: Int<u64> = Int(0, i64::MAX as u64);
const SECONDS: Int<u64> = Int(0, i32::MAX as u64);
const LENGTH: Int<usize> = Int(0, isize::MAX as usize);
const FILE: Optional<Path> = Optional(Path);

directives! {
    /// Addresses to listen on. `*` is every IPv4 address, `::*` every IPv6 one; `-` before one makes it optional.
    "bind" => bind: Vec<String> = "127.0.0.1 -::1", List(Text), FIXED;
    /// The TCP port; 0 for none.
    "port" => port: u16 = "6379", PORT, FIXED;
    /// A Unix socket to listen on.
    "unixsocket" => unixsocket: Option<PathBuf> = "", FILE, FIXED;
    /// Its permissions in octal; 0 leaves them to the umask.
    "unixsocketperm" => unixsocketperm: u32 = "0", Octal, FIXED;
    /// Connections that may wait to be accepted.
    "tcp-backlog" => tcp_backlog: i32 = "511", Int(0, i32::MAX), FIXED;
    /// Seconds of silence before the peer is probed; 0 for never.
    "tcp-keepalive" => tcp_keepalive: u64 = "300", SECONDS;
    /// Seconds after which an idle client is dropped; 0 for never.
    "timeout" => timeout: u64 = "0", SECONDS;
    /// Most clients at once.
    "maxclients" => maxclients: usize = "10000", Int(1, u32::MAX as usize);
    /// The port of the dashboard, `/metrics`, `/healthz` and `/readyz`; 0 for none.
    "http-port" => http_port: u16 = "0", PORT, FIXED, OWN;
    /// Addresses for `http-port`, written as for `bind`.
    "http-bind" => http_bind: Vec<String> = "127.0.0.1", List(Text), FIXED, OWN;
    /// Host names that `http-port` answers to, beside addresses, `localhost` and those in `http-bind`.
    "http-hosts" => http_hosts: Vec<String> = "", List(Text), OWN;
    /// Threads that serve clients; 0 for one a core.
    "worker-threads" => worker_threads: usize = "0", Int(0, 1024), FIXED, OWN;

    /// The folder for data. Relative paths in other directives start here.
    "dir" => dir: PathBuf = ".", Path, FIXED, PROTECTED;
    /// The number of databases.
    "databases" => databases: usize = "16", Int(1, 16384), FIXED;
    /// With `yes`, data is durable whatever `save` says.
    "appendonly" => appendonly: bool = "no", Bool;
    /// Pairs of seconds and changes after which `dbfilename` is written. `save ""` without `appendonly yes` means memory-only.
    "save" => save: Vec<SavePoint> = "", SavePoints;
    /// `yes` or `no` chooses the mode whatever `appendonly` and `save` say.
    "durable" => durable: Durable = "auto", choice(), FIXED, OWN;
    /// What a power cut may cost: `always` nothing, `everysec` about a second, `no` what the system has not written.
    "appendfsync" => appendfsync: AppendFsync = "everysec", choice();
    /// The RDB file that is imported at the first start and written by `SAVE`.
    "dbfilename" => dbfilename: String = "dump.rdb", FileName, PROTECTED;
    /// The append-only folder of Redis that is imported at the first start.
    "appenddirname" => appenddirname: String = "appendonlydir", FileName, FIXED;
    /// The base name of the files in it.
    "appendfilename" => appendfilename: String = "appendonly.aof", FileName, FIXED;
    /// Whether an append-only file that ends inside a command is imported up to there.
    "aof-load-truncated" => aof_load_truncated: bool = "yes", Bool;
    /// The memory budget of the whole process; 0 for half of the machine's or container's.
    "maxmemory" => maxmemory: u64 = "0", Size(0);
    /// Which keys may be dropped: at `maxdisk`, or at `maxmemory` when there is no store or it cannot keep up.
    "maxmemory-policy" => maxmemory_policy: MaxmemoryPolicy = "noeviction", choice();
    /// The bound on live stored bytes; 0 for none under `noeviction`, else 10 times `maxmemory`.
    "maxdisk" => maxdisk: u64 = "0", Size(0), OWN;
    /// The TOML file of sources and namespaces, relative to the file that names it.
    "namespaces" => namespaces: Option<PathBuf> = "", FILE, FIXED, OWN;

    /// Serve only local clients while the default user has no password.
    "protected-mode" => protected_mode: bool = "yes", Bool;
    /// The password of the default user.
    "requirepass" => requirepass: Option<String> = "", Optional(Text), SECRET;
    /// A file of `user` lines, for `ACL LOAD` and `ACL SAVE`.
    "aclfile" => aclfile: Option<PathBuf> = "", FILE, FIXED;
    /// Entries kept by `ACL LOG`.
    "acllog-max-len" => acllog_max_len: usize = "128", LENGTH;
    /// The channels that a new user may use: `resetchannels` or `allchannels`.
    "acl-pubsub-default" => acl_pubsub_default: PubsubDefault = "resetchannels", choice();
    /// Who may change directives that name files or addresses: `no` one, `local` clients, or `yes` all.
    "enable-protected-configs" => enable_protected_configs: Allowed = "no", choice(), FIXED;
    /// Who may run `DEBUG`, with the same values.
    "enable-debug-command" => enable_debug_command: Allowed = "no", choice(), FIXED;

    /// The TLS port; 0 for none.
    "tls-port" => tls_port: u16 = "0", PORT, FIXED;
    /// The server's certificate chain, in PEM.
    "tls-cert-file" => tls_cert_file: Option<PathBuf> = "", FILE, PROTECTED;
    /// Its private key, in PEM.
    "tls-key-file" => tls_key_file: Option<PathBuf> = "", FILE, PROTECTED;
    /// The certificate shown to a primary, if not the server's own.
    "tls-client-cert-file" => tls_client_cert_file: Option<PathBuf> = "", FILE, PROTECTED;
    /// Its private key.
    "tls-client-key-file" => tls_client_key_file: Option<PathBuf> = "", FILE, PROTECTED;
    /// The authorities that sign clients' and primaries' certificates.
    "tls-ca-cert-file" => tls_ca_cert_file: Option<PathBuf> = "", FILE, PROTECTED;
    /// A folder of such authorities.
    "tls-ca-cert-dir" => tls_ca_cert_dir: Option<PathBuf> = "", FILE, PROTECTED;
    /// Whether clients must show a certificate: `yes`, `no` or `optional`.
    "tls-auth-clients" => tls_auth_clients: TlsAuthClients = "yes", choice();
    /// `TLSv1.2`, `TLSv1.3`, or by default both.
    "tls-protocols" => tls_protocols: Vec<TlsProtocol> = "", List(choice());
    /// The TLS 1.3 cipher suites, joined by colons; by default all.
    "tls-ciphersuites" => tls_ciphersuites: Option<String> = "", Optional(Text);
    /// Whether the server's order of cipher suites wins.
    "tls-prefer-server-ciphers" => tls_prefer_server_ciphers: bool = "no", Bool;
    /// Whether sessions can be resumed.
    "tls-session-caching" => tls_session_caching: bool = "yes", Bool;
    /// Whether a replica reaches its primary over TLS.
    "tls-replication" => tls_replication: bool = "no", Bool;
    /// Whether a cluster's nodes reach each other, and `MIGRATE` its target, over TLS.
    "tls-cluster" => tls_cluster: bool = "no", Bool;

    /// The longest argument.
    "proto-max-bulk-len" => proto_max_bulk_len: u64 = "512mb", Size(1 << 20);
    /// The most input that one client may have waiting.
    "client-query-buffer-limit" => client_query_buffer_limit: u64 = "1gb", Size(1 << 20);
    /// The largest reply to one command or transaction.
    "client-reply-limit" => client_reply_limit: u64 = "1gb", Size(1 << 20), OWN;
    /// For each class of client: a hard limit on unsent output, a soft one, and its seconds.
    "client-output-buffer-limit" => client_output_buffer_limit: OutputLimits =
        "normal 0 0 0 replica 256mb 64mb 60 pubsub 32mb 8mb 60", PerClass;
    /// The bound on all clients' buffers together, in bytes or percent of `maxmemory`; 0 for a quarter of `maxmemory`, and at least 64 MB.
    "maxmemory-clients" => maxmemory_clients: Share = "0", SizeOrPercent;
    /// The classes of keyspace notification to publish.
    "notify-keyspace-events" => notify_keyspace_events: KeyspaceEvents = "", EventLetters;
    /// Keys remembered for `CLIENT TRACKING`; 0 for no bound.
    "tracking-table-max-keys" => tracking_table_max_keys: usize = "1000000", LENGTH;
    /// Milliseconds that a script may run before others get `BUSY`.
    "busy-reply-threshold" | "lua-time-limit" => busy_reply_threshold: u64 = "5000", AMOUNT;
    /// The memory of all scripts together, and likewise of all functions. More than 1gb counts as 1gb.
    "script-memory-limit" => script_memory_limit: u64 = "256mb", Size(1 << 20), OWN;

    /// The host and port of a primary to follow.
    "replicaof" | "slaveof" => replicaof: Option<(String, u16)> = "", Primary, FIXED;
    /// The user to log in to the primary as.
    "masteruser" | "primaryuser" => masteruser: Option<String> = "", Optional(Text), SECRET;
    /// Its password.
    "masterauth" | "primaryauth" => masterauth: Option<String> = "", Optional(Text), SECRET;
    /// Whether a replica refuses writes.
    "replica-read-only" | "slave-read-only" => replica_read_only: bool = "yes", Bool;
    /// Whether a replica answers while cut off from its primary.
    "replica-serve-stale-data" | "slave-serve-stale-data" => replica_serve_stale_data: bool = "yes", Bool;
    /// Sentinel promotes the replica with the lowest; 0 for never.
    "replica-priority" | "slave-priority" => replica_priority: u64 = "100", SECONDS;
    /// Whether Sentinel lists this replica.
    "replica-announced" => replica_announced: bool = "yes", Bool;
    /// The address that a replica reports to its primary.
    "replica-announce-ip" | "slave-announce-ip" => replica_announce_ip: Option<String> = "", Optional(Text), PROTECTED;
    /// The port that it reports.
    "replica-announce-port" | "slave-announce-port" => replica_announce_port: u16 = "0", PORT, PROTECTED;
    /// Recent writes kept for replicas that reconnect.
    "repl-backlog-size" => repl_backlog_size: u64 = "10mb", Size(1);
    /// Seconds without a replica after which a primary frees its backlog; 0 for never.
    "repl-backlog-ttl" => repl_backlog_ttl: u64 = "3600", SECONDS;
    /// Seconds of silence after which a replication link is dropped.
    "repl-timeout" => repl_timeout: u64 = "60", Int(1, i32::MAX as u64);
    /// Seconds between a primary's pings.
    "repl-ping-replica-period" | "repl-ping-slave-period" => repl_ping_replica_period: u64 = "10", Int(1, i32::MAX as u64);
    /// Refuse writes with fewer good replicas than this.
    "min-replicas-to-write" | "min-slaves-to-write" => min_replicas_to_write: usize = "0", LENGTH;
    /// Seconds that a good replica may lag.
    "min-replicas-max-lag" | "min-slaves-max-lag" => min_replicas_max_lag: u64 = "10", SECONDS;

    /// `yes` for a node of a cluster, or `emulated` for one server that answers cluster clients.
    "cluster-enabled" => cluster_enabled: ClusterMode = "no", choice(), FIXED, OWN;
    /// The URLs of etcd's members.
    "cluster-etcd" => cluster_etcd: Vec<String> = "", List(Text), FIXED, OWN;
    /// The user to log in to etcd as.
    "cluster-etcd-user" => cluster_etcd_user: Option<String> = "", Optional(Text), FIXED, OWN;
    /// Its password.
    "cluster-etcd-password" => cluster_etcd_password: Option<String> = "", Optional(Text), SECRET, OWN;
    /// The authorities that sign etcd's certificates, if not those of `tls-ca-cert-file`.
    "cluster-etcd-ca-cert-file" => cluster_etcd_ca_cert_file: Option<PathBuf> = "", FILE, FIXED, OWN;
    /// The certificate shown to etcd.
    "cluster-etcd-cert-file" => cluster_etcd_cert_file: Option<PathBuf> = "", FILE, FIXED, OWN;
    /// Its private key.
    "cluster-etcd-key-file" => cluster_etcd_key_file: Option<PathBuf> = "", FILE, FIXED, OWN;
    /// The cluster's keys in etcd start with `/seawall/` and this.
    "cluster-name" => cluster_name: String = "default", FileName, FIXED, OWN;
    /// The node keeps its id and the latest map in `dir`, under this name with `.json` added.
    "cluster-config-file" => cluster_config_file: String = "nodes.conf", Text, FIXED;
    /// Milliseconds of silence after which a replica takes its primary's place.
    "cluster-node-timeout" => cluster_node_timeout: u64 = "15000", Int(0, i64::MAX as u64);
    /// Whether this replica takes over only on `CLUSTER FAILOVER`.
    "cluster-replica-no-failover" | "cluster-slave-no-failover" => cluster_replica_no_failover: bool = "no", Bool;
    /// The address at which clients and nodes reach this one, if not the one that it finds itself.
    "cluster-announce-ip" => cluster_announce_ip: Option<String> = "", Optional(Text), PROTECTED;
    /// Its name, for clients.
    "cluster-announce-hostname" => cluster_announce_hostname: Option<String> = "", Optional(Text), PROTECTED;
    /// Its port there; 0 for `port`.
    "cluster-announce-port" => cluster_announce_port: u16 = "0", PORT, PROTECTED;
    /// Its TLS port there; 0 for `tls-port`.
    "cluster-announce-tls-port" => cluster_announce_tls_port: u16 = "0", PORT, PROTECTED;
    /// What clients are sent to: `ip`, `hostname` or `unknown-endpoint`.
    "cluster-preferred-endpoint-type" => cluster_preferred_endpoint_type: EndpointType = "ip", choice();

    /// Entries in a block of a new stream, which is the step of approximate trimming.
    "stream-node-max-entries" => stream_node_max_entries: i64 = "100", Int(0, i64::MAX);
    /// Seconds for which a new stream remembers an idempotency token.
    "stream-idmp-duration" => stream_idmp_duration: u32 = "100", Int(1, 86_400), OWN;
    /// Idempotency tokens that a new stream remembers for each producer.
    "stream-idmp-maxsize" => stream_idmp_maxsize: u32 = "100", Int(1, 10_000), OWN;

    /// `debug`, `verbose`, `notice`, `warning` or `nothing`.
    "loglevel" => loglevel: LogLevel = "notice", choice();
    /// The file to log to, in place of standard output.
    "logfile" => logfile: Option<PathBuf> = "", FILE, FIXED;
    /// Whether to log to syslog too.
    "syslog-enabled" => syslog_enabled: bool = "no", Bool, FIXED;
    /// The program's name in syslog.
    "syslog-ident" => syslog_ident: String = "seawall", Text, FIXED;
    /// `user`, or `local0` to `local7`.
    "syslog-facility" => syslog_facility: SyslogFacility = "local0", choice(), FIXED;
    /// Microseconds from which a command enters the slow log; -1 for never.
    "slowlog-log-slower-than" | "commandlog-execution-slower-than" => slowlog_log_slower_than: i64 = "10000", Int(-1, i64::MAX);
    /// Entries kept in the slow log.
    "slowlog-max-len" | "commandlog-slow-execution-max-len" => slowlog_max_len: usize = "128", LENGTH;
    /// Arguments kept in each.
    "slowlog-entry-max-argc" => slowlog_entry_max_argc: usize = "32", Int(2, i32::MAX as usize), OWN;
    /// Bytes kept of each argument.
    "slowlog-entry-max-string-len" => slowlog_entry_max_string_len: u64 = "128", Size(1), OWN;
    /// Milliseconds from which `LATENCY` records an event; 0 for never.
    "latency-monitor-threshold" => latency_monitor_threshold: u64 = "0", AMOUNT;
    /// Whether `INFO latencystats` and `LATENCY HISTOGRAM` are fed.
    "latency-tracking" => latency_tracking: bool = "yes", Bool;
    /// The percentiles in `INFO latencystats`.
    "latency-tracking-info-percentiles" => latency_percentiles: Vec<f64> = "50 99 99.9", List(Percentile);

    /// Whether to go into the background once ready.
    "daemonize" => daemonize: bool = "no", Bool, FIXED;
    /// `systemd` or `auto` reports readiness to systemd, `upstart` to Upstart.
    "supervised" => supervised: Supervised = "no", choice(), FIXED;
    /// A file to write the process id to.
    "pidfile" => pidfile: Option<PathBuf> = "", FILE, FIXED;
    /// The options of `SHUTDOWN` that SIGTERM implies.
    "shutdown-on-sigterm" => shutdown_on_sigterm: Vec<ShutdownFlag> = "default", List(choice());
    /// The same for SIGINT.
    "shutdown-on-sigint" => shutdown_on_sigint: Vec<ShutdownFlag> = "default", List(choice());
}
