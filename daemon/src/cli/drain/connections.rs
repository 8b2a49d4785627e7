//! `evpulse drain --wait`.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::json;

use super::{Target, Waited, seconds};
use crate::cli::client::Client;
use crate::cli::output::{Reported, counted, print, print_json, warn};
use crate::failure::{Cause, Failure};
use crate::schema::{BackendConnections, ConnectionReport, Outcome};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// Counts may fail for this long, as while the daemon or HAProxy restarts.
const FAILURE_TIMEOUT: Duration = Duration::from_secs(10);
/// A count must begin this long after the drain, to find a connection that began during the change.
const SETTLING_TIME: Duration = Duration::from_millis(200);

/// What one answer says.
#[derive(Debug, PartialEq, Eq)]
enum Progress {
    Gone,
    /// This is still awaited.
    Waiting(String),
    /// The count has failed, and may work later.
    Failing(String),
    Hopeless(String),
}

#[derive(Default)]
struct Wait {
    backends: BTreeSet<(String, SocketAddr)>,
    is_fleet: bool,
    /// With `is_fleet`: whether other hosts may balance the pools, and those that cannot be asked.
    has_peers: bool,
    uncounted_hosts: Vec<String>,
    in_force_since: Option<Instant>,
    /// A host that restarts is missing from the answers for a while, and keeps its connections.
    awaited_hosts: BTreeSet<String>,
    /// The other hosts that have said that they have no connection left.
    counted_hosts: BTreeSet<String>,
    last: Vec<BackendConnections>,
}

pub fn wait(
    client: &Client,
    target: &Target,
    outcome: &Outcome,
    limit: Duration,
) -> anyhow::Result<()> {
    let mut wait = Wait::new(outcome, target.fleet);
    if !target.json {
        target.print(outcome)?;
        for output in outcome.reach.iter().flat_map(|it| &it.shared_outputs) {
            warn(&format!("connections through {output} are not counted"));
        }
    }
    let (selector, began) = (target.selector()?, Instant::now());
    let (mut worked_at, mut last_said) = (began, None);
    let error = loop {
        let asked_at = Instant::now();
        let progress = match client.get("/v1/connections", &selector) {
            Ok(report) => wait.read(report, asked_at, Instant::now()),
            Err(error) => match error.downcast_ref::<Failure>().map(|it| it.cause) {
                None | Some(Cause::Unavailable) => Progress::Failing(format!("{error:#}")),
                Some(_) => Progress::Hopeless(format!("{error:#}")),
            },
        };
        let is_late = began.elapsed() >= limit;
        match progress {
            Progress::Gone => break None,
            Progress::Failing(_) if !is_late && worked_at.elapsed() < FAILURE_TIMEOUT => {}
            Progress::Failing(cause) => {
                break Some(format!(
                    "the drain stays, but nothing can count its connections: {cause}"
                ));
            }
            Progress::Hopeless(cause) => break Some(cause),
            Progress::Waiting(what) if is_late => {
                break Some(format!("after {}, {what}; the drain stays", seconds(limit)));
            }
            Progress::Waiting(what) => {
                worked_at = Instant::now();
                if !target.json && last_said.as_ref() != Some(&what) {
                    print(|out| writeln!(out, "{what}"))?;
                }
                last_said = Some(what);
            }
        }
        thread::sleep(POLL_INTERVAL.min(limit.saturating_sub(began.elapsed())));
    };
    match (target.json, &error) {
        (true, error) => print_json(&Waited {
            outcome,
            seen: json!({ "backends": wait.last }),
            error: error.as_deref(),
        })?,
        (false, None) => {
            print(|out| writeln!(out, "{}", wait.none_left()))?;
        }
        (false, Some(_)) => {}
    }
    error.map_or(Ok(()), |error| Err(Reported(error).into()))
}

