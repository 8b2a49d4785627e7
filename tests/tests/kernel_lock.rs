//! A resetting NIC or a dying namespace can hold the kernel's network lock for seconds. That lock is
//! the whole machine's, so here the threads that would wait for it are frozen instead.

use anyhow::Result;
use evpulse_lab::{Family, Lab, VNI, WAIT_TIMEOUT, wait_for};
use evpulse_tests::{DaemonExt, FrozenThread, QUICK, SEND_MODES, addresses, config_with};

#[test]
fn results_keep_coming_while_netlink_requests_wait() -> Result<()> {
    let lab = Lab::simulated()?;
    let (backend, host) = (lab.add_backend(2, 12)?, lab.host(1));
    let web = addresses(&[&backend], 80);
    let [port, direct] = SEND_MODES.map(|mode| config_with(mode, &web, QUICK));
    let daemon = host.start_daemon(&port)?;
    daemon.wait_all_up()?;
    daemon.wait_main_path()?;

    let frozen = ["netlink-links", "netlink-write"].map(|name| FrozenThread::new(&daemon, name));
    let frozen = frozen.into_iter().collect::<Result<Vec<_>>>()?;
    // These call for reading the devices, looking routes up, and looking at the source.
    host.netns()
        .ip("link add late0 type veth peer name late1")?;
    let flag = if host.vtep().is_ipv6() { "-6" } else { "-4" };
    (host.netns()).run(&format!("ip {flag} rule add fwmark 7 table 7"))?;
    daemon.reload(&direct)?;
    daemon.wait_status("the reload", |status| Ok(status.generation == 2))?;

    let address = backend.address(Family::V4, 80);
    backend.stop(address)?;
    daemon.wait_backend(address, "down", "refused")?;
    backend.listen(address)?;
    daemon.wait_all_up()?;

    // What was put off is not forgotten.
    host.netns().ip(&format!("link delete evp{VNI}"))?;
    let uplink = host.add_uplink()?;
    drop(frozen);
    daemon.wait_log(&format!("filter attached nic=\"{}\"", uplink.name))?;
    let port_is_back = || host.netns().ip(&format!("link show evp{VNI}"));
    wait_for("the monitor port", WAIT_TIMEOUT, port_is_back)?;
    daemon.wait_source("advertised", "")?;
    daemon.wait_main_path()
}
