//! TLS 1.2 and 1.3 on one connection, by rustls.

mod certificate;
mod configs;
mod sessions;

use std::io::{BufRead, Write};
use std::sync::Arc;

use evpulse_engine::{DataFailure, Malformed, TlsFailure};
use rustls::pki_types::UnixTime;
use rustls::{
    AlertDescription, CertificateError, ClientConnection, Error, HandshakeKind, InvalidMessage,
    ProtocolVersion,
};

use configs::Purpose;
pub use configs::{Configs, Target};
pub use sessions::Resumption;
use sessions::Sessions;

/// For each request. rustls copies the certificates for each ticket, so they are not cheap.
const MAX_TICKETS: u32 = 32;
/// A session is kept only if its certificates and its ticket came in less than this.
const MAX_SESSION_BYTES: usize = 24 << 10;
/// rustls buffers no more than one handshake message.
const MAX_BUFFERED_BYTES: usize = 64 << 10;

pub struct Client {
    connection: ClientConnection,
    sessions: Arc<Sessions>,
    purpose: Purpose,
    stage: Stage,
    /// If this handshake is a full one, its session is resumed until then.
    resume_until: u64,
    certificate_expires: Option<i64>,
    was_asked_for_certificate: bool,
    max_tickets: u32,
    /// The bytes that have come since the last of the application's.
    pending_bytes: usize,
    certificate_bytes: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Handshake,
    /// In TLS 1.3 the client has finished before the server judges its certificate, or the lack of
    /// one. A check that sends no request closes, and waits for a sign of that judgement.
    AwaitingAcceptance,
    Established,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Peer {
    Open,
    /// It has sent `close_notify`.
    Closed,
}

impl Client {
    fn new(
        mut connection: ClientConnection,
        sessions: Arc<Sessions>,
        purpose: Purpose,
        resume_until: u64,
    ) -> Self {
        connection.set_buffer_limit(None);
        Self {
            connection,
            sessions,
            purpose,
            stage: Stage::Handshake,
            resume_until,
            certificate_expires: None,
            was_asked_for_certificate: false,
            max_tickets: MAX_TICKETS,
            pending_bytes: 0,
            certificate_bytes: 0,
        }
    }

    pub fn is_established(&self) -> bool {
        self.stage == Stage::Established
    }

    pub fn certificate_expires(&self) -> Option<i64> {
        self.certificate_expires
    }

    pub fn held_bytes(&self) -> usize {
        self.certificate_bytes + self.pending_bytes.min(MAX_BUFFERED_BYTES)
    }

    /// Takes some bytes from the front of `bytes`. Call [`Self::drain`] before the next.
    pub fn read(&mut self, bytes: &mut &[u8]) -> Result<Peer, DataFailure> {
        let tickets = self.connection.tls13_tickets_received();
        if tickets > self.max_tickets {
            return Err(DataFailure::Malformed(Malformed::Flood));
        }
        let was_handshaking = self.connection.is_handshaking();
        let requests = self.sessions.certificate_requests();
        self.pending_bytes += match self.connection.read_tls(bytes) {
            Ok(length) => length,
            Err(_) => return Err(DataFailure::Tls(TlsFailure::Handshake)),
        };
        let processed = self.connection.process_new_packets();
        self.was_asked_for_certificate |= self.sessions.certificate_requests() != requests;
        let has_finished = was_handshaking && !self.connection.is_handshaking();
        let has_ticket = self.connection.tls13_tickets_received() != tickets;
        let session_bytes = self.certificate_bytes + self.pending_bytes;
        if (has_finished || has_ticket) && session_bytes > MAX_SESSION_BYTES {
            self.sessions.forget();
        }
        if has_finished {
            self.finish_handshake()?;
        }
        let state = processed.map_err(|error| self.fail(&error))?;
        let is_accepted =
            has_ticket || state.peer_has_closed() || state.plaintext_bytes_to_read() > 0;
        if self.stage == Stage::AwaitingAcceptance && is_accepted {
            self.stage = Stage::Established;
        }
        Ok(match state.peer_has_closed() {
            true => Peer::Closed,
            false => Peer::Open,
        })
    }

