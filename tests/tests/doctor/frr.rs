//! What FRR lacks. Each finding must go when FRR is given the very lines that it has.

use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use evpulse_lab::routed::RoutedLab;
use evpulse_lab::{Family, Host, Lab, VNI, WAIT_TIMEOUT, config, plan, pool_config, wait_for};
use serde_json::Value;

use crate::Diagnosis;

const QUICK_CHECK: &str = "check = { interval = \"200ms\", rise = 1 }\n";
const NO_SVI_ROUTES: &str = "router bgp ASN\naddress-family l2vpn evpn\nno advertise-svi-ip";

fn configure(host: &Host, lines: &str) -> Result<()> {
    let lines = format!("configure terminal\n{}", lines.replace("ASN", "65000"));
    host.router().command(&lines).map(drop)
}

fn apply(host: &Host, finding: &Value) -> Result<()> {
    let lines = finding["lines"].as_array().context("it has no lines")?;
    let lines = Vec::from_iter(lines.iter().filter_map(Value::as_str));
    configure(host, &lines.join("\n"))
}

/// Leaves the host with none of the lines that a host route needs.
fn advertise_no_routes(lab: &RoutedLab, host: u8) -> Result<()> {
    lab.vrf.redistribute(host, false)?;
    let lines = "router bgp ASN\naddress-family l2vpn evpn\n\
        no advertise ipv4 unicast\nno advertise ipv6 unicast";
    configure(lab.host(host), lines)
}

fn balanced(frontends: &[SocketAddr]) -> String {
    let frontends = Vec::from_iter(frontends.iter().map(ToString::to_string));
    format!("{QUICK_CHECK}frontends = {frontends:?}\n[output.nftables]\n")
}

#[test]
fn a_balancer_is_told_to_advertise_its_svi_when_no_other_host_does() -> Result<()> {
    let lab = Lab::frr()?.build()?;
    let hosts = [1, 2, 3, 4].map(|number| lab.host(number));
    let backend = lab.add_backend(2, 12)?.address(Family::V4, 80);
    hosts[0].add_svi(VNI)?;
    let frontend = (plan::vip(Family::V4, 10), 80).into();
    let checked = config("web", &[backend]);
    let daemon = hosts[0].start_daemon(&format!("{checked}{QUICK_CHECK}[output.nftables]\n"))?;
    daemon.wait_all_up()?;
    // A tenant with no frontend is not balanced.
    let findings = format!("{:?}", Diagnosis::by(&daemon)?.0);
    ensure!(!findings.contains("advertise-svi-ip"), "{findings}");
    daemon.reload(&(checked + &balanced(&[frontend])))?;
    // The other hosts' SVIs have no address at all, so that their absence shows nothing.
    Diagnosis::wait(&daemon, "skipped", "frr", "advertise-svi-ip")?;
    Diagnosis::by(&daemon)?.is_content_with(&["frr"])?;

    for host in hosts {
        configure(host, NO_SVI_ROUTES)?;
        let settings = [("ipv6/conf/br10100/addr_gen_mode", "0")];
        host.netns().sysctl(&settings)?;
    }
    let finding = Diagnosis::wait(&daemon, "warning", "frr", "probably not advertised")?;
    let text = daemon.cli(&["doctor"])?;
    ensure!(
        text.contains("\n                         advertise-svi-ip\n"),
        "{text}"
    );

    hosts.iter().try_for_each(|host| apply(host, &finding))?;
    hosts[1].wait_route(plan::bridge_mac(1, VNI), Some(plan::svi_ip(Family::V4, 1)))?;
    Diagnosis::wait(&daemon, "ok", "frr", "seem to advertise their SVIs")?;
    Diagnosis::by(&daemon)?.is_content_with(&["frr"])?;
    Ok(())
}

#[test]
fn another_hosts_svi_that_draws_flooding_is_named() -> Result<()> {
    let lab = Lab::frr()?.build()?;
    let (own, other) = (lab.host(1), lab.host(2));
    configure(other, NO_SVI_ROUTES)?;
    own.add_svi(VNI)?;
    other.add_svi(VNI)?;
    let svi = plan::svi_ip(Family::V4, 2);
    let diagnose = || {
        // Its refusal confirms the neighbour.
        let connect = || TcpStream::connect_timeout(&(svi, 9).into(), Duration::from_secs(1));
        own.netns().enter(|| Ok(connect().is_ok()))?;
        Diagnosis::after(own.netns(), "", &crate::blue())
    };
    let finding = wait_for("the flooded SVI", WAIT_TIMEOUT, || {
        let words = format!("{svi} answers from {}", plan::bridge_mac(2, VNI));
        diagnose()?.find("warning", "frr", &words).cloned()
    })?;
    apply(other, &finding)?;
    wait_for("its FDB row", WAIT_TIMEOUT, || {
        ensure!(!own.vteps_of(VNI, plan::bridge_mac(2, VNI))?.is_empty());
        Ok(())
    })?;
    diagnose()?.is_content_with(&["frr"])?;
    Ok(())
}

