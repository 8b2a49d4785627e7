//! The checks that `options:evpulse-check` and `options:evpulse-ports` give a load balancer.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, ensure};
use evpulse_lab::ovn::Central;
use evpulse_lab::servers::Nginx;
use evpulse_lab::{
    Backend, Certificates, Daemon, Family, Lab, WAIT_TIMEOUT, holds_for, wait_for, wait_until,
};

use crate::{
    OFFLINE, ONLINE, balancer, config, guide_blocks, history, nbctl, set_option, wait_more_checks,
    wait_warnings,
};

const VIP: &str = "203.0.113.10:80";
const OTHER_VIP: &str = "203.0.113.11:80";
const CHECK: &str = "evpulse-check";
const HTTP: &str = r#"{"type":"http","path":"/healthz","method":"GET","status":"200-204","host":"www.example.com","port":8080,"retry":"1s"}"#;

/// A backend that serves port 80, and reports its health by HTTP on port 8080.
struct Rig {
    nginx: Nginx,
    daemon: Daemon,
    ovn: Central,
    address: SocketAddr,
    backend: Backend,
    lab: Lab,
}

impl Rig {
    fn start(keys: &str) -> Result<Self> {
        let lab = Lab::simulated()?;
        let ovn = Central::start(lab.host(1).netns())?;
        let backend = lab.add_backend(2, 12)?;
        let (listen, unless_failing) = (Nginx::listen(8080, ""), Nginx::UNLESS_FAILING);
        let site = format!("server {{ {listen} {unless_failing} return 204; }}");
        Ok(Self {
            nginx: Nginx::start(backend.netns(), &site)?,
            daemon: lab.host(1).start_daemon(&(config(ovn.unix()) + keys))?,
            address: backend.address(Family::V4, 80),
            ovn,
            backend,
            lab,
        })
    }

    fn add_web(&self) -> Result<()> {
        nbctl(&self.ovn, &balancer("web", "tcp", VIP, &[self.address]))
    }

    fn set_check(&self, vip: &str, check: &str) -> Result<()> {
        nbctl(&self.ovn, &set_option(vip, CHECK, check))
    }

    fn wait_requests(&self, count: usize) -> Result<()> {
        wait_until("checks to reach nginx", WAIT_TIMEOUT, || {
            Ok(self.nginx.requests()?.len() >= count)
        })
    }
}

