//! PEM files, as people save them.

use std::fs;
use std::path::Path;

use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::error::Fault;
use crate::files::read_at_most;
use crate::limits::MAX_PEM_BYTES;

/// A file may hold a key, so no message repeats any of it.
pub(super) struct PemFile<'a> {
    path: &'a Path,
    text: String,
}

impl<'a> PemFile<'a> {
    pub fn read(path: &'a Path) -> Result<Self, Fault> {
        let unreadable = |error| Fault::new(format!("cannot read {path:?}: {error}"));
        // Opening a named pipe would wait for a writer.
        if !fs::metadata(path).map_err(unreadable)?.is_file() {
            return Err(Fault::new(format!("{path:?} is not a regular file")));
        }
        let bytes = read_at_most(path, MAX_PEM_BYTES).map_err(unreadable)?;
        let bytes = bytes.ok_or_else(|| {
            let limit = MAX_PEM_BYTES >> 20;
            Fault::new(format!(
                "{path:?} is larger than {limit} MiB, which is the limit"
            ))
        })?;
        // Joining files leaves byte order marks inside, and blocks with no line break between them.
        let text = encoding_rs::UTF_8.decode(&bytes).0.replace('\u{feff}', "");
        let text = text.replace("-----BEGIN ", "\n-----BEGIN ");
        let lines = text.split(['\r', '\n']).map(str::trim);
        let text = lines.flat_map(|line| [line, "\n"]).collect::<String>();
        match text.trim().is_empty() {
            true => Err(Fault::new(format!("{path:?} is empty"))),
            false => Ok(Self { path, text }),
        }
    }

    /// At least one.
    pub fn certificates(&self) -> Result<Vec<CertificateDer<'static>>, Fault> {
        let all = CertificateDer::pem_slice_iter(self.text.as_bytes());
        match all.collect::<Result<Vec<_>, _>>() {
            Ok(all) if all.is_empty() => Err(self.lacks("certificate", "x509")),
            Ok(all) => Ok(all),
            Err(error) => Err(self.damaged(&error)),
        }
    }

    pub fn private_key(&self) -> Result<PrivateKeyDer<'static>, Fault> {
        let key = PrivateKeyDer::from_pem_slice(self.text.as_bytes());
        key.map_err(|error| match error {
            pem::Error::NoItemsFound if !self.is_encrypted() => self.lacks("private key", "pkey"),
            error => self.damaged(&error),
        })
    }

    fn is_encrypted(&self) -> bool {
        let marks = ["BEGIN ENCRYPTED PRIVATE KEY", "Proc-Type: 4,ENCRYPTED"];
        marks.iter().any(|mark| self.text.contains(mark))
    }

    /// `command` is the one of `openssl` that converts such a thing.
    fn lacks(&self, what: &str, command: &str) -> Fault {
        let path = self.path;
        match self.text.contains("-----BEGIN ") {
            true => Fault::new(format!("{path:?} holds no {what}"))
                .help("cert_file takes the certificate, and key_file its private key"),
            false => Fault::new(format!("{path:?} is not a PEM file")).help(format!(
                "if it is DER, convert it with: openssl {command} -inform der -in FILE"
            )),
        }
    }

    fn damaged(&self, error: &pem::Error) -> Fault {
        let path = self.path;
        match error {
            _ if self.is_encrypted() => Fault::new(format!("the key in {path:?} is encrypted"))
                .help("store it without a passphrase: openssl pkey -in FILE"),
            pem::Error::MissingSectionEnd { .. } => Fault::new(format!(
                "{path:?} is cut short: a PEM block has no END line"
            )),
            _ => Fault::new(format!("{path:?} has a damaged PEM block")),
        }
    }
}
