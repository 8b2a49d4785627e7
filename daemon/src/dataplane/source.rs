//! The jobs of a tenant's source: its monitor port, and its rows in the kernel.

use evpulse_ebpf::Tap;
use evpulse_engine::dataplane::{SourceJob, SourceOutcome};
use evpulse_engine::{Source, Vni, VniDevices};
use evpulse_netlink::{Error, Kernel, port_name};
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;

use crate::probe::ANSWER_TIMEOUT;

/// Gives the monitor port too, if it has opened one. `prober_synced` resolves when the probe thread
/// has carried out the commands before the job.
pub async fn run(
    kernel: &Kernel,
    vni: Vni,
    job: SourceJob,
    prober_synced: oneshot::Receiver<()>,
) -> (SourceOutcome, Option<Tap>) {
    let done = match job {
        SourceJob::Reread => Ok(()),
        SourceJob::SetUpPort {
            open,
            source,
            devices,
        } => {
            return match set_up_port(kernel, open, source, &devices).await {
                Ok((index, tap)) => (SourceOutcome::PortReady(index), tap),
                Err(error) => (SourceOutcome::Failed(format!("{error:#}")), None),
            };
        }
        SourceJob::Advertise {
            port,
            source,
            devices,
        } => kernel.advertise(port, &devices, &source).await,
        SourceJob::Withdraw => kernel.withdraw(vni).await,
        SourceJob::Remove => {
            // The last RSTs need the port.
            let _ = tokio::time::timeout(ANSWER_TIMEOUT, prober_synced).await;
            match kernel.withdraw(vni).await {
                Ok(()) => kernel.remove_port(vni).await,
                failed => failed,
            }
        }
    };
    let outcome = match done {
        Ok(()) => SourceOutcome::Done,
        Err(Error::Conflict(holder)) => SourceOutcome::Conflict(holder.to_string()),
        Err(error) => SourceOutcome::Failed(format!("{:#}", anyhow::Error::from(error))),
    };
    (outcome, None)
}

async fn set_up_port(
    kernel: &Kernel,
    open: Option<u32>,
    source: Source,
    devices: &VniDevices,
) -> anyhow::Result<(u32, Option<Tap>)> {
    let name = port_name(devices.vni);
    let (index, tap) = match open {
        Some(index) => (index, None),
        None => {
            let tap = spawn_blocking(move || Tap::open(&name, &source)).await??;
            (tap.index(), Some(tap))
        }
    };
    if let Err(error) = kernel.join(index, devices).await {
        spawn_blocking(|| drop(tap)).await?;
        kernel.remove_port(devices.vni).await?;
        return Err(error.into());
    }
    Ok((index, tap))
}
