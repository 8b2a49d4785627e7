//! Handshakes and certificates, for the types `tls` and `https`.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Context, Result, ensure};
use evpulse_lab::servers::Nginx;
use evpulse_lab::{Certificates, Signal, WAIT_TIMEOUT, wait_for};

use crate::rig::{Case, Rig, SERVER_NAMES, tls};

const EXPIRED: &str = "the certificate expired on 2020-01-31";
const WRONG_NAME: &str = "the certificate is for another name";
const UNKNOWN_AUTHORITY: &str = "the certificate is from an unknown authority";

/// A rig with three more certificates: `expired`, `misnamed`, and `foreign` from `other-ca`.
fn rig_with_bad_certificates() -> Result<Rig> {
    let rig = Rig::new()?;
    let certificates = &rig.certificates;
    certificates.issue_expired("expired", "ca", SERVER_NAMES)?;
    certificates.issue("misnamed", "ca", "DNS:other.example")?;
    certificates.add_authority("other-ca")?;
    certificates.issue("foreign", "other-ca", SERVER_NAMES)?;
    Ok(rig)
}

/// An nginx `server` that answers 200 over TLS.
fn site(rig: &Rig, port: u16, certificate: &str, lines: &str) -> String {
    let listen = Nginx::listen(port, "ssl");
    let certificate = Nginx::present(&rig.certificates, certificate);
    format!("server {{ {listen} {certificate} {lines} return 200; }}\n")
}

/// Port 1302 speaks only TLS 1.2, and 1303 only TLS 1.3.
fn site_for_each_version(rig: &Rig, certificate: &str, lines: &str) -> String {
    let one = |minor: u16| {
        let lines = format!("ssl_protocols TLSv1.{minor}; {lines}");
        site(rig, 1300 + minor, certificate, &lines)
    };
    one(2) + &one(3)
}

fn both_types_and_versions(keys: &str) -> Vec<Case> {
    let both = |port| ["tls", "https"].map(|kind| tls(port, &format!("type = '{kind}', {keys}")));
    [1302, 1303].map(both).concat()
}

#[test]
fn a_verified_check_goes_down_for_each_bad_certificate_and_up_again() -> Result<()> {
    let mut rig = rig_with_bad_certificates()?;
    let healthy = site_for_each_version(&rig, "server", "");
    let mut nginx = Nginx::start(rig.backend().netns(), &healthy)?;
    // The first is verified against the backend's address.
    let keys = ["tls = 'lab'", "tls = 'lab', server_name = 'web.example'"];
    rig.check(&keys.map(both_types_and_versions).concat())?;
    for (certificate, detail) in [
        ("expired", EXPIRED),
        ("misnamed", WRONG_NAME),
        ("foreign", UNKNOWN_AUTHORITY),
    ] {
        nginx.restart_with(&site_for_each_version(&rig, certificate, ""))?;
        rig.wait_all_down("tls", detail)?;
        nginx.restart_with(&healthy)?;
        rig.wait_as_at_first()?;
    }

    let [a, b] = [1302, 1303].map(|port| Nginx::listen(port, ""));
    nginx.restart_with(&format!("server {{ {a} {b} return 200; }}"))?;
    rig.wait_all_down("tls", "the answer is not TLS")?;
    nginx.restart_with(&healthy)?;
    rig.wait_as_at_first()
}

#[test]
fn a_handshake_goes_down_when_nginx_hangs_or_ends_and_up_again() -> Result<()> {
    let mut rig = Rig::new()?;
    let sites = site_for_each_version(&rig, "server", "");
    let mut nginx = Nginx::start(rig.backend().netns(), &sites)?;
    rig.check(&[1302, 1303].map(|port| tls(port, "type = 'tls'")))?;
    rig.survive_outages(&mut nginx.server)?;
    ensure!(nginx.requests()?.is_empty(), "a handshake made a request");
    Ok(())
}

#[test]
fn without_a_section_any_certificate_passes_and_the_status_says_so() -> Result<()> {
    let mut rig = rig_with_bad_certificates()?;
    let sites = [
        (1, "expired"),
        (2, "misnamed"),
        (3, "foreign"),
        (4, "server"),
    ];
    let sites = sites.map(|(port, certificate)| site(&rig, port, certificate, ""));
    let _nginx = Nginx::start(rig.backend().netns(), &sites.concat())?;
    rig.check(&[
        tls(1, "type = 'https'"),
        tls(2, "type = 'tls'"),
        tls(3, "type = 'http', tls = true"),
        tls(4, "type = 'https', tls = 'lab'"),
    ])?;
    // A resumed session shows no certificate, and the status must still have it.
    rig.wait_checks(2)?;
    let certificate = |index| {
        let backend = rig.statuses(index)?.remove(0);
        backend.certificate.context("the status has no certificate")
    };
    let [expired, verified] = [certificate(0)?, certificate(3)?];
    assert_eq!(
        [&*expired.trust, &verified.trust],
        ["unverified", "verified"]
    );
    let noon = format!("{}T12:00:00Z", Certificates::EXPIRED_ON);
    assert_eq!(expired.expires.as_ref(), Some(&noon));
    ensure!(verified.expires > Some(noon), "{verified:?}");
    Ok(())
}

