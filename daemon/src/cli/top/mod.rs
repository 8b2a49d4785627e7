//! `evpulse top`. Threads of `feed` bring keys and body, `tables` makes rows of the status, and
//! `screen` keeps and draws them.

mod feed;
mod screen;
mod tables;
#[cfg(test)]
mod tests;

use std::io::{self, IsTerminal};
use std::ops::ControlFlow;
use std::sync::mpsc::Receiver;
use std::time::SystemTime;

use anyhow::{Context, ensure};
use ratatui::DefaultTerminal;

use self::feed::Input;
use self::screen::Screen;
use crate::cli::dirs::Dirs;

/// Watch frontends, pools, VTEPs, round trips and events, with problems first
///
/// Tab moves between the tables, and the arrows, PgUp, PgDn, Home and End scroll. / filters all
/// tables by words, Esc clears the filter, and q quits. It waits for a daemon that is not running.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  evpulse top
  evpulse top web down")]
pub struct Args {
    /// Show only the rows that have all these words
    filter: Vec<String>,
}

impl Args {
    pub fn execute(self, dirs: &Dirs) -> anyhow::Result<()> {
        ensure!(
            io::stdin().is_terminal() && io::stdout().is_terminal(),
            "top needs a terminal; scripts can use `evpulse status --json` or `evpulse events`"
        );
        let inputs = feed::start(&dirs.run_dir)?;
        let screen = Screen::new(self.filter.join(" "));
        // This also has a panic restore the terminal.
        let outcome = ratatui::try_init().and_then(|terminal| show(terminal, screen, &inputs));
        let restored = ratatui::try_restore();
        outcome.and(restored).context("cannot use the terminal")
    }
}

fn show(
    mut terminal: DefaultTerminal,
    mut screen: Screen,
    inputs: &Receiver<Input>,
) -> io::Result<()> {
    loop {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        terminal.draw(|frame| screen.draw(frame, now.as_millis() as u64))?;
        // A flood of events is drawn once for each batch.
        let batch = inputs.try_iter().take(feed::BACKLOG);
        for input in std::iter::once(inputs.recv().unwrap_or(Input::Quit)).chain(batch) {
            if let ControlFlow::Break(()) = screen.take(input) {
                return Ok(());
            }
        }
    }
}
