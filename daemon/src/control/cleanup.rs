//! Removing what a daemon that is not running has left on the host.

use std::fs;
use std::path::{Path, PathBuf};

use evpulse_ebpf::Filter;
use evpulse_engine::Vni;
use evpulse_netlink::Kernel;

use super::lifecycle::{require_capabilities, runtime};
use crate::api;
use crate::output::nftables;
use crate::run_dir::RunDir;

const PROBE_PREFIX: &str = "probe-";

/// The run directory of a probe with no daemon. If the probe is killed, the next one in that VNI
/// finds its port by it, and so does [`cleanup`].
pub fn probe_dir(run_dir: &Path, vni: Vni) -> PathBuf {
    run_dir.join(format!("{PROBE_PREFIX}{vni}"))
}

/// Gives the VNIs whose monitor port was removed. A step that fails stops no other.
pub fn cleanup(path: &Path) -> anyhow::Result<Vec<Vni>> {
    require_capabilities(false)?;
    let run_dir = RunDir::lock(path)?;
    let mut vnis = Vec::new();
    let mut withdraw = |run_dir: &RunDir| {
        let kernel = Kernel::open(&run_dir.owner())?;
        vnis.extend(runtime()?.block_on(kernel.cleanup())?);
        anyhow::Ok(())
    };
    let mut steps = vec![nftables::remove(), withdraw(&run_dir)];
    if let Some(pins) = evpulse_ebpf::pin_dir(&run_dir.owner()) {
        steps.push(Filter::cleanup(&pins).map_err(Into::into));
    }
    for entry in fs::read_dir(path)?.flatten() {
        if entry
            .file_name()
            .to_string_lossy()
            .starts_with(PROBE_PREFIX)
        {
            steps.push(RunDir::lock(&entry.path()).and_then(|probe| {
                withdraw(&probe)?;
                Ok(fs::remove_dir_all(probe.path())?)
            }));
        }
    }
    steps.push(run_dir.forget());
    // A killed daemon leaves its socket.
    let _ = fs::remove_file(api::socket_path(path));
    steps.into_iter().collect::<anyhow::Result<()>>()?;
    Ok(vnis)
}
