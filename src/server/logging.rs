//! The binary's log: standard output or `logfile`, and syslog.

use std::{
    fs::File,
    io::{self, Write},
    os::unix::net::UnixDatagram,
    path::{Path, PathBuf},
    process,
    sync::OnceLock,
};

use tracing::{Level, Metadata, level_filters::LevelFilter};
use tracing_subscriber::{
    Registry, filter::Targets, fmt, layer::SubscriberExt, reload, util::SubscriberInitExt,
};

use crate::{
    base::Error,
    config::{Config, LogLevel, SyslogFacility},
};

static FILTER: OnceLock<reload::Handle<Targets, Registry>> = OnceLock::new();

pub(super) fn start(config: &Config) -> Result<(), Error> {
    if let Some(file) = &config.logfile {
        open(file).map_err(|cause| Error::io(format!("logfile {}", file.display()), cause))?;
    }
    let sink = Sink {
        file: config.logfile.clone(),
        syslog: config
            .syslog_enabled
            .then(|| (config.syslog_facility, config.syslog_ident.clone())),
    };
    let (filter, handle) = reload::Layer::new(targets(config.loglevel));
    FILTER.get_or_init(|| handle);
    Registry::default()
        .with(filter)
        .with(fmt::layer().with_ansi(false).with_target(false).with_writer(sink))
        .init();
    Ok(())
}

/// Does nothing in a program that keeps its own log.
pub(super) fn set_level(level: LogLevel) {
    if let Some(filter) = FILTER.get() {
        filter.reload(targets(level)).ok();
    }
}

fn targets(level: LogLevel) -> Targets {
    let ours = match level {
        LogLevel::Debug => LevelFilter::TRACE,
        LogLevel::Verbose => LevelFilter::DEBUG,
        LogLevel::Notice => LevelFilter::INFO,
        LogLevel::Warning => LevelFilter::WARN,
        LogLevel::Nothing => LevelFilter::OFF,
    };
    // The drivers' own debug output would show queries and their parameters.
    Targets::new().with_target("seawall", ours).with_default(ours.min(LevelFilter::WARN))
}

fn open(file: &Path) -> io::Result<File> {
    File::options().create(true).append(true).open(file)
}

struct Sink {
    file: Option<PathBuf>,
    syslog: Option<(SyslogFacility, String)>,
}

struct Line<'a>(&'a Sink, Level);

impl<'a> fmt::MakeWriter<'a> for Sink {
    type Writer = Line<'a>;

    fn make_writer(&'a self) -> Line<'a> {
        Line(self, Level::INFO)
    }

    fn make_writer_for(&'a self, event: &Metadata<'_>) -> Line<'a> {
        Line(self, *event.level())
    }
}

impl Write for Line<'_> {
    /// Receives one whole event.
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        // Text from a client must not be able to forge a line.
        let line =
            String::from_utf8_lossy(event.trim_ascii_end()).replace(['\r', '\n'], " ") + "\n";
        if let Some((facility, ident)) = &self.0.syslog {
            syslog(*facility, ident, self.1, &line).ok();
        }
        match &self.0.file {
            // Opened for each line, as by Redis, so that log rotation needs no signal.
            Some(file) => open(file)?.write_all(line.as_bytes())?,
            None => io::stdout().write_all(line.as_bytes())?,
        }
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn syslog(facility: SyslogFacility, ident: &str, level: Level, line: &str) -> io::Result<usize> {
    let facility = match facility {
        SyslogFacility::User => 1,
        local => 16 + (local as u8 - SyslogFacility::Local0 as u8),
    };
    let severity = match level {
        Level::ERROR => 3,
        Level::WARN => 4,
        Level::INFO => 5,
        _ => 7,
    };
    let message = format!("<{}>{ident}[{}]: {line}", facility * 8 + severity, process::id());
    let socket = UnixDatagram::unbound()?;
    socket.set_nonblocking(true)?;
    socket.send_to(message.as_bytes(), "/dev/log")
}
