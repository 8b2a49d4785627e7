//! What is particular to a bridged VIP: its MAC, ARP and ND, and other holders. No host is in a fleet.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use evpulse_lab::vips::{Fault, Mode, VipLab, VipLabBuilder};
use evpulse_lab::{
    Bridging, Client, Family, Lab, Netns, VNI, WAIT_TIMEOUT, holds_for, wait_for, wait_until,
};
use evpulse_tests::{Snapshot, enable_bridge_netfilter};

use crate::rig::{wait_vip, web_pool};

/// Longer than a search for another holder, and than the pause between two.
const BEYOND_A_SEARCH: Duration = Duration::from_secs(2);

fn builder() -> VipLabBuilder {
    VipLab::builder(Mode::Bridged).backends(1)
}

fn start_on(lab: &mut VipLab, host: u8) -> Result<()> {
    let config = lab.config(&web_pool(lab));
    lab.install(host, &config)?.start(&[])
}

/// Starts hv1, which takes the VIP in both families, and then hv2.
fn start_in_turn(lab: &mut VipLab) -> Result<[SocketAddr; 2]> {
    let web = lab.frontends(1, 80);
    for (host, status) in [(1, "announced"), (2, "standby")] {
        start_on(lab, host)?;
        lab.daemon(host).wait_all_up()?;
        for to in web {
            wait_vip(lab.daemon(host), to.ip(), &[status])?;
        }
    }
    wait_held_by(lab, 1)?;
    Ok(web)
}

fn wait_held_by(lab: &VipLab, host: u8) -> Result<()> {
    wait_for(&format!("hv{host} to hold the VIPs"), WAIT_TIMEOUT, || {
        for to in lab.frontends(1, 80) {
            let (holders, serving) = (lab.holders(to.ip())?, lab.served_by(to)?);
            ensure!(
                holders == [host] && serving == [host],
                "{holders:?} have {to}, {serving:?} serve"
            );
        }
        Ok(())
    })
}

fn mac_of(lab: &VipLab, host: u8, vip: IpAddr) -> Result<String> {
    let entry = lab.daemon(host).vip(vip)?;
    Ok(entry["mac"].as_str().context("it has no MAC")?.into())
}

fn has_row(lab: &VipLab, host: u8, mac: &str) -> Result<bool> {
    let rows = (lab.host(host).netns()).bridge(&format!("fdb show brport vethevp{VNI}"))?;
    Ok(rows.contains(mac))
}

fn knows(netns: &Netns, vip: IpAddr, mac: &str) -> Result<bool> {
    Ok(netns.ip(&format!("neighbour show to {vip}"))?.contains(mac))
}

/// Has each client ask for each VIP afresh, and be served by `host` under the VIP's MAC.
fn ensure_found(lab: &VipLab, clients: &[&Client], host: u8) -> Result<()> {
    for (client, to) in clients
        .iter()
        .flat_map(|it| lab.frontends(1, 80).map(|to| (it, to)))
    {
        let (name, mac) = (client.netns().role(), mac_of(lab, host, to.ip())?);
        client.netns().ip("neighbour flush all")?;
        let answer = lab.ask(client, to).with_context(|| name.to_owned())?;
        ensure!(
            lab.host_of(answer.from)? == host,
            "{name} was served from {}",
            answer.from
        );
        ensure!(
            knows(client.netns(), to.ip(), &mac)?,
            "{name} has another MAC for {to}"
        );
    }
    Ok(())
}

fn second_host_takes_over(mut lab: VipLab) -> Result<()> {
    let near = [
        lab.add_bridged_client(VNI, 1, 111)?,
        lab.add_bridged_client(VNI, 2, 112)?,
    ];
    let far = lab.clients[0].clone();
    let clients = [&near[0], &near[1], &far];
    for host in &lab.hosts()[..2] {
        host.netns().sysctl(&[("ipv4/conf/all/rp_filter", "1")])?;
    }
    let web = start_in_turn(&mut lab)?;
    ensure_found(&lab, &clients, 1)?;
    for to in web {
        // With this entry, the standby's own bridge answers for the VIP after its holder has gone.
        let (vip, mac, svi) = (to.ip(), mac_of(&lab, 1, to.ip())?, lab.host(2).bridge(VNI));
        (lab.host(2).netns()).ip(&format!(
            "neighbour replace {vip} lladdr {mac} dev {svi} nud stale"
        ))?;
    }

    lab.inflict(1, Fault::Freeze)?;
    wait_held_by(&lab, 2)?;
    wait_for("every client to follow", WAIT_TIMEOUT, || {
        ensure_found(&lab, &clients, 2)
    })?;

    lab.heal(1, Fault::Freeze)?;
    lab.daemon(1).wait_all_up()?;
    holds_for("hv2 alone holds the VIPs", BEYOND_A_SEARCH, || {
        Ok(lab.holders(web[0].ip())? == [2] && lab.holders(web[1].ip())? == [2])
    })?;
    // A planned stop leaves no route, so nothing has to be displaced.
    lab.daemon_mut(2).stop()?;
    wait_held_by(&lab, 1)
}

