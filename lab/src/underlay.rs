//! The routed underlay: loopbacks, the links from each host to the spine, and static routes.

use anyhow::Result;

use crate::netns::Netns;
use crate::options::Options;
use crate::plan::{self, add_link_address};

/// Like a NIC, an uplink has more queues than it uses, so that some can be added later.
const SPARE_QUEUES: u16 = 8;

/// A link between a host and the spine.
#[derive(Clone, Debug)]
pub struct Uplink {
    /// The interface on the host, such as `eth0`.
    pub name: String,
    /// The interface on the spine, such as `hv1-0`.
    pub spine_port: String,
}

impl Uplink {
    /// Sets the number of queues in use at both ends.
    pub(crate) fn set_queues(&self, host: &Netns, spine: &Netns, queues: u16) -> Result<()> {
        // With XDP on a veth, its peer may not have more transmit queues than it has receive queues.
        for (netns, name) in [(host, &self.name), (spine, &self.spine_port)] {
            netns.tool(&format!("ethtool -L {name} rx {queues} tx {queues}"), "")?;
        }
        Ok(())
    }
}

/// Makes `netns` a router with the loopback address of `node`.
pub(crate) fn make_router(netns: &Netns, node: u8, options: &Options) -> Result<()> {
    netns.enable_forwarding()?;
    let loopback = plan::loopback(options.vtep_family, node);
    netns.ip(&format!("address add {loopback} dev lo"))?;
    Ok(())
}

/// Cables host `number` to the spine, and routes the loopbacks over the links.
pub(crate) fn connect(
    host: &Netns,
    number: u8,
    spine: &Netns,
    options: &Options,
) -> Result<Vec<Uplink>> {
    let uplink = add_link(host, 0, spine, options)?;
    let family = options.vtep_family;
    let [near, far] = plan::uplink_ips(family, number, 0);
    host.ip(&format!(
        "{}route add {} via {far}",
        add_link_address(near, &uplink.name),
        plan::loopbacks(family),
    ))?;
    spine.ip(&format!(
        "{}route add {} via {near}",
        add_link_address(far, &uplink.spine_port),
        plan::loopback(family, number),
    ))?;
    Ok(vec![uplink])
}

/// Adds a link that is up and has no addresses.
fn add_link(host: &Netns, index: u8, spine: &Netns, options: &Options) -> Result<Uplink> {
    let name = format!("eth{index}");
    let spine_port = format!("{}-{index}", host.role());
    let most = options.queues + SPARE_QUEUES;
    let shape = format!("mtu {} numtxqueues {most} numrxqueues {most}", options.mtu);
    host.ip(&format!(
        "link add {name} up {shape} type veth peer name {spine_port} {shape} netns {}",
        spine.name()
    ))?;
    spine.ip(&format!("link set {spine_port} up"))?;
    let uplink = Uplink { name, spine_port };
    uplink.set_queues(host, spine, options.queues)?;
    Ok(uplink)
}
