//! `evpulse drain` and `undrain`.

mod connections;
mod host;

use std::time::Duration;

use evpulse_config::{BackendPattern, parse_duration};

use super::change::{print_outcome, root};
use super::client::Client;
use super::dirs::Dirs;
use super::output::print_json;
use crate::failure::Failure;
use crate::schema::{Outcome, Selector};

const DEFAULT_CONNECTION_WAIT: Duration = Duration::from_secs(300);
const DEFAULT_HAND_OVER_WAIT: Duration = Duration::from_secs(30);

#[derive(Debug, clap::Args)]
struct Target {
    /// ADDRESS:PORT, or ADDRESS for all its ports
    backend: Option<BackendPattern>,
    /// Only in this pool
    #[arg(long)]
    pool: Option<String>,
    /// Only in this tenant
    #[arg(long)]
    tenant: Option<String>,
    /// On every host of the fleet
    #[arg(long)]
    fleet: bool,
    /// This host's announced frontends, in place of a backend
    #[arg(long, conflicts_with_all = ["backend", "pool", "tenant", "fleet"])]
    host: bool,
    /// Print the outcome, or the refusal, as JSON
    #[arg(long)]
    json: bool,
}

impl Target {
    fn selector(&self) -> Result<Selector, Failure> {
        let missing = || Failure::malformed("give a backend's ADDRESS[:PORT], or --host");
        Ok(Selector {
            backend: self.backend.ok_or_else(missing)?,
            pool: self.pool.clone(),
            tenant: self.tenant.clone(),
        })
    }

    fn call(&self, client: &Client, verb: &str) -> anyhow::Result<Outcome> {
        let path = format!("{}/{verb}", root(self.fleet));
        client.call("POST", &path, &self.selector()?, &[])
    }

    fn print(&self, outcome: &Outcome) -> anyhow::Result<()> {
        match self.json {
            true => print_json(outcome),
            false => print_outcome(outcome, self.fleet),
        }
    }
}

/// The word after `--wait`, which is the backend in `drain --wait ADDRESS`.
#[derive(Clone, Copy, Debug)]
enum AfterWait {
    Limit(Duration),
    Backend(BackendPattern),
}

fn parse_after_wait(text: &str) -> Result<AfterWait, String> {
    (parse_duration(text).map(AfterWait::Limit))
        .or_else(|error| text.parse().map(AfterWait::Backend).map_err(|_| error))
}

/// Take a backend out of the selection, or hand this host's announced frontends over
///
/// A drained backend's checks and its connections go on. A drain lasts across restarts.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  evpulse drain 198.18.0.11:80 --pool web
  evpulse drain 198.18.0.11 --wait 10m   # every port, in every pool
  evpulse drain 198.18.0.11 --fleet --wait
  evpulse drain --host && systemctl reboot")]
pub struct Drain {
    #[command(flatten)]
    target: Target,
    /// Return when its connections have gone, or exit with 1 after DURATION [default: 5m; with
    /// --host, which always waits for the hand-over, 30s]
    #[arg(long, value_name = "DURATION", num_args = 0..=1, value_parser = parse_after_wait)]
    wait: Option<Option<AfterWait>>,
}

impl Drain {
    pub fn execute(self, dirs: &Dirs) -> anyhow::Result<()> {
        let (client, mut target) = (Client::new(&dirs.run_dir), self.target);
        let limit = match self.wait.flatten() {
            Some(AfterWait::Limit(limit)) => Some(limit),
            Some(AfterWait::Backend(backend)) => {
                if target.host || target.backend.replace(backend).is_some() {
                    let message = format!("--wait takes a duration such as 30s, not {backend}");
                    return Err(Failure::malformed(message).into());
                }
                None
            }
            None => None,
        };
        if target.host {
            return host::drain(
                &client,
                limit.unwrap_or(DEFAULT_HAND_OVER_WAIT),
                target.json,
            );
        }
        let outcome = target.call(&client, "drain")?;
        if self.wait.is_none() {
            return target.print(&outcome);
        }
        let limit = limit.unwrap_or(DEFAULT_CONNECTION_WAIT);
        connections::wait(&client, &target, &outcome, limit)
    }
}

/// Let a drained backend be selected again, or this host announce frontends again
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  evpulse undrain 198.18.0.11
  evpulse undrain 198.18.0.11:80 --pool web --fleet
  evpulse undrain --host")]
pub struct Undrain {
    #[command(flatten)]
    target: Target,
}

impl Undrain {
    pub fn execute(self, dirs: &Dirs) -> anyhow::Result<()> {
        let (client, target) = (Client::new(&dirs.run_dir), self.target);
        match target.host {
            true => host::undrain(&client, target.json),
            false => target.print(&target.call(&client, "undrain")?),
        }
    }
}

/// What `--json` prints after a wait: the API's answer, what was last seen, and why the wait failed.
#[derive(serde::Serialize)]
struct Waited<'a, O, T> {
    #[serde(flatten)]
    outcome: &'a O,
    #[serde(flatten)]
    seen: T,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'a str>,
}

fn seconds(limit: Duration) -> String {
    format!("{}s", limit.as_secs_f64())
}
