//! The `[tls.NAME]` sections. Their files are read with the config, so a reload renews them.

mod pem;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use evpulse_engine::{ClientCertificate, Secret, TlsProfile};
use rustls::crypto::ring::sign::any_supported_type;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use rustls::{InconsistentKeys, RootCertStore};
use serde::Serialize;

use self::pem::PemFile;
use crate::check;
use crate::error::{Fault, Problems, quoted};
use crate::limits::MAX_TLS_SECTIONS;
use crate::node::Value;
use crate::pool::PoolSpec;
use crate::table::{Located, Table, spells};
use crate::value;

/// Where Debian, Red Hat, SUSE and Alpine keep the system's authorities.
const SYSTEM_BUNDLES: &[&str] = &[
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
const KEYS: [&str; 3] = ["ca_file", "cert_file", "key_file"];

pub(crate) type TlsSections = BTreeMap<String, TlsSection>;

#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct TlsSection {
    #[serde(skip_serializing_if = "Option::is_none")]
    ca_file: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cert_file: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key_file: Option<PathBuf>,
    #[serde(skip)]
    pub profile: Arc<TlsProfile>,
}

/// The file of the authorities that this system trusts.
pub fn system_bundle() -> &'static Path {
    let mut bundles = SYSTEM_BUNDLES.iter().map(Path::new);
    (bundles.find(|it| it.exists())).unwrap_or(Path::new(SYSTEM_BUNDLES[0]))
}

/// A section that is wrong is still given, so that the pools that name it are not blamed too.
pub(crate) fn read(top: &mut Table<'_>) -> TlsSections {
    let reader = top.reader;
    let mut sections = TlsSections::new();
    let entries = top.node("tls").and_then(|node| reader.entries("tls", node));
    for (index, entry) in entries.into_iter().flatten().enumerate() {
        let report = |fault: Fault| reader.report(entry.key_span, fault.of("tls"));
        if index == MAX_TLS_SECTIONS {
            let cause =
                format!("there are more than {MAX_TLS_SECTIONS} sections, which is the limit");
            report(Fault::new(cause));
            break;
        }
        if !entry.node.is_table() && KEYS.iter().any(|key| spells(&entry.key, key)) {
            let help = "write [tls.NAME], and tls = \"NAME\" in the checks that use it";
            report(Fault::new("the section has no name").help(help));
            continue;
        }
        match section_name(Value::Text(entry.key)) {
            Ok(name) if sections.contains_key(&name) => {
                report(Fault::new(format!("{} is given twice", quoted(&name))));
            }
            Ok(name) => {
                let title = format!("tls.{name}");
                let section = reader.table(&title, entry.node, |it| read_section(it, &title));
                sections.insert(name, section.unwrap_or_default());
            }
            Err(fault) => report(fault),
        }
    }
    sections
}

fn section_name(value: Value<'_>) -> Result<String, Fault> {
    let name = value::name(value)?;
    match value::flag(Value::Text(name.as_str().into())) {
        Ok(flag) => Err(Fault::new(format!(
            "a section cannot be called {name:?}, since tls = {flag} has a meaning of its own"
        ))),
        Err(_) => Ok(name),
    }
}

