//! Two hosts with no fleet announce a routed VIP in a real VRF, and a bridged one beside it.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use evpulse_lab::routed::{Source, Tables};
use evpulse_lab::vips::{Attempts, Fault, Mode, VipLab};
use evpulse_lab::{
    Client, Family, Ifupdown2, LabBuilder, WAIT_TIMEOUT, plan, pool_config, wait_for,
};
use evpulse_tests::addresses;

use crate::underlay::Underlay;

const BRIDGED_VNI: u32 = 10300;
/// One emulated CPU runs all the hosts, so checks are sparse and their results last.
const POOL_KEYS: &str = "balance = 'source-ip'\ncheck = { fall = 4, max_age = '12s' }\n";
const ATTEMPT_INTERVAL: Duration = Duration::from_millis(150);

/// hv1's devices as the lab has made them.
const INTERFACES: &str = "
auto vrf5000
iface vrf5000
    vrf-table 1001
auto vx5000
iface vx5000
    vxlan-id 5000
    vxlan-local-tunnelip 192.0.2.1
    bridge-learning off
    bridge-arp-nd-suppress on
    mtu 1450
auto br5000
iface br5000
    hwaddress 02:bb:00:13:88:01
    bridge-ports vx5000
    bridge-stp off
    mtu 1450
    vrf vrf5000
auto vx10100
iface vx10100
    vxlan-id 10100
    vxlan-local-tunnelip 192.0.2.1
    bridge-learning off
    bridge-arp-nd-suppress on
    mtu 1450
auto br10100
iface br10100
    address 198.18.0.1/24
    address 2001:db8:100::1/64
    address fe80::1/64
    hwaddress 02:aa:00:00:00:01
    bridge-ports vx10100
    bridge-stp off
    mtu 1450
    vrf vrf5000
auto vx10300
iface vx10300
    vxlan-id 10300
    vxlan-local-tunnelip 192.0.2.1
    bridge-learning off
    bridge-arp-nd-suppress on
    mtu 1450
auto br10300
iface br10300
    address 198.18.255.1/16
    address 2001:db8:100::ff01/64
    address fe80::ff01/64
    hwaddress 02:bb:00:28:3c:01
    bridge-ports vx10300
    bridge-stp off
    mtu 1450
";

/// The frontends of one tenant, as a client on another host sees them.
struct Service {
    client: Client,
    frontends: [SocketAddr; 2],
    /// What hv1 and hv2 balance from.
    sources: [[IpAddr; 2]; 2],
}

impl Service {
    /// Waits until exactly `hosts` serve, and returns the client's one backend in each family.
    fn wait_served_by(&self, lab: &VipLab, hosts: &[u8]) -> Result<Vec<String>> {
        let backend = |(family, to): (usize, SocketAddr)| {
            let source = |&host: &u8| self.sources[usize::from(host - 1)][family];
            let wanted: BTreeSet<_> = hosts.iter().map(source).collect();
            let answers = wait_for(&format!("{hosts:?} to serve {to}"), WAIT_TIMEOUT, || {
                let answers = (0..12).map(|_| lab.ask(&self.client, to));
                let answers = answers.collect::<Result<Vec<_>>>()?;
                let sources: BTreeSet<_> = answers.iter().map(|it| it.from).collect();
                ensure!(sources == wanted, "connections come from {sources:?}");
                Ok(answers)
            })?;
            let first = &answers[0].backend;
            ensure!(answers.iter().all(|it| it.backend == *first), "{answers:?}");
            Ok(first.clone())
        };
        let frontends = self.frontends.into_iter().enumerate();
        frontends.map(backend).collect()
    }
}

/// Adds the bridged tenant `red`, in the main table. Returns its config too.
fn add_bridged(lab: &VipLab) -> Result<(Service, String)> {
    lab.add_tenant(BRIDGED_VNI)?;
    let mut config = format!("\n[[tenant]]\nname = 'red'\nvni = {BRIDGED_VNI}\n");
    for &host in &lab.balancers {
        lab.host(host).add_svi(BRIDGED_VNI)?;
        let Source { mac, ips, .. } = Source::new(0, host);
        let [ipv4, ipv6] = ips;
        config += &format!("sources.hv{host} = {{ mac = '{mac}', ips = ['{ipv4}', '{ipv6}'] }}\n");
    }
    let add = |id| lab.backend(4, id).tenant(BRIDGED_VNI).start();
    let backends = addresses(&[&add(21)?, &add(22)?], 80);
    let frontends = Family::BOTH.map(|family| (plan::backend_ip(family, 201), 80).into());
    let [ipv4, ipv6]: [SocketAddr; 2] = frontends;
    config += &pool_config("red", "red", &backends);
    config += &format!("frontends = ['{ipv4}', '{ipv6}']\nannounce = true\n{POOL_KEYS}");
    let service = Service {
        client: lab.add_bridged_client(BRIDGED_VNI, lab.client_host, 102)?,
        frontends,
        sources: [1, 2].map(|host| Family::BOTH.map(|family| plan::svi_ip(family, host))),
    };
    Ok((service, config))
}

pub fn announce_and_fail_over(fabric: LabBuilder) -> Result<()> {
    let builder = VipLab::builder(Mode::Routed).fabric(fabric);
    let mut lab = builder.tables(Tables::Vrfs).build()?;
    let routed = Service {
        client: lab.clients[0].clone(),
        frontends: lab.frontends(1, 80),
        sources: [1, 2].map(|host| lab.balances_from(host)),
    };
    let (bridged, red) = add_bridged(&lab)?;
    (lab.host(1).netns()).sysctl(&[("ipv6/conf/all/keep_addr_on_down", "1")])?;
    // The first run gives the lab's devices ifupdown2's own defaults. The L3VNI loses its router MACs
    // by that, and FRR 8.4 writes them again only when it starts.
    let ifupdown2 = Ifupdown2::new(lab.host(1).netns(), INTERFACES)?;
    ifupdown2.run("ifreload -a")?;
    lab.host(1).router().restart()?;
    let underlay = Underlay::capture(&lab, true)?;
    let web = lab.pool("web", 1, 80, &lab.backend_addresses(80)) + POOL_KEYS;
    let config = lab.config(&(web + &red));

    lab.install(1, &config)?.start(&[])?;
    lab.daemon(1).wait_all_up()?;
    let choices = bridged.wait_served_by(&lab, &[1])?;
    lab.install(2, &config)?.start(&[])?;
    lab.daemon(2).wait_all_up()?;
    let routed_choices = routed.wait_served_by(&lab, &[1, 2]);
    let routed_choices = routed_choices.context("before the ifreload")?;

    let attempts = Attempts::start(&routed.client, &routed.frontends, ATTEMPT_INTERVAL);
    ifupdown2.run("ifreload -a")?;
    attempts.flow()?;
    attempts.finish()?.ensure_none_lost()?;
    assert_eq!(routed.wait_served_by(&lab, &[1, 2])?, routed_choices);
    assert_eq!(bridged.wait_served_by(&lab, &[1])?, choices);

    lab.inflict(1, Fault::Freeze)?;
    assert_eq!(routed.wait_served_by(&lab, &[2])?, routed_choices);
    assert_eq!(bridged.wait_served_by(&lab, &[2])?, choices);
    underlay.finish(&lab)
}
