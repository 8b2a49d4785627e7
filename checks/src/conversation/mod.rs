//! What is said on one connection: bytes go in, and bytes and a verdict come out.
//!
//! A conversation is an optional PROXY header, optional TLS, and one [`Exchange`] inside them.

mod answer;
mod dns;
mod exchange;
mod expect;
mod http1;
mod http2;
mod plans;
mod progress;
mod proxy;
mod request;
mod search;
mod tls;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use evpulse_engine::{DataCheck, DataFailure, MAX_BODY_BYTES, Malformed, Step, TlsProfile};
use rustls::time_provider::TimeProvider;

use exchange::Exchange;
use plans::{Plan, Plans};
use progress::Progress;
pub use tls::Resumption;

/// The most that a backend may send from one request to the next, with all framing.
const MAX_RECEIVED_BYTES: usize = 1 << 20;
/// The most that it can make us send in that time beyond the request, as by HTTP/2 pings.
const MAX_PROVOKED_BYTES: usize = 32 << 10;

/// Starts conversations, and holds what they share: compiled expressions and TLS settings.
#[derive(Default)]
pub struct Conversations {
    plans: Plans,
    tls: tls::Configs,
}

#[derive(Clone, Copy, Debug)]
pub struct Endpoints {
    pub source: SocketAddr,
    pub backend: SocketAddr,
}

/// This host cannot run the check, as when it lacks the `[tls.NAME]`. That says nothing about the backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unavailable;

pub type Verdict = Result<(), DataFailure>;

/// What is to become of the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// More is awaited, for the verdict or to read the answer to its end.
    Wait,
    /// The answer has passed and is whole, and [`Conversation::ask_again`] may follow.
    Keep,
    /// Send the output, and then a FIN.
    Close,
    /// The backend has more to say than is read. It can follow [`Next::Close`].
    Reset,
}

impl Conversations {
    /// Judges certificates and the age of TLS sessions by `clock` instead of the system's.
    pub fn with_clock(clock: Arc<dyn TimeProvider>) -> Self {
        Self {
            plans: Plans::default(),
            tls: tls::Configs::new(clock),
        }
    }

    /// Sessions that began under a profile which has changed are not resumed.
    pub fn set_profiles(&mut self, profiles: BTreeMap<String, Arc<TlsProfile>>) {
        self.tls.set_profiles(profiles);
    }

    /// Forgets the checks that nobody else holds. Call it every few seconds.
    pub fn prune(&mut self) {
        self.plans.prune();
    }

    /// `token` is unguessable, and becomes the id of a DNS query.
    pub fn start(
        &mut self,
        check: &Arc<DataCheck>,
        endpoints: Endpoints,
        token: u32,
        resumption: &mut Resumption,
    ) -> Result<Conversation, Unavailable> {
        let plan = self.plans.get(check)?;
        let tls = (plan.tls.as_ref())
            .map(|tls| self.tls.connect(tls, endpoints.backend, token, resumption))
            .transpose()?;
        let mut conversation = Conversation {
            output: Vec::with_capacity(plan.request_bytes),
            exchange: Exchange::new(&plan.script, endpoints.backend, token),
            progress: Progress::new(),
            tls: tls.map(Box::new),
            plan,
            budget: Budget::default(),
            has_closed: false,
        };
        if let Some(version) = check.proxy_protocol {
            proxy::write_header(version, endpoints, &mut conversation.output);
        }
        match &mut conversation.tls {
            Some(tls) => tls.flush(&mut conversation.output),
            None => conversation.ask(),
        }
        Ok(conversation)
    }
}

pub struct Conversation {
    plan: Arc<Plan>,
    tls: Option<Box<tls::Client>>,
    exchange: Exchange,
    progress: Progress,
    output: Vec<u8>,
    budget: Budget,
    /// Nothing more is added to the output.
    has_closed: bool,
}

/// The bytes since the last request.
#[derive(Default)]
struct Budget {
    received: usize,
    provoked: usize,
    after_close: usize,
}

impl Conversation {
    /// Takes the next bytes of a TCP connection, or one whole datagram. They may come at any stage.
    pub fn receive(&mut self, bytes: &[u8]) {
        if self.has_closed {
            return self.discard(bytes);
        }
        let queued = self.output.len();
        match self.tls {
            Some(_) => self.receive_encrypted(bytes),
            None => (self.exchange).receive(bytes, &mut self.progress, &mut self.output),
        }
        self.budget.received += bytes.len();
        self.budget.provoked += self.output.len() - queued;
        if self.budget.received > MAX_RECEIVED_BYTES
            || self.budget.provoked > MAX_PROVOKED_BYTES + self.plan.request_bytes
        {
            self.progress.refuse(Malformed::Flood);
        }
        self.close_if_over();
    }

    /// The backend has sent its FIN, after all its bytes.
    pub fn peer_closed(&mut self) {
        if self.has_closed {
            return;
        }
        if self.tls.as_mut().is_some_and(|tls| tls.accept_by_fin()) {
            self.ask();
        }
        self.end_of_input();
        self.close_if_over();
    }