fn read_section(table: &mut Table<'_>, title: &str) -> Option<TlsSection> {
    let reader = table.reader;
    if table.find("key_file").is_some() {
        table.require(&["cert_file"]);
    }
    let before = reader.problems.count();
    let [ca_file, cert_file, key_file] = KEYS.map(|key| table.located(key, value::path));
    if reader.problems.count() > before {
        return None;
    }
    let report = |key: &str, file: &Located<PathBuf>, fault: Fault| {
        reader.report(file.span, fault.of(key).of(title));
    };

    let authorities = match &ca_file {
        Some(file) => authorities(&file.value).map_err(|fault| report("ca_file", file, fault)),
        None => system_authorities().map_err(|fault| {
            let fault = fault.help("install the package ca-certificates, or set ca_file");
            reader.report(table.span, fault.of("the system's bundle").of(title));
        }),
    };
    let client = cert_file.as_ref().map(|cert_file| {
        let chain = PemFile::read(&cert_file.value).and_then(|file| file.certificates());
        let chain = chain.map_err(|fault| report("cert_file", cert_file, fault))?;
        // Without key_file, the key is in the certificate's file.
        let (key, file) = match &key_file {
            Some(key_file) => ("key_file", key_file),
            None => ("cert_file", cert_file),
        };
        let private_key = PemFile::read(&file.value).and_then(|file| file.private_key());
        private_key
            .and_then(|it| client_certificate(chain, it, &cert_file.value, &file.value))
            .map_err(|fault| report(key, file, fault))
    });
    Some(TlsSection {
        profile: Arc::new(TlsProfile {
            authorities: authorities.ok()?,
            client: client.transpose().ok()?,
        }),
        ca_file: ca_file.map(|it| it.value),
        cert_file: cert_file.map(|it| it.value),
        key_file: key_file.map(|it| it.value),
    })
}

fn is_authority(certificate: &CertificateDer<'_>) -> bool {
    RootCertStore::empty().add(certificate.clone()).is_ok()
}

fn authorities(path: &Path) -> Result<Vec<Vec<u8>>, Fault> {
    let certificates = PemFile::read(path)?.certificates()?;
    match certificates.iter().position(|it| !is_authority(it)) {
        Some(index) => Err(Fault::new(format!(
            "certificate {} of {path:?} is not a valid X.509 certificate",
            index + 1
        ))),
        None => Ok(certificates.iter().map(|it| it.to_vec()).collect()),
    }
}

/// The operator did not choose these, so one that cannot be used is left out.
fn system_authorities() -> Result<Vec<Vec<u8>>, Fault> {
    let certificates = PemFile::read(system_bundle())?.certificates()?;
    let usable = certificates.iter().filter(|it| is_authority(it));
    Ok(usable.map(|it| it.to_vec()).collect())
}

fn client_certificate(
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
    cert_file: &Path,
    key_file: &Path,
) -> Result<ClientCertificate, Fault> {
    let certificate = ClientCertificate {
        chain: chain.iter().map(|it| it.to_vec()).collect(),
        key: Secret::new(key.secret_der()),
    };
    match any_supported_type(&key).and_then(|key| CertifiedKey::new(chain, key).keys_match()) {
        Ok(()) => Ok(certificate),
        Err(rustls::Error::InconsistentKeys(InconsistentKeys::KeyMismatch)) => {
            Err(Fault::new(format!(
                "the key in {key_file:?} is not that of the first certificate in {cert_file:?}"
            ))
            .help("renew both files before a reload, and put the client's own certificate first"))
        }
        Err(rustls::Error::InvalidCertificate(_)) => Err(Fault::new(format!(
            "the first certificate in {cert_file:?} is not a valid X.509 version 3 certificate"
        ))
        .help("issue it with an extension, such as extendedKeyUsage = clientAuth")),
        Err(_) => Err(
            Fault::new(format!("the key in {key_file:?} cannot be used"))
                .help("use RSA of 2048 to 4096 bits, ECDSA on P-256 or P-384, or Ed25519"),
        ),
    }
}

/// Reports each check that names a section which the config lacks.
pub(crate) fn check_names(sections: &TlsSections, pools: &[PoolSpec], problems: &Problems) {
    for pool in pools {
        for located in &pool.check.list {
            let named = check::tls_section(&located.value);
            if let Some(name) = named.filter(|name| !sections.contains_key(*name)) {
                pool.report(problems, located.span, || no_section(name, sections.keys()));
            }
        }
    }
}

/// The fault of a check that names a section which is not among `known`.
pub(crate) fn no_section<'a>(name: &str, known: impl Iterator<Item = &'a String>) -> Fault {
    let known: Vec<_> = known.map(String::as_str).collect();
    Fault::new(format!("tls: the config file has no section [tls.{name}]"))
        .help("add that section, or set tls = true to verify no certificate")
        .guess(name, &known)
}
