//! A host: a VTEP with a bridge for each tenant, and a routing daemon.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};

use crate::bridging::{self, Svi};
use crate::daemon::Daemon;
use crate::netns::Netns;
use crate::options::{Bridging, Options};
use crate::plan::{self, Family, Mac};
use crate::routing::{Router, RouterSpec, SpineRouter};
use crate::underlay::{self, Cabling};
use crate::uplink::Uplink;
use crate::wait::{WAIT_TIMEOUT, wait_for};

/// One of the hosts `hv1` to `hv4`.
pub struct Host {
    number: u8,
    netns: Netns,
    spine: Netns,
    cabling: Cabling,
    router: Box<dyn Router>,
    spine_router: SpineRouter,
    options: Options,
    dead: AtomicBool,
}

impl Host {
    pub(crate) fn start(
        number: u8,
        netns: Netns,
        spine: &Netns,
        spine_router: SpineRouter,
        options: &Options,
    ) -> Result<Self> {
        underlay::make_router(&netns, number, options)?;
        let cabling = Cabling::connect(&netns, number, spine, spine_router.router(), options)?;
        bridging::add_shared(&netns, number, options)?;
        let router = spine_router.start_peer(&RouterSpec {
            netns: &netns,
            number,
            options,
        })?;
        let host = Self {
            number,
            netns,
            spine: spine.clone(),
            cabling,
            router,
            spine_router,
            options: options.clone(),
            dead: AtomicBool::new(false),
        };
        for link in host.uplinks() {
            host.wait_underlay(&link, true)?;
        }
        Ok(host)
    }

    pub fn number(&self) -> u8 {
        self.number
    }

    pub fn name(&self) -> &str {
        self.netns.role()
    }

    pub fn netns(&self) -> &Netns {
        &self.netns
    }

    pub fn vtep(&self) -> IpAddr {
        plan::loopback(self.options.vtep_family, self.number)
    }

    pub fn uplinks(&self) -> Vec<Uplink> {
        self.cabling.links()
    }

    /// Cables one more link to the spine, and routes over it or adds it to the bond.
    pub fn add_uplink(&self) -> Result<Uplink> {
        let link = (self.cabling).add_link(Some(self.router()), self.spine_router.router())?;
        self.wait_underlay(&link, true)?;
        Ok(link)
    }

    /// Takes the carrier from an uplink.
    pub fn cut_uplink(&self, link: &Uplink) -> Result<()> {
        self.cabling.cut(link)?;
        self.wait_underlay(link, false)
    }

    /// Undoes [`cut_uplink`](Self::cut_uplink).
    pub fn mend_uplink(&self, link: &Uplink) -> Result<()> {
        self.cabling.mend(link)?;
        self.wait_underlay(link, true)
    }

    /// On an unnumbered underlay, waits until BGP at both ends has a route over a link, or has none.
    ///
    /// Traffic does not show this. FRR 10 puts a mended link back into the kernel's nexthop group
    /// a second before its session is up, and has no path if the other link fails meanwhile.
    fn wait_underlay(&self, link: &Uplink, routed: bool) -> Result<()> {
        // A bond hides its members from BGP.
        if !self.options.unnumbered || self.options.bond {
            return Ok(());
        }
        let Uplink { name, spine_port } = link.routed(self.number, &self.options);
        let ends = [
            (self.router(), &name),
            (self.spine_router.router(), &spine_port),
        ];
        let verb = if routed { "use" } else { "leave" };
        wait_for(&format!("BGP to {verb} {spine_port}"), WAIT_TIMEOUT, || {
            ends.iter().try_for_each(|(router, end)| {
                let links = router.unnumbered_links()?;
                ensure!(links.contains(end) == routed, "{end}'s node uses {links:?}");
                Ok(())
            })
        })
    }

    pub fn router(&self) -> &dyn Router {
        &*self.router
    }

    /// The name of a tenant's bridge, or of its VLAN interface on a VLAN-aware one.
    pub fn bridge(&self, vni: u32) -> String {
        Bridging::interface(vni)
    }

    /// The name of a tenant's VXLAN device.
    pub fn vxlan(&self, vni: u32) -> String {
        self.options.bridging.vxlan(vni)
    }

    /// Starts evpulse here, and waits until it answers.
    pub fn start_daemon(&self, config: &str) -> Result<Daemon> {
        let mut daemon = Daemon::new(&self.netns, config)?;
        daemon.start(&[])?;
        Ok(daemon)
    }

    /// Makes a tenant's bridge and VXLAN device on this host alone.
    pub fn add_tenant(&self, vni: u32) -> Result<()> {
        self.add_tenants(&[vni])
    }

    /// As [`add_tenant`](Self::add_tenant), quickly for many.
    pub fn add_tenants(&self, vnis: &[u32]) -> Result<()> {
        self.add_tenants_with(vnis, Svi::default())
    }

    pub(crate) fn add_tenants_with(&self, vnis: &[u32], svi: Svi<'_>) -> Result<()> {
        bridging::add_tenants(
            &self.netns,
            self.number,
            vnis,
            svi,
            self.router(),
            &self.options,
        )
    }

