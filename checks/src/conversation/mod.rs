//! What is said on one connection: bytes go in, and bytes and a verdict come out.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use evpulse_engine::{DataCheck, DataFailure, Step, TlsProfile};

/// Starts conversations, and holds what they share: compiled expressions and TLS settings.
#[derive(Default)]
pub struct Conversations {}

/// What a monitor keeps between its connections in order to resume TLS sessions.
#[derive(Default)]
pub struct Resumption {}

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
    /// The backend has more to say than is read.
    Reset,
}

impl Conversations {
    /// Sessions that began under a profile which has changed are not resumed.
    pub fn set_profiles(&mut self, _profiles: BTreeMap<String, Arc<TlsProfile>>) {}

    /// Forgets the checks that nobody else holds. Call it every few seconds.
    pub fn prune(&mut self) {}

    /// `token` is unguessable, and becomes the id of a DNS query.
    pub fn start(
        &mut self,
        _check: &Arc<DataCheck>,
        _endpoints: Endpoints,
        _token: u32,
        _resumption: &mut Resumption,
    ) -> Result<Conversation, Unavailable> {
        Err(Unavailable)
    }
}

pub struct Conversation {
    output: Vec<u8>,
}

impl Conversation {
    /// Takes the next bytes of a TCP connection, or one whole datagram. They may come at any stage.
    pub fn receive(&mut self, _bytes: &[u8]) {}

    /// The backend has sent its FIN, after all its bytes.
    pub fn peer_closed(&mut self) {}

    /// The backend has reset the connection.
    pub fn peer_reset(&mut self) {}

    /// Gives the verdict of a check whose time is up, and closes.
    pub fn time_out(&mut self) -> DataFailure {
        DataFailure::TimedOut(Step::Answer)
    }

    /// The bytes to send, from whose front the caller drains. Over UDP they are one datagram.
    pub fn output(&mut self) -> &mut Vec<u8> {
        &mut self.output
    }

    /// Gives each request's verdict once, as soon as it is known. The answer may still be arriving.
    pub fn take_verdict(&mut self) -> Option<Verdict> {
        None
    }

    /// It is [`Next::Wait`] for as long as a request has no verdict.
    pub fn next(&self) -> Next {
        Next::Wait
    }

    pub fn is_handshaking(&self) -> bool {
        false
    }

    /// In seconds since 1970. A resumed session has the date that its first handshake found.
    pub fn certificate_expires(&self) -> Option<i64> {
        None
    }

    /// Sends the request again, after [`Next::Keep`].
    pub fn ask_again(&mut self) {}

    /// Gives up any request, and adds the goodbyes of its protocols to the output.
    pub fn close(&mut self) {}

    /// The memory that holds what the backend has sent.
    pub fn held_bytes(&self) -> usize {
        0
    }
}
