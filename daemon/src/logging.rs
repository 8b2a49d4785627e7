//! The daemon's log, on standard error.

use std::io;

use anstream::{AutoStream, ColorChoice};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Layer, fmt};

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

pub fn init(format: Format, level: Level) -> anyhow::Result<()> {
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
    // A failed write would be reported with `eprintln!`, which panics when the log's pipe is closed.
    let layer = fmt::layer()
        .with_writer(io::stderr)
        .log_internal_errors(false)
        .with_target(false);
    let layer = match format {
        Format::Text => {
            let colour = AutoStream::choice(&io::stderr()) != ColorChoice::Never;
            layer.with_ansi(colour).boxed()
        }
        Format::Json => layer.json().flatten_event(true).boxed(),
    };
    Ok(tracing_subscriber::registry()
        .with(layer)
        .with(filter)
        .try_init()?)
}
