//! The settings of rustls for each `[tls.NAME]`, built when they are first needed.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use evpulse_engine::{Application, ClientCertificate, DataCheck, HttpCheck, TlsProfile};
use http::uri::Authority;
use rustls::client::danger::ServerCertVerifier;
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::{PrivateKeyDer, ServerName};
use rustls::sign::CertifiedKey;
use rustls::time_provider::{DefaultTimeProvider, TimeProvider};
use rustls::{CipherSuite, ClientConfig, ClientConnection};

use super::certificate::{Unverified, Verified};
use super::{Client, Resumption};
use crate::conversation::Unavailable;

/// A resumed session shows no certificate, so a full handshake is made at least this often.
const MAX_RESUMPTION_SECONDS: u64 = 300;
/// It is up to this much earlier, so that monitors which began together do not all make it at once.
const RESUMPTION_SPREAD_SECONDS: u64 = 60;

/// What the connection is for, which decides what ALPN offers.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    Http1,
    Http2,
    Handshake,
    Other,
}

/// A check's own part of the settings.
pub struct Target {
    profile: Option<String>,
    /// When `None`, the backend's address, for which there is no SNI.
    name: Option<ServerName<'static>>,
    purpose: Purpose,
}

impl Target {
    pub fn of(check: &DataCheck) -> Result<Option<Self>, Unavailable> {
        let Some(options) = &check.tls else {
            return Ok(None);
        };
        let name = match (&options.server_name, &check.application) {
            (Some(name), _) => Some(name.clone().try_into().map_err(|_| Unavailable)?),
            (None, Application::Http(http)) => http.host.as_deref().and_then(name_of_host),
            (None, _) => None,
        };
        Ok(Some(Self {
            profile: options.profile.clone(),
            name,
            purpose: match check.application {
                Application::Http(HttpCheck { http2: false, .. }) => Purpose::Http1,
                Application::Http(_) | Application::Grpc(_) => Purpose::Http2,
                Application::Handshake => Purpose::Handshake,
                Application::Expect(_) | Application::Dns(_) => Purpose::Other,
            },
        }))
    }
}

fn name_of_host(host: &str) -> Option<ServerName<'static>> {
    let authority = host.parse::<Authority>().ok()?;
    let name = authority.host().trim_matches(['[', ']']);
    name.to_owned().try_into().ok()
}

/// What the monitors with one profile and one purpose share.
pub struct Shared {
    pub config: ClientConfig,
    pub certificate: Option<Arc<CertifiedKey>>,
    pub is_verified: bool,
}

type Built = BTreeMap<Purpose, Result<Arc<Shared>, Unavailable>>;

pub struct Configs {
    provider: Arc<CryptoProvider>,
    clock: Arc<dyn TimeProvider>,
    unverified: Built,
    profiles: BTreeMap<String, (Arc<TlsProfile>, Built)>,
}

impl Default for Configs {
    fn default() -> Self {
        Self::new(Arc::new(DefaultTimeProvider))
    }
}

impl Configs {
    pub fn new(clock: Arc<dyn TimeProvider>) -> Self {
        #[allow(deprecated, reason = "ring has no post-quantum key exchange")]
        let mut provider = ring::default_provider();
        // A short connection's cost is in deriving keys, and processors speed up only SHA-256.
        (provider.cipher_suites)
            .sort_by_key(|suite| suite.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
        Self {
            provider: Arc::new(provider),
            clock,
            unverified: Built::new(),
            profiles: BTreeMap::new(),
        }
    }

    pub fn set_profiles(&mut self, profiles: BTreeMap<String, Arc<TlsProfile>>) {
        let mut old = std::mem::take(&mut self.profiles);
        for (name, profile) in profiles {
            let unchanged = old.remove(&name).filter(|(old, _)| *old == profile);
            (self.profiles).insert(name, unchanged.unwrap_or((profile, Built::new())));
        }
    }

    pub fn connect(
        &mut self,
        target: &Target,
        backend: SocketAddr,
        token: u32,
        resumption: &mut Resumption,
    ) -> Result<Client, Unavailable> {
        let (profile, built) = match &target.profile {
            Some(name) => {
                let (profile, built) = self.profiles.get_mut(name).ok_or(Unavailable)?;
                (Some(&*profile), built)
            }
            None => (None, &mut self.unverified),
        };
        let shared = (built.entry(target.purpose))
            .or_insert_with(|| build(&self.provider, &self.clock, profile, target.purpose));
        let monitor = resumption.under(shared.as_ref().map_err(|_| Unavailable)?);
        let now = self.clock.current_time().ok_or(Unavailable)?.as_secs();
        monitor.sessions.forget_if_old(now, MAX_RESUMPTION_SECONDS);
        let name = target.name.clone().unwrap_or(backend.ip().into());
        Ok(Client::new(
            ClientConnection::new(monitor.config.clone(), name).map_err(|_| Unavailable)?,
            monitor.sessions.clone(),
            target.purpose,
            now + MAX_RESUMPTION_SECONDS - u64::from(token) % RESUMPTION_SPREAD_SECONDS,
        ))
    }
}

fn build(
    provider: &Arc<CryptoProvider>,
    clock: &Arc<dyn TimeProvider>,
    profile: Option<&Arc<TlsProfile>>,
    purpose: Purpose,
) -> Result<Arc<Shared>, Unavailable> {
    let verifier: Arc<dyn ServerCertVerifier> = match profile {
        Some(profile) => Arc::new(Verified::new(profile, provider)?),
        None => Arc::new(Unverified),
    };
    let mut config = ClientConfig::builder_with_details(provider.clone(), clock.clone())
        .with_safe_default_protocol_versions()
        .map_err(|_| Unavailable)?
        .dangerous()
        .with_custom_certificate_verifier(verifier)
        .with_no_client_auth();
    config.resumption = rustls::client::Resumption::disabled();
    config.alpn_protocols = match purpose {
        Purpose::Http1 => vec![b"http/1.1".into()],
        Purpose::Http2 => vec![b"h2".into()],
        Purpose::Handshake | Purpose::Other => Vec::new(),
    };
    let client = profile.and_then(|profile| profile.client.as_ref());
    Ok(Arc::new(Shared {
        config,
        certificate: (client.map(|client| certified_key(client, provider))).transpose()?,
        is_verified: profile.is_some(),
    }))
}

fn certified_key(
    client: &ClientCertificate,
    provider: &CryptoProvider,
) -> Result<Arc<CertifiedKey>, Unavailable> {
    let key = PrivateKeyDer::try_from(client.key.expose().to_vec()).map_err(|_| Unavailable)?;
    let key = (provider.key_provider.load_private_key(key)).map_err(|_| Unavailable)?;
    let chain = client.chain.iter().map(|der| der.clone().into()).collect();
    Ok(Arc::new(CertifiedKey::new(chain, key)))
}