impl Wait {
    fn new(outcome: &Outcome, is_fleet: bool) -> Self {
        let changes = outcome.changes.iter();
        let reach = outcome.reach.as_ref().filter(|_| is_fleet);
        Self {
            backends: (changes.filter_map(|it| Some((it.name.clone(), it.backend?)))).collect(),
            is_fleet,
            in_force_since: outcome.pending.is_empty().then(Instant::now),
            has_peers: reach.is_some_and(|it| !it.hosts.is_empty()),
            uncounted_hosts: reach.map_or(Vec::new(), |it| it.unreached_hosts.clone()),
            ..Self::default()
        }
    }

    fn read(&mut self, mut report: ConnectionReport, asked_at: Instant, now: Instant) -> Progress {
        self.last = std::mem::take(&mut report.backends);
        (self.last).retain(|it| self.backends.contains(&(it.pool.clone(), it.backend)));
        if self.last.len() < self.backends.len() || !self.last.iter().all(|it| it.drained) {
            let cause = "the backend has been undrained, or has left a pool, during the wait";
            return Progress::Hopeless(cause.to_owned());
        }
        let hosts = self.awaited_hosts();
        let here = match self.left_here(&report, asked_at, now) {
            Ok(left) => left,
            Err(progress) => return progress,
        };
        let fleet_problem = report.fleet_problem.filter(|_| self.is_fleet);
        let awaited: Vec<_> = [here, hosts, fleet_problem].into_iter().flatten().collect();
        match (&awaited[..], &self.uncounted_hosts[..]) {
            ([], []) => self.absence().map_or(Progress::Gone, Progress::Hopeless),
            ([], hosts) => Progress::Hopeless(format!(
                "nothing can count the connections on {}, whose release is too old; the other hosts \
                 have none left",
                hosts.join(", ")
            )),
            _ => Progress::Waiting(awaited.join(", and ")),
        }
    }

    fn none_left(&self) -> String {
        let others = Vec::from_iter(self.counted_hosts.iter().map(String::as_str)).join(", ");
        match (self.is_fleet, others.is_empty()) {
            (false, _) => "no connection is left on this host".to_owned(),
            (true, true) => "no connection is left on this host, the only one counted".to_owned(),
            (true, false) => format!("no connection is left on this host or on {others}"),
        }
    }

    /// Names the hosts that had left the fleet before they could be counted, if any.
    fn absence(&self) -> Option<String> {
        let absent = self.last.iter().flat_map(|it| &it.absent_hosts);
        let absent = absent.filter(|&it| self.is_fleet && !self.counted_hosts.contains(it));
        let absent = Vec::from_iter(BTreeSet::from_iter(absent.map(String::as_str))).join(", ");
        (!absent.is_empty()).then(|| {
            format!(
                "{}, but some may be on {absent}, which left the fleet lately; the drain stays",
                self.none_left()
            )
        })
    }

    /// What is left on this host, if anything.
    fn left_here(
        &mut self,
        report: &ConnectionReport,
        asked_at: Instant,
        now: Instant,
    ) -> Result<Option<String>, Progress> {
        let has_counter = report.age_ms.is_some() || report.problems.is_empty();
        let uncounted = self.last.iter().any(|it| it.connections.is_none());
        if has_counter && uncounted && !report.problems.is_empty() {
            return Err(Progress::Failing(report.problems.join("; ")));
        }
        if !report.pending.is_empty() {
            self.in_force_since = None;
            let outputs = report.pending.join(" and ");
            return Ok(Some(format!("the drain is not in force in {outputs} yet")));
        }
        let in_force_since = *self.in_force_since.get_or_insert(now);
        let is_new = |age_ms| {
            age_ms == 0
                || in_force_since + SETTLING_TIME + Duration::from_millis(age_ms) <= asked_at
        };
        let counts = self.last.iter().filter_map(|it| it.connections);
        let total = counts.reduce(|sum, count| sum + count);
        if has_counter && !report.age_ms.is_some_and(is_new) {
            let earlier = total.map_or(String::new(), |it| format!(" (an earlier one found {it})"));
            return Ok(Some(format!(
                "a new count of the connections has not ended{earlier}"
            )));
        }
        match total {
            None if !self.has_peers => {
                let no_output = "neither nftables nor HAProxy balances its pools on this host";
                let cause = report.problems.first().map_or(no_output, |it| it);
                Err(Progress::Hopeless(format!(
                    "the drain is stored, but nothing can count its connections: {cause}"
                )))
            }
            None | Some(0) => Ok(None),
            Some(count) => {
                let verb = if count == 1 { "is" } else { "are" };
                let count = counted(count as usize, "connection");
                Ok(Some(format!("{count} {verb} left on this host")))
            }
        }
    }

