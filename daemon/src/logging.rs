//! The daemon's log, on standard error. A thread of its own writes it, so that a reader or a disk
//! that stalls holds up no lease.

use std::io;
use std::sync::OnceLock;

use anstream::{AutoStream, ColorChoice};
use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Layer, fmt};

/// Lines beyond these are dropped while standard error takes none.
const QUEUED_LINES: usize = 8192;

static DROPPED: OnceLock<ErrorCounter> = OnceLock::new();

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Format {
    Text,
    /// One object a line
    Json,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Level {
    Error,
    #[value(alias = "warning")]
    Warn,
    Info,
    Debug,
    Trace,
}

/// A warning for the status, if lines have been lost.
pub fn loss() -> Option<String> {
    let lines = DROPPED.get()?.dropped_lines();
    (lines > 0).then(|| format!("standard error was too slow; log lines lost: {lines}"))
}

/// Dropping the result writes what is queued.
pub fn init(format: Format, level: Level) -> anyhow::Result<WorkerGuard> {
    let ours = match level {
        Level::Error => LevelFilter::ERROR,
        Level::Warn => LevelFilter::WARN,
        Level::Info => LevelFilter::INFO,
        Level::Debug => LevelFilter::DEBUG,
        Level::Trace => LevelFilter::TRACE,
    };
    // Libraries warn of things that an operator cannot act on, such as a newer kernel's attributes.
    let theirs = if level == Level::Trace {
        ours
    } else {
        LevelFilter::ERROR
    };
    let filter = Targets::new()
        .with_target("evpulse", ours)
        .with_default(theirs);
    let (writer, flush) = NonBlockingBuilder::default()
        .buffered_lines_limit(QUEUED_LINES)
        .thread_name("log")
        .finish(io::stderr());
    DROPPED.get_or_init(|| writer.error_counter());
    // A failed write would be reported with `eprintln!`, which panics when the log's pipe is closed.
    let layer = fmt::layer()
        .with_writer(writer)
        .log_internal_errors(false)
        .with_target(false);
    let layer = match format {
        Format::Text => {
            let colour = AutoStream::choice(&io::stderr()) != ColorChoice::Never;
            layer.with_ansi(colour).boxed()
        }
        Format::Json => layer.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry()
        .with(layer)
        .with(filter)
        .try_init()?;
    Ok(flush)
}
