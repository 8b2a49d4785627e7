//! The routed underlay: loopbacks, and the links from each host to the spine with their routes.

use std::fs;
use std::process::Command;
use std::sync::Mutex;

use anyhow::{Result, ensure};

use crate::lock;
use crate::netns::Netns;
use crate::options::Options;
use crate::plan::{self, Family, add_link_address};
use crate::process;
use crate::routing::Router;
use crate::uplink::{MAX_UPLINKS, Uplink};

/// Like a NIC, an uplink has more queues than it uses, so that some can be added later.
const SPARE_QUEUES: u16 = 8;
/// What the MACs of the NICs of `scripts/vm` begin with.
const VM_MAC_PREFIX: &str = "02:ee:00:00:";

/// Makes `netns` a router with the loopback address of `node`.
pub(crate) fn make_router(netns: &Netns, node: u8, options: &Options) -> Result<()> {
    netns.enable_forwarding()?;
    netns.sysctl(&[
        // Flows spread over equal paths by their ports, and keep off a link without carrier.
        ("ipv4/fib_multipath_hash_policy", "1"),
        ("ipv6/fib_multipath_hash_policy", "1"),
        ("ipv4/conf/all/ignore_routes_with_linkdown", "1"),
        ("ipv6/conf/all/ignore_routes_with_linkdown", "1"),
    ])?;
    let loopback = plan::loopback(options.vtep_family, node);
    netns.ip(&format!("address add {loopback} dev lo"))?;
    Ok(())
}

/// All the links between one host and the spine.
pub(crate) struct Cabling {
    number: u8,
    host: Netns,
    spine: Netns,
    options: Options,
    links: Mutex<Vec<Uplink>>,
}

impl Cabling {
    /// Cables host `number` to the spine, and routes the loopbacks over the links.
    pub fn connect(
        host: &Netns,
        number: u8,
        spine: &Netns,
        spine_router: &dyn Router,
        options: &Options,
    ) -> Result<Self> {
        let cabling = Self {
            number,
            host: host.clone(),
            spine: spine.clone(),
            options: options.clone(),
            links: Mutex::default(),
        };
        if options.bond {
            let mode = "mode 802.3ad lacp_rate fast miimon 100 xmit_hash_policy layer3+4";
            let bond = Uplink::bond(number);
            cabling.on_both_ends(&bond, |name| {
                format!("link add {name} up mtu {} type bond {mode}", options.mtu)
            })?;
            cabling.tag(&bond)?;
        }
        if options.unnumbered {
            // FRR withdraws a VTEP's MACs while it has no route to it, even for the moment in which
            // it changes links. A wider route bridges that moment.
            host.ip(match options.vtep_family {
                Family::V4 => "route add blackhole 192.0.2.0/23",
                Family::V6 => "route add blackhole 2001:db8::/63",
            })?;
        }
        for _ in 0..options.uplinks {
            cabling.add_link(None, spine_router)?;
        }
        Ok(cabling)
    }

    pub fn links(&self) -> Vec<Uplink> {
        lock(&self.links).clone()
    }

    /// Adds a link and puts it to use. The host has no `router` while it is first cabled.
    pub fn add_link(
        &self,
        router: Option<&dyn Router>,
        spine_router: &dyn Router,
    ) -> Result<Uplink> {
        let index = u8::try_from(self.links().len())?;
        ensure!(index < MAX_UPLINKS, "a host has at most {index} uplinks");
        let link = Uplink::new(self.number, index);
        match self.options.vm_nics.get(usize::from(index)) {
            Some(&nic) if self.number == 1 => self.take_vm_nic(&link, nic)?,
            _ => self.add_veth(&link)?,
        }
        if self.options.bond {
            let bond = Uplink::bond(self.number);
            for ((netns, name), (_, bond)) in self.ends(&link).into_iter().zip(self.ends(&bond)) {
                netns.ip(&format!("link set {name} master {bond}"))?;
            }
        } else {
            self.on_both_ends(&link, |name| format!("link set {name} up"))?;
            self.tag(&link)?;
        }
        let Uplink { name, spine_port } = link.routed(self.number, &self.options);
        router.map_or(Ok(()), |router| router.wait_interface(&name))?;
        spine_router.wait_interface(&spine_port)?;
        lock(&self.links).push(link.clone());
        self.route()?;
        Ok(link)
    }

