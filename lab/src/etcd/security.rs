//! Certificates and users for the lab's etcd.

use std::fs;
use std::process::Command;

use anyhow::Result;

use super::Etcd;
use crate::certificates::Certificates;
use crate::plan::{self, SPINE};

pub const USER: &str = "evpulse";
pub const PASSWORD: &str = "only for the lab";

impl Etcd {
    /// Makes `NAME.pem` and `NAME.key`, signed by `issuer` or else by itself.
    pub fn certify(&self, name: &str, issuer: Option<&str>) -> Result<()> {
        let certificates = Certificates::new(&self.netns, "etcd");
        let alt_names = format!("IP:{}", plan::loopback(self.family, SPINE));
        match issuer {
            Some(issuer) => certificates.issue(name, issuer, &alt_names),
            None => certificates.add_authority(name),
        }
    }

    pub(super) fn make_certificates(&self) -> Result<()> {
        self.certify("ca", None)?;
        // With no password, etcd takes a certificate's name for the user's. "client" is no user.
        for name in ["server", "client", "root"] {
            self.certify(name, Some("ca"))?;
        }
        Ok(fs::write(self.file("password"), format!("{PASSWORD}\n"))?)
    }

    pub(super) fn require_users(&self) -> Result<()> {
        let user = format!("{USER}:{PASSWORD}");
        let steps: [&[&str]; 7] = [
            &["user", "add", "root", "--no-password"],
            &["user", "grant-role", "root", "root"],
            &["user", "add", &user],
            &["role", "add", USER],
            &[
                "role",
                "grant-permission",
                USER,
                "--prefix",
                "readwrite",
                "/evpulse/",
            ],
            &["user", "grant-role", USER, USER],
            &["auth", "enable"],
        ];
        steps.iter().try_for_each(|step| self.ctl(step).map(drop))
    }

    pub(super) fn require_certificates(&self, etcd: &mut Command) {
        etcd.args(["--client-cert-auth", "--enable-grpc-gateway=false"]);
        etcd.arg("--trusted-ca-file").arg(self.file("ca.pem"));
        etcd.arg("--cert-file").arg(self.file("server.pem"));
        etcd.arg("--key-file").arg(self.file("server.key"));
    }

    pub(super) fn present_root(&self, etcdctl: &mut Command) {
        etcdctl.arg("--cacert").arg(self.file("ca.pem"));
        etcdctl.arg("--cert").arg(self.file("root.pem"));
        etcdctl.arg("--key").arg(self.file("root.key"));
    }

    /// The keys of `[fleet]` that let a host in.
    pub(super) fn credentials(&self) -> String {
        let files = [
            ("ca_file", "ca.pem"),
            ("cert_file", "client.pem"),
            ("key_file", "client.key"),
            ("password_file", "password"),
        ];
        let files = files.map(|(key, file)| format!("{key} = {:?}\n", self.file(file)));
        format!("{}user = \"{USER}\"\n", files.concat())
    }
}
