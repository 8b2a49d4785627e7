//! The clients of `evpulse probe`.

use std::collections::BTreeMap;

use evpulse_config::HostSettings;
use evpulse_engine::node::{ProbeEvent, ProbeId, ProbeRefusal, ProbeRequest};
use tokio::sync::mpsc;

use crate::failure::{Cause, Failure};
use crate::message::Reply;
use crate::report::{Reporter, explain};
use crate::schema::ProbeLine;

/// A client that falls this many lines behind is dropped.
const QUEUED_LINES: usize = 64;

enum ProbeClient {
    Starting(Reply<mpsc::Receiver<ProbeLine>>),
    Reading(mpsc::Sender<ProbeLine>),
    Dropped,
}

#[derive(Default)]
pub struct ProbeClients {
    clients: BTreeMap<ProbeId, ProbeClient>,
    started: u64,
}

impl ProbeClients {
    /// Gives the id of the probe to start, unless the client has been refused.
    pub fn add(
        &mut self,
        request: &ProbeRequest,
        host: &HostSettings,
        reply: Reply<mpsc::Receiver<ProbeLine>>,
    ) -> Option<ProbeId> {
        let tls = request.kind.data().and_then(|it| it.tls.as_ref());
        let section = tls.and_then(|it| it.profile.as_ref());
        if let Some(name) = section.filter(|&name| !host.tls.contains_key(name)) {
            let cause = format!(
                "the config file has no section [tls.{name}]; add it and reload, or leave the \
                 certificate unverified"
            );
            let _ = reply.send(Err(Failure::new(Cause::NotFound, cause)));
            return None;
        }
        self.started += 1;
        let id = ProbeId(self.started);
        self.clients.insert(id, ProbeClient::Starting(reply));
        Some(id)
    }

    /// A probe whose client no longer reads.
    pub fn take_abandoned(&mut self) -> Option<ProbeId> {
        let mut abandoned = self.clients.extract_if(.., |_, client| match client {
            ProbeClient::Starting(_) => false,
            ProbeClient::Reading(lines) => lines.is_closed(),
            ProbeClient::Dropped => true,
        });
        abandoned.next().map(|it| it.0)
    }

    pub fn pass_on(&mut self, id: ProbeId, event: ProbeEvent, daemon: &Reporter<'_>) {
        let client = match (self.clients.remove(&id), event) {
            (Some(ProbeClient::Starting(reply)), ProbeEvent::Refused(refusal)) => {
                return drop(reply.send(Err(failure(&refusal))));
            }
            (Some(ProbeClient::Starting(reply)), _) => {
                let (lines, receiver) = mpsc::channel(QUEUED_LINES);
                let _ = reply.send(Ok(receiver));
                ProbeClient::Reading(lines)
            }
            (Some(ProbeClient::Reading(lines)), ProbeEvent::Result(sequence, reading)) => {
                let sent = lines.try_send(explain::probe_result(daemon, sequence, &reading));
                sent.map_or(ProbeClient::Dropped, |()| ProbeClient::Reading(lines))
            }
            (Some(ProbeClient::Reading(lines)), last) => {
                let cause = match last {
                    ProbeEvent::Refused(refusal) => refusal.to_string(),
                    ProbeEvent::NoResult(reading) => explain::probe_failure(daemon, &reading),
                    ProbeEvent::Started | ProbeEvent::Result(..) | ProbeEvent::Finished => return,
                };
                return drop(lines.try_send(ProbeLine::Failed { cause }));
            }
            (Some(ProbeClient::Dropped), _) => ProbeClient::Dropped,
            (None, _) => return,
        };
        self.clients.insert(id, client);
    }
}

fn failure(refusal: &ProbeRefusal) -> Failure {
    let cause = match refusal {
        ProbeRefusal::TooMany => Cause::TooManyClients,
        ProbeRefusal::Timing => Cause::Malformed,
        ProbeRefusal::NoTenant(_) => Cause::NotFound,
        ProbeRefusal::NoSource(..) => Cause::Conflict,
    };
    Failure::new(cause, refusal.to_string())
}