    fn add_veth(&self, link: &Uplink) -> Result<()> {
        let most = self.options.queues + SPARE_QUEUES;
        let mtu = self.options.mtu;
        let shape = format!("mtu {mtu} numtxqueues {most} numrxqueues {most}");
        self.host.ip(&format!(
            "link add {} {shape} type veth peer name {} {shape} netns {}",
            link.name,
            link.spine_port,
            self.spine.name()
        ))?;
        // Only then does a veth take the frames that its peer sends by XDP_TX, as a switch would.
        (self.spine).tool(&format!("ethtool -K {} gro on", link.spine_port), "")?;
        self.set_queues(link, self.options.queues)
    }

    /// Moves both ends of one of the virtual machine's cables into the lab.
    fn take_vm_nic(&self, link: &Uplink, nic: u8) -> Result<()> {
        for ((netns, name), end) in self.ends(link).into_iter().zip(["nic", "peer"]) {
            // A real machine's interface could have the same name.
            let address = fs::read_to_string(format!("/sys/class/net/{end}{nic}/address"));
            ensure!(
                address.is_ok_and(|it| it.starts_with(VM_MAC_PREFIX)),
                "there is no {end}{nic} of `scripts/vm --nic`; run `make matrix ARGS=drivers`"
            );
            let mtu = self.options.mtu;
            let script = format!("link set {end}{nic} netns {}", netns.name());
            process::run(Command::new("ip").args(["-batch", "-"]), &script)?;
            netns.ip(&format!("link set {end}{nic} name {name} mtu {mtu}"))?;
        }
        Ok(())
    }

    /// Sets the number of queues in use at both ends.
    pub fn set_queues(&self, link: &Uplink, queues: u16) -> Result<()> {
        // With XDP on a veth, its peer may not have more transmit queues than it has receive queues.
        for (netns, name) in self.ends(link) {
            netns.tool(&format!("ethtool -L {name} rx {queues} tx {queues}"), "")?;
        }
        Ok(())
    }

    /// Takes the carrier from the host's end, as a cut cable would.
    pub fn cut(&self, link: &Uplink) -> Result<()> {
        let port = &link.spine_port;
        self.spine.ip(&format!("link set {port} down")).map(drop)
    }

    pub fn mend(&self, link: &Uplink) -> Result<()> {
        self.spine.ip(&format!("link set {} up", link.spine_port))?;
        // The spine's end lost its IPv6 addresses and its routes when it went down.
        self.route()
    }

    fn tag(&self, lower: &Uplink) -> Result<()> {
        self.options.uplink_vlan.map_or(Ok(()), |id| {
            self.on_both_ends(lower, |name| {
                format!("link add {name}.{id} up link {name} type vlan id {id}")
            })
        })
    }

    /// Gives every routed link its addresses and, unless BGP does that, its routes.
    fn route(&self) -> Result<()> {
        let (family, number) = (self.options.vtep_family, self.number);
        let mut links = self.links();
        if self.options.bond {
            links.truncate(1);
        }
        let mut links = links.iter().map(|link| link.routed(number, &self.options));
        if self.options.unnumbered {
            return links.try_for_each(|link| self.make_link_locals(&link));
        }
        let (mut near, mut far) = (String::new(), String::new());
        let mut up = format!("route replace {}", plan::loopbacks(family));
        let mut down = format!("route replace {}", plan::loopback(family, number));
        for (index, Uplink { name, spine_port }) in (0..).zip(links) {
            let [own, other] = plan::uplink_ips(family, number, index);
            near += &add_link_address(own, &name);
            far += &add_link_address(other, &spine_port);
            up += &format!(" nexthop via {other} dev {name}");
            down += &format!(" nexthop via {own} dev {spine_port}");
        }
        self.host.ip(&(near + &up))?;
        self.spine.ip(&(far + &down)).map(drop)
    }

    /// Has the kernel make the addresses, since FRR 8 reads its peer's MAC out of one.
    fn make_link_locals(&self, link: &Uplink) -> Result<()> {
        self.ends(link).into_iter().try_for_each(|(netns, name)| {
            netns.sysctl(&[
                (&format!("ipv6/conf/{name}/accept_dad"), "0"),
                (&format!("ipv6/conf/{name}/addr_gen_mode"), "0"),
            ])
        })
    }

    fn ends<'a>(&'a self, link: &'a Uplink) -> [(&'a Netns, &'a str); 2] {
        [(&self.host, &link.name), (&self.spine, &link.spine_port)]
    }

    fn on_both_ends(&self, link: &Uplink, command: impl Fn(&str) -> String) -> Result<()> {
        let mut ends = self.ends(link).into_iter();
        ends.try_for_each(|(netns, name)| netns.ip(&command(name)).map(drop))
    }
}
