//! docs/routed.md from top to bottom. The guide sets up hv1, and the lab hv2 and hv3.

use std::net::IpAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use evpulse_lab::routed::{L3VNI, Prefix, Subnet, Vrf};
use evpulse_lab::{
    Connection, Daemon, Family, Ifupdown2, Lab, LabBuilder, Netns, WAIT_TIMEOUT, wait_until,
};
use evpulse_tests::{DaemonExt, Guide, Recorder, addresses};

use crate::rig::{frontends, pool, reload, wait_serves};
use crate::underlay::Underlay;

const BACKENDS: [&str; 3] = ["b12", "b13", "p1"];

/// Proxmox VE's build of ifupdown2 leaves guests' ports in their bridges without being told.
const KEEP_GUESTS: &str = "iface web\n\tbridge-ports-condone-regex ^(tap|veth|fwpr)\n";

pub fn follow(builder: LabBuilder) -> Result<()> {
    let lab = builder.hosts(3).build()?;
    let underlay = Underlay::capture(&lab, true)?;
    let vrf = lab.add_vrf(L3VNI, &[2, 3])?;
    let (near, far) = (vrf.add_subnet(0, &[2])?, vrf.add_subnet(1, &[2])?);
    lab.backend(2, 12).subnet(&near).start()?;
    let routed = addresses(&[&lab.backend(2, 13).subnet(&far).start()?], 80);
    lab.add_prefix_backend(&vrf, 1, &[2])?;

    let (hv1, router) = (lab.host(1).netns(), lab.host(1).router());
    let mut guide = Guide::read("routed.md", &[])?;
    let interfaces = guide.take("interfaces")?;
    let ifupdown2 = Ifupdown2::new(hv1, &interfaces.replace("iface web\n", KEEP_GUESTS))?;
    router.configure(&guide.take("frr")?)?;
    ifupdown2.run(&guide.take("sh")?)?;
    router.configure(&guide.take("frr")?)?;
    let client = add_guest(&lab, &near)?;

    let config = guide.take("toml")?;
    let balancer = lab.host(1).start_daemon(&config)?;
    balancer.wait_all_up()?;
    wait_routed_to_hv1(&lab, &vrf, 2, vrf.source(1).snat)?;
    wait_serves(&client, &BACKENDS)?;
    let shown = guide.run(hv1, &balancer)?;
    for text in ["vrf_blue", "198.19.1.0/24", "192.0.2.2", "198.18.99.241"] {
        ensure!(shown.contains(text), "{text} is not in:\n{shown}");
    }

    let checker = lab.host(3).start_daemon(&guide.take("toml")?)?;
    checker.wait_all_up()?;
    wait_routed_to_hv1(&lab, &vrf, 3, frontends().map(|it| it.ip()))?;
    guide.run(lab.host(3).netns(), &checker)?;

    // A tenant with only the L3VNI has its monitor port in the other bridge.
    let second = vrf.tenant_config("routed", 1) + &pool("routed", &routed);
    reload(&balancer, &(config + &second))?;
    balancer.wait_all_up()?;
    let script = guide.take("sh")?;
    let mut recorder = Recorder::start(lab.host(1))?;
    an_ifreload_costs_no_request(&client, &balancer, || ifupdown2.run(&script))?;
    for port in [near.vni(), L3VNI].map(|vni| format!(": evp{vni}: ")) {
        let changes = recorder.changes(&[&port])?;
        ensure!(
            changes.iter().any(|it| it.starts_with("Deleted")),
            "ifreload left a monitor port in its bridge, so it tested nothing: {changes:#?}"
        );
    }
    guide.finish()?;
    underlay.finish(&lab)
}

fn wait_routed_to_hv1(lab: &Lab, vrf: &Vrf, host: u8, ips: [IpAddr; 2]) -> Result<()> {
    ips.into_iter().try_for_each(|ip| {
        wait_until(&format!("hv{host} to route {ip}"), WAIT_TIMEOUT, || {
            Ok(vrf.vteps(host, Prefix::host(ip))? == [lab.host(1).vtep()])
        })
    })
}

/// Plugs a client into the guide's subnet on hv1, by a port that is named as a guest's is.
fn add_guest(lab: &Lab, subnet: &Subnet) -> Result<Netns> {
    let guest = lab.add_netns("guest")?;
    lab.host(1).netns().ip(&format!(
        "link add veth100i0 up mtu 1450 master web type veth peer name eth0 mtu 1450 netns {}",
        guest.name()
    ))?;
    let [ipv4, ipv6] = Family::BOTH.map(|family| subnet.ip(family, 101));
    let [gateway4, gateway6] = Family::BOTH.map(|family| subnet.gateway(family));
    guest.ip(&format!(
        "link set eth0 up
         address add {ipv4}/24 dev eth0
         address add {ipv6}/64 dev eth0 nodad
         address add fe80::101/64 dev eth0 nodad
         route add default via {gateway4}
         route add default via {gateway6}"
    ))?;
    Ok(guest)
}

fn an_ifreload_costs_no_request(
    client: &Netns,
    daemon: &Daemon,
    ifreload: impl Fn() -> Result<String>,
) -> Result<()> {
    let before = daemon.status()?;
    let open = |to| Connection::open(client, to, WAIT_TIMEOUT);
    let established: Vec<_> = frontends().into_iter().map(open).collect::<Result<_>>()?;
    under_requests(client, || {
        ifreload()?;
        let reloaded = daemon.status()?;
        let checked = daemon.wait_status("more checks than could fail a backend", |status| {
            let mut pairs = reloaded.backends().zip(status.backends());
            Ok(pairs.all(|(then, now)| now.checks > then.checks + 5))
        });
        checked.map(drop)
    })?;
    for mut connection in established {
        connection.request().context("on an older connection")?;
    }
    for (then, now) in before.backends().zip(daemon.status()?.backends()) {
        ensure!(
            now.state == "up" && now.transitions == then.transitions,
            "it has not stayed up: {now:#?}"
        );
    }
    daemon.wait_main_path()
}

/// Runs `work` under continuous requests to both frontends, and fails if one of them does.
fn under_requests(client: &Netns, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let answered = &AtomicUsize::new(0);
    std::thread::scope(|scope| {
        // Dropping the sender ends the requests, also when `work` panics.
        let (working, done) = mpsc::channel::<()>();
        let requests = scope.spawn(move || {
            while done.recv_timeout(Duration::from_millis(20)) == Err(RecvTimeoutError::Timeout) {
                for to in frontends() {
                    let number = answered.fetch_add(1, Ordering::Relaxed);
                    (client.request(to)).with_context(|| format!("after {number} requests"))?;
                }
            }
            anyhow::Ok(())
        });
        let flowing = || Ok(answered.load(Ordering::Relaxed) > 2 || requests.is_finished());
        let worked = wait_until("the first requests", WAIT_TIMEOUT, flowing).and_then(|()| work());
        drop(working);
        requests.join().expect("the requests do not panic")?;
        worked
    })
}
