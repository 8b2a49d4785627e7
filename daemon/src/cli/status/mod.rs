//! `evpulse status`.

use std::collections::BTreeSet;
use std::io::{self, Write};

use anstyle::Style;
use evpulse_engine::{PoolStatus, Reason, ResetBy, SendMode, State};

use super::client::Client;
use super::columns::{BAD, Cell, Columns, FAINT, GOOD, PLAIN, STRONG, WARNING, cell, printable};
use super::dirs::Dirs;
use super::frontends::{self, HOST_DRAINED, Tone};
use super::output::print;
use super::output::print_json;
use crate::schema::PoolReport;
use crate::schema::Serving;
use crate::schema::Status;
use crate::schema::StatusQuery;
use crate::schema::TenantStatus;
use crate::schema::{BackendStatus, CheckNumber, round_trip};
use evpulse_engine::SourceState;

/// Show who announces each frontend, and each backend's state, path and connections
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  evpulse status
  evpulse status web
  evpulse status --tenant blue --state down
  evpulse status --json | jq -r '.pools[].backends[] | select(.state != \"up\") | .address'")]
pub struct Args {
    /// Show only this pool
    pool: Option<String>,
    /// Show only this tenant
    #[arg(long)]
    tenant: Option<String>,
    /// Show only the backends that are up, down or unknown
    #[arg(long, value_parser = parse_state)]
    state: Option<State>,
    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,
}

fn parse_state(text: &str) -> serde_json::Result<State> {
    serde_json::from_value(text.trim().to_lowercase().into())
}

impl Args {
    pub fn execute(self, dirs: &Dirs) -> anyhow::Result<()> {
        let query = StatusQuery {
            pool: self.pool.clone(),
            tenant: self.tenant,
            state: self.state,
            ..StatusQuery::default()
        };
        let mut status: Status = Client::new(&dirs.run_dir).get("/v1/status", &query)?;
        if self.json {
            return print_json(&status);
        }
        if let (Some(_), [pool]) = (&self.pool, status.pools.as_slice()) {
            status.tenants.retain(|tenant| tenant.name == pool.tenant);
        }
        print(|out| write_status(out, &status, self.state.is_none()))
    }
}

/// Unless `whole`, pools lack some of their backends.
fn write_status(out: &mut dyn Write, status: &Status, whole: bool) -> io::Result<()> {
    if status.host_drained {
        writeln!(out, "{WARNING}drained{WARNING:#}: {HOST_DRAINED}\n")?;
    }
    if status.tenants.is_empty() {
        writeln!(out, "No tenant is configured.")?;
    } else {
        let title = |title, applies: fn(&TenantStatus) -> bool| {
            if status.tenants.iter().any(applies) {
                title
            } else {
                ""
            }
        };
        let resets = BTreeSet::from_iter(status.nics.iter().filter_map(|nic| nic.reset));
        let resets = Vec::from_iter(resets.into_iter().map(ResetBy::word)).join(",");
        let titles = [
            "TENANT",
            "VNI",
            title("L3VNI", |it| it.l3vni.is_some()),
            title("VRF", |it| it.l3vni.is_some()),
            "SOURCE",
            title("SNAT", |it| !it.snat.is_empty()),
            "SEND",
            "RECEIVE",
            if resets.is_empty() { "" } else { "RST" },
            title("PROBLEM", |it| it.problem.is_some()),
        ];
        let rows = status.tenants.iter().map(|it| tenant_row(it, &resets));
        Columns::fit(titles, rows.clone()).write(out, "", rows)?;
    }
    write_frontends(out, status)?;

    let backends = status.pools.iter().flat_map(|pool| &pool.backends);
    let connections = match backends.clone().any(|it| it.connections.is_some()) {
        true => "CONNS",
        false => "",
    };
    let [fleet, votes] = match backends.clone().any(|it| it.fleet.is_some()) {
        true => ["FLEET", "VOTES"],
        false => ["", ""],
    };
    let loss = match backends.clone().any(|it| it.loss.is_some()) {
        true => "LOSS",
        false => "",
    };
    let certificate = match backends.clone().any(|it| it.certificate.is_some()) {
        true => "CERTIFICATE",
        false => "",
    };
    let route = match backends.clone().any(|it| it.route.is_some()) {
        true => "ROUTE",
        false => "",
    };
    let titles = [
        "BACKEND",
        "STATE",
        "REASON",
        "SELECTED",
        "MAC",
        route,
        "VTEP",
        "RTT",
        "AGE",
        loss,
        certificate,
        fleet,
        votes,
        connections,
    ];
    let columns = Columns::fit(titles, backends.map(backend_row));
    for pool in &status.pools {
        write_heading(out, pool, whole)?;
        for shortage in &pool.shortages {
            let style = if shortage.refuses { BAD } else { WARNING };
            let problem = printable(shortage.problem.clone());
            writeln!(out, "  {style}{problem}{style:#}")?;
        }
        if !pool.backends.is_empty() {
            columns.write(out, "  ", pool.backends.iter().map(backend_row))?;
        }
    }

    let nics = status.nics.iter();
    let nics = nics.filter_map(|it| Some(format!("NIC {}: {}", it.name, it.problem.as_ref()?)));
    let outputs = status.outputs.iter();
    let outputs =
        outputs.filter_map(|it| Some(format!("output {}: {}", it.name, it.error.as_ref()?)));
    let warnings = nics.chain(outputs).chain(status.warnings.iter().cloned());
    for (index, warning) in warnings.map(printable).enumerate() {
        let gap = if index == 0 { "\n" } else { "" };
        writeln!(out, "{gap}{WARNING}warning{WARNING:#}: {warning}")?;
    }
    Ok(())
}