    /// The backend has reset the connection.
    pub fn peer_reset(&mut self) {
        if !self.has_closed {
            let failure = self.unfinished(DataFailure::Reset);
            self.progress.fail(failure);
            self.exchange = Exchange::Over;
            self.has_closed = true;
        }
    }

    /// Gives the verdict of a check whose time is up, and closes.
    pub fn time_out(&mut self) -> DataFailure {
        let failure = self.unfinished(DataFailure::TimedOut);
        self.close();
        failure
    }

    /// The bytes to send, from whose front the caller drains. Over UDP they are one datagram.
    pub fn output(&mut self) -> &mut Vec<u8> {
        &mut self.output
    }

    /// Gives each request's verdict once, as soon as it is known. The answer may still be arriving.
    pub fn take_verdict(&mut self) -> Option<Verdict> {
        self.progress.take_verdict()
    }

    /// It is [`Next::Wait`] for as long as a request has no verdict.
    pub fn next(&self) -> Next {
        self.progress.next
    }

    /// It stays true after a handshake that has failed.
    pub fn is_handshaking(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| !tls.is_established())
    }

    /// In seconds since 1970. A resumed session has the date that its first handshake found.
    pub fn certificate_expires(&self) -> Option<i64> {
        self.tls.as_ref()?.certificate_expires()
    }

    /// Sends the request again, after [`Next::Keep`].
    pub fn ask_again(&mut self) {
        if self.progress.next == Next::Keep {
            self.progress = Progress::new();
            self.budget = Budget::default();
            if let Some(tls) = &mut self.tls {
                tls.renew_allowance();
            }
            self.ask();
            self.close_if_over();
        }
    }

    /// Gives up any request, and adds the goodbyes of its protocols to the output.
    pub fn close(&mut self) {
        if !self.has_closed {
            self.progress.next = Next::Close;
            self.close_if_over();
        }
    }

    /// The memory that holds what the backend has sent.
    pub fn held_bytes(&self) -> usize {
        self.exchange.held_bytes() + self.tls.as_ref().map_or(0, |tls| tls.held_bytes())
    }

    fn ask(&mut self) {
        self.speak(Exchange::ask);
    }

    /// Lets the exchange write, through TLS if there is any.
    fn speak(&mut self, write: impl FnOnce(&mut Exchange, &mut Progress, &mut Vec<u8>)) {
        let Some(tls) = &mut self.tls else {
            return write(&mut self.exchange, &mut self.progress, &mut self.output);
        };
        let mut plain = Vec::new();
        write(&mut self.exchange, &mut self.progress, &mut plain);
        tls.send(&plain);
        tls.flush(&mut self.output);
    }

    fn receive_encrypted(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() && self.progress.is_open() {
            let Some(tls) = &mut self.tls else { return };
            let was_established = tls.is_established();
            let read = tls.read(&mut bytes);
            let mut plain = Vec::new();
            if !was_established && tls.is_established() {
                self.exchange.ask(&mut self.progress, &mut plain);
            }
            tls.drain(|text| match self.progress.is_open() {
                true => self.exchange.receive(text, &mut self.progress, &mut plain),
                false => self.budget.after_close += text.len(),
            });
            tls.send(&plain);
            tls.flush(&mut self.output);
            match read {
                Ok(tls::Peer::Open) => {}
                Ok(tls::Peer::Closed) => self.end_of_input(),
                Err(DataFailure::Malformed(limit @ Malformed::Flood)) => {
                    self.progress.refuse(limit)
                }
                Err(failure) => self.progress.fail(failure),
            }
        }
        if !bytes.is_empty() {
            self.discard(bytes);
        }
    }

    /// Reads what comes after the end, which matters only for the session tickets in it.
    fn discard(&mut self, mut bytes: &[u8]) {
        self.budget.after_close += bytes.len();
        if self.budget.after_close > MAX_BODY_BYTES {
            self.progress.next = Next::Reset;
        }
        if let Some(tls) = &mut self.tls
            && tls.is_established()
            && self.progress.next != Next::Reset
        {
            while !bytes.is_empty() && tls.read(&mut bytes) == Ok(tls::Peer::Open) {
                tls.drain(|_| {});
            }
        }
    }

    fn end_of_input(&mut self) {
        if self.progress.next == Next::Wait && !self.is_handshaking() {
            self.exchange.end_of_input(&mut self.progress);
        }
        let failure = self.unfinished(DataFailure::Closed);
        self.progress.fail(failure);
    }

    /// The failure of an answer that stops where it is.
    fn unfinished(&self, failure: fn(Step) -> DataFailure) -> DataFailure {
        match (&self.exchange, self.progress.step) {
            _ if self.is_handshaking() => failure(Step::TlsHandshake),
            // Such an answer has no end but this.
            (Exchange::Expect(_), Step::RestOfAnswer) => DataFailure::Unexpected,
            (_, step) => failure(step),
        }
    }

    fn close_if_over(&mut self) {
        if self.progress.is_open() || self.has_closed {
            return;
        }
        self.has_closed = true;
        if self.progress.next == Next::Close {
            self.speak(|exchange, _, output| exchange.say_goodbye(output));
            if let Some(tls) = &mut self.tls {
                tls.close(&mut self.output);
            }
        }
        self.exchange = Exchange::Over;
    }
}
