//! The TLS session that one monitor resumes.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustls::client::{
    ClientSessionStore, ResolvesClientCert, Tls12ClientSessionValue, Tls13ClientSessionValue,
};
use rustls::pki_types::ServerName;
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, NamedGroup, SignatureScheme};

use super::configs::Shared;

/// What a monitor keeps between its connections in order to resume TLS sessions.
#[derive(Default)]
pub struct Resumption(Option<Monitor>);

pub(super) struct Monitor {
    shared: Arc<Shared>,
    /// The shared config with this monitor's sessions. rustls finds sessions by name alone, and
    /// the backends of a pool have the same name.
    pub config: Arc<ClientConfig>,
    pub sessions: Arc<Sessions>,
}

impl Resumption {
    /// Starts afresh if the settings are not those of the last connection.
    pub(super) fn under(&mut self, shared: &Arc<Shared>) -> &Monitor {
        (self.0).take_if(|monitor| !Arc::ptr_eq(&monitor.shared, shared));
        self.0.get_or_insert_with(|| {
            let sessions = Arc::new(Sessions {
                certificate: shared.certificate.clone(),
                is_verified: shared.is_verified,
                state: Mutex::default(),
            });
            let mut config = shared.config.clone();
            config.resumption = rustls::client::Resumption::store(sessions.clone());
            config.client_auth_cert_resolver = sessions.clone();
            Monitor {
                shared: shared.clone(),
                config: Arc::new(config),
                sessions,
            }
        })
    }
}

/// It also supplies our certificate, since only so does rustls tell that a server has asked for it.
#[derive(Debug)]
pub struct Sessions {
    certificate: Option<Arc<CertifiedKey>>,
    is_verified: bool,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    session: Option<Session>,
    group: Option<NamedGroup>,
    /// In seconds since 1970.
    resume_until: u64,
    certificate_requests: u32,
}

#[derive(Debug)]
enum Session {
    Tls12(Tls12ClientSessionValue),
    Tls13(Tls13ClientSessionValue),
}

impl Sessions {
    /// A full handshake has shown a certificate that is valid until `expires`.
    pub fn begin(&self, resume_until: u64, expires: Option<u64>) {
        let expires = expires.filter(|_| self.is_verified).unwrap_or(u64::MAX);
        self.state().resume_until = resume_until.min(expires);
    }

    /// The end is further off than `longest` only if the clock has been set back.
    pub fn forget_if_old(&self, now: u64, longest: u64) {
        let mut state = self.state();
        if !(1..=longest).contains(&state.resume_until.saturating_sub(now)) {
            state.session = None;
        }
    }

    pub fn forget(&self) {
        self.state().session = None;
    }

    pub fn has_certificate(&self) -> bool {
        self.certificate.is_some()
    }

    pub fn certificate_requests(&self) -> u32 {
        self.state().certificate_requests
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ClientSessionStore for Sessions {
    fn set_kx_hint(&self, _: ServerName<'static>, group: NamedGroup) {
        self.state().group = Some(group);
    }

    fn kx_hint(&self, _: &ServerName) -> Option<NamedGroup> {
        self.state().group
    }

    fn set_tls12_session(&self, _: ServerName<'static>, session: Tls12ClientSessionValue) {
        self.state().session = Some(Session::Tls12(session));
    }

    fn tls12_session(&self, _: &ServerName) -> Option<Tls12ClientSessionValue> {
        match &self.state().session {
            Some(Session::Tls12(session)) => Some(session.clone()),
            _ => None,
        }
    }

    fn remove_tls12_session(&self, _: &ServerName<'static>) {
        (self.state().session).take_if(|session| matches!(session, Session::Tls12(_)));
    }

    fn insert_tls13_ticket(&self, _: ServerName<'static>, ticket: Tls13ClientSessionValue) {
        self.state().session = Some(Session::Tls13(ticket));
    }

    fn take_tls13_ticket(&self, _: &ServerName<'static>) -> Option<Tls13ClientSessionValue> {
        match (self.state().session).take_if(|session| matches!(session, Session::Tls13(_))) {
            Some(Session::Tls13(ticket)) => Some(ticket),
            _ => None,
        }
    }
}

impl ResolvesClientCert for Sessions {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        let mut state = self.state();
        state.certificate_requests = state.certificate_requests.wrapping_add(1);
        self.certificate.clone()
    }

    fn has_certs(&self) -> bool {
        self.has_certificate()
    }
}