fn write_frontends(out: &mut dyn Write, status: &Status) -> io::Result<()> {
    let frontends = frontends::list(status);
    if frontends.is_empty() {
        return Ok(());
    }
    let style = |tone| match tone {
        Tone::Bad => BAD,
        Tone::Warning => WARNING,
        Tone::Good => GOOD,
        Tone::Plain => PLAIN,
        Tone::Faint => FAINT,
    };
    let rows = frontends.iter();
    let rows = rows.map(|it| it.cells().map(|(text, tone)| cell(text, style(tone))));
    writeln!(out)?;
    Columns::fit(frontends::TITLES, rows.clone()).write(out, "", rows)?;
    for missing in frontends::missing(status).map(printable) {
        writeln!(out, "{BAD}missing{BAD:#}: {missing}")?;
    }
    Ok(())
}

/// `resets` names what sends the RSTs on the uplinks, which all tenants share.
fn tenant_row(tenant: &TenantStatus, resets: &str) -> [Cell; 10] {
    let style = match tenant.source {
        SourceState::Advertised => GOOD,
        SourceState::Waiting => WARNING,
        SourceState::Conflict => BAD,
        SourceState::NotOwner | SourceState::Idle => FAINT,
    };
    let send = match tenant.send {
        SendMode::Port => "port",
        SendMode::Direct => "direct",
    };
    let main_table = tenant.table.map_or("", |_| "default");
    let snat = Vec::from_iter(tenant.snat.iter().map(ToString::to_string));
    [
        cell(&tenant.name, STRONG),
        match tenant.l3vni == Some(tenant.vni) {
            true => cell("-", FAINT),
            false => cell(tenant.vni, PLAIN),
        },
        cell(
            tenant.l3vni.map(|it| it.to_string()).unwrap_or_default(),
            PLAIN,
        ),
        cell(tenant.vrf.as_deref().unwrap_or(main_table), PLAIN),
        cell(tenant.source, style),
        cell(snat.join(","), PLAIN),
        cell(send, PLAIN),
        cell(tenant.receive, PLAIN),
        cell(resets, PLAIN),
        cell(tenant.problem.as_deref().unwrap_or_default(), PLAIN),
    ]
}

fn write_heading(out: &mut dyn Write, pool: &PoolReport, whole: bool) -> io::Result<()> {
    let PoolReport {
        name,
        tenant,
        status,
        backends,
        ..
    } = pool;
    let style = match status {
        PoolStatus::Online => GOOD,
        PoolStatus::Degraded | PoolStatus::Unknown => WARNING,
        PoolStatus::Error => BAD,
    };
    let selected = backends.iter().filter(|backend| backend.selected).count();
    let count = match whole {
        true => format!(", {selected} of {} selected", backends.len()),
        false => String::new(),
    };
    let policy = policy(pool);
    writeln!(
        out,
        "\npool {STRONG}{name}{STRONG:#} in {tenant}: {style}{status}{style:#}{count}{policy}"
    )
}

