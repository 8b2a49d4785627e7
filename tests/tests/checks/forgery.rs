//! Bridged replies that are right in all but one field, and replays, against a live probe.

use anyhow::{Result, ensure};
use evpulse_lab::plan::{backend_ip, backend_mac};
use evpulse_lab::{Family, Lab, VNI, pool_config, tenant_config};
use evpulse_tests::forgery::{CHECK, Flaw, Forger, cases};
use evpulse_tests::{DaemonExt, config_with, veth_has_xdp_tx};

/// A second tenant, with the same source and a backend with the same MAC and addresses.
const TWIN_VNI: u32 = 10200;

#[test]
fn a_reply_with_one_wrong_field_or_a_replay_neither_raises_nor_lowers_a_backend() -> Result<()> {
    forge(true)
}

#[test]
fn the_same_holds_when_the_daemon_sends_the_rsts() -> Result<()> {
    forge(false)
}

fn forge(xdp_tx: bool) -> Result<()> {
    let lab = Lab::simulated()?;
    let stranger = Family::BOTH.map(|family| backend_ip(family, 13));
    let flaws = [
        Flaw::Vni(VNI + 1),
        Flaw::Vni(TWIN_VNI),
        Flaw::Vtep(lab.host(3).vtep()),
        Flaw::FromMac(backend_mac(13)),
        Flaw::ToMac(backend_mac(13)),
        Flaw::FromAddress(stranger),
        Flaw::ToAddress(stranger),
    ];
    let cases = cases(&flaws, |family| backend_ip(family, 12));
    let all: Vec<_> = cases.iter().map(|case| case.address).collect();
    lab.add_tenant(TWIN_VNI)?;
    let backend = lab.add_backend(2, 12)?;
    let twin = lab.backend(2, 12).tenant(TWIN_VNI).start()?;
    for case in &cases {
        // A frame that strayed into the twin tenant would reverse the verdict there too.
        (if case.open { &backend } else { &twin }).listen(case.address)?;
    }
    let forger = Forger::new(&lab, VNI, &cases)?;
    let twin_config = tenant_config("red", TWIN_VNI) + &pool_config("twin", "red", &all);
    let config = config_with("", &all, CHECK) + &format!("{twin_config}check = {CHECK}");
    let dataplane = format!("[dataplane]\nxdp_tx = {xdp_tx}\n");
    let daemon = lab.host(1).start_daemon(&(dataplane + &config))?;
    forger.ensure_only_good_frames_count(&daemon, backend.netns())?;

    let status = daemon.status()?;
    for case in &cases {
        let twin = status.pool("twin")?.backend(case.address)?;
        ensure!(twin.transitions == 1, "{case:?} left the twin {twin:?}");
    }
    let count = daemon.count("/rejected/source-address")?;
    ensure!(count > 0, "nothing was rejected as source-address");
    ensure!((daemon.count("/replies/reset_in_xdp")? > 0) == (xdp_tx && veth_has_xdp_tx()));
    Ok(())
}
