//! Backups that HAProxy would always serve.

use evpulse_engine::{Backend, Family};

use crate::error::{Fault, Problems};
use crate::outputs::Outputs;
use crate::pool::PoolSpec;

pub(crate) const REMEDY: &str = "give the backup an address in the family of its primaries";

/// The place of the first backup whose family has no primary, if the other family has one.
pub(crate) fn stray<'a>(backends: impl Iterator<Item = &'a Backend> + Clone) -> Option<usize> {
    let family = |it: &Backend| Family::of(it.address().ip());
    let mut primaries = backends.clone().filter(|it| !it.backup).map(family);
    let only = primaries.next()?;
    let place = backends.clone().position(|it| family(it) != only)?;
    primaries.all(|it| it == only).then_some(place)
}

/// nftables takes a frontend's packets before HAProxy can, and keeps to their family.
pub(crate) fn crosses_families(outputs: &Outputs, has_frontends: bool) -> bool {
    outputs.haproxy.is_some() && !(outputs.nftables.is_some() && has_frontends)
}

pub(crate) fn problem(backup: &Backend) -> String {
    format!(
        "the backup {} would always serve: the pool has no {} primary, and HAProxy uses both families",
        backup.address(),
        Family::of(backup.address().ip())
    )
}

/// For the pools of a config file. Others may be meant for hosts with other outputs, so they get a
/// warning.
pub(crate) fn refuse_strays(outputs: &Outputs, pools: &[PoolSpec], problems: &Problems) {
    let crosses = |it: &&PoolSpec| crosses_families(outputs, !it.frontends.is_empty());
    for pool in pools.iter().filter(crosses) {
        if let Some(place) = stray(pool.backends.iter().map(|it| &it.value)) {
            let backup = &pool.backends[place];
            let fault = || Fault::new(problem(&backup.value)).help(REMEDY);
            pool.report(problems, backup.span, fault);
        }
    }
}