/// Each family is selected apart, so the policy may hold for one while the other is served.
fn policy(pool: &PoolReport) -> String {
    let policy = match pool.serving {
        Serving::Healthy => return String::new(),
        Serving::Reject => "rejecting new connections",
        Serving::All => "falling back to all backends",
        Serving::Last => "falling back to the last selection",
    };
    match pool.backends.iter().find(|backend| backend.selected) {
        Some(served) if served.address.is_ipv4() => format!(", {policy} for IPv6"),
        Some(_) => format!(", {policy} for IPv4"),
        None => format!(", {policy}"),
    }
}

fn backend_row(backend: &BackendStatus) -> [Cell; 14] {
    let votes = backend.fleet.iter().flat_map(|fleet| &fleet.votes);
    let votes: Vec<_> = votes.map(|(host, vote)| format!("{host}={vote}")).collect();
    let certificate = backend.certificate.map(|it| it.to_string());
    let optional = |text: Option<String>| text.map_or(cell("-", FAINT), |text| cell(text, PLAIN));
    [
        cell(backend.address, PLAIN),
        cell(backend.state, state_style(backend.state)),
        cell(full_reason(backend), PLAIN),
        cell(
            selection(backend),
            if backend.drained { WARNING } else { PLAIN },
        ),
        optional(backend.mac.map(String::from)),
        cell(backend.route.as_ref().map_or("", |it| &it.prefix), PLAIN),
        optional(location(backend)),
        optional(backend.rtt_us.map(round_trip)),
        optional(backend.age_ms.map(age)),
        cell(backend.loss.map(percent).unwrap_or_default(), PLAIN),
        cell(certificate.unwrap_or_default(), PLAIN),
        match &backend.fleet {
            Some(it) if it.state == State::Unknown => cell(it.reason, WARNING),
            Some(it) => cell(it.state, state_style(it.state)),
            None => cell("", PLAIN),
        },
        cell(votes.join(","), PLAIN),
        cell(
            backend
                .connections
                .map(|it| it.to_string())
                .unwrap_or_default(),
            PLAIN,
        ),
    ]
}

/// What the column `SELECTED` says.
pub fn selection(backend: &BackendStatus) -> &'static str {
    match (backend.backup, backend.selected) {
        (false, _) if backend.drained => "drained",
        (true, _) if backend.drained => "drained (backup)",
        (false, true) => "yes",
        (false, false) => "no",
        (true, true) => "yes (backup)",
        (true, false) if backend.is_idle_backup() => "idle (backup)",
        (true, false) => "no (backup)",
    }
}

/// What follows a reason that has a detail, or that is one check's of a list.
pub fn detail_suffix(check: Option<CheckNumber>, detail: Option<&str>) -> String {
    printable(match (check, detail) {
        (Some(check), Some(detail)) => format!(" ({check}: {detail})"),
        (Some(check), None) => format!(" ({check})"),
        (None, Some(detail)) => format!(" ({detail})"),
        (None, None) => String::new(),
    })
}

/// The reason, with all that is known about it.
pub fn full_reason(backend: &BackendStatus) -> String {
    let detail = detail_suffix(backend.failed_check, backend.detail.as_deref());
    format!("{}{detail}", backend.reason)
}

pub fn state_style(state: State) -> Style {
    match state {
        State::Up => GOOD,
        State::Down => BAD,
        State::Unknown => WARNING,
    }
}

/// The VTEPs, each with what is wrong on the way through it; or `local`; or the interface that
/// this host routes to.
pub fn location(backend: &BackendStatus) -> Option<String> {
    if let Some(interface) = backend.route.as_ref().and_then(|it| it.interface.as_ref()) {
        return Some(printable(interface.clone()));
    }
    if backend.vteps.is_empty() {
        let has_path = backend.mac.is_some() && backend.reason != Reason::NoRoute;
        return has_path.then(|| "local".to_owned());
    }
    let vteps = backend.vteps.iter().map(|vtep| {
        match backend.paths.iter().find(|path| path.vtep == *vtep) {
            Some(path) if path.state != State::Up => format!("{vtep}({})", path.reason),
            _ => vtep.to_string(),
        }
    });
    Some(vteps.collect::<Vec<_>>().join(","))
}

pub fn percent(ratio: f64) -> String {
    format!("{:.0}%", 100.0 * ratio)
}

pub fn age(millis: u64) -> String {
    match millis / 1000 {
        seconds @ 0..60 => format!("{seconds}.{}s", millis % 1000 / 100),
        seconds @ 60..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds => format!("{}h{:02}m", seconds / 3600, seconds % 3600 / 60),
    }
}

#[cfg(test)]
mod tests;
