//! Checks that carry data take every path that SYN probes take.

use std::fs;

use anyhow::{Context, Result, ensure};
use evpulse_lab::pool_config;
use evpulse_lab::servers::{self, Nginx, Server};
use evpulse_tests::{
    DaemonExt, ONLY_A_SYN_BEGINS_A_FLOW, OWN_VTEP, QUICK, SEND_MODES, add_firewall, config_with,
    enable_bridge_netfilter, lab_with_unused_vxlan_port,
};

use crate::dns::{ASK_FOR_WEB, ZONE};
use crate::rig::{Rig, Transport, Verdict, tcp, tls, udp, wait_pool};

/// Its answer fills many frames of the greatest length.
const LONG_PAGE: &str = "path = '/long', body = 'ready'";

struct Servers {
    web: Vec<Nginx>,
    _dns: Vec<Server>,
}

impl Servers {
    /// Starts nginx and dnsmasq on each backend.
    fn start(rig: &Rig) -> Result<Self> {
        let (mut web, mut dns) = (Vec::new(), Vec::new());
        for backend in &rig.backends {
            let nginx = Nginx::start(backend.netns(), &rig.site(""))?;
            fs::write(
                nginx.server.dir().join("long"),
                "x".repeat(20_000) + "ready",
            )?;
            web.push(nginx);
            dns.push(servers::dnsmasq(backend.netns(), ZONE)?);
        }
        Ok(Self { web, _dns: dns })
    }

    /// Has checks of each transport come up, and those of nginx go down and come up again.
    fn check(&self, rig: &mut Rig) -> Result<()> {
        let set_failing = |on| self.web.iter().try_for_each(|nginx| nginx.set_failing(on));
        rig.check(&[
            tcp(80, &format!("type = 'http', {LONG_PAGE}")),
            tcp(80, &format!("type = 'http', reuse = true, {LONG_PAGE}")),
            tls(443, &format!("type = 'https', {LONG_PAGE}")),
            udp(53, &format!("type = 'dns', {ASK_FOR_WEB}")),
        ])?;
        set_failing(true)?;
        rig.wait_by_transport(|transport| match transport {
            Transport::Udp => Verdict::Up,
            _ => Verdict::Down("status", "HTTP 503"),
        })?;
        set_failing(false)?;
        rig.wait_as_at_first()
    }
}

/// Checks a remote and a local backend in both families, with each of `xdp_modes`.
fn check_with(mut rig: Rig, send: &str, xdp_modes: &[&str]) -> Result<()> {
    rig.add_backend(1, 11)?;
    let servers = Servers::start(&rig)?;
    rig.tenant_keys = send.into();
    for &mode in xdp_modes {
        rig.dataplane_keys = format!("xdp_mode = '{mode}'");
        servers.check(&mut rig).context(mode.to_owned())?;
        let by_xdp = rig.daemon.count("/replies/xdp")?;
        ensure!((by_xdp == 0) == (mode == "off"), "{mode}: {by_xdp} by XDP");
        rig.daemon.stop()?;
    }
    Ok(())
}

fn rig_behind_a_stateful_firewall() -> Result<Rig> {
    let rig = Rig::new()?;
    let host = rig.lab.host(1).netns();
    enable_bridge_netfilter(host)?;
    add_firewall(host, "inet", "forward", ONLY_A_SYN_BEGINS_A_FLOW)?;
    Ok(rig)
}

#[test]
fn port_mode_carries_data_with_xdp_and_without() -> Result<()> {
    check_with(Rig::new()?, SEND_MODES[0], &["native", "generic", "off"])
}

#[test]
fn direct_mode_carries_data_with_xdp_and_without() -> Result<()> {
    check_with(Rig::new()?, SEND_MODES[1], &["native", "generic", "off"])
}

#[test]
fn port_mode_carries_data_through_a_stateful_firewall() -> Result<()> {
    check_with(
        rig_behind_a_stateful_firewall()?,
        SEND_MODES[0],
        &["native", "off"],
    )
}

/// Without XDP the firewall would see a SYN-ACK whose SYN went round it, and drop that of any check.
#[test]
fn direct_mode_carries_data_through_a_stateful_firewall() -> Result<()> {
    check_with(
        rig_behind_a_stateful_firewall()?,
        SEND_MODES[1],
        &["native"],
    )
}

#[test]
fn data_needs_no_traffic_from_the_kernels_vxlan_device() -> Result<()> {
    check_with(
        Rig::on(lab_with_unused_vxlan_port()?)?,
        OWN_VTEP,
        &["native"],
    )
}

#[test]
fn the_first_data_check_of_a_running_daemon_causes_no_false_result() -> Result<()> {
    let mut rig = Rig::new()?;
    rig.add_backend(1, 11)?;
    let _servers = Servers::start(&rig)?;
    let web = rig.addresses(80);
    // One failure would take it down, and no stall of the machine is this long.
    let timing = "interval = '1h', timeout = '30s', rise = 1, fall = 1";
    let pool = pool_config("app", "blue", &web)
        + &format!("check = {{ type = 'http', {LONG_PAGE}, {timing} }}\n");
    let file = rig.lab.dir().join("app.toml");
    fs::write(&file, &pool)?;

    let daemon = &mut rig.daemon;
    for (send, by_api) in SEND_MODES.into_iter().zip([false, true]) {
        let syn_only = config_with(send, &web, QUICK);
        daemon.write_config(&syn_only)?;
        daemon.start(&[])?;
        daemon.wait_all_up()?;
        daemon.wait_main_path()?;
        match by_api {
            true => daemon.cli(&["apply", &file.to_string_lossy()]).map(drop)?,
            false => daemon.reload(&(syn_only + &pool))?,
        }
        wait_pool(daemon, "app", Verdict::Up)?;
        let status = daemon.status()?;
        let stayed_up = status
            .backends()
            .all(|it| it.state == "up" && it.transitions == 1);
        ensure!(stayed_up, "{send}: {status:#?}");
        daemon.stop()?;
    }
    Ok(())
}
