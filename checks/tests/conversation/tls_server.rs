//! Certificates, a TLS server in memory, and a monitor with a clock that the test sets.

#![allow(deprecated, reason = "ring has no post-quantum key exchange")]

use std::io::{Read, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use evpulse_engine::{ClientCertificate, Secret, TlsProfile};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, date_time_ymd};
use rustls::crypto::ring;
use rustls::pki_types::{PrivateKeyDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::time_provider::TimeProvider;
use rustls::{RootCertStore, ServerConfig, ServerConnection, SupportedProtocolVersion};

use crate::*;

/// 2020-01-01 and 2100-01-01, between which every certificate is valid.
pub const NOT_BEFORE: i64 = 1_577_836_800;
pub const NOT_AFTER: i64 = 4_102_444_800;
pub const NOW: i64 = 1_800_000_000;
pub const PROFILE: &str = "internal";

pub struct Identity {
    pub certificate: Vec<u8>,
    params: CertificateParams,
    key: KeyPair,
}

impl Identity {
    /// With no `issuer`, it is a self-signed authority.
    pub fn new(name: &str, issuer: Option<&Self>) -> Self {
        let mut params = CertificateParams::new([name.into()]).unwrap();
        params.distinguished_name.push(DnType::CommonName, name);
        params.not_before = date_time_ymd(2020, 1, 1);
        params.not_after = date_time_ymd(2100, 1, 1);
        let key = KeyPair::generate().unwrap();
        let certificate = match issuer {
            Some(it) => params.signed_by(&key, &Issuer::from_params(&it.params, &it.key)),
            None => {
                params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
                params.self_signed(&key)
            }
        };
        Self {
            certificate: certificate.unwrap().der().to_vec(),
            params,
            key,
        }
    }

    /// A profile that trusts this authority.
    pub fn profile(&self, client: Option<&Self>) -> TlsProfile {
        TlsProfile {
            authorities: vec![self.certificate.clone()],
            client: client.map(|it| ClientCertificate {
                chain: vec![it.certificate.clone()],
                key: Secret::new(it.key.serialize_der()),
            }),
        }
    }

    /// With `clients`, it demands a certificate from that authority.
    pub fn server(
        &self,
        version: &'static SupportedProtocolVersion,
        clients: Option<&Self>,
    ) -> ServerConfig {
        let provider = Arc::new(ring::default_provider());
        let verifier = clients.map_or_else(WebPkiClientVerifier::no_client_auth, |authority| {
            let mut roots = RootCertStore::empty();
            roots.add(authority.certificate[..].into()).unwrap();
            let builder =
                WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
            builder.build().unwrap()
        });
        let key = PrivateKeyDer::try_from(self.key.serialize_der()).unwrap();
        let key = provider.key_provider.load_private_key(key).unwrap();
        let identity = CertifiedKey::new(vec![self.certificate.clone().into()], key);
        ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[version])
            .unwrap()
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(identity)))
    }
}

#[derive(Debug)]
struct Clock(AtomicU64);

impl TimeProvider for Clock {
    fn current_time(&self) -> Option<UnixTime> {
        let seconds = self.0.load(Ordering::Relaxed);
        Some(UnixTime::since_unix_epoch(Duration::from_secs(seconds)))
    }
}

pub struct Monitor {
    conversations: Conversations,
    check: Arc<DataCheck>,
    pub resumption: Resumption,
    clock: Arc<Clock>,
}

impl Monitor {
    pub fn new(check: DataCheck) -> Self {
        let clock = Arc::new(Clock(AtomicU64::new(NOW as u64)));
        Self {
            conversations: Conversations::with_clock(clock.clone()),
            check: Arc::new(check),
            resumption: Resumption::default(),
            clock,
        }
    }

    pub fn set_profile(&mut self, profile: TlsProfile) {
        (self.conversations).set_profiles([(PROFILE.into(), profile.into())].into());
    }

    pub fn set_time(&self, seconds: i64) {
        self.clock.0.store(seconds as u64, Ordering::Relaxed);
    }

    pub fn start(&mut self) -> Result<Conversation, Unavailable> {
        (self.conversations).start(&self.check, ipv4(), TOKEN, &mut self.resumption)
    }

    /// Connects, and lets both ends say what they have to.
    pub fn connect(&mut self, server: &ServerConfig) -> Link {
        let mut link = Link::new(self.start().unwrap(), server);
        link.talk();
        link
    }
}

pub struct Link {
    pub client: Conversation,
    pub server: ServerConnection,
    /// What the server has decrypted.
    pub request: Vec<u8>,
    pub got_close_notify: bool,
}

impl Link {
    pub fn new(client: Conversation, server: &ServerConfig) -> Self {
        Self {
            client,
            server: ServerConnection::new(server.clone().into()).unwrap(),
            request: Vec::new(),
            got_close_notify: false,
        }
    }

    /// One flight each way. Returns false if the server had nothing to say.
    pub fn round_trip(&mut self) -> bool {
        let mut flight = &sent(&mut self.client)[..];
        while !flight.is_empty() && self.server.read_tls(&mut flight).unwrap() > 0 {
            if self.server.process_new_packets().is_err() {
                break;
            }
            self.got_close_notify = self.server.reader().read_to_end(&mut self.request).is_ok();
        }
        let mut flight = Vec::new();
        while self.server.wants_write() {
            self.server.write_tls(&mut flight).unwrap();
        }
        (flight.chunks(100)).for_each(|segment| self.client.receive(segment));
        !flight.is_empty()
    }

    pub fn talk(&mut self) {
        while self.round_trip() {}
    }

    pub fn answer(&mut self, answer: impl AsRef<[u8]>) -> Outcome {
        // It cannot once it has refused the client.
        let _ = self.server.writer().write_all(answer.as_ref());
        self.talk();
        self.outcome()
    }

    pub fn outcome(&mut self) -> Outcome {
        outcome(&mut self.client)
    }
}