#[test]
fn sni_chooses_the_server() -> Result<()> {
    let mut rig = rig_with_bad_certificates()?;
    let sites = [
        ("server", "ssl_reject_handshake on;"),
        ("server", "server_name web.example;"),
        ("misnamed", "server_name other.example;"),
    ];
    let sites = sites.map(|(certificate, lines)| site(&rig, 443, certificate, lines));
    let nginx = Nginx::start(rig.backend().netns(), &sites.concat())?;
    let https = |keys: &str| tls(443, &format!("type = 'https', tls = 'lab', {keys}"));
    let rejected = "TLS alert unrecognized_name";
    rig.check(&[
        https("path = '/by-host', host = 'web.example'"),
        https("path = '/by-name', host = 'web.example', server_name = 'other.example'"),
        tls(
            443,
            "type = 'tls', tls = 'lab', server_name = 'other.example'",
        ),
        https("server_name = 'unknown.example'").down("tls", rejected),
        // An address is never sent in SNI.
        https("path = '/'").down("tls", rejected),
    ])?;
    let requests = nginx.requests()?;
    let names = requests.iter().map(|it| (&*it.uri, &*it.server_name));
    let wanted = [("/by-host", "web.example"), ("/by-name", "other.example")];
    assert_eq!(names.collect::<BTreeSet<_>>(), wanted.into());
    Ok(())
}

#[test]
fn each_backends_sessions_are_resumed_in_both_versions() -> Result<()> {
    let mut rig = Rig::new()?;
    // Two servers with one name, neither of which can read the other's tickets.
    rig.add_backend(3, 13)?;
    let sites = site_for_each_version(&rig, "server", "");
    let start = |backend: &evpulse_lab::Backend| Nginx::start(backend.netns(), &sites);
    let servers = [start(&rig.backends[0])?, start(&rig.backends[1])?];
    let keys = ["path = '/unverified'", "path = '/verified', tls = 'lab'"];
    let both = |port| {
        keys.map(|keys| {
            tls(
                port,
                &format!("type = 'https', host = 'web.example', {keys}"),
            )
        })
    };
    rig.check(&[1302, 1303].map(both).concat())?;

    // Each server has a monitor for each key, version and family.
    const MONITORS: usize = 8;
    wait_for("three resumed sessions in a row", WAIT_TIMEOUT, || {
        for nginx in &servers {
            let requests = nginx.requests()?;
            let monitors = requests.iter().map(|it| (&it.uri, &it.tls, &it.client));
            let monitors: BTreeSet<_> = monitors.collect();
            ensure!(monitors.len() == MONITORS, "it saw only {monitors:?}");
            for monitor in monitors {
                let own = requests
                    .iter()
                    .filter(|it| (&it.uri, &it.tls, &it.client) == monitor);
                let resumed: Vec<_> = own.map(|it| it.resumed()).collect();
                ensure!(resumed.ends_with(&[true; 3]), "{monitor:?}: {resumed:?}");
            }
        }
        Ok(())
    })
}

/// nginx finishes the handshake with a client that has no good certificate, and then answers 400.
fn site_for_known_clients(rig: &Rig) -> String {
    let authority = rig.certificates.certificate("ca");
    let lines = format!("ssl_verify_client on; ssl_client_certificate {authority:?};");
    site_for_each_version(rig, "server", &lines)
}

#[test]
fn a_client_certificate_is_shown_only_if_the_section_has_one() -> Result<()> {
    let mut rig = Rig::new()?;
    let nginx = Nginx::start(rig.backend().netns(), &site_for_known_clients(&rig))?;
    let cases = |port| {
        [
            tls(port, "type = 'https', tls = 'mutual', path = '/mutual'"),
            tls(port, "type = 'https', tls = 'lab', path = '/lab'").down("status", "HTTP 400"),
        ]
    };
    rig.check(&[1302, 1303].map(cases).concat())?;
    rig.wait_checks(2)?;
    let requests = nginx.requests()?;
    let shown = requests
        .iter()
        .map(|it| (&*it.uri, &*it.client_certificate));
    let wanted = [("/lab", ""), ("/mutual", "CN=client")];
    assert_eq!(shown.collect::<BTreeSet<_>>(), wanted.into());
    Ok(())
}

#[test]
fn a_reload_reads_renewed_files_and_no_old_session_hides_them() -> Result<()> {
    let mut rig = rig_with_bad_certificates()?;
    let _nginx = Nginx::start(rig.backend().netns(), &site_for_known_clients(&rig))?;
    rig.check(&[1302, 1303].map(|port| tls(port, "type = 'https', tls = 'mutual'")))?;
    let (certificates, names) = (&rig.certificates, "DNS:evpulse.example");

    certificates.issue_expired("client", "ca", names)?;
    rig.daemon.signal(Signal::HUP)?;
    rig.wait_all_down("status", "HTTP 400")?;
    certificates.issue("client", "ca", names)?;
    rig.daemon.signal(Signal::HUP)?;
    rig.wait_as_at_first()?;

    let ca_file = certificates.certificate("ca");
    let trusted = fs::read(&ca_file)?;
    fs::copy(certificates.certificate("other-ca"), &ca_file)?;
    rig.daemon.signal(Signal::HUP)?;
    rig.wait_all_down("tls", UNKNOWN_AUTHORITY)?;
    fs::write(&ca_file, trusted)?;
    rig.daemon.signal(Signal::HUP)?;
    rig.wait_as_at_first()
}
