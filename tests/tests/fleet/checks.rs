//! Checks that carry data, in a fleet whose hosts have different `[tls.NAME]` sections.

use anyhow::Result;
use evpulse_lab::etcd::{Etcd, observer_config};
use evpulse_lab::servers::Nginx;
use evpulse_lab::{Certificates, Family, Lab, pool_config};
use serde_json::json;

use crate::rig::{apply, assert_refused, wait_fleet, wait_verdict};

#[test]
fn only_hosts_with_its_tls_section_check_a_pool() -> Result<()> {
    let lab = Lab::simulated()?;
    let etcd = Etcd::start(&lab)?;
    let backend = lab.backend(4, 14).ports(&[]).start()?;
    let address = backend.address(Family::V4, 443);
    let certificates = Certificates::new(backend.netns(), "tls");
    certificates.add_authority("ca")?;
    certificates.issue("web", "ca", &format!("IP:{}", address.ip()))?;
    let (listen, present) = (
        Nginx::listen(443, "ssl"),
        Nginx::present(&certificates, "web"),
    );
    let server = format!(
        "server {{ {listen} {present} {} return 200; }}",
        Nginx::UNLESS_FAILING
    );
    let nginx = Nginx::start(backend.netns(), &server)?;

    let section = format!(
        "[tls.internal]\nca_file = {:?}\n",
        certificates.certificate("ca")
    );
    let config = |host, rest: &str| observer_config(host) + &etcd.config() + rest;
    let start = |host, rest| lab.host(host).start_daemon(&config(host, rest));
    let daemons = [
        start(1, &section)?,
        start(2, "")?,
        start(3, "[output.nftables]")?,
    ];
    for host in 0..3 {
        let state = format!("/hosts/{host}/tenants/blue");
        wait_fleet(&daemons[1], &state, json!("observing"))?;
    }
    let pool =
        |name, check: &str| format!("{}check = {check}\n", pool_config(name, "blue", &[address]));
    let secured = |section| format!("[{{}}, {{ type = 'https', tls = '{section}' }}]");

    let nowhere = apply(&daemons[1], &pool("web", &secured("other")));
    assert_refused(nowhere, "lacks the section [tls.other]");
    apply(&daemons[1], &pool("web", &secured("internal")))?;
    wait_verdict(&daemons[0], address, "/votes", json!({"hv1": "up"}))?;
    wait_verdict(&daemons[0], address, "/state", json!("up"))?;

    daemons[1].reload(&config(2, &section))?;
    wait_verdict(
        &daemons[0],
        address,
        "/votes",
        json!({"hv1": "up", "hv2": "up"}),
    )?;
    nginx.set_failing(true)?;
    wait_verdict(&daemons[0], address, "/reason", json!("status"))?;
    daemons[1].write_config(&config(2, ""))?;
    assert_refused(daemons[1].cli(&["reload"]), "no section [tls.internal]");

    // hv3 serves only pools with frontends, so it loses nothing with the first.
    apply(&daemons[1], &pool("watched", "{}"))?;
    apply(&daemons[1], &pool("watched", &secured("internal")))?;
    let balanced = |check: &str| pool("balanced", check) + "frontends = ['203.0.113.10:443']";
    apply(&daemons[1], &balanced("{}"))?;
    let lost = apply(&daemons[1], &balanced(&secured("internal")));
    assert_refused(
        lost,
        "hv3 lacks the section [tls.internal], and would drop the pool",
    );
    Ok(())
}
