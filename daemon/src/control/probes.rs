//! The clients of `evpulse probe`.

use std::collections::BTreeMap;

use evpulse_engine::node::{ProbeEvent, ProbeId, ProbeRefusal, ProbeRequest};
use tokio::sync::mpsc;

use crate::failure::{Cause, Failure};
use crate::message::Reply;
use crate::report::{Reporter, explain};
use crate::schema::{ProbeLine, ProbeQuery};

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
    pub fn add(
        &mut self,
        query: ProbeQuery,
        reply: Reply<mpsc::Receiver<ProbeLine>>,
    ) -> (ProbeId, ProbeRequest) {
        self.started += 1;
        let id = ProbeId(self.started);
        self.clients.insert(id, ProbeClient::Starting(reply));
        let request = ProbeRequest {
            vni: query.vni,
            backend: query.backend,
            check_type: query.kind,
            count: query.count.map(|it| it.get().into()),
            interval_ms: query.interval_ms,
            timeout_ms: query.timeout_ms,
        };
        (id, request)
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
