//! `evpulse drain --host` and `undrain --host`.

use std::thread;
use std::time::{Duration, Instant};

use serde_json::json;

use super::{Waited, seconds};
use crate::cli::client::Client;
use crate::cli::output::{Reported, print, print_json, warn};
use crate::schema::{HostOutcome, Status, VipSummary};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Another host's route shows only once this host's own has gone, and BGP has caught up.
const SUCCESSOR_WAIT: Duration = Duration::from_secs(3);

fn print_action(outcome: &HostOutcome) -> anyhow::Result<()> {
    print(|out| writeln!(out, "host {}: {}", outcome.host, outcome.action))
}

pub fn undrain(client: &Client, json: bool) -> anyhow::Result<()> {
    let outcome = client.call("POST", "/v1/host/undrain", &(), &[])?;
    match json {
        true => print_json(&outcome),
        false => print_action(&outcome),
    }
}

pub fn drain(client: &Client, limit: Duration, json: bool) -> anyhow::Result<()> {
    let outcome: HostOutcome = client.call("POST", "/v1/host/drain", &(), &[])?;
    if !json {
        print_action(&outcome)?;
    }
    let status = await_hand_over(client, limit)?;
    let (mut lines, mut warnings, mut kept) = (Vec::new(), Vec::new(), Vec::new());
    for vip in &status.vips {
        let title = vip.title();
        match successors(vip, &status.host) {
            _ if vip.is_announced_here() => kept.push(match &vip.cause {
                Some(cause) => format!("{title} ({cause})"),
                None => title,
            }),
            Some(successors) => lines.push(format!("{title} is announced by {successors}")),
            None => warnings.push(format!(
                "{title} is announced by no other host, so clients cannot reach it; \
                 `evpulse undrain --host` takes it back"
            )),
        }
    }
    let error = match (status.host_drained, kept.is_empty()) {
        (false, _) => Some("this host has been undrained during the wait".to_owned()),
        (true, false) => Some(format!(
            "after {}, this host still announces {}; the drain stays",
            seconds(limit),
            kept.join(", ")
        )),
        (true, true) => None,
    };
    if json {
        print_json(&Waited {
            outcome: &outcome,
            seen: json!({ "vips": status.vips, "warnings": warnings }),
            error: error.as_deref(),
        })?;
    } else {
        lines.extend((status.vips.is_empty()).then(|| "it has no announced frontend".to_owned()));
        print(|out| lines.iter().try_for_each(|line| writeln!(out, "{line}")))?;
        warnings.iter().for_each(|it| warn(it));
    }
    error.map_or(Ok(()), |error| Err(Reported(error).into()))
}

/// The status in which this host announces nothing, or else the last.
fn await_hand_over(client: &Client, limit: Duration) -> anyhow::Result<Status> {
    let began = Instant::now();
    let mut announced_at = began;
    loop {
        let status: Status = client.get("/v1/status", &json!({ "limit": 1 }))?;
        let vips = || status.vips.iter();
        let is_announcing = vips().any(VipSummary::is_announced_here);
        if is_announcing {
            announced_at = Instant::now();
        }
        let is_settled = vips().all(|it| successors(it, &status.host).is_some())
            || announced_at.elapsed() >= SUCCESSOR_WAIT;
        if (is_settled && !is_announcing) || !status.host_drained || began.elapsed() >= limit {
            return Ok(status);
        }
        thread::sleep(POLL_INTERVAL);
    }
}

/// The other hosts that announce it, by name if the fleet tells it.
fn successors(vip: &VipSummary, this_host: &str) -> Option<String> {
    let hosts = vip.announcers.iter().filter(|it| *it != this_host);
    let hosts: Vec<_> = hosts.cloned().collect();
    let vteps = vip.other_vteps.iter().map(|it| format!("VTEP {it}"));
    let names = if hosts.is_empty() {
        vteps.collect()
    } else {
        hosts
    };
    (!names.is_empty()).then(|| names.join(", "))
}
