//! What evpulse says, from its stream of events, at the times that it gives.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::backends;
use super::history::{Entry, Reason, Reported};
use super::lab_state::Fact;
use crate::{BackendStatus, Daemon, PoolStatus, Status, TenantStatus, WAIT_TIMEOUT};

#[derive(Deserialize)]
struct EventLine {
    time_ms: u64,
    #[serde(flatten)]
    body: EventBody,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "kebab-case")]
enum EventBody {
    Snapshot {
        status: Status,
    },
    Heartbeat,
    Lagged,
    Tenant {
        tenant: TenantStatus,
    },
    PoolDefined {
        pool: PoolStatus,
    },
    Backend {
        backend: Box<BackendStatus>,
    },
    #[serde(other)]
    Other,
}

/// The events of one run of the daemon, each with the entries that it makes.
pub struct DaemonEvents {
    events: Receiver<Result<(Instant, Vec<Entry>)>>,
    /// Every event up to this time has been taken.
    pub complete_until: Instant,
}

impl DaemonEvents {
    pub fn follow(daemon: &Daemon) -> Result<Self> {
        let complete_until = Instant::now();
        let mut socket = UnixStream::connect(daemon.run_dir().join("api.sock"))?;
        socket.set_read_timeout(Some(WAIT_TIMEOUT))?;
        // HTTP/1.0 has no chunks.
        socket.write_all(b"GET /v1/events HTTP/1.0\r\n\r\n")?;
        let (sender, events) = mpsc::channel();
        std::thread::spawn(move || {
            let end = Reader::default().read(socket, complete_until, &sender);
            end.map_err(|error| drop(sender.send(Err(error))))
        });
        Ok(Self {
            events,
            complete_until,
        })
    }

    /// Adds to `log` what has come so far. That the stream has ended is an error.
    pub fn take(&mut self, log: &mut Vec<(Instant, Entry)>) -> Result<()> {
        for event in self.events.try_iter() {
            let (at, entries) = event.context("evpulse's events broke off")?;
            self.complete_until = at;
            log.extend(entries.into_iter().map(|entry| (at, entry)));
        }
        Ok(())
    }
}

#[derive(Default)]
struct Reader {
    pools: HashMap<String, Vec<usize>>,
    entries: Vec<Entry>,
}

impl Reader {
    fn read(
        mut self,
        socket: UnixStream,
        since: Instant,
        sender: &Sender<Result<(Instant, Vec<Entry>)>>,
    ) -> Result<()> {
        let mut lines = BufReader::new(socket).lines();
        let mut next = || anyhow::Ok(lines.next().context("it closed the connection")??);
        let head = next()?;
        ensure!(head.contains(" 200 "), "it answered {head}");
        let (mut last, mut heartbeat) = (since, None);
        while !next()?.is_empty() {}
        loop {
            let EventLine { time_ms, body } = serde_json::from_str(&next()?)?;
            let (at, last_heartbeat) = (instant(time_ms), heartbeat.take());
            match body {
                // One overtakes the changes that wait. Only a second shows that there were none.
                EventBody::Heartbeat => {
                    (last, heartbeat) = (last.max(last_heartbeat.unwrap_or(last)), Some(at))
                }
                // What was missed began right after the last event.
                EventBody::Lagged => {}
                _ => last = last.max(at),
            }
            self.note(body)?;
            sender.send(Ok((last, std::mem::take(&mut self.entries))))?;
        }
    }

    fn note(&mut self, body: EventBody) -> Result<()> {
        match body {
            EventBody::Snapshot { status } => {
                status.tenants.iter().for_each(|it| self.tenant(it));
                status.pools.iter().try_for_each(|it| self.pool(it))?;
            }
            EventBody::Lagged => {
                let all = self.pools.values().flatten();
                (self.entries).extend(all.map(|&id| Entry::Reported(id, Reported::Unknown)));
            }
            EventBody::Tenant { tenant } => self.tenant(&tenant),
            EventBody::PoolDefined { pool } => self.pool(&pool)?,
            EventBody::Backend { backend } => drop(self.backend(&backend)?),
            EventBody::Heartbeat | EventBody::Other => {}
        }
        Ok(())
    }

    /// A source that is lost later does not suspend the checks of verdicts.
    fn tenant(&mut self, tenant: &TenantStatus) {
        if tenant.source == "advertised" {
            self.entries.push(Entry::Fact(Fact::Started(true)));
        }
    }

    fn pool(&mut self, pool: &PoolStatus) -> Result<()> {
        let ids = pool.backends.iter().map(|backend| self.backend(backend));
        let ids = ids.collect::<Result<Vec<_>>>()?;
        let old = self.pools.insert(pool.name.clone(), ids.clone());
        let gone = old.into_iter().flatten().filter(|id| !ids.contains(id));
        (self.entries).extend(gone.map(|id| Entry::Reported(id, Reported::Unlisted)));
        Ok(())
    }

    fn backend(&mut self, backend: &BackendStatus) -> Result<usize> {
        let id = backends::id_at(backend.address.ip())
            .context("it named an address that no backend has")?;
        let reported = match (backend.state.as_str(), backend.selected) {
            ("unknown", true) => Reported::Held,
            ("up", _) | (_, true) => Reported::In,
            _ => Reported::Out(Reason::parse(&backend.reason)),
        };
        self.entries.push(Entry::Reported(id, reported));
        Ok(id)
    }
}

/// The end of a millisecond since 1970.
fn instant(time_ms: u64) -> Instant {
    // Being preempted between the two clocks would shift the result.
    let (now, wall) = loop {
        let (now, wall) = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed());
        if now.elapsed() < Duration::from_micros(100) {
            break (now, wall.unwrap_or_default());
        }
    };
    now + Duration::from_millis(1) - wall.saturating_sub(Duration::from_millis(time_ms))
}
