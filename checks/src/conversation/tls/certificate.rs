//! Judges a backend's certificate, and reads its dates.

use std::sync::Arc;

use der::asn1::{AnyRef, GeneralizedTime, UtcTime};
use der::{Decode, Reader, SliceReader, Tag, Tagged};
use evpulse_engine::TlsProfile;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

use crate::conversation::Unavailable;

#[derive(Clone, Copy)]
pub struct Validity {
    pub not_before: UnixTime,
    pub not_after: UnixTime,
}

/// Reads no more of the certificate than it must (RFC 5280, section 4.1), so any version will do.
pub fn validity(certificate: &[u8]) -> Option<Validity> {
    let signed = elements(AnyRef::from_der(certificate).ok()?).next()?;
    // The sequences before it are the signature's algorithm and the issuer.
    let validity = (elements(signed).filter(|field| field.tag() == Tag::Sequence)).nth(2)?;
    let mut times = elements(validity).map(|time| {
        let since_1970 = match time.tag() {
            Tag::UtcTime => time.decode_as::<UtcTime>().ok()?.to_unix_duration(),
            _ => time.decode_as::<GeneralizedTime>().ok()?.to_unix_duration(),
        };
        Some(UnixTime::since_unix_epoch(since_1970))
    });
    Some(Validity {
        // A date before 1970 cannot be read.
        not_before: (times.next()?).unwrap_or(UnixTime::since_unix_epoch(Default::default())),
        not_after: times.next()??,
    })
}

fn elements(sequence: AnyRef<'_>) -> impl Iterator<Item = AnyRef<'_>> {
    let mut reader = SliceReader::new(sequence.value()).ok();
    std::iter::from_fn(move || reader.as_mut()?.decode().ok())
}

/// Verifies against a profile's authorities.
#[derive(Debug)]
pub struct Verified {
    profile: Arc<TlsProfile>,
    webpki: Arc<WebPkiServerVerifier>,
}

impl Verified {
    pub fn new(
        profile: &Arc<TlsProfile>,
        provider: &Arc<CryptoProvider>,
    ) -> Result<Self, Unavailable> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(profile.authorities.iter().map(|der| der[..].into()));
        let builder = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone());
        Ok(Self {
            profile: profile.clone(),
            webpki: builder.build().map_err(|_| Unavailable)?,
        })
    }
}

impl ServerCertVerifier for Verified {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        time: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if !self
            .profile
            .authorities
            .iter()
            .any(|der| der[..] == leaf[..])
        {
            return (self.webpki).verify_server_cert(leaf, intermediates, name, ocsp, time);
        }
        // The certificate itself is trusted. webpki would refuse it if it is marked as an
        // authority, as those of `openssl req -x509` are.
        let Validity {
            not_before,
            not_after,
        } = validity(leaf).ok_or(CertificateError::BadEncoding)?;
        if time > not_after {
            return Err(CertificateError::ExpiredContext { time, not_after }.into());
        }
        if time < not_before {
            return Err(CertificateError::NotValidYetContext { time, not_before }.into());
        }
        verify_server_name(&ParsedCertificate::try_from(leaf)?, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.webpki.verify_tls12_signature(message, leaf, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.webpki.verify_tls13_signature(message, leaf, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.webpki.supported_verify_schemes()
    }
}

/// Accepts any certificate. A signature by a key that nobody vouches for proves nothing, so that
/// is not verified either, which lets X.509 version 1 and keys unknown to ring pass.
#[derive(Debug)]
pub struct Unverified;

impl ServerCertVerifier for Unverified {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![
            SignatureScheme::ECDSA_NISTP256_SHA256,
            SignatureScheme::ECDSA_NISTP384_SHA384,
            SignatureScheme::ECDSA_NISTP521_SHA512,
            SignatureScheme::ED25519,
            SignatureScheme::ED448,
            SignatureScheme::RSA_PSS_SHA256,
            SignatureScheme::RSA_PSS_SHA384,
            SignatureScheme::RSA_PSS_SHA512,
            SignatureScheme::RSA_PKCS1_SHA256,
            SignatureScheme::RSA_PKCS1_SHA384,
            SignatureScheme::RSA_PKCS1_SHA512,
        ]
    }
}
