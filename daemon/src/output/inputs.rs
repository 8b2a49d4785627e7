//! Telling a snapshot that changes something from one that only renews leases.

use std::sync::Arc;

use anyhow::{Result, ensure};
use evpulse_engine::selection::{Standing, Target};
use evpulse_engine::{Family, Time};

use super::Snapshot;
use crate::config::Config;

/// All that a snapshot says at one moment, to a load balancer that keeps no lease.
pub struct Inputs {
    config: Arc<Config>,
    pools: Vec<Pool>,
}

#[derive(PartialEq)]
struct Pool {
    members: Arc<[Standing]>,
    served: [Arc<[Target]>; 2],
    lapsed: [bool; 2],
}

impl Inputs {
    /// Fails unless the snapshot has a standing for each backend of its config.
    pub fn of(snapshot: &Snapshot, now: Time) -> Result<Self> {
        let configured = snapshot.config.pools.iter().map(|pool| pool.backends.len());
        ensure!(
            configured.eq(snapshot.pools.iter().map(|pool| pool.members.len())),
            "the snapshot does not hold one standing for each backend"
        );
        let pools = snapshot.pools.iter().map(|selection| {
            let choices = Family::BOTH.map(|family| selection.of(family));
            Pool {
                members: selection.members.clone(),
                served: choices.map(|choice| choice.at(now).clone()),
                lapsed: choices.map(|choice| choice.has_lapsed(now)),
            }
        });
        Ok(Self {
            config: snapshot.config.clone(),
            pools: pools.collect(),
        })
    }
}

impl PartialEq for Inputs {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.config, &other.config) && self.pools == other.pools
    }
}
