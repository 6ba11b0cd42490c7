//! The enums and compound values of particular directives.

use super::kinds::{Int, Kind, Named};
use crate::base::number::parse_size;

macro_rules! named {
    ($(#[$meta:meta])* $name:ident { $first:ident = $first_text:literal $(, $variant:ident = $text:literal)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
        pub(crate) enum $name {
            #[default]
            $first,
            $($variant),*
        }

        impl Named for $name {
            const NAMES: &[(&str, Self)] = &[($first_text, Self::$first) $(, ($text, Self::$variant))*];
        }
    };
}

named!(AppendFsync { EverySec = "everysec", Always = "always", No = "no" });
named!(Durable { Auto = "auto", Yes = "yes", No = "no" });
named!(MaxmemoryPolicy {
    VolatileLru = "volatile-lru", VolatileLfu = "volatile-lfu", VolatileRandom = "volatile-random",
    VolatileTtl = "volatile-ttl", VolatileLrm = "volatile-lrm", AllkeysLru = "allkeys-lru",
    AllkeysLfu = "allkeys-lfu", AllkeysRandom = "allkeys-random", AllkeysLrm = "allkeys-lrm",
    NoEviction = "noeviction"
});
named!(LogLevel {
    Debug = "debug", Verbose = "verbose", Notice = "notice", Warning = "warning", Nothing = "nothing"
});
named!(SyslogFacility {
    User = "user", Local0 = "local0", Local1 = "local1", Local2 = "local2", Local3 = "local3",
    Local4 = "local4", Local5 = "local5", Local6 = "local6", Local7 = "local7"
});
named!(ClusterMode { No = "no", Yes = "yes", Emulated = "emulated" });
named!(EndpointType { Ip = "ip", Hostname = "hostname", Unknown = "unknown-endpoint" });
named!(Supervised { Upstart = "upstart", Systemd = "systemd", Auto = "auto", No = "no" });
named!(
    /// Which clients may do something dangerous.
    Allowed { No = "no", Yes = "yes", Local = "local" }
);
named!(TlsAuthClients { No = "no", Yes = "yes", Optional = "optional" });
named!(TlsProtocol { Tls12 = "TLSv1.2", Tls13 = "TLSv1.3" });
named!(PubsubDefault { AllChannels = "allchannels", ResetChannels = "resetchannels" });
named!(ShutdownFlag {
    Default = "default", Save = "save", NoSave = "nosave", Now = "now", Force = "force",
    Safe = "safe", Failover = "failover"
});

impl MaxmemoryPolicy {
    /// Whether only keys with a TTL may be dropped.
    pub(crate) fn is_volatile(self) -> bool {
        self < Self::AllkeysLru
    }
}

/// Write a snapshot once `seconds` have passed and at least `changes` writes were made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SavePoint {
    pub(crate) seconds: u64,
    pub(crate) changes: u64,
}

pub(super) struct SavePoints;

impl Kind for SavePoints {
    type Value = Vec<SavePoint>;
    const IS_LIST: bool = true;

    fn set(&self, points: &mut Self::Value, text: &str) -> Result<(), String> {
        let numbers: Option<Vec<u64>> =
            text.split_whitespace().map(|word| word.parse().ok()).collect();
        let numbers = numbers.filter(|all| all.len() % 2 == 0).ok_or("Invalid save parameters")?;
        *points = numbers
            .chunks(2)
            .map(|pair| SavePoint { seconds: pair[0], changes: pair[1] })
            .collect();
        Ok(())
    }

    fn show(&self, points: &Self::Value) -> String {
        let pairs = points.iter().map(|point| format!("{} {}", point.seconds, point.changes));
        pairs.collect::<Vec<_>>().join(" ")
    }
}

/// A client is dropped when its unsent output passes `hard` bytes, or stays above `soft` bytes for
/// `soft_seconds`. Zero bytes means no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct OutputLimit {
    pub(crate) hard: u64,
    pub(crate) soft: u64,
    pub(crate) soft_seconds: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct OutputLimits {
    pub(crate) normal: OutputLimit,
    pub(crate) replica: OutputLimit,
    pub(crate) pubsub: OutputLimit,
}

pub(super) struct PerClass;

impl Kind for PerClass {
    type Value = OutputLimits;
    const IS_LIST: bool = true;

