//! Whether a NIC carries traffic, read afresh.

use std::net::IpAddr;

use evpulse_engine::dataplane::{LinkQuery, LinkState};

use super::Call;
use crate::error::{Context, Result};

impl Call<'_> {
    pub(super) fn link_state(&mut self, query: &LinkQuery) -> Result<Option<(LinkState, u32)>> {
        let nic = &query.nic;
        let status = self.tables.link_status(nic.index);
        let Some(status) = status.to(|| format!("read the link of {}", nic.name))? else {
            return Ok(None);
        };
        let mut vteps = query.vteps.iter();
        let state = if !status.is_running {
            LinkState::Down
        } else if !status.is_usable_by_bond {
            LinkState::Carrier
        } else if vteps.any(|&(vtep, local)| self.is_routed_over(nic.index, vtep, local)) {
            LinkState::Routed
        } else {
            LinkState::Up
        };
        Ok(Some((state, status.carrier_losses)))
    }

    /// A bond's standby member counts, as the bond could fail over to it.
    fn is_routed_over(&mut self, nic: u32, vtep: IpAddr, local: Option<IpAddr>) -> bool {
        let ways = self.ways(vtep, local).unwrap_or_default();
        (ways.iter()).any(|way| !way.hops.is_empty() && way.nics.iter().any(|it| it.index == nic))
    }
}
