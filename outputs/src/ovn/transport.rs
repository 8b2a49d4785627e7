//! A byte stream to a server: a Unix socket, TCP, or TLS.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsConnector;

use crate::unix;
use evpulse_config::ovn::{Remote, Tls};

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

/// Reads the TLS files each time, so that renewed ones need no reload.
pub async fn connect(remote: &Remote, files: Option<&Tls>) -> Result<Box<dyn Stream>> {
    let (tls, host, port) = match remote {
        Remote::Unix(path) => {
            let stream = UnixStream::connect(path).await;
            let stream = stream.map_err(|error| unix::unreachable(&error, "ovsdb-server"))?;
            return Ok(Box::new(stream));
        }
        Remote::Network { tls, host, port } => (*tls, host.as_str(), *port),
    };
    let stream = TcpStream::connect((host, port)).await;
    let stream = stream.context("cannot connect")?;
    stream.set_nodelay(true)?;
    if !tls {
        return Ok(Box::new(stream));
    }
    let files = files.context("it needs key_file, cert_file and ca_file")?;
    let name = ServerName::try_from(files.server_name.as_deref().unwrap_or(host).to_owned())?;
    let connector = TlsConnector::from(Arc::new(client_config(files)?));
    let stream = connector.connect(name, stream).await;
    Ok(Box::new(stream.context("the TLS handshake failed")?))
}

fn client_config(files: &Tls) -> Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates("ca_file", &files.ca_file)? {
        (roots.add(certificate)).with_context(|| unusable("ca_file", &files.ca_file))?;
    }
    let own = certificates("cert_file", &files.cert_file)?;
    let key = PrivateKeyDer::from_pem_file(&files.key_file)
        .with_context(|| unusable("key_file", &files.key_file))?;
    #[expect(
        deprecated,
        reason = "the etcd client uses ring too, and one provider is enough"
    )]
    let provider = Arc::new(crypto::ring::default_provider());
    let verifier = Authority {
        roots,
        algorithms: provider.signature_verification_algorithms,
        check_name: files.server_name.is_some(),
    };
    ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_client_auth_cert(own, key)
        .context("cannot use key_file with cert_file")
}

fn certificates(key: &str, path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let all = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let all = all.with_context(|| unusable(key, path))?;
    ensure!(
        !all.is_empty(),
        "{}: it holds no PEM certificate",
        unusable(key, path)
    );
    Ok(all)
}

fn unusable(key: &str, path: &Path) -> String {
    format!("cannot use {key} {}", path.display())
}

/// Requires a certificate from the authority. OVN's own clients look at no name, so its
/// certificates seldom have the server's, and ours is checked only on request.
#[derive(Debug)]
struct Authority {
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
    check_name: bool,
}

impl ServerCertVerifier for Authority {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let parsed = ParsedCertificate::try_from(certificate)?;
        let (roots, algorithms) = (&self.roots, self.algorithms.all);
        verify_server_cert_signed_by_trust_anchor(&parsed, roots, chain, now, algorithms)?;
        if self.check_name {
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
