//! The ways in which bridges, VXLAN devices and routing daemons lay a tenant out in the kernel.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};

use anyhow::Result;
use evpulse_lab::{
    Bridging, Family, Lab, LabBuilder, Routing, SOURCE_IPS, SOURCE_MAC, VNI, WAIT_TIMEOUT,
    pool_config, wait_until,
};

use crate::rig::{DIRECT_VNI, NATIVE, Rig, addresses, stays_up, tenant, wait_up};

/// Two tenants with the same addresses each get their own verdicts, for remote and local backends.
fn tenants_are_checked_apart(builder: LabBuilder) -> Result<()> {
    let mut rig = Rig::new(builder)?;
    let local = rig.lab.add_backend(1, 11)?;
    let remote = rig.config("native");
    rig.daemon.write_config(&remote)?;
    rig.daemon.start(&[])?;
    rig.settle(NATIVE)?;
    let advertised_ip = rig.lab.routing().advertises_ips().then_some(SOURCE_IPS[0]);
    rig.lab.host(2).wait_route(SOURCE_MAC, advertised_ip)?;

    rig.daemon
        .reload(&(remote + &pool_config("local", "port", &addresses(&local))))?;
    let [by_port, direct] = &rig.backends;
    let stopped = [
        by_port.address(Family::V4, 80),
        direct.address(Family::V6, 80),
    ];
    by_port.stop(stopped[0])?;
    direct.stop(stopped[1])?;
    rig.daemon
        .wait_status("each tenant's own verdicts", |status| {
            let reasons: Vec<_> = status.backends().map(|backend| &backend.reason).collect();
            Ok(reasons == ["refused", "ok", "ok", "refused", "ok", "ok"])
        })?;

    rig.daemon.stop()?;
    for vni in [VNI, DIRECT_VNI] {
        let rows = rig.host().netns().ip(&format!(
            "neighbour show dev {} nud all",
            rig.host().bridge(vni)
        ))?;
        assert!(!rows.contains(&SOURCE_MAC.to_string()), "{rows}");
    }
    Ok(())
}

#[test]
fn tenants_are_checked_on_another_udp_port() -> Result<()> {
    tenants_are_checked_apart(Lab::frr()?.udp_port(8472))
}

#[test]
#[ignore = "needs bridge VLAN filtering; `make matrix` runs it"]
fn tenants_are_checked_on_a_vlan_aware_bridge() -> Result<()> {
    tenants_are_checked_apart(Lab::frr()?.bridging(Bridging::VlanAware))
}

#[test]
#[ignore = "needs bridge VLAN filtering; `make matrix` runs it"]
fn tenants_are_checked_through_one_vxlan_device() -> Result<()> {
    let builder = Lab::builder().routing(Routing::Frr10);
    tenants_are_checked_apart(builder.bridging(Bridging::SingleVxlan))
}

/// zebra-rs installs no neighbour, and no row on the bridge where the kernel cannot filter VLANs.
#[test]
fn a_lone_row_on_the_vxlan_device_is_a_path() -> Result<()> {
    let lab = Lab::simulated()?;
    let backend = lab.backend(2, 12).silent().start()?;
    let unlearnt = format!("link set dev {} learning off", backend.host_port());
    lab.host(2).netns().bridge(&unlearnt)?;
    let host = lab.host(1);
    let (mac, vxlan, vtep) = (backend.mac(), host.vxlan(VNI), lab.host(2).vtep());
    let row = format!(
        "{mac} dev {vxlan} dst {vtep} port 4789 vni {VNI} src_vni {VNI} self extern_learn permanent"
    );

    for send in ["port", "direct"] {
        host.netns().bridge(&format!("fdb add {row}"))?;
        let mut daemon = host.start_daemon(&tenant(send, VNI, "", &addresses(&backend)))?;
        let start = wait_up(&daemon, NATIVE)?;
        assert!(start.backends().all(|backend| backend.vteps == [vtep]));
        stays_up(&daemon, &start, NATIVE)?;

        host.netns().bridge(&format!("fdb del {row}"))?;
        for address in addresses(&backend) {
            daemon.wait_backend(address, "down", "no-route")?;
        }
        daemon.stop()?;
    }
    Ok(())
}

#[test]
fn each_of_256_tenants_gets_its_source_and_its_verdict() -> Result<()> {
    let lab = Lab::simulated()?;
    let vnis: Vec<u32> = (20_000..20_256).collect();
    lab.add_tenants(&vnis, &[1, 2])?;
    // FRR can miss an address that comes while it is still taking in the devices.
    wait_until("hv2's VTEP in every tenant", WAIT_TIMEOUT, || {
        let rows = lab.host(1).netns().bridge("fdb show")?;
        let flood = "00:00:00:00:00:00 dev vx2";
        Ok(rows.matches(flood).count() == vnis.len())
    })?;

    // hv2 itself is the backend, with an address in each tenant.
    let (mut script, mut config) = (String::new(), String::new());
    for (subnet, vni) in (0..=u8::MAX).zip(&vnis) {
        let [backend, source] = [2, 250].map(|host| Ipv4Addr::new(198, 19, subnet, host));
        let send = ["port", "direct"][usize::from(subnet % 2)];
        script += &format!(
            "address add {backend}/24 dev {}\n",
            lab.host(2).bridge(*vni)
        );
        config += &format!(
            "[[tenant]]\nname = \"t{vni}\"\nvni = {vni}\nsend = \"{send}\"\n\
             source_mac = \"{SOURCE_MAC}\"\nsource_ips = [\"{source}\"]\n"
        );
        config += &pool_config(
            &format!("p{vni}"),
            &format!("t{vni}"),
            &[SocketAddr::from((backend, 80))],
        );
    }
    let far = lab.host(2).netns();
    far.ip(&script)?;
    let listener = far.enter(|| Ok(TcpListener::bind((Ipv4Addr::UNSPECIFIED, 80))?))?;

    let mut daemon = lab.host(1).start_daemon(&config)?;
    assert_eq!(wait_up(&daemon, NATIVE)?.backends().count(), 256);
    assert_eq!(daemon.status_json()?["replies"]["port"], 0);
    drop(listener);
    daemon.wait_status("all to be refused", |status| {
        Ok(status.backends().all(|backend| backend.reason == "refused"))
    })?;

    daemon.stop()?;
    assert_eq!(lab.host(1).netns().ip("link show type tun")?.trim(), "");
    Ok(())
}
