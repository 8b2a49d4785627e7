//! A backend that is cabled to two leaves, `hv2` and `hv3`, as the checking host `hv1` sees it.
//!
//! GoBGP speaks for the leaves, since FRR originates multihoming routes only for a bond. It tells
//! `hv1` alone; the leaves flood what arrives to their local ports.

use std::fs;
use std::net::IpAddr;

use anyhow::{Context, Result, ensure};

use crate::backend::Backend;
use crate::lab::Lab;
use crate::netns::Netns;
use crate::options::Routing;
use crate::plan::{self, Family, VNI};
use crate::process::Process;
use crate::routing::AS_NUMBER;
use crate::wait::{WAIT_TIMEOUT, wait_for};

/// The hosts to which a [`Pair`]'s backend is cabled.
pub const LEAVES: [u8; 2] = [2, 3];
const SEGMENT: &str = "esi ARBITRARY 00:00:00:00:00:00:00:00:23";
const SPEAKER_API: &str = "127.0.0.1:50051";
/// The Ethernet tag that makes a Type-1 route stand for the whole segment (RFC 7432 8.2.1).
const MAX_TAG: u32 = u32::MAX;

/// How two leaves present one backend to the fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Redundancy {
    /// EVPN multihoming: an Ethernet segment, which becomes an FDB nexthop group.
    Multihomed,
    /// MLAG: the route names an address that both leaves hold, and each sends from its own.
    Anycast,
}

/// See [`Lab::add_pair`].
pub struct Pair<'a> {
    lab: &'a Lab,
    backend: Backend,
    speaker: Netns,
    _gobgpd: Process,
}

impl Lab {
    /// Adds backend `id` behind both [`LEAVES`], and waits until `hv1` has its routes. A lab can
    /// have one pair, and must run FRR.
    pub fn add_pair(&self, redundancy: Redundancy, id: u8) -> Result<Pair<'_>> {
        ensure!(
            self.routing() != Routing::ZebraRs,
            "a pair needs FRR: zebra-rs installs no nexthop groups"
        );
        ensure!(
            !self.fabric.options.simulate_bgp,
            "a pair needs FRR, and this lab simulates BGP; build it with Lab::frr()"
        );
        let (speaker, gobgpd) = start_speaker(self)?;
        let pair = Pair {
            lab: self,
            backend: cable(self, id)?,
            speaker,
            _gobgpd: gobgpd,
        };
        match redundancy {
            Redundancy::Multihomed => {
                LEAVES.iter().try_for_each(|&leaf| pair.advertise(leaf))?;
                pair.advertise_backend(SEGMENT, self.host(LEAVES[0]).vtep())?;
            }
            Redundancy::Anycast => {
                pair.share_address()?;
                pair.advertise_backend("", pair.anycast_vtep())?;
            }
        }
        Ok(pair)
    }
}

impl Pair<'_> {
    pub fn backend(&self) -> &Backend {
        &self.backend
    }

    /// The address that the leaves share under [`Redundancy::Anycast`].
    pub fn anycast_vtep(&self) -> IpAddr {
        plan::loopback(self.lab.fabric.options.vtep_family, 23)
    }

    /// Advertises a leaf's attachment to the Ethernet segment.
    pub fn advertise(&self, leaf: u8) -> Result<()> {
        let vtep = self.lab.host(leaf).vtep();
        let [per_segment, per_tenant] = attachment(leaf);
        self.add(&format!("{per_segment} esi-label 0"), vtep)?;
        self.add(&per_tenant, vtep)
    }

    /// Withdraws it, as the leaf would on losing its link to the backend.
    pub fn withdraw(&self, leaf: u8) -> Result<()> {
        let mut routes = attachment(leaf).into_iter();
        routes.try_for_each(|route| gobgp(&self.speaker, &format!("del {route}")))
    }

    /// Makes a leaf drop the VXLAN traffic that it gets, while its routes stay.
    pub fn black_hole(&self, leaf: u8) -> Result<()> {
        let port = self.lab.fabric.options.udp_port;
        let script = format!(
            "table inet hole {{
                chain input {{ type filter hook input priority 0; udp dport {port} drop; }}
            }}"
        );
        self.lab.host(leaf).netns().nft(&script).map(drop)
    }

    /// Undoes [`black_hole`](Self::black_hole).
    pub fn heal(&self, leaf: u8) -> Result<()> {
        let leaf = self.lab.host(leaf).netns();
        leaf.nft("delete table inet hole").map(drop)
    }

    /// How many frames the backend has received through a leaf.
    pub fn received_through(&self, leaf: u8) -> Result<u64> {
        let leg = LEAVES.iter().position(|&each| each == leaf);
        let leg = leg.with_context(|| format!("hv{leaf} is not one of the leaves"))?;
        let counter = format!("cat /sys/class/net/eth{leg}/statistics/rx_packets");
        Ok(self.backend.netns().run(&counter)?.trim().parse()?)
    }

    fn share_address(&self) -> Result<()> {
        let (anycast, family) = (self.anycast_vtep(), self.lab.fabric.options.vtep_family);
        let mut route = format!("route add {anycast}");
        for leaf in LEAVES {
            let netns = self.lab.host(leaf).netns();
            netns.ip(&format!("address add {anycast} dev lo"))?;
            route += &format!(" nexthop via {}", plan::uplink_ips(family, leaf, 0)[0]);
        }
        self.lab.spine().ip(&route).map(drop)
    }

    fn advertise_backend(&self, segment: &str, vtep: IpAddr) -> Result<()> {
        let (mac, host) = (self.backend.mac(), self.lab.host(1));
        let rd = distinguisher(LEAVES[0], VNI);
        for ip in Family::BOTH.map(|family| self.backend.ip(family)) {
            let route = format!("macadv {mac} {ip} {segment} etag 0 label {VNI} {rd}");
            self.add(&route, vtep)?;
            wait_for(&format!("hv1 to install {ip}"), WAIT_TIMEOUT, || {
                ensure!(host.has_neighbour(VNI, ip, mac)?, "it has no neighbour");
                Ok(())
            })?;
        }
        Ok(())
    }

    fn add(&self, route: &str, vtep: IpAddr) -> Result<()> {
        let command = format!("add {route} rt {AS_NUMBER}:{VNI} encap vxlan nexthop {vtep}");
        gobgp(&self.speaker, &command)
    }
}