    /// Classes that `text` does not name keep their limits.
    fn set(&self, limits: &mut OutputLimits, text: &str) -> Result<(), String> {
        let words: Vec<_> = text.split_whitespace().collect();
        let (groups, []) = words.as_chunks() else {
            return Err("Wrong number of arguments in buffer limit configuration.".into());
        };
        for [class, hard, soft, seconds] in groups {
            let limit = match class.to_ascii_lowercase().as_str() {
                "normal" => &mut limits.normal,
                "replica" | "slave" => &mut limits.replica,
                "pubsub" => &mut limits.pubsub,
                _ => {
                    return Err(
                        "Invalid client class specified in buffer limit configuration.".into()
                    );
                }
            };
            let (Some(hard), Some(soft), Ok(soft_seconds)) =
                (parse_size(hard), parse_size(soft), seconds.parse())
            else {
                return Err(
                    "Error in hard, soft or soft_seconds setting in buffer limit configuration."
                        .into(),
                );
            };
            *limit = OutputLimit { hard, soft, soft_seconds };
        }
        Ok(())
    }

    fn show(&self, limits: &OutputLimits) -> String {
        [("normal", limits.normal), ("slave", limits.replica), ("pubsub", limits.pubsub)]
            .map(|(class, it)| format!("{class} {} {} {}", it.hard, it.soft, it.soft_seconds))
            .join(" ")
    }
}

/// Bytes, or a share of `maxmemory`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Share {
    Bytes(u64),
    Percent(u64),
}

impl Default for Share {
    fn default() -> Self {
        Self::Bytes(0)
    }
}

pub(super) struct SizeOrPercent;

impl Kind for SizeOrPercent {
    type Value = Share;

    fn set(&self, share: &mut Share, text: &str) -> Result<(), String> {
        let parsed = match text.strip_suffix('%') {
            Some(percent) => percent.parse().ok().filter(|it| *it <= 100).map(Share::Percent),
            None => parse_size(text).map(Share::Bytes),
        };
        *share = parsed.ok_or("argument must be a memory or percent value")?;
        Ok(())
    }

    fn show(&self, share: &Share) -> String {
        match share {
            Share::Bytes(bytes) => bytes.to_string(),
            Share::Percent(percent) => format!("{percent}%"),
        }
    }
}

pub(super) struct Percentile;

impl Kind for Percentile {
    type Value = f64;

    fn set(&self, value: &mut f64, text: &str) -> Result<(), String> {
        *value = text
            .parse()
            .ok()
            .filter(|it| (0.0..=100.0).contains(it))
            .ok_or("percentiles should sit between [0.0,100.0]")?;
        Ok(())
    }

    fn show(&self, value: &f64) -> String {
        value.to_string()
    }
}

/// A host and a port, or `no one`.
pub(super) struct Primary;

impl Kind for Primary {
    type Value = Option<(String, u16)>;
    const IS_LIST: bool = true;

    fn set(&self, value: &mut Self::Value, text: &str) -> Result<(), String> {
        *value = match text.split_whitespace().collect::<Vec<_>>()[..] {
            [] => None,
            [no, one] if no.eq_ignore_ascii_case("no") && one.eq_ignore_ascii_case("one") => None,
            [host, text] => {
                let mut port = 0;
                Int(0, u16::MAX).set(&mut port, text)?;
                Some((host.into(), port))
            }
            _ => return Err("expected a host and a port".into()),
        };
        Ok(())
    }

    fn show(&self, value: &Self::Value) -> String {
        value.as_ref().map(|(host, port)| format!("{host} {port}")).unwrap_or_default()
    }
}

/// The classes of keyspace notification that are on, each known by its letter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct KeyspaceEvents(u32);

impl KeyspaceEvents {
    /// In the order in which Redis shows them. `A` stands for the first `IN_ALL`.
    const LETTERS: &str = "g$lshzxetdanocKEmSTIV";
    const IN_ALL: usize = 11;
    const ALL: u32 = (1 << Self::IN_ALL) - 1;

    pub(crate) fn has(self, letter: char) -> bool {
        Self::LETTERS.find(letter).is_some_and(|bit| self.0 & (1 << bit) != 0)
    }
}

pub(super) struct EventLetters;

impl Kind for EventLetters {
    type Value = KeyspaceEvents;

    fn set(&self, events: &mut KeyspaceEvents, text: &str) -> Result<(), String> {
        events.0 = 0;
        for letter in text.chars() {
            events.0 |= match KeyspaceEvents::LETTERS.find(letter) {
                Some(bit) => 1 << bit,
                None if letter == 'A' => KeyspaceEvents::ALL,
                None => {
                    return Err(
                        "Invalid event class character. Use 'Ag$lshzxeKEtmdnocaSTIV'.".into()
                    );
                }
            };
        }
        Ok(())
    }

    fn show(&self, events: &KeyspaceEvents) -> String {
        let has_all = events.0 & KeyspaceEvents::ALL == KeyspaceEvents::ALL;
        let (all, from) = if has_all { ("A", KeyspaceEvents::IN_ALL) } else { ("", 0) };
        let rest = KeyspaceEvents::LETTERS[from..].chars().filter(|letter| events.has(*letter));
        all.chars().chain(rest).collect()
    }
}
