//! Writing to standard output.

use std::io::{self, BufWriter, Write};

use serde::Serialize;

use super::columns::{WARNING, printable};
pub use crate::words::counted;

/// A failure that the command's output has shown, so that `--json` has nothing to add.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Reported(pub String);

/// Writes to standard output, where styles are kept only for a terminal that wants them. A reader
/// that has seen enough, as `head` does, is no failure.
pub fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> anyhow::Result<()> {
    write_out(write).map(drop)
}

/// As [`print`], and says whether anyone still reads.
fn write_out(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> anyhow::Result<bool> {
    let mut out = BufWriter::with_capacity(1 << 16, anstream::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(anyhow::Error::new(error).context("cannot write the output"))
        }
        written => Ok(written.is_ok()),
    }
}

/// Prints one item of a stream, as a line of `json` or by `write`, and says whether to go on.
pub fn print_more(
    json: bool,
    item: &impl Serialize,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> anyhow::Result<bool> {
    write_out(|out| match json {
        true => writeln!(out, "{}", serde_json::to_string(item)?),
        false => write(out),
    })
}

pub fn print_json(value: &impl Serialize) -> anyhow::Result<()> {
    print(|out| {
        serde_json::to_writer_pretty(&mut *out, value)?;
        writeln!(out)
    })
}

/// Writes a warning to standard error, which may be gone.
pub fn warn(text: &str) {
    let text = printable(text.to_owned());
    let _ = writeln!(anstream::stderr(), "{WARNING}warning{WARNING:#}: {text}");
}