    /// Waits until it floods a tenant's frames to at least `count` VTEPs.
    pub(crate) fn wait_flood_list(&self, vni: u32, count: usize) -> Result<()> {
        let what = format!("{} to learn the VTEPs of VNI {vni}", self.name());
        wait_for(&what, WAIT_TIMEOUT, || {
            let vteps = self.vteps_of(vni, Mac([0; 6]))?;
            ensure!(vteps.len() >= count, "it knows {vteps:?}");
            Ok(())
        })
    }

    /// Makes an interface of this host a port of a tenant's bridge, and brings it up.
    pub fn attach(&self, port: &str, vni: u32) -> Result<()> {
        self.options.bridging.attach(&self.netns, port, vni)
    }

    /// Gives the host its address and route in a tenant; see [`plan::svi_ip`].
    pub fn add_svi(&self, vni: u32) -> Result<()> {
        let bridge = self.bridge(vni);
        self.router.wait_interface(&bridge)?;
        let address = |family| plan::add_tenant_address(plan::svi_ip(family, self.number), &bridge);
        self.netns.ip(&Family::BOTH.map(address).concat())?;
        Ok(())
    }

    /// As [`add_svi`](Self::add_svi), for tenants that overlap: the route goes into `table`,
    /// which packets with the firewall mark of the same number use.
    pub fn add_svi_in_table(&self, vni: u32, table: u32) -> Result<()> {
        self.add_svi(vni)?;
        let bridge = self.bridge(vni);
        for (family, flag) in [(Family::V4, "-4"), (Family::V6, "-6")] {
            let (network, length) = plan::tenant_network(family);
            let script = format!(
                "route delete {network}/{length} dev {bridge}
                 route add {network}/{length} dev {bridge} table {table}
                 rule add fwmark {table} table {table}"
            );
            self.netns.tool(&format!("ip {flag} -batch -"), &script)?;
        }
        Ok(())
    }

    /// Sets the number of queues on every uplink, which may grow by up to 8.
    pub fn set_queues(&self, queues: u16) -> Result<()> {
        self.uplinks()
            .iter()
            .try_for_each(|link| self.cabling.set_queues(link, queues))
    }

    /// Drops all of the host's traffic as a crash would, while its links keep carrier. Its routes
    /// stay installed everywhere unless the lab has BFD.
    pub fn kill(&self) -> Result<()> {
        let name = self.name();
        self.spine.nft(&format!(
            r#"table inet dead-{name} {{
                chain from {{ type filter hook prerouting priority 0; iifname "{name}-*" drop; }}
                chain towards {{ type filter hook postrouting priority 0; oifname "{name}-*" drop; }}
            }}"#
        ))?;
        self.dead.store(true, Ordering::Relaxed);
        self.router.set_cut_off(true);
        Ok(())
    }

    /// Undoes [`kill`](Self::kill). It does not wait for BGP to converge.
    pub fn revive(&self) -> Result<()> {
        self.spine
            .nft(&format!("delete table inet dead-{}", self.name()))?;
        self.dead.store(false, Ordering::Relaxed);
        self.router.set_cut_off(false);
        Ok(())
    }

    pub(crate) fn is_dead(&self) -> bool {
        self.dead.load(Ordering::Relaxed)
    }

    /// Whether the BGP table has the Type-2 route for `mac` and `ip`, or for `mac` alone.
    pub fn has_route(&self, mac: Mac, ip: Option<IpAddr>) -> Result<bool> {
        let mac = mac.to_string();
        Ok(self
            .router
            .mac_routes()?
            .iter()
            .any(|route| route.mac == mac && route.ip == ip))
    }

    /// Waits until [`has_route`](Self::has_route) is true.
    pub fn wait_route(&self, mac: Mac, ip: Option<IpAddr>) -> Result<()> {
        wait_for(
            &format!("a route for {mac} and {ip:?} on {}", self.name()),
            WAIT_TIMEOUT,
            || {
                ensure!(
                    self.has_route(mac, ip)?,
                    "it has {:#?}",
                    self.router.mac_routes()?
                );
                Ok(())
            },
        )
    }

    /// The VTEPs to which the kernel sends a tenant's frames for `mac`.
    pub fn vteps_of(&self, vni: u32, mac: Mac) -> Result<Vec<IpAddr>> {
        let rows = self
            .netns
            .bridge(&format!("fdb show dev {}", self.vxlan(vni)))?;
        Ok(bridging::vteps_in(&rows, vni, mac))
    }

    /// Whether the kernel knows that `ip` belongs to `mac` in a tenant.
    pub fn has_neighbour(&self, vni: u32, ip: IpAddr, mac: Mac) -> Result<bool> {
        let row = self.netns.ip(&format!(
            "neighbour show to {ip} dev {} nud all",
            self.bridge(vni)
        ))?;
        Ok(row.contains(&mac.to_string()))
    }
}