    fn awaited_hosts(&mut self) -> Option<String> {
        let backends = || self.last.iter().filter(|_| self.is_fleet);
        for host in backends().flat_map(|it| &it.idle_hosts) {
            self.awaited_hosts.remove(host);
            self.counted_hosts.insert(host.clone());
        }
        (self.awaited_hosts).extend(backends().flat_map(|it| it.busy_hosts.iter().cloned()));
        let hosts = Vec::from_iter(self.awaited_hosts.iter().map(String::as_str)).join(", ");
        (!hosts.is_empty()).then(|| format!("connections may be left on {hosts}"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    const BACKEND: &str = "198.18.0.11:80";

    /// Reads an answer at `second`, with these fields and those of its one backend.
    fn read(wait: &mut Wait, at: (Instant, u64), fields: Value, backend: Value) -> Progress {
        let mut report = json!({"pending": [], "problems": [], "age_ms": 0, "backends": [
            {"pool": "web", "backend": BACKEND, "drained": true, "connections": 0},
        ]});
        for (place, changes) in [("", fields), ("/backends/0", backend)] {
            let object = report.pointer_mut(place).unwrap().as_object_mut().unwrap();
            object.extend(changes.as_object().cloned().unwrap());
        }
        let now = at.0 + Duration::from_secs(at.1);
        wait.backends = [("web".into(), BACKEND.parse().unwrap())].into();
        wait.read(serde_json::from_value(report).unwrap(), now, now)
    }

    #[test]
    fn only_a_count_that_began_after_the_drain_was_in_force_ends_the_wait() {
        let (mut wait, start) = (Wait::default(), Instant::now());
        for (second, fields, is_gone) in [
            (0, json!({"pending": ["nftables"]}), false),
            (1, json!({"age_ms": null}), false),
            (5, json!({"age_ms": 4000}), false),
            (9, json!({"age_ms": 4000}), true),
        ] {
            let progress = read(&mut wait, (start, second), fields, json!({}));
            assert_eq!(progress == Progress::Gone, is_gone, "{progress:?}");
        }
    }

    #[test]
    fn a_failed_count_is_not_zero() {
        let (fields, backend) = (json!({"problems": ["no"]}), json!({"connections": null}));
        let progress = read(&mut Wait::default(), (Instant::now(), 0), fields, backend);
        assert_eq!(progress, Progress::Failing("no".into()));
    }

    #[test]
    fn a_host_that_left_the_fleet_before_it_was_counted_fails_the_wait() {
        let (mut wait, at) = (Wait::default(), (Instant::now(), 0));
        wait.is_fleet = true;
        let backend = json!({"idle_hosts": ["hv2"], "absent_hosts": ["hv3"]});
        let error = "no connection is left on this host or on hv2, but some may be on hv3, which \
            left the fleet lately; the drain stays";
        assert_eq!(
            read(&mut wait, at, json!({}), backend),
            Progress::Hopeless(error.into())
        );
        let backend = json!({"absent_hosts": ["hv2"]});
        assert_eq!(read(&mut wait, at, json!({}), backend), Progress::Gone);
    }

    #[test]
    fn a_host_that_leaves_the_fleet_with_connections_is_still_awaited() {
        let (mut wait, at) = (Wait::default(), (Instant::now(), 0));
        wait.is_fleet = true;
        let waiting = Progress::Waiting("connections may be left on hv2".into());
        for backend in [json!({"busy_hosts": ["hv2"]}), json!({})] {
            assert_eq!(read(&mut wait, at, json!({}), backend), waiting);
        }
        let idle = json!({"idle_hosts": ["hv2"]});
        assert_eq!(read(&mut wait, at, json!({}), idle), Progress::Gone);
    }
}
