//! The devices and the forwarding of routed tenants.

use anyhow::Result;
use evpulse_lab::routed::RoutedLab;
use evpulse_lab::{Family, pool_config};

use crate::Diagnosis;

#[test]
fn a_sound_routed_host_raises_no_alarm_and_its_l3vni_is_described() -> Result<()> {
    let lab = RoutedLab::simulated()?;
    let near = lab.backend(2, 12).subnet(&lab.near).start()?;
    let far = lab.backend(3, 13).subnet(&lab.far).start()?;
    let backends = Family::BOTH.map(|family| [&near, &far].map(|it| it.address(family, 80)));
    let pool = pool_config("web", "blue", backends.as_flattened());
    for (host, tenant) in [
        (1, lab.near.tenant_config("blue", 1)),
        (4, lab.vrf.tenant_config("blue", 4)),
    ] {
        let (config, mac) = (tenant + &pool, lab.vrf.router_mac(host));
        let l3vni = format!("L3VNI 5000 is on br5000 in the main table, with router MAC {mac}");
        let check = |diagnosis: Diagnosis| {
            diagnosis.is_sound()?.has("ok", "devices", &l3vni)?;
            let checks = ["devices", "source", "routing", "frr"];
            diagnosis.is_content_with(&checks).map(drop)
        };
        check(Diagnosis::after(lab.host(host).netns(), "", &config)?)?;
        let daemon = lab.host(host).start_daemon(&config)?;
        daemon.wait_all_up()?;
        check(Diagnosis::by(&daemon)?)?;
    }
    Ok(())
}

#[test]
fn frr_is_not_blamed_for_probes_that_this_host_does_not_route() -> Result<()> {
    let lab = RoutedLab::simulated()?;
    let far = lab.backend(3, 13).subnet(&lab.far).start()?;
    let (host, backend) = (lab.host(4), far.address(Family::V4, 80));
    host.netns()
        .sysctl(&[("ipv4/conf/br5000/forwarding", "0")])?;
    let config = lab.vrf.tenant_config("blue", 4) + &pool_config("web", "blue", &[backend]);
    let daemon = host.start_daemon(&config)?;
    daemon.wait_backend(backend, "down", "timeout")?;
    Diagnosis::by(&daemon)?
        .has("broken", "routing", "forwarding is off")?
        .is_content_with(&["frr"])?;
    Ok(())
}

#[test]
fn an_l3vni_that_is_missing_or_down_is_named() -> Result<()> {
    let lab = RoutedLab::simulated()?;
    let (host, config) = (lab.host(1).netns(), lab.near.tenant_config("blue", 1));
    Diagnosis::after(host, "", &config.replace("5000", "5009"))?
        .has("broken", "devices", "no VXLAN device has VNI 5009")?
        .has("broken", "devices", "correct `l3vni`")?;
    host.ip("link set br5000 down")?;
    Diagnosis::after(host, "", &config)?.has("broken", "devices", "ip link set br5000 up")?;
    Ok(())
}

#[test]
fn forwarding_and_rp_filter_are_faults_only_where_they_drop_probes() -> Result<()> {
    let lab = RoutedLab::simulated()?;
    let far = lab.backend(3, 13).subnet(&lab.far).start()?;
    let backends = Family::BOTH.map(|family| far.address(family, 80));
    let (host, tenant) = (lab.host(1).netns(), lab.near.tenant_config("blue", 1));
    let with = |tenant: &str| {
        let config = tenant.to_owned() + &pool_config("web", "blue", &backends);
        Diagnosis::after(host, "", &config)
    };

    host.sysctl(&[("ipv4/conf/br10100/rp_filter", "1")])?;
    with(&tenant)?.is_sound()?;
    let outside = tenant.replace("198.18.0.251", "198.18.99.251");
    with(&outside)?.has("broken", "routing", "net.ipv4.conf.br10100.rp_filter=0")?;

    host.sysctl(&[("ipv4/conf/br10100/forwarding", "0")])?;
    with(&tenant)?.has("broken", "routing", "net.ipv4.conf.br10100.forwarding=1")?;
    host.sysctl(&[("ipv4/ip_forward", "0"), ("ipv6/conf/all/forwarding", "0")])?;
    with(&tenant)?
        .has("broken", "routing", "net.ipv4.ip_forward=1")?
        .has("broken", "routing", "net.ipv6.conf.all.forwarding=1")?;
    with(&(outside + "send = 'direct'\n"))?.is_sound()?;
    Ok(())
}
