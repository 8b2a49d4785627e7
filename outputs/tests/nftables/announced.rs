//! Frontends of pools with `announce`, which another host has too.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use evpulse_engine::Protocol;
use evpulse_lab::{Family, WAIT_TIMEOUT, plan, wait_until};

use crate::rig::*;
use crate::routed_rig::*;

/// The first tenant's pools are announced, and its far VTEP has their addresses.
struct Announced {
    rig: RoutedRig,
    vrf: Option<&'static str>,
    other_host: Listeners,
}

fn vips() -> [IpAddr; 2] {
    Family::BOTH.map(|family| plan::vip(family, 1))
}

impl Announced {
    fn new(mut rig: RoutedRig, vrf: Option<&'static str>) -> Result<Self> {
        rig.config.pools[..2]
            .iter_mut()
            .for_each(|it| it.announce = true);
        rig.host
            .sysctl(&[("ipv6/icmp/ratelimit", "0"), ("ipv4/icmp_ratelimit", "0")])?;
        let ([v4, v6], far) = (vips(), &rig.sides[0].far);
        far.ip(&format!(
            "address add {v4} dev vx\naddress add {v6} dev vx nodad"
        ))?;
        let table = vrf.map(|it| format!("vrf {it}")).unwrap_or_default();
        rig.host.ip(&format!(
            "route add {v4} via 192.0.2.10 dev l3br0 onlink metric 2000 {table}
             route add {v6} via fe80::2 dev l3br0 metric 2000 {table}"
        ))?;
        let other_host = listen(far, vips())?;
        Ok(Self {
            rig,
            vrf,
            other_host,
        })
    }

    fn guest(&self, (protocol, family): (Protocol, Family)) -> Result<Attempt> {
        self.rig.sides[0].near_client(protocol, family, 0)
    }

    fn own(&self, (protocol, family): (Protocol, Family)) -> Result<Attempt> {
        Attempt::begin(
            &self.rig.host,
            protocol,
            (ip(GATEWAY, family), 0).into(),
            self.vrf,
        )
    }

    /// A guest's and the host's own connections of every kind, each answered by the other host.
    fn routed_on(&self) -> Result<Vec<(Protocol, Flow)>> {
        let mut flows = Vec::new();
        for kind in kinds() {
            for client in [Self::guest, Self::own] {
                flows.push((kind.0, client(self, kind)?.accept_at(&self.other_host)?));
            }
        }
        Ok(flows)
    }

    fn change_addresses(&self, verb: &str) -> Result<()> {
        let [v4, v6] = vips();
        self.rig.host.ip(&format!(
            "address {verb} {v4} dev br0\naddress {verb} {v6} dev br0 nodad"
        ))?;
        wait_until("the local route", WAIT_TIMEOUT, || {
            let routes = self
                .rig
                .host
                .ip(&format!("route show table all type local {v6}"))?;
            Ok(routes.contains("dev br0") == (verb == "add"))
        })
    }

    fn settle(&mut self, snapshot: &Snapshot) -> Result<()> {
        self.rig.reconcile(snapshot)?;
        self.rig.host.enter(|| self.rig.balancer.finish())
    }

    fn untranslated_udp_flows(&self) -> Result<usize> {
        let list = |(family, ip)| format!("conntrack -L -f {family} -p udp --reply-src {ip}\n");
        let lists: String = ["ipv4", "ipv6"].into_iter().zip(vips()).map(list).collect();
        Ok(self.rig.host.run(&lists)?.matches("dport=80 ").count())
    }
}