#[test]
fn a_source_whose_host_route_is_not_redistributed_gets_the_lines_for_each_family() -> Result<()> {
    let lab = RoutedLab::frr()?;
    advertise_no_routes(&lab, 4)?;
    let far = lab.backend(3, 13).subnet(&lab.far).start()?;
    let backends = Family::BOTH.map(|family| far.address(family, 80));
    let config = lab.vrf.tenant_config("blue", 4) + &pool_config("web", "blue", &backends);
    let daemon = lab.host(4).start_daemon(&(config + QUICK_CHECK))?;
    for (family, backend) in ["IPv4", "IPv6"].into_iter().zip(backends) {
        let route = format!("{family} source's host route is");
        let missing = format!("{route} probably not redistributed");
        let finding = Diagnosis::wait(&daemon, "warning", "frr", &missing)?;
        let explained = daemon.cli(&["explain", &backend.to_string()])?;
        ensure!(explained.contains("is not redistributed"), "{explained}");
        apply(lab.host(4), &finding)?;
        daemon.wait_backend(backend, "up", "ok")?;
        Diagnosis::wait(&daemon, "ok", "frr", &format!("{route} reached"))?;
    }
    Diagnosis::by(&daemon)?.is_content_with(&["frr"])?;
    Ok(())
}

#[test]
fn a_snat_address_that_gets_no_answer_gets_the_lines_for_its_kind_of_route() -> Result<()> {
    let lab = RoutedLab::frr()?;
    advertise_no_routes(&lab, 1)?;
    let far = lab.backend(3, 13).subnet(&lab.far).start()?;
    let client = lab.add_client_in(&lab.near, 1, 101)?;
    let backends = Family::BOTH.map(|family| far.address(family, 80));
    let frontends = Family::BOTH.map(|family| SocketAddr::new(plan::vip(family, 10), 80));
    // The first is outside the subnets, and the second is in the tenant's own.
    let snat = [lab.vrf.source(1).snat[0], lab.near.source(1).snat[1]];
    let config = lab.near.tenant_config("blue", 1)
        + &format!("snat = [\"{}\", \"{}\"]\n", snat[0], snat[1])
        + &pool_config("web", "blue", &backends)
        + &balanced(&frontends);
    let daemon = lab.host(1).start_daemon(&config)?;
    daemon.wait_all_up()?;
    Diagnosis::by(&daemon)?
        .is_content_with(&["frr"])?
        .has("skipped", "frr", "until it is used")?;

    for (place, kind) in ["redistribute kernel", "redistribute connected"]
        .iter()
        .enumerate()
    {
        let (frontend, route) = (frontends[place], format!("snat {} is", snat[place]));
        let finding = wait_for("unanswered connections", WAIT_TIMEOUT, || {
            let connect = || TcpStream::connect_timeout(&frontend, Duration::from_millis(200));
            client.netns().enter(|| Ok(connect().is_ok()))?;
            let words = format!("{route} probably not redistributed");
            Diagnosis::by(&daemon)?
                .find("warning", "frr", &words)
                .cloned()
        })?;
        ensure!(finding["lines"].to_string().contains(kind), "{finding}");
        apply(lab.host(1), &finding)?;
        wait_for(
            "more answered connections than others",
            WAIT_TIMEOUT,
            || {
                client.requests(frontend, 5)?;
                let diagnosis = Diagnosis::by(&daemon)?;
                (diagnosis.has("ok", "frr", &format!("{route} reached"))).map(drop)
            },
        )?;
    }
    let diagnosis = Diagnosis::by(&daemon)?;
    diagnosis.is_content_with(&["frr"])?;
    // Its gateway is an anycast one.
    ensure!(!format!("{:?}", diagnosis.0).contains("advertise-svi-ip"));
    Ok(())
}
