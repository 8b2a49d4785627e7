//! Following a page of the manual, block by block, as its reader would.

use std::collections::VecDeque;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use evpulse_lab::{Daemon, Netns, evpulse_binary};

/// The code blocks of a page that have not been taken yet. Those with no language are pictures.
pub struct Guide(VecDeque<(String, String)>);

impl Guide {
    /// Reads `docs/PAGE`. `places` pairs each path that it names with the lab's own.
    pub fn read(page: &str, places: &[(&str, &Path)]) -> Result<Self> {
        let text = fs::read_to_string(repository("docs").join(page))?;
        let blocks = text.split("```").skip(1).step_by(2);
        let blocks = blocks.filter_map(|block| block.split_once('\n'));
        let blocks = blocks.filter(|(language, _)| !language.is_empty());
        let blocks = blocks.map(|(language, code)| Ok((language.into(), relocate(code, places)?)));
        blocks.collect::<Result<_>>().map(Self)
    }

    /// The next block, which must be in `language`.
    pub fn take(&mut self, language: &str) -> Result<String> {
        let (found, code) = self.0.pop_front().context("the guide has ended")?;
        ensure!(found == language, "the next block is {found}:\n{code}");
        Ok(code)
    }

    /// Cuts the page before its next block in `language`, and returns the rest for another test.
    pub fn split_off(&mut self, language: &str) -> Result<Self> {
        let place = self.0.iter().position(|(found, _)| found == language);
        let place = place.with_context(|| format!("the guide has no block in {language}"))?;
        Ok(Self(self.0.split_off(place)))
    }

    /// Runs the next block in a shell whose `evpulse` talks to `daemon`, and returns its output.
    pub fn run(&mut self, netns: &Netns, daemon: &Daemon) -> Result<String> {
        Self::run_script(&self.take("sh")?, netns, daemon)
    }

    /// As [`run`](Self::run), for a block that was taken earlier.
    pub fn run_script(script: &str, netns: &Netns, daemon: &Daemon) -> Result<String> {
        let binary = evpulse_binary()?;
        let folder = binary.parent().context("evpulse is in no folder")?;
        let mut shell = netns.command("bash");
        shell.args(["-e", "-o", "pipefail", "-c", script]);
        let path = format!("{}:{}", folder.display(), std::env::var("PATH")?);
        shell.env("PATH", path);
        shell.env("EVPULSE_RUN_DIR", daemon.run_dir());
        shell.env("EVPULSE_STATE_DIR", daemon.state_dir());
        let output = shell.output()?;
        let said = String::from_utf8([output.stdout, output.stderr].concat())?;
        ensure!(output.status.success(), "{script}failed:\n{said}");
        Ok(said)
    }

    /// Fails if the page has a block that was not taken.
    pub fn finish(self) -> Result<()> {
        ensure!(self.0.is_empty(), "no test follows {:#?}", self.0);
        Ok(())
    }
}

/// A file or folder of this repository.
pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// Replaces `places` in `text`. Any other path of the machine's is an error, so that it is not used.
pub fn relocate(text: &str, places: &[(&str, &Path)]) -> Result<String> {
    let (mut moved, mut rest) = (String::new(), text);
    let roots = ["/etc/", "/run/", "/usr/", "/var/"];
    while let Some(at) = roots.iter().filter_map(|root| rest.find(root)).min() {
        let (before, path) = rest.split_at(at);
        let place = places.iter().find(|(from, _)| path.starts_with(from));
        let (from, to) = place.with_context(|| format!("the lab has no place for {path}"))?;
        moved += &format!("{before}{}", to.display());
        rest = &path[from.len()..];
    }
    Ok(moved + rest)
}