#[test]
fn a_second_host_takes_over_from_a_frozen_one_for_clients_on_every_host() -> Result<()> {
    second_host_takes_over(builder().build()?)
}

#[test]
#[ignore = "needs VLAN filtering and VRFs; scripts/matrix runs it"]
fn in_a_vrf_on_a_vlan_aware_bridge_a_second_host_takes_over() -> Result<()> {
    let fabric = Lab::frr()?.bridging(Bridging::VlanAware);
    let lab = builder().fabric(fabric).build()?;
    for host in &lab.hosts()[..2] {
        // A device goes down for a moment as it joins a VRF.
        (host.netns()).sysctl(&[("ipv6/conf/all/keep_addr_on_down", "1")])?;
        host.netns().ip(&format!(
            "link add blue up type vrf table 100\nlink set {} master blue",
            host.bridge(VNI)
        ))?;
    }
    second_host_takes_over(lab)
}

#[test]
fn a_standby_translates_no_frame_that_it_only_bridges() -> Result<()> {
    let mut lab = builder().build()?;
    let near = lab.add_bridged_client(VNI, 2, 112)?;
    let web = start_in_turn(&mut lab)?;
    ensure_found(&lab, &[&lab.clients[0], &near], 1)?;
    // The client's host floods the VIP's frames, to a standby that takes in all that it is sent.
    let (standby, host) = (lab.host(2), lab.host(lab.client_host));
    (standby.netns()).ip(&format!("link set {} promisc on", standby.bridge(VNI)))?;
    // Otherwise zebra would put the rows back.
    host.router().pause(true)?;
    for to in web {
        let (mac, vxlan) = (mac_of(&lab, 1, to.ip())?, host.vxlan(VNI));
        host.netns()
            .bridge(&format!("fdb del {mac} dev {vxlan} self"))?;
    }
    standby.netns().nft(
        "table bridge seen { chain in { type filter hook prerouting priority 0;
         ether daddr 0e:76:00:00:00:00/16 tcp flags syn counter; }; }",
    )?;
    for has_netfilter in [false, true] {
        if has_netfilter {
            enable_bridge_netfilter(standby.netns())?;
        }
        for to in web {
            assert_eq!(lab.served_by(to)?, [1]);
        }
        let seen = standby.netns().nft("list table bridge seen")?;
        ensure!(!seen.contains("packets 0 "), "nothing was flooded");
        ensure_found(&lab, &[&near], 1)?;
        let translated = standby
            .netns()
            .run("conntrack -L --dst-nat; conntrack -L -f ipv6 --dst-nat")?;
        ensure!(
            translated.is_empty(),
            "the standby has translated {translated}"
        );
    }
    Ok(())
}

#[test]
fn somebody_elses_address_is_taken_only_once_they_have_given_it_up() -> Result<()> {
    let mut lab = builder().balancers(1).build()?;
    let (near, far) = (
        lab.add_bridged_client(VNI, 1, 111)?,
        lab.backends[0].netns().clone(),
    );
    let (host, svi) = (lab.host(1).netns().clone(), lab.host(1).bridge(VNI));
    let holders = [
        (near.netns(), "eth0", "which answers for it"),
        (&far, "eth0", "which answers for it"),
        (&host, &*svi, "an address of this host's"),
    ];
    let change = |verb: &str, id: u8, (netns, device, _): (&Netns, &str, &str), lab: &VipLab| {
        let [v4, v6] = Family::BOTH.map(|family| lab.vip(family, id));
        netns.ip(&format!(
            "address {verb} {v4}/32 dev {device}\naddress {verb} {v6}/128 dev {device} nodad"
        ))
    };
    let mut pools = String::new();
    for (id, holder) in (1..).zip(holders) {
        change("add", id, holder, &lab)?;
        pools += &lab.pool(&format!("web{id}"), id, 80, &lab.backend_addresses(80));
    }
    lab.start(&lab.config(&pools))?;
    lab.daemon(1).wait_all_up()?;
    for (id, (.., cause)) in (1..).zip(holders) {
        for to in lab.frontends(id, 80) {
            let entry = wait_vip(lab.daemon(1), to.ip(), &["conflict"])?;
            ensure!(
                entry["cause"].as_str().is_some_and(|it| it.contains(cause)),
                "{entry:#}"
            );
            // The client learns the holder's MAC.
            let _ = lab.ask(&lab.clients[0], to);
        }
    }
    holds_for("no address is taken", BEYOND_A_SEARCH, || {
        Ok(!host
            .ip(&format!("address show dev evpv{VNI}"))?
            .contains("inet"))
    })?;

    for (id, holder) in (1..).zip(holders) {
        change("del", id, holder, &lab)?;
    }
    for to in (1..=3).flat_map(|id| lab.frontends(id, 80)) {
        wait_vip(lab.daemon(1), to.ip(), &["announced"])?;
        let mac = mac_of(&lab, 1, to.ip())?;
        wait_until("the client to be told the VIP's MAC", WAIT_TIMEOUT, || {
            knows(lab.clients[0].netns(), to.ip(), &mac)
        })?;
        lab.wait_served_by(to, &[1])?;
    }

    // One that comes later is reported, and ends nothing.
    change("add", 1, holders[2], &lab)?;
    wait_for("the conflict to be reported", WAIT_TIMEOUT, || {
        let entry = lab.daemon(1).vip(lab.vip(Family::V4, 1))?;
        let is_reported = entry["missing"].to_string().contains(holders[2].2);
        ensure!(entry["status"] == "announced" && is_reported, "{entry:#}");
        Ok(())
    })
}

