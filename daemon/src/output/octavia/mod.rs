//! The octavia output.

use super::{Kind, Output, Snapshot};

pub(super) const KIND: Kind = Kind {
    name: "octavia",
    shared: true,
    configured: |config| config.outputs.octavia.is_some(),
    make: |_| Box::new(Octavia),
};

struct Octavia;

impl Output for Octavia {
    fn reconcile(&mut self, _: &Snapshot) -> anyhow::Result<()> {
        anyhow::bail!("this build cannot write to octavia")
    }

    fn remove(&mut self) -> anyhow::Result<()> {
        Ok(())
    }
}