fn refuses_only_while_the_address_is_local(mut it: Announced) -> Result<()> {
    it.settle(&serving(&it.rig.config, &[]))?;
    it.change_addresses("add")?;
    for kind in kinds() {
        is_refused(it.guest(kind))?;
        match it.own(kind) {
            // That is what a sender is told when its own host's rules refuse a datagram.
            Err(error)
                if error.downcast_ref().map(io::Error::kind)
                    == Some(io::ErrorKind::PermissionDenied) => {}
            attempt => is_refused(attempt)?,
        }
    }
    // From here the output does not run until it has backends.
    it.change_addresses("delete")?;
    let mut flows = it.routed_on()?;
    flows.iter_mut().try_for_each(|it| it.1.exchange())?;
    assert!(it.untranslated_udp_flows()? >= 4);

    it.settle(&serving(&it.rig.config, &[(11, 1)]))?;
    assert_eq!(it.untranslated_udp_flows()?, 0);
    it.rig.comes_from(SNAT_OUTSIDE)?;
    flows.retain(|it| it.0 == Protocol::Tcp);
    flows.iter_mut().try_for_each(|it| it.1.exchange())?;
    // So it is for a connection whose replies do not pass this host.
    it.rig.host.run("conntrack -F")?;
    flows.iter_mut().try_for_each(|it| it.1.exchange())?;

    it.change_addresses("add")?;
    for kind in kinds() {
        it.rig.sides[0].accept(it.guest(kind)?)?;
        it.rig.sides[0].accept(it.own(kind)?)?;
    }
    Ok(())
}

#[test]
fn an_announced_frontend_refuses_only_while_its_address_is_local() -> Result<()> {
    refuses_only_while_the_address_is_local(Announced::new(RoutedRig::new()?, None)?)
}

#[test]
fn so_does_a_scoped_one() -> Result<()> {
    let mut rig = RoutedRig::new()?;
    rig.config.tenants[0].ingress = vec!["br0".into(), "l3br0".into()];
    refuses_only_while_the_address_is_local(Announced::new(rig, None)?)
}

#[test]
#[ignore = "needs a kernel with VRFs"]
fn so_does_one_in_a_vrf_whatever_the_main_table_and_another_vrf_have() -> Result<()> {
    let mut it = Announced::new(RoutedRig::with_vrfs()?, Some("vrf0"))?;
    // By default the main table's addresses are local in every VRF.
    let move_rule =
        |it| format!("ip {it} rule add pref 32765 table local; ip {it} rule delete pref 0\n");
    it.rig.host.run(&["-4", "-6"].map(move_rule).concat())?;
    it.rig.host.ip(&vips()
        .map(|ip| format!("address add {ip} dev lo\n"))
        .concat())?;
    it.settle(&serving(&it.rig.config, &[]))?;
    for (protocol, family) in kinds() {
        is_refused(it.rig.sides[1].near_client(protocol, family, 0))?;
    }
    refuses_only_while_the_address_is_local(it)
}

#[test]
fn what_is_routed_on_after_a_lease_has_ended_is_swept_at_the_next_renewal() -> Result<()> {
    let mut it = Announced::new(RoutedRig::new()?, None)?;
    it.settle(&serving(&it.rig.config, &[(11, 1)]))?;
    let lease = Duration::from_millis(300);
    it.rig
        .reconcile(&snapshot(&it.rig.config, &[(11, 1)], Some(lease), &[]))?;
    std::thread::sleep(lease * 2);
    it.routed_on()?;
    assert_eq!(it.untranslated_udp_flows()?, 4);
    it.settle(&serving(&it.rig.config, &[(11, 1)]))?;
    assert_eq!(it.untranslated_udp_flows()?, 0);
    Ok(())
}

#[test]
fn a_pool_without_announce_refuses_and_has_no_rule_for_it() -> Result<()> {
    let mut it = Announced::new(RoutedRig::new()?, None)?;
    let mut config = it.rig.config.clone();
    config.pools.iter_mut().for_each(|it| it.announce = false);
    it.settle(&serving(&config, &[]))?;
    let table = it.rig.host.run("nft list table inet evpulse")?;
    assert!(
        !table.contains("announced") && !table.contains("hook input"),
        "{table}"
    );
    it.settle(&serving(&it.rig.config, &[]))?;
    it.routed_on()?;
    it.settle(&serving(&config, &[]))?;
    kinds().try_for_each(|kind| is_refused(it.guest(kind)))
}