#[test]
#[ignore = "needs Debian sid's OVN; `make matrix` runs it"]
fn a_live_row_follows_a_new_check_and_is_in_service_until_its_verdict() -> Result<()> {
    let rig = Rig::start("")?;
    let Rig { ovn, address, .. } = &rig;
    rig.add_web()?;
    ovn.wait_status(*address, ONLINE)?;
    let before = history(ovn, *address)?;

    // The first verdict waits for nginx.
    rig.nginx.server.pause(true)?;
    rig.set_check(
        VIP,
        &HTTP.replace('}', r#","interval":"60s","timeout":"60s"}"#),
    )?;
    rig.daemon.wait_backend(*address, "unknown", "pending")?;
    holds_for("the row stays online", Duration::from_secs(1), || {
        ovn.has_status(*address, ONLINE)
    })?;
    rig.nginx.server.pause(false)?;
    rig.daemon.wait_backend(*address, "up", "ok")?;
    rig.wait_requests(1)?;
    let request = &rig.nginx.requests()?[0];
    assert_eq!(
        [&request.uri, &request.host],
        ["/healthz", "www.example.com"]
    );
    assert_eq!(history(ovn, *address)?, before);

    // The guide's check has the health check's own interval.
    ovn.run(guide_blocks("sh")[3])?;
    rig.nginx.set_failing(true)?;
    ovn.wait_status(*address, OFFLINE)?;
    rig.set_check(VIP, r#"{"type":"none"}"#)?;
    ovn.wait_status(*address, ONLINE)?;
    assert_eq!(rig.daemon.backend(*address)?.checks, 0);
    Ok(())
}

#[test]
#[ignore = "needs Debian sid's OVN; `make matrix` runs it"]
fn each_type_of_check_decides_the_rows_of_a_udp_load_balancer() -> Result<()> {
    let mut rig = Rig::start("")?;
    let certificates = Certificates::new(rig.backend.netns(), "tls");
    certificates.add_authority("ca")?;
    certificates.issue("web", "ca", "DNS:www.example.com")?;
    let listen = Nginx::listen(8080, "") + &Nginx::listen(8443, "ssl");
    let certificate = Nginx::present(&certificates, "web");
    (rig.nginx).restart_with(&format!("server {{ {listen} {certificate} return 204; }}"))?;
    let dns = rig.backend.address(Family::V4, 53);
    rig.backend.listen_udp(dns)?;

    // Nothing listens on the backends' own ports, so OVN's own check would fail.
    let mut addresses = Vec::new();
    for (port, check) in (1000..).zip([
        r#"{"type":"icmp"}"#,
        r#"{"type":"tcp","port":8080}"#,
        HTTP,
        r#"{"type":"https","port":8443}"#,
        r#"{"type":"tls","port":8443}"#,
        r#"[{"type":"udp","port":53},{"type":"icmp"}]"#,
    ]) {
        let (address, vip) = (
            rig.backend.address(Family::V4, port),
            format!("203.0.113.10:{port}"),
        );
        nbctl(
            &rig.ovn,
            &balancer(&format!("lb{port}"), "udp", &vip, &[address]),
        )?;
        rig.set_check(&vip, check)?;
        addresses.push(address);
    }
    for &address in &addresses {
        rig.daemon.wait_backend(address, "up", "ok")?;
        rig.ovn.wait_status(address, ONLINE)?;
    }
    (rig.backend.netns())
        .nft("table inet mute { chain in { type filter hook input priority 0; policy drop; }; }")?;
    addresses
        .iter()
        .try_for_each(|it| rig.ovn.wait_status(*it, OFFLINE))
}

#[test]
#[ignore = "needs Debian sid's OVN; `make matrix` runs it"]
fn a_bad_value_is_named_and_leaves_ovns_own_check() -> Result<()> {
    let rig = Rig::start("")?;
    rig.add_web()?;
    rig.set_check(VIP, r#"{"type":"https","tls":"internal","port":9}"#)?;
    nbctl(
        &rig.ovn,
        &set_option(VIP, "evpulse-ports", "198.18.0.12:80=nine"),
    )?;
    let bad_ports =
        "options:evpulse-ports of VIP 203.0.113.10:80 is ignored: \"nine\" is not a port";
    let bad_check = "options:evpulse-check of VIP 203.0.113.10:80 is ignored: tls: the config file has no section [tls.internal]";
    wait_warnings(&rig.daemon, &[bad_ports, bad_check])?;
    wait_more_checks(&rig.daemon, rig.address)?;
    rig.ovn.wait_status(rig.address, ONLINE)?;

    rig.daemon
        .reload(&(config(rig.ovn.unix()) + "[tls.internal]"))?;
    wait_warnings(&rig.daemon, &[bad_ports])?;
    rig.ovn.wait_status(rig.address, OFFLINE)
}

#[test]
#[ignore = "needs Debian sid's OVN; `make matrix` runs it"]
fn a_backend_is_checked_at_the_port_that_is_listed_for_it() -> Result<()> {
    let rig = Rig::start("")?;
    let unlisted = rig.backend.address(Family::V4, 81);
    nbctl(
        &rig.ovn,
        &balancer("web", "tcp", VIP, &[rig.address, unlisted]),
    )?;
    let ports = set_option(VIP, "evpulse-ports", &format!("{}=8080", rig.address));
    nbctl(
        &rig.ovn,
        &(ports + &set_option(VIP, CHECK, &HTTP.replace("8080", "9"))),
    )?;
    rig.wait_requests(2)?;
    rig.daemon.wait_backend(unlisted, "down", "refused")?;
    rig.ovn.wait_status(unlisted, OFFLINE)?;
    rig.ovn.wait_status(rig.address, ONLINE)
}

#[test]
#[ignore = "needs Debian sid's OVN; `make matrix` runs it"]
fn a_floating_ip_costs_no_further_probe() -> Result<()> {
    let rig = Rig::start("")?;
    rig.add_web()?;
    nbctl(
        &rig.ovn,
        &balancer("floating", "tcp", OTHER_VIP, &[rig.address]),
    )?;
    nbctl(
        &rig.ovn,
        &(set_option(VIP, CHECK, HTTP) + &set_option(OTHER_VIP, CHECK, HTTP)),
    )?;
    rig.wait_requests(5)?;

    // Each pool counts every request as a check of its own, but for one that may be under way.
    let requests = rig.nginx.requests()?.len() as u64;
    let status = rig.daemon.status()?;
    let checks = Vec::from_iter(status.backends().map(|it| it.checks));
    assert!(
        checks.len() == 2 && checks.iter().all(|it| it + 1 >= requests),
        "{requests} requests for {checks:?}"
    );
    let metrics = rig.daemon.get("/metrics", WAIT_TIMEOUT)?;
    assert!(
        metrics.lines().any(|it| it == "evpulse_monitors 1"),
        "{metrics}"
    );
    Ok(())
}

#[test]
#[ignore = "needs Debian sid's OVN; `make matrix` runs it"]
fn load_balancers_that_share_a_backend_each_get_their_own_verdicts() -> Result<()> {
    let rig = Rig::start("when_empty = 'all'")?;
    let second = rig.lab.add_backend(3, 13)?;
    let spare = second.address(Family::V4, 80);
    let own = |name, vip, backends: &[_]| {
        balancer(name, "tcp", vip, backends).replace("=fabric:", &format!("=lb-{name}:"))
    };
    nbctl(
        &rig.ovn,
        &(own("web", VIP, &[rig.address]) + &own("api", OTHER_VIP, &[rig.address, spare])),
    )?;
    nbctl(
        &rig.ovn,
        &(set_option(VIP, CHECK, HTTP) + &set_option(OTHER_VIP, CHECK, "{}")),
    )?;
    let wait_rows = |expected: [&str; 2]| {
        wait_for("the two rows' statuses", WAIT_TIMEOUT, || {
            let statuses = rig.ovn.run(
                "for name in web api; do ovn-sbctl --bare --columns=status \
                     find Service_Monitor ip=198.18.0.12 logical_port=lb-$name; done",
            )?;
            ensure!(statuses.lines().eq(expected), "they are {statuses:?}");
            Ok(())
        })
    };
    wait_rows([ONLINE, ONLINE])?;
    rig.backend.stop(rig.address)?;
    wait_rows([ONLINE, OFFLINE])?;

    // `when_empty` keeps the last backend of `web`, though the other's row for it is offline.
    rig.nginx.set_failing(true)?;
    rig.daemon.wait_backend(rig.address, "down", "status")?;
    second.stop(spare)?;
    wait_rows([ONLINE, ONLINE])?;
    second.listen(spare)?;
    wait_rows([ONLINE, OFFLINE])
}
