//! `evpulse events`.

use std::io::{self, Write};

use anyhow::bail;
use evpulse_engine::State;

use super::client::Client;
use super::columns::{BAD, FAINT, WARNING, printable};
use super::dirs::Dirs;
use super::output::counted;
use super::output::print_more;
use super::status::{detail_suffix, location, state_style};
use crate::schema::BackendStatus;
use crate::schema::Event;
use crate::schema::{EventBody, Shortage, ShortageCause};

/// Follow changes as they happen
///
/// It starts from a snapshot, and fails when the daemon stops. Times are in UTC.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  evpulse events
  evpulse events --json | jq -c 'select(.type == \"backend\") | [.pool, .backend.address, .backend.state]'")]
pub struct Args {
    /// Print each event as a line of JSON, heartbeats too
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn execute(self, dirs: &Dirs) -> anyhow::Result<()> {
        for event in Client::new(&dirs.run_dir).stream::<Event>("GET", "/v1/events", &())? {
            let event = event?;
            if !print_more(self.json, &event, |out| write_event(out, &event))? {
                return Ok(());
            }
        }
        bail!("the daemon has stopped")
    }
}

/// One line with styles, unless there is nothing to say.
pub fn describe(body: &EventBody) -> Option<String> {
    Some(match body {
        EventBody::Heartbeat { healthy: true } => return None,
        EventBody::Heartbeat { .. } => format!("{BAD}the probe loop is making no progress{BAD:#}"),
        EventBody::Snapshot { status } => {
            let backends = || status.pools.iter().flat_map(|pool| &pool.backends);
            let count = |state| backends().filter(|it| it.state == state).count();
            let [up, down, unknown] = [State::Up, State::Down, State::Unknown].map(count);
            let pools = counted(status.pools.len(), "pool");
            format!("snapshot: {pools}; backends: {up} up, {down} down, {unknown} unknown")
        }
        EventBody::Lagged { missed } => format!("{WARNING}too slow: missed {missed}{WARNING:#}"),
        EventBody::Config { generation } => format!("config generation {generation}"),
        EventBody::Tenant { tenant } => {
            let problem = tenant.problem.as_ref().map(|it| format!(": {it}"));
            let problem = printable(problem.unwrap_or_default());
            format!("tenant {}: source {}{problem}", tenant.name, tenant.source)
        }
        EventBody::TenantRemoved { name } => format!("tenant {name}: removed"),
        EventBody::PoolDefined { pool } => {
            let backends = counted(pool.backends.len(), "backend");
            format!("pool {}: defined with {backends}", pool.name)
        }
        EventBody::Pool {
            name,
            status,
            serving,
            shortages,
        } => match &shortages[..] {
            [] => format!("pool {name}: {status}, serving {serving}"),
            _ => format!("pool {name}{}", describe_shortages(shortages)),
        },
        EventBody::PoolRemoved { name } => format!("pool {name}: removed"),
        EventBody::Backend { pool, was, backend } => {
            let was = (*was != backend.reason).then(|| format!(" (was {}/{was})", was.state()));
            let was = was.unwrap_or_default();
            format!("pool {pool}: {}{was}", backend_summary(backend))
        }
    })
}

/// What follows a pool's name.
pub fn describe_shortages(shortages: &[Shortage]) -> String {
    let problems = Vec::from_iter(shortages.iter().map(|it| it.problem.as_str()));
    let is_down = |it: &Shortage| it.refuses && it.cause != ShortageCause::Pending;
    let state = match shortages.iter().any(is_down) {
        true => " is down",
        false => "",
    };
    printable(format!("{state}: {}", problems.join("; ")))
}

fn write_event(out: &mut dyn Write, event: &Event) -> io::Result<()> {
    let Some(text) = describe(&event.body) else {
        return Ok(());
    };
    let (millis, seconds) = (event.time_ms % 1000, event.time_ms / 1000);
    let [hours, minutes, seconds] = [seconds / 3600 % 24, seconds / 60 % 60, seconds % 60];
    writeln!(
        out,
        "{FAINT}{hours:02}:{minutes:02}:{seconds:02}.{millis:03}{FAINT:#} {text}"
    )
}

fn backend_summary(backend: &BackendStatus) -> String {
    let (address, state, reason) = (backend.address, backend.state, backend.reason);
    let style = state_style(state);
    let place = location(backend).map(|place| format!(" at {place}"));
    let route = backend
        .route
        .as_ref()
        .map(|it| format!(" by {}", it.prefix));
    let place = String::from_iter(place.into_iter().chain(route));
    let selection = match (backend.drained, backend.selected) {
        (true, _) => "drained",
        (_, true) if backend.backup => "selected as a backup",
        (_, true) => "selected",
        _ if backend.is_idle_backup() => "an idle backup",
        _ => "not selected",
    };
    let detail = detail_suffix(backend.failed_check, backend.detail.as_deref());
    format!("{address}{place} is {style}{state}/{reason}{style:#}{detail}, {selection}")
}
