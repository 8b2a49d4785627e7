//! The haproxy output.

use super::{Kind, Output, Snapshot};

pub(super) const KIND: Kind = Kind {
    name: "haproxy",
    shared: false,
    configured: |config| config.outputs.haproxy.is_some(),
    make: |_| Box::new(Haproxy),
};

struct Haproxy;

impl Output for Haproxy {
    fn reconcile(&mut self, _: &Snapshot) -> anyhow::Result<()> {
        anyhow::bail!("this build cannot write to haproxy")
    }

    fn remove(&mut self) -> anyhow::Result<()> {
        Ok(())
    }
}
