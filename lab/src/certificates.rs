//! ECDSA certificates for the lab's servers and their clients, made by `openssl`.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::netns::Netns;
use crate::process;

const NEW_KEY: &str = "-nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256";

/// Only `openssl ca` can date a certificate in the past, and it needs a config and a database.
const SIGNER_CONFIG: &str = "[ca]
default_ca = lab
[lab]
database = index
new_certs_dir = .
rand_serial = yes
default_md = sha256
copy_extensions = copy
policy = names
[names]
commonName = supplied
";

/// A set of certificates, each with a name. Their files are deleted with the lab.
pub struct Certificates {
    netns: Netns,
    label: String,
}

impl Certificates {
    /// The last day of a certificate from [`issue_expired`](Self::issue_expired).
    pub const EXPIRED_ON: &str = "2020-01-31";

    /// The files are `LABEL-NAME.pem` and `LABEL-NAME.key` in [`Netns::path`].
    pub fn new(netns: &Netns, label: &str) -> Self {
        let (netns, label) = (netns.clone(), label.to_owned());
        Self { netns, label }
    }

    pub fn certificate(&self, name: &str) -> PathBuf {
        self.file(name, "pem")
    }

    pub fn key(&self, name: &str) -> PathBuf {
        self.file(name, "key")
    }

    /// Makes an authority, which signs its own certificate.
    pub fn add_authority(&self, name: &str) -> Result<()> {
        let mut command = self.request(name, "pem");
        process::run(command.args(["-x509", "-days", "2"]), "").map(drop)
    }

    /// Makes or replaces a certificate that is valid for two days. `alt_names` is as OpenSSL
    /// spells it: `DNS:web.example,IP:198.18.0.11`.
    pub fn issue(&self, name: &str, issuer: &str, alt_names: &str) -> Result<()> {
        let mut command = self.request(name, "pem");
        command.args(["-x509", "-days", "2"]).args(leaf(alt_names));
        command.arg("-CA").arg(self.certificate(issuer));
        process::run(command.arg("-CAkey").arg(self.key(issuer)), "").map(drop)
    }

    /// As [`issue`](Self::issue), but it expired on [`EXPIRED_ON`](Self::EXPIRED_ON).
    pub fn issue_expired(&self, name: &str, issuer: &str, alt_names: &str) -> Result<()> {
        process::run(self.request(name, "csr").args(leaf(alt_names)), "")?;
        let dir = self.file(name, "signer");
        fs::create_dir_all(&dir)?;
        fs::write(dir.join("config"), SIGNER_CONFIG)?;
        fs::write(dir.join("index"), "")?;
        let end = format!("{}120000Z", Self::EXPIRED_ON.replace('-', ""));
        let mut command = Command::new("openssl");
        command.current_dir(dir);
        command.args("ca -batch -notext -config config -startdate 20190101000000Z".split(' '));
        command.args(["-enddate", &end]);
        command.arg("-cert").arg(self.certificate(issuer));
        command.arg("-keyfile").arg(self.key(issuer));
        command.arg("-in").arg(self.file(name, "csr"));
        process::run(command.arg("-out").arg(self.certificate(name)), "").map(drop)
    }

    /// An `openssl req` that makes a new key, and writes to the file with this `extension`.
    fn request(&self, name: &str, extension: &str) -> Command {
        let mut command = Command::new("openssl");
        command.arg("req").args(NEW_KEY.split(' '));
        command.args(["-subj", &format!("/CN={name}")]);
        command.arg("-keyout").arg(self.key(name));
        command.arg("-out").arg(self.file(name, extension));
        command
    }

    fn file(&self, name: &str, extension: &str) -> PathBuf {
        (self.netns).path(&format!("{}-{name}.{extension}", self.label))
    }
}

/// The arguments for a certificate that is no authority.
fn leaf(alt_names: &str) -> [String; 4] {
    let alt_names = format!("subjectAltName={alt_names}");
    let no_authority = "basicConstraints=CA:FALSE";
    ["-addext", no_authority, "-addext", &alt_names].map(String::from)
}
