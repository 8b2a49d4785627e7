//! What `announce` asks of a pool, of the other pools, and of the host.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};

use crate::document::Span;
use crate::error::{Fault, Problems};
use crate::outputs::Outputs;
use crate::pool::PoolSpec;
use crate::reserved::AddressSpace;
use crate::table::{Located, Reader};
use crate::tenant::TenantSpec;

const OWN_ADDRESS: &str =
    "this host takes an announced address for itself; give the frontend one that no backend has";

/// Checks the `frontends` of a pool that sets `announce` at `span`.
pub(crate) fn check_frontends(reader: &Reader<'_>, span: Span, frontends: &[Located<SocketAddr>]) {
    if frontends.is_empty() {
        let fault = Fault::new("announce: the pool has no frontend to announce");
        reader.report(span, fault.help("add frontends = [\"203.0.113.10:80\"]"));
    }
    for frontend in frontends {
        // Multicast, loopback and the like are no frontends at all.
        let ip = frontend.value.ip();
        let kind = match ip {
            IpAddr::V4(ip) if ip.is_link_local() => "link-local",
            IpAddr::V6(ip) if ip.is_unicast_link_local() => "link-local",
            IpAddr::V4(ip) if ip.octets()[0] == 0 => "in 0.0.0.0/8",
            _ => continue,
        };
        let fault = Fault::new(format!("{ip} is {kind}, and cannot be announced"));
        let help = "use a unicast address that the tenant's network can route";
        reader.report(frontend.span, fault.help(help));
    }
}

/// For the pools of a config file. Others may come before their output does, or be meant for other
/// hosts.
pub(crate) fn require_output(outputs: &Outputs, pools: &[PoolSpec], problems: &Problems) {
    let balances = outputs.nftables.is_some() || outputs.haproxy.is_some();
    // One remedy serves all pools, so only the first is reported.
    let first = pools
        .iter()
        .find_map(|it| Some((it, it.announce.as_ref()?)));
    if let Some((pool, announce)) = first.filter(|_| !balances) {
        pool.report(problems, announce.span, || {
            Fault::new("announce: no output of this host would serve the frontends")
                .help("add [output.nftables] or [output.haproxy]")
        });
    }
}

/// Who has an address that some pool announces.
#[derive(Clone, Copy)]
enum Holder<'a> {
    Announcer(&'a PoolSpec),
    Backend(&'a PoolSpec),
}

/// An announced address is no backend's, and only one tenant of an L3VNI announces it. `pools` gives
/// each pool with its tenant's place. The later of two pools is blamed, since imports come last.
pub(crate) fn check_clashes(
    tenants: &[TenantSpec],
    pools: &[(&PoolSpec, usize)],
    problems: &Problems,
) {
    let key = |place, address: SocketAddr| (AddressSpace::of(tenants, place), address.ip());
    let announced = pools.iter().flat_map(|&(pool, place)| {
        (pool.announced().iter()).map(move |frontend| key(place, frontend.value))
    });
    let announced: HashSet<_> = announced.collect();
    if announced.is_empty() {
        return;
    }
    let mut holders = HashMap::new();
    for &(pool, place) in pools {
        let backends = pool.backends.iter();
        let backends = backends.map(|it| (it.value.address(), it.span, Holder::Backend(pool)));
        let frontends = pool.announced().iter();
        let frontends = frontends.map(|it| (it.value, it.span, Holder::Announcer(pool)));
        let (mut own, mut fits) = (HashMap::new(), true);
        for (address, span, holder) in backends.chain(frontends) {
            let key = key(place, address);
            if !announced.contains(&key) {
                continue;
            }
            let first = *(holders.get(&key)).unwrap_or(own.entry(key).or_insert(holder));
            if let Some(fault) = clash(address.ip(), first, holder) {
                pool.report(problems, span, || fault);
                fits = false;
            }
        }
        // An import that is left out must not take others with it.
        if fits {
            for (key, holder) in own {
                holders.entry(key).or_insert(holder);
            }
        }
    }
}

fn clash(ip: IpAddr, first: Holder<'_>, second: Holder<'_>) -> Option<Fault> {
    let (cause, help) = match (first, second) {
        (Holder::Backend(other), Holder::Announcer(_)) => (
            format!(
                "{ip} cannot be announced: it is a backend of pool {:?}",
                other.name()
            ),
            OWN_ADDRESS,
        ),
        (Holder::Announcer(other), Holder::Backend(_)) => (
            format!(
                "backend address {ip} is announced by pool {:?}",
                other.name()
            ),
            OWN_ADDRESS,
        ),
        (Holder::Announcer(other), Holder::Announcer(pool)) if other.tenant() != pool.tenant() => (
            format!(
                "{ip} is already announced in tenant {:?}, which has the same l3vni",
                other.tenant()
            ),
            "put all the pools that announce one address in one tenant",
        ),
        _ => return None,
    };
    Some(Fault::new(cause).help(help))
}