    /// Hands over the application's bytes that have been decrypted.
    pub fn drain(&mut self, mut take: impl FnMut(&[u8])) {
        let mut reader = self.connection.reader();
        while let Ok(text @ [_, ..]) = reader.fill_buf() {
            take(text);
            let length = text.len();
            reader.consume(length);
            self.pending_bytes = 0;
        }
    }

    pub fn send(&mut self, text: &[u8]) {
        // With no limit on the buffer, this cannot fail.
        let _ = self.connection.writer().write_all(text);
    }

    pub fn flush(&mut self, output: &mut Vec<u8>) {
        while self.connection.wants_write() && matches!(self.connection.write_tls(output), Ok(1..))
        {
        }
    }

    pub fn close(&mut self, output: &mut Vec<u8>) {
        self.connection.send_close_notify();
        self.flush(output);
    }

    pub fn renew_allowance(&mut self) {
        let tickets = self.connection.tls13_tickets_received();
        self.max_tickets = tickets.saturating_add(MAX_TICKETS);
    }

    /// Takes a FIN with no alert before it as acceptance, if we had a certificate to show.
    pub fn accept_by_fin(&mut self) -> bool {
        let accepts = self.stage == Stage::AwaitingAcceptance && self.sessions.has_certificate();
        if accepts {
            self.stage = Stage::Established;
        }
        accepts
    }

    fn finish_handshake(&mut self) -> Result<(), DataFailure> {
        let chain = self.connection.peer_certificates().unwrap_or_default();
        let validity = chain.first().and_then(|leaf| certificate::validity(leaf));
        self.certificate_expires = validity.map(|validity| seconds(validity.not_after));
        self.certificate_bytes = chain.iter().map(|certificate| certificate.len()).sum();
        self.pending_bytes = 0;
        if self.connection.handshake_kind() != Some(HandshakeKind::Resumed) {
            let expires = validity.map(|validity| validity.not_after.as_secs());
            self.sessions.begin(self.resume_until, expires);
        }
        if self.purpose == Purpose::Http2 && self.connection.alpn_protocol().is_none() {
            return Err(DataFailure::Malformed(Malformed::NotHttp2));
        }
        let is_tls13 = self.connection.protocol_version() == Some(ProtocolVersion::TLSv1_3);
        self.stage = Stage::Established;
        if self.purpose == Purpose::Handshake && is_tls13 && self.was_asked_for_certificate {
            self.stage = Stage::AwaitingAcceptance;
            self.connection.send_close_notify();
        }
        Ok(())
    }

    fn fail(&mut self, error: &Error) -> DataFailure {
        // A session that the server cannot resume properly must not fail every check.
        if !self.is_established() {
            self.sessions.forget();
        }
        DataFailure::Tls(match error {
            Error::AlertReceived(AlertDescription::NoApplicationProtocol)
                if self.purpose == Purpose::Http2 =>
            {
                return DataFailure::Malformed(Malformed::NotHttp2);
            }
            Error::AlertReceived(alert) => TlsFailure::Alert(u8::from(*alert)),
            Error::InvalidCertificate(error) => {
                let failure = certificate_failure(error);
                if let TlsFailure::Expired(date) = failure {
                    self.certificate_expires = Some(date);
                }
                failure
            }
            Error::InvalidMessage(
                InvalidMessage::InvalidContentType | InvalidMessage::UnknownProtocolVersion,
            ) if self.connection.protocol_version().is_none() => TlsFailure::NotTls,
            _ => TlsFailure::Handshake,
        })
    }
}

fn certificate_failure(error: &CertificateError) -> TlsFailure {
    match error {
        CertificateError::ExpiredContext { not_after, .. } => {
            TlsFailure::Expired(seconds(*not_after))
        }
        CertificateError::NotValidYetContext { not_before, .. } => {
            TlsFailure::NotValidBefore(seconds(*not_before))
        }
        CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. } => {
            TlsFailure::WrongName
        }
        CertificateError::UnknownIssuer => TlsFailure::UnknownAuthority,
        _ => TlsFailure::BadCertificate,
    }
}

fn seconds(time: UnixTime) -> i64 {
    time.as_secs().try_into().unwrap_or(i64::MAX)
}
