//! A request and its answer, in whichever protocol the check speaks.

use std::net::SocketAddr;
use std::sync::Arc;

use evpulse_engine::{Application, DataCheck, HttpCheck};

use super::progress::Progress;
use super::{Unavailable, dns, expect, http1, http2};

/// What to ask and what passes, in the form that costs least for each connection.
pub enum Script {
    Http1(Arc<http1::Script>),
    Http2(Arc<http2::Script>),
    Expect(Arc<expect::Script>),
    Dns(Arc<dns::Script>),
    Handshake,
}

impl Script {
    pub fn new(check: &DataCheck) -> Result<Self, Unavailable> {
        Ok(match &check.application {
            Application::Http(http @ HttpCheck { http2: false, .. }) => {
                Self::Http1(http1::Script::new(http)?.into())
            }
            Application::Http(http) => Self::Http2(http2::Script::http(check, http)?.into()),
            Application::Grpc(grpc) => Self::Http2(http2::Script::grpc(check, grpc)?.into()),
            Application::Expect(expect) => {
                Self::Expect(expect::Script::new(expect, check.transport)?.into())
            }
            Application::Dns(dns) => Self::Dns(dns::Script::new(dns, check.transport)?.into()),
            Application::Handshake if check.tls.is_some() => Self::Handshake,
            Application::Handshake => return Err(Unavailable),
        })
    }

    pub fn request_bytes(&self) -> usize {
        match self {
            Self::Http1(script) => script.request_bytes(),
            Self::Http2(script) => script.request_bytes(),
            Self::Expect(script) => script.request_bytes(),
            Self::Dns(script) => script.request_bytes(),
            Self::Handshake => 0,
        }
    }
}

pub enum Exchange {
    Http1(http1::Client),
    Http2(Box<http2::Client>),
    Expect(expect::Client),
    Dns(dns::Client),
    Handshake,
    /// The conversation has closed, and the exchange's memory is free.
    Over,
}

impl Exchange {
    pub fn new(script: &Script, backend: SocketAddr, token: u32) -> Self {
        match script {
            Script::Http1(script) => Self::Http1(http1::Client::new(script.clone(), backend)),
            Script::Http2(script) => {
                Self::Http2(Box::new(http2::Client::new(script.clone(), backend)))
            }
            Script::Expect(script) => Self::Expect(expect::Client::new(script.clone())),
            Script::Dns(script) => Self::Dns(dns::Client::new(script.clone(), token as u16)),
            Script::Handshake => Self::Handshake,
        }
    }

    /// Sends the request, once any TLS handshake is over.
    pub fn ask(&mut self, progress: &mut Progress, output: &mut Vec<u8>) {
        match self {
            Self::Http1(client) => client.ask(output),
            Self::Http2(client) => client.ask(progress, output),
            Self::Expect(client) => client.ask(output),
            Self::Dns(client) => client.ask(output),
            Self::Handshake => progress.conclude(Ok(())),
            Self::Over => {}
        }
    }

    pub fn receive(&mut self, bytes: &[u8], progress: &mut Progress, output: &mut Vec<u8>) {
        match self {
            Self::Http1(client) => client.receive(bytes, progress),
            Self::Http2(client) => client.receive(bytes, progress, output),
            Self::Expect(client) => client.receive(bytes, progress),
            Self::Dns(client) => client.receive(bytes, progress),
            Self::Handshake | Self::Over => {}
        }
    }

    /// Judges an answer that ends when the backend closes.
    pub fn end_of_input(&mut self, progress: &mut Progress) {
        match self {
            Self::Http1(client) => client.end_of_input(progress),
            Self::Expect(client) => client.end_of_input(progress),
            Self::Http2(_) | Self::Dns(_) | Self::Handshake | Self::Over => {}
        }
    }

    pub fn say_goodbye(&mut self, output: &mut Vec<u8>) {
        if let Self::Http2(client) = self {
            client.say_goodbye(output);
        }
    }

    pub fn held_bytes(&self) -> usize {
        match self {
            Self::Http1(client) => client.held_bytes(),
            Self::Http2(client) => client.held_bytes(),
            Self::Expect(client) => client.held_bytes(),
            Self::Dns(client) => client.held_bytes(),
            Self::Handshake | Self::Over => 0,
        }
    }
}