/// A leaf's two Type-1 routes: for the segment, and for the tenant on it.
fn attachment(leaf: u8) -> [String; 2] {
    [(MAX_TAG, 0), (0, VNI)].map(|(tag, label)| {
        let rd = distinguisher(leaf, label);
        format!("a-d {SEGMENT} etag {tag} label {label} {rd}")
    })
}

fn distinguisher(leaf: u8, number: u32) -> String {
    format!("rd {}:{number}", plan::loopback(Family::V4, leaf))
}

fn gobgp(speaker: &Netns, command: &str) -> Result<()> {
    let script = format!("gobgp --target {SPEAKER_API} global rib -a evpn {command}");
    speaker.run(&script).map(drop)
}

/// Makes a backend with a leg on each leaf. A bridge with isolated ports stands in for a bond,
/// which not every kernel has; it answers on the leg on which it was asked.
fn cable(lab: &Lab, id: u8) -> Result<Backend> {
    let backend = lab.backend(LEAVES[0], id).silent().start()?;
    let (netns, mac) = (backend.netns(), backend.mac());
    let (second, port) = (lab.host(LEAVES[1]), format!("leg{id}"));
    let mtu = lab.fabric.options.tenant_mtu();
    netns.ip(&format!(
        "link add eth1 mtu {mtu} type veth peer name {port} mtu {mtu} netns {}",
        second.netns().name()
    ))?;
    netns.tool("ethtool -K eth1 tx off", "")?;
    second.attach(&port, VNI)?;
    // A leaf that learnt the MAC would advertise it as its own alone.
    for (leaf, port) in [(backend.host(), backend.host_port()), (second, port)] {
        let netns = leaf.netns();
        netns.bridge(&format!("link set dev {port} learning off"))?;
    }
    let addresses = Family::BOTH.map(|family| plan::add_tenant_address(backend.ip(family), "lag"));
    netns.ip(&format!(
        "address flush dev eth0
         link add lag up address {mac} type bridge mcast_snooping 0
         link set eth0 master lag
         link set eth1 master lag
         link set eth0 type bridge_slave isolated on
         link set eth1 type bridge_slave isolated on
         link set eth1 up
         {}",
        addresses.concat()
    ))?;
    Ok(backend)
}

/// Starts GoBGP in a namespace beside `hv1`, as a peer of its FRR.
fn start_speaker(lab: &Lab) -> Result<(Netns, Process)> {
    let speaker = lab.add_client(1)?;
    let (speaker, [gateway, own]) = (speaker.netns().clone(), speaker.link_ips(Family::V4));
    let config = speaker.path("gobgpd.toml");
    fs::write(
        &config,
        format!(
            "[global.config]
             as = {AS_NUMBER}
             router-id = \"{own}\"
             [[neighbors]]
             config = {{ neighbor-address = \"{gateway}\", peer-as = {AS_NUMBER} }}
             transport.config.passive-mode = true
             [[neighbors.afi-safis]]
             config.afi-safi-name = \"l2vpn-evpn\"\n"
        ),
    )?;
    let mut command = speaker.command("gobgpd");
    command.args(["--pprof-disable", "--log-plain", "--api-hosts", SPEAKER_API]);
    let gobgpd = speaker.spawn("gobgpd", command.arg("--config-file").arg(config))?;
    let router = lab.host(1).router();
    router.command(&format!(
        "configure terminal
         router bgp {AS_NUMBER}
         neighbor {own} remote-as internal
         neighbor {own} timers connect 1
         address-family l2vpn evpn
         neighbor {own} activate"
    ))?;
    wait_for("GoBGP to answer", WAIT_TIMEOUT, || {
        gobgp(&speaker, "summary")
    })?;
    wait_for("hv1 to peer with GoBGP", WAIT_TIMEOUT, || {
        let peer = router.command(&format!("show bgp neighbors {own}"))?;
        ensure!(peer.contains("BGP state = Established"), "{peer}");
        Ok(())
    })?;
    Ok((speaker, gobgpd))
}
