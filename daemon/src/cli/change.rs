//! `evpulse reload`, `apply` and `delete`, and how the outcome of a write is printed.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde_json::json;

use super::client::{self, Client};
use super::columns::printable;
use super::dirs::Dirs;
use super::output::{print, print_json, warn};
use crate::api::MAX_BODY_BYTES;
use crate::failure::Failure;
use crate::schema::{Action, Change, Outcome, Reach};
use evpulse_config::Kind;

#[derive(Debug, clap::Args)]
struct OutcomeOutput {
    /// Print the outcome, or the refusal, as JSON
    #[arg(long)]
    json: bool,
}

impl OutcomeOutput {
    fn of(&self, outcome: anyhow::Result<Outcome>) -> anyhow::Result<()> {
        self.of_either(outcome, false)
    }

    fn of_either(&self, outcome: anyhow::Result<Outcome>, fleet: bool) -> anyhow::Result<()> {
        let outcome = outcome?;
        match self.json {
            true => print_json(&outcome),
            false => print_outcome(&outcome, fleet),
        }
    }
}

/// With `fleet`, it is that of a write to etcd.
pub fn print_outcome(outcome: &Outcome, fleet: bool) -> anyhow::Result<()> {
    print(|out| {
        for it in &outcome.changes {
            let backend = it.backend.map(|backend| format!("{backend} in "));
            let generation = it.generation.map(|it| format!(" (generation {it})"));
            let [backend, generation] = [backend, generation].map(Option::unwrap_or_default);
            let (kind, name, action) = (it.kind, &it.name, action_words(it));
            writeln!(out, "{backend}{kind} {name}: {action}{generation}")?;
        }
        if let Some(reach) = &outcome.reach {
            writeln!(out, "{}", printable(reach_words(reach)))?;
        }
        for output in &outcome.pending {
            writeln!(
                out,
                "{output} does not have the change yet; see `evpulse status`"
            )?;
        }
        match fleet {
            true => writeln!(out, "etcd is at revision {}", outcome.generation),
            false => writeln!(out, "the daemon runs config {}", outcome.generation),
        }
    })?;
    outcome.warnings.iter().for_each(|it| warn(it));
    Ok(())
}

fn action_words(change: &Change) -> String {
    let fleet = change.held_by_fleet.then_some("the fleet");
    let hosts = change.held_by.iter().map(String::as_str);
    let holders = printable(Vec::from_iter(fleet.into_iter().chain(hosts)).join(", "));
    match change.action {
        action if holders.is_empty() => action.to_string(),
        Action::Unchanged => format!("still drained by {holders}"),
        action => format!("{action}, but still drained by {holders}"),
    }
}

fn reach_words(reach: &Reach) -> String {
    let parts = [
        ("this host's ", &reach.local_outputs),
        ("the fleet's ", &reach.shared_outputs),
        ("the local outputs of ", &reach.hosts),
    ];
    let parts = parts.iter().filter(|it| !it.1.is_empty());
    let parts: Vec<_> = parts
        .map(|(whose, it)| format!("{whose}{}", it.join(", ")))
        .collect();
    match parts.is_empty() {
        true => "it reaches no output of any live host".to_owned(),
        false => format!("it reaches {}", parts.join("; ")),
    }
}

/// Have the daemon read its config file again, and report the outcome
///
/// A file that is refused changes nothing. SIGHUP does the same, and reports only to the log.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  evpulse reload
  evpulse reload --json | jq '.problems // .changes'")]
pub struct Reload {
    #[command(flatten)]
    report: OutcomeOutput,
}

impl Reload {
    pub fn execute(self, dirs: &Dirs) -> anyhow::Result<()> {
        let client = Client::new(&dirs.run_dir);
        self.report.of(client.call("POST", "/v1/reload", &(), &[]))
    }
}

/// Add or replace tenants and pools, all of them or none
///
/// The daemon stores them apart from its config file, and keeps them across restarts.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  evpulse apply pools.toml
  evpulse apply --fleet pools.toml
  echo '{\"pool\": {\"name\": \"db\", \"tenant\": \"blue\", \"backends\": [\"198.18.0.21:5432\"]}}' | evpulse apply -")]
pub struct Apply {
    /// TOML or JSON with [[tenant]] and [[pool]] as in a config; - for standard input
    file: PathBuf,
    /// Store the pools in etcd, for the whole fleet
    #[arg(long)]
    fleet: bool,
    #[command(flatten)]
    report: OutcomeOutput,
}

impl Apply {
    pub fn execute(self, dirs: &Dirs) -> anyhow::Result<()> {
        let piped = self.file.as_os_str() == "-";
        let name = match piped {
            true => "standard input".to_owned(),
            false => self.file.display().to_string(),
        };
        let read = || {
            let input: Box<dyn Read> = match piped {
                true => Box::new(io::stdin()),
                false => Box::new(File::open(&self.file)?),
            };
            let mut body = Vec::new();
            input
                .take(MAX_BODY_BYTES as u64 + 1)
                .read_to_end(&mut body)?;
            io::Result::Ok(body)
        };
        let body = read().with_context(|| format!("cannot read {name}"))?;
        ensure!(body.len() <= MAX_BODY_BYTES, crate::api::body_too_large());
        let client = Client::new(&dirs.run_dir);
        let path = format!("{}/apply", root(self.fleet));
        let outcome = client.call("POST", &path, &json!({ "file": name }), &body);
        self.report.of_either(outcome, self.fleet)
    }
}

/// Remove a tenant or a pool that was put through the API
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  evpulse delete pool db
  evpulse delete pool db --fleet
  evpulse delete tenant green --generation 7")]
pub struct Delete {
    #[arg(ignore_case = true, value_parser = kind_parser())]
    kind: Kind,
    #[arg(value_parser = parse_name)]
    name: String,
    /// Only if it still has this generation
    #[arg(long, value_name = "N")]
    generation: Option<u64>,
    /// Remove a pool from the whole fleet
    #[arg(long)]
    fleet: bool,
    #[command(flatten)]
    report: OutcomeOutput,
}

pub fn root(fleet: bool) -> &'static str {
    if fleet { "/v1/fleet" } else { "/v1" }
}

fn kind_parser() -> impl TypedValueParser<Value = Kind> {
    PossibleValuesParser::new(["tenant", "pool"]).map(|word| {
        match word.eq_ignore_ascii_case("pool") {
            true => Kind::Pool,
            false => Kind::Tenant,
        }
    })
}

fn parse_name(text: &str) -> anyhow::Result<String> {
    ensure!(!text.trim().is_empty(), "a name cannot be empty");
    Ok(text.trim().to_owned())
}

impl Delete {
    pub fn execute(self, dirs: &Dirs) -> anyhow::Result<()> {
        if self.fleet && self.kind == Kind::Tenant {
            let message = "a tenant belongs to a host, not to the fleet; leave out --fleet";
            return Err(Failure::malformed(message).into());
        }
        let (root, name) = (root(self.fleet), client::segment(&self.name));
        let path = format!("{root}/{}s/{name}", self.kind);
        let query = json!({ "generation": self.generation });
        let client = Client::new(&dirs.run_dir);
        let outcome = client.call("DELETE", &path, &query, &[]);
        self.report.of_either(outcome, self.fleet)
    }
}
