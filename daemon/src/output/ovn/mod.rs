//! The ovn output.

use super::{Kind, Output, Snapshot};

pub(super) const KIND: Kind = Kind {
    name: "ovn",
    shared: true,
    configured: |config| !config.ovn.is_empty(),
    make: |_| Box::new(Ovn),
};

struct Ovn;

impl Output for Ovn {
    fn reconcile(&mut self, _: &Snapshot) -> anyhow::Result<()> {
        anyhow::bail!("this build cannot write to ovn")
    }

    fn remove(&mut self) -> anyhow::Result<()> {
        Ok(())
    }
}
