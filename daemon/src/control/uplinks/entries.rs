//! The filter's entries for sources and backends. Without a filter there is nothing to enter.

use std::net::SocketAddr;

use evpulse_ebpf::Filter;
use evpulse_engine::{Mac, Vni};

use super::Uplinks;
use crate::control::desired::Wanted;

/// A tenant's backends, each with its MAC if it has a path.
type Backends = Vec<(SocketAddr, Option<Mac>)>;

impl Uplinks {
    /// Sizes the table of backends. If that fails, so will the entry that finds it full.
    pub fn reserve(&mut self, backends: usize) {
        self.backends = backends;
        if let Some(Err(error)) = self.filter.as_mut().map(|filter| filter.reserve(backends)) {
            tracing::warn!("{error}");
        }
    }

    /// Adds or updates a source. A new one gets its `backends` too.
    pub fn enter(
        &mut self,
        vni: Vni,
        udp_port: u16,
        wanted: &Wanted,
        backends: impl FnOnce() -> Backends,
    ) -> anyhow::Result<()> {
        let known = self.filter_with(vni).is_some();
        if let Some(filter) = &mut self.filter {
            filter.set_source(vni, udp_port, &wanted.source, wanted.replies_per_second)?;
            for (address, mac) in (!known).then(backends).into_iter().flatten() {
                mac.map_or(Ok(()), |mac| filter.set_backend(vni, address, mac))?;
            }
            filter.set_discovery(vni, wanted.is_own_vtep())?;
        }
        Ok(())
    }

    pub fn remove_source(
        &mut self,
        vni: Vni,
        backends: impl FnOnce() -> Backends,
    ) -> anyhow::Result<()> {
        if let Some(filter) = self.filter_with(vni) {
            // Otherwise the filter would search every tenant's entries for them.
            for (address, _) in backends() {
                filter.remove_backend(vni, address)?;
            }
            filter.remove_source(vni)?;
        }
        Ok(())
    }

    pub fn admit(&mut self, vni: Vni, backend: SocketAddr, mac: Mac) -> anyhow::Result<()> {
        Ok(self
            .filter_with(vni)
            .map_or(Ok(()), |filter| filter.set_backend(vni, backend, mac))?)
    }

    pub fn forget(&mut self, vni: Vni, backend: SocketAddr) -> anyhow::Result<()> {
        Ok(self
            .filter_with(vni)
            .map_or(Ok(()), |filter| filter.remove_backend(vni, backend))?)
    }

    fn filter_with(&mut self, vni: Vni) -> Option<&mut Filter> {
        self.filter.as_mut().filter(|filter| filter.has_source(vni))
    }
}