#[test]
fn a_dead_hosts_row_with_a_higher_sequence_number_is_displaced_again() -> Result<()> {
    let mut lab = builder().build()?;
    let web = start_in_turn(&mut lab)?;
    let mac = mac_of(&lab, 1, web[0].ip())?;
    // As when a partition heals: hv2 has taken the MAC later than hv1, and its evpulse is gone.
    lab.inflict(2, Fault::Kill)?;
    lab.inflict(1, Fault::Freeze)?;
    (lab.host(2).netns()).bridge(&format!("fdb replace {mac} dev vethevp{VNI} master static"))?;
    wait_until("hv1's row to move", WAIT_TIMEOUT, || {
        Ok(!has_row(&lab, 1, &mac)?)
    })?;
    lab.heal(1, Fault::Freeze)?;
    wait_held_by(&lab, 1)?;
    ensure!(!has_row(&lab, 2, &mac)?, "hv2 still has its row");
    Ok(())
}

#[test]
fn a_holder_mends_what_others_remove_and_its_address_ends_with_the_lease() -> Result<()> {
    let mut lab = builder().balancers(1).build()?;
    let before = Snapshot::take(lab.host(1))?;
    start_on(&mut lab, 1)?;
    wait_held_by(&lab, 1)?;
    let (host, client) = (lab.host(1).netns().clone(), lab.clients[0].clone());
    let web = lab.frontends(1, 80);
    let mac = mac_of(&lab, 1, web[0].ip())?;

    // The SVI asks for a client from the VIP, which must not teach that client the SVI's MAC.
    let svi = lab.host(1).bridge(VNI);
    host.ip(&format!(
        "neighbour delete {} dev {svi}",
        client.link_ips(Family::V4)[1]
    ))?;
    lab.ask(&client, web[0])?;
    ensure!(knows(client.netns(), web[0].ip(), &mac)?);

    let saved = host.path("saved.nft").display().to_string();
    for damage in [
        format!(
            "nft list table bridge evpulse >{saved}; nft list table arp evpulse >>{saved}
                 nft delete table bridge evpulse; nft delete table arp evpulse; nft -f {saved}"
        ),
        "nft flush ruleset".into(),
        "nft flush map bridge evpulse held".into(),
        format!("bridge fdb del {mac} dev vethevp{VNI} master"),
        format!("ip link set vethevp{VNI} nomaster"),
        format!("ip link del vethevp{VNI}"),
    ] {
        host.run(&damage)?;
        let mended = wait_for("the VIP to be mended", WAIT_TIMEOUT, || {
            ensure_found(&lab, &[&client], 1)?;
            ensure!(has_row(&lab, 1, &mac)?, "its MAC has no row");
            Ok(())
        });
        mended.with_context(|| format!("after `{damage}`"))?;
    }

    lab.inflict(1, Fault::Kill)?;
    wait_until("the addresses to end", WAIT_TIMEOUT, || {
        Ok(lab.holders(web[0].ip())?.is_empty() && lab.holders(web[1].ip())?.is_empty())
    })?;
    client.netns().ip("neighbour flush all")?;
    for to in web {
        ensure!(lab.ask(&client, to).is_err(), "{to} is still served");
    }
    lab.daemon(1).cli(&["cleanup"])?;
    // The kernel has learnt the stations as neighbours meanwhile.
    before.wait_same(
        lab.host(1),
        &["lladdr", "FAILED", "INCOMPLETE", "extern_learn"],
    )
}
