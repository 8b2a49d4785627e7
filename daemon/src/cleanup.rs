//! Removing what a daemon that is not running has left on the host.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use evpulse_ebpf::PinnedLinks;
use evpulse_engine::Vni;
use evpulse_engine::dataplane::TEARDOWN_LIMIT;
use evpulse_netlink::{Follower, Kernel};
use evpulse_outputs::{announcer, nftables};
use serde::Serialize;

use crate::api;
use crate::dataplane::last_uplinks;
use crate::dataplane::links::NicRelease;
use crate::process::{require_capabilities, runtime};
use crate::state::RunDir;
use crate::state::handover::Handover;

const PROBE_PREFIX: &str = "probe-";
/// For the kernel to list the tenants' rows.
const READ_TIMEOUT: Duration = Duration::from_secs(10);

/// The run directory of a probe with no daemon. If the probe is killed, the next one in that VNI
/// finds its port by it, and so does [`cleanup`].
pub fn probe_dir(run_dir: &Path, vni: Vni) -> PathBuf {
    run_dir.join(format!("{PROBE_PREFIX}{vni}"))
}

#[derive(Debug, Default, Serialize)]
pub struct Cleaned {
    /// Those whose monitor port was removed.
    pub vnis: Vec<Vni>,
    /// Whether the nftables table, with its `snat` addresses, was this run directory's to remove.
    pub table: bool,
    /// The VNIs that still have a monitor port, by the run directory that it belongs to.
    pub others: BTreeMap<String, Vec<Vni>>,
}

/// Removes what belongs to the run directory at `path`. A step that fails stops no other.
pub fn cleanup(path: &Path) -> anyhow::Result<Cleaned> {
    require_capabilities(false)?;
    // Ports can outlive their directory, but a mistyped one must not come into being.
    let run_dir = path.is_dir().then(|| RunDir::lock(path)).transpose()?;
    let owner = match &run_dir {
        Some(run_dir) => run_dir.owner(),
        None => {
            let path: PathBuf = std::path::absolute(path)?.components().collect();
            path.to_string_lossy().into_owned()
        }
    };
    let runtime = runtime()?;
    let mut cleaned = Cleaned::default();
    let withdraw = |owner: &str, vnis: &mut Vec<Vni>| {
        vnis.extend(runtime.block_on(Kernel::open(owner)?.cleanup())?);
        anyhow::Ok(())
    };
    // Clients are sent elsewhere before the table stops serving them.
    let mut steps = vec![
        announcer::remove(&owner),
        withdraw(&owner, &mut cleaned.vnis),
    ];
    let had_ports = !cleaned.vnis.is_empty();
    for entry in fs::read_dir(path).into_iter().flatten().flatten() {
        if entry
            .file_name()
            .to_string_lossy()
            .starts_with(PROBE_PREFIX)
        {
            steps.push(RunDir::lock(&entry.path()).and_then(|probe| {
                withdraw(&probe.owner(), &mut cleaned.vnis)?;
                Ok(fs::remove_dir_all(probe.path())?)
            }));
        }
    }
    let listed = runtime.block_on(async {
        for (vni, other) in Follower::open(&owner).await?.view().foreign_ports() {
            cleaned.others.entry(other.into()).or_default().push(vni);
        }
        anyhow::Ok(())
    });

    // The table bears no owner's mark, so it goes only on evidence that it is this daemon's.
    cleaned.table = match run_dir.as_ref().filter(|it| it.handover_path().exists()) {
        Some(run_dir) => Handover::read(&run_dir.handover_path())
            .outputs
            .contains(&nftables::NAME.into()),
        None => had_ports && listed.is_ok() && cleaned.others.is_empty(),
    };
    let removed = cleaned.table.then(nftables::remove).unwrap_or(Ok(()));
    // After a failure, the next try needs that evidence.
    let forgotten = removed.and_then(|()| run_dir.iter().try_for_each(RunDir::forget));
    // The filter goes last, since its links may have to be waited for.
    let detached = runtime.block_on(detach_filter(&owner, &cleaned.vnis));
    steps.extend([listed, forgotten, detached]);
    last_uplinks::forget(path);
    // A killed daemon leaves its socket.
    let _ = fs::remove_file(api::socket_path(path));
    steps.into_iter().collect::<anyhow::Result<()>>()?;
    Ok(cleaned)
}

/// Takes the pinned filter off one NIC after another. The routes to the VTEPs of `vnis` tell when
/// a link is back.
async fn detach_filter(owner: &str, vnis: &[Vni]) -> anyhow::Result<()> {
    let mut pinned = PinnedLinks::open(evpulse_ebpf::pin_dir(owner).as_deref())?;
    let nics = pinned.nics();
    let mut fabric = Follower::open(owner).await?;
    // Without the rows, a link is only waited for until it is up.
    if nics.len() > 1 {
        let _ = tokio::time::timeout(READ_TIMEOUT, fabric.read(vnis)).await;
    }
    let (release, kernel) = (NicRelease::new(fabric.view(), nics, vnis), fabric.kernel());
    Ok((release.run(&kernel, TEARDOWN_LIMIT, |nic| pinned.detach(nic))).await?)
}
