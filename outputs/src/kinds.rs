//! The kinds of load balancer that there are outputs for.

use std::sync::Arc;

use evpulse_config::HostSettings;
use evpulse_engine::node::Balancing;
use evpulse_engine::output::Audience;
use evpulse_engine::{Pool, PoolName};

use crate::connections::ConnectionCounter;
use crate::output::{Clock, Importer, Output};
use crate::{haproxy, nftables, octavia, ovn};

/// What a new output starts from.
pub(crate) struct Setup {
    pub clock: Clock,
    pub importer: Importer,
    pub counter: Option<ConnectionCounter>,
    /// The pools that an earlier run wrote to this output.
    pub inherited: Vec<PoolName>,
    /// The pools that it imported in that run.
    pub imported: Vec<Arc<Pool>>,
}

pub(crate) struct Kind {
    pub name: &'static str,
    /// It serves more than this host, keeps a status for ever, and takes one writer at a time.
    pub shared: bool,
    pub configured: fn(&HostSettings) -> bool,
    balancing: Balancing,
    pub make: fn(Setup) -> Box<dyn Output>,
}

pub(crate) const KINDS: &[Kind] = &[
    Kind {
        name: nftables::NAME,
        shared: false,
        configured: |host| host.outputs.nftables.is_some(),
        balancing: Balancing::PoolsWithFrontends,
        make: |setup| Box::new(nftables::Nftables::new(setup.clock).counted_by(setup.counter)),
    },
    Kind {
        name: haproxy::NAME,
        shared: false,
        configured: |host| host.outputs.haproxy.is_some(),
        balancing: Balancing::AllPools,
        make: |setup| Box::new(haproxy::Haproxy::new(setup.clock, setup.inherited)),
    },
    Kind {
        name: octavia::NAME,
        shared: true,
        configured: |host| host.outputs.octavia.is_some(),
        balancing: Balancing::None,
        make: |setup| Box::new(octavia::Octavia::new(setup.clock)),
    },
    Kind {
        name: ovn::NAME,
        shared: true,
        configured: |host| !host.ovn.is_empty(),
        balancing: Balancing::None,
        make: |setup| Box::new(ovn::Ovn::new(setup.clock, setup.importer, setup.imported)),
    },
];

impl Kind {
    pub fn audience(&self, host: &HostSettings) -> Audience {
        match self.shared && host.fleet.is_some() {
            true => Audience::Shared,
            false => Audience::Local,
        }
    }

    /// The warning that nobody would take over this output.
    pub fn unattended(&self, host: &HostSettings) -> Option<String> {
        (self.shared && host.fleet.is_none()).then(|| {
            format!(
                "{} never expires a status, so this host's last results stand if it dies; \
                 add [fleet], so that another host takes over",
                self.name
            )
        })
    }
}

fn configured(host: &HostSettings) -> impl Iterator<Item = &'static Kind> {
    KINDS.iter().filter(|kind| (kind.configured)(host))
}

/// The pools that the configured outputs send traffic to by this host's view.
pub fn balancing(host: &HostSettings) -> Balancing {
    configured(host)
        .map(|it| it.balancing)
        .max()
        .unwrap_or_default()
}

/// Whether a frontend's connections may go to backends of the other family. nftables takes a
/// frontend's packets before HAProxy can, and keeps to their family.
pub fn crosses_families(host: &HostSettings) -> bool {
    host.outputs.haproxy.is_some() && host.outputs.nftables.is_none()
}

pub fn has_local_outputs(host: &HostSettings) -> bool {
    configured(host).any(|kind| kind.audience(host) == Audience::Local)
}

/// The outputs that a fleet decides for.
pub fn shared_outputs(host: &HostSettings) -> Vec<&'static str> {
    let shared = configured(host).filter(|kind| kind.audience(host) == Audience::Shared);
    shared.map(|kind| kind.name).collect()
}

/// A warning for each shared output that only this host writes.
pub fn unattended(host: &HostSettings) -> impl Iterator<Item = String> {
    configured(host).filter_map(|kind| kind.unattended(host))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{host, pool};

    #[test]
    fn only_local_outputs_balance_and_nftables_only_a_pool_with_a_frontend() {
        let mut pools = [pool("a", 1), pool("b", 1)];
        pools[1].frontends.push(([203, 0, 113, 10], 80).into());
        for (output, wanted) in [
            ("version = 1", [false, false]),
            ("[output.nftables]", [false, true]),
            ("[output.haproxy]\nsocket = '/unused'", [true, true]),
            ("[output.octavia]\nsocket = '/unused'", [false, false]),
        ] {
            let balanced = pools
                .each_ref()
                .map(|it| balancing(&host(output)).covers(it));
            assert_eq!(balanced, wanted, "{output}");
        }
    }
}
