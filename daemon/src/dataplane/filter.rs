//! The jobs of the XDP filter, and the writes to its tables.

use std::net::SocketAddr;
use std::path::Path;

use evpulse_ebpf::{
    AttachMode, Attachments, Entries, Error, Filter, Socket, SocketOptions, other_xdp_users,
    receive_queues,
};
use evpulse_engine::dataplane::{
    Completion, FilterChange, FilterFailure, FilterJob, FilterOutcome,
};
use evpulse_engine::{Mac, Nic, Vni, XdpMode};

use crate::probe;

/// Receive frames for a whole NIC, and the bounds for one queue.
const RX_FRAMES: u32 = 8192;
const RX_FRAMES_PER_QUEUE: (u32, u32) = (512, 4096);
const TX_FRAMES: u32 = 256;

/// What a job leaves.
#[derive(Default)]
pub struct FilterWork {
    pub attachments: Option<Attachments>,
    /// Those of a filter that it has loaded.
    pub entries: Option<Entries>,
    /// The commands that give the probe thread the sockets that it has bound.
    pub sockets: Vec<probe::Command>,
    pub outcome: FilterOutcome,
}

/// It blocks, for as long as the kernel's network lock is held.
pub fn run(
    job: &FilterJob,
    attachments: Option<Attachments>,
    pin_dir: Option<&Path>,
) -> FilterWork {
    let mut work = FilterWork {
        attachments,
        ..FilterWork::default()
    };
    work.outcome.failure = work.run(job, pin_dir).err().map(|error| FilterFailure {
        taken: matches!(
            error.downcast_ref(),
            Some(Error::Busy { .. } | Error::Occupied { .. })
        ),
        users: match error.downcast_ref() {
            Some(Error::Busy { .. }) => other_xdp_users(),
            _ => Vec::new(),
        },
        cause: format!("{error:#}"),
    });
    work
}

impl FilterWork {
    fn run(&mut self, job: &FilterJob, pin_dir: Option<&Path>) -> anyhow::Result<()> {
        match (job, &mut self.attachments) {
            (&FilterJob::Load(backends), _) => {
                let Filter {
                    attachments,
                    mut entries,
                } = Filter::load(pin_dir)?;
                entries.reserve(backends)?;
                (self.attachments, self.entries) = (Some(attachments), Some(entries));
                evpulse_ebpf::release_free_memory();
            }
            (FilterJob::Unload, attachments) => {
                attachments.take().map_or(Ok(()), Attachments::remove)?
            }
            (
                &FilterJob::Attach {
                    ref nic,
                    queues,
                    mode,
                    zero_copy,
                },
                Some(attachments),
            ) => {
                self.outcome.queues = queues;
                let mode = match mode {
                    XdpMode::Generic => AttachMode::Generic,
                    XdpMode::Auto | XdpMode::Native | XdpMode::Off => AttachMode::Native,
                };
                attach(
                    attachments,
                    (nic, mode, zero_copy),
                    &mut self.outcome.queues,
                    &mut self.sockets,
                )?;
            }
            (FilterJob::Detach(nic), Some(attachments)) => attachments.detach(nic.index)?,
            (FilterJob::ReleaseInherited, Some(attachments)) => attachments.release_unused()?,
            (FilterJob::ReleaseInherited, None) => pin_dir.map_or(Ok(()), Attachments::cleanup)?,
            (FilterJob::Attach { .. } | FilterJob::Detach(_), None) => {}
        }
        Ok(())
    }
}

/// Binds a socket to each queue after the `covered` ones, and puts the filter in front of them.
fn attach(
    attachments: &mut Attachments,
    (nic, mode, zero_copy): (&Nic, AttachMode, bool),
    covered: &mut u32,
    sockets: &mut Vec<probe::Command>,
) -> anyhow::Result<()> {
    // Attaching can itself add queues, so count again until none is left.
    while let count = receive_queues(nic.index)?
        && count > *covered
    {
        let (fewest, most) = RX_FRAMES_PER_QUEUE;
        let rx_frames = (RX_FRAMES / count).clamp(fewest, most).next_power_of_two();
        let bind = |queue| {
            let tx_frames = if queue == 0 { TX_FRAMES } else { 0 };
            Socket::bind(
                nic.index,
                queue,
                SocketOptions {
                    rx_frames,
                    tx_frames,
                    zero_copy,
                },
            )
        };
        // Sockets come first: attaching can reset a NIC, so it is not done only to be undone.
        let bound: Vec<_> = (*covered..count).map(bind).collect::<Result<_, _>>()?;
        attachments.attach(nic.index, nic.software, mode)?;
        for socket in bound {
            attachments.register(nic.index, *covered, &socket)?;
            sockets.push(probe::Command::AddSocket(
                nic.index,
                Box::new(socket),
                rx_frames,
            ));
            *covered += 1;
        }
    }
    Ok(())
}

/// Lets a backend's replies through, if the filter has its source. Gives the refusal, if any.
pub fn admit(entries: &mut Entries, vni: Vni, backend: SocketAddr, mac: Mac) -> Option<Completion> {
    let written = entries
        .has_source(vni)
        .then(|| entries.set_backend(vni, backend, mac));
    written?
        .err()
        .map(|error| Completion::EntryRefused(vni, describe(error)))
}

/// Gives the refusal, if the change fails for a tenant.
pub fn change(entries: &mut Entries, change: FilterChange) -> Option<Completion> {
    let (vni, written) = match change {
        FilterChange::Reserve(backends) => {
            // If this fails, so will the entry that finds the table full.
            entries
                .reserve(backends)
                .unwrap_or_else(|error| tracing::warn!("{error}"));
            return None;
        }
        FilterChange::PutSource(vni, entry, backends) => {
            let mut write = || {
                entries.set_source(vni, entry.udp_port, &entry.source, entry.replies_per_second)?;
                for &(address, mac) in &backends {
                    entries.set_backend(vni, address, mac)?;
                }
                entries.set_discovery(vni, entry.discovery)
            };
            (vni, write())
        }
        FilterChange::RemoveSource(vni, backends) => {
            // Otherwise the filter would search every tenant's entries for them.
            let removed = backends
                .into_iter()
                .try_for_each(|it| entries.remove_backend(vni, it));
            let removed = removed.and_then(|()| entries.remove_source(vni));
            removed.unwrap_or_else(|error| tracing::error!(%vni, "{error}"));
            return None;
        }
        FilterChange::RemoveBackend(vni, backend) => (vni, entries.remove_backend(vni, backend)),
    };
    written
        .err()
        .map(|error| Completion::EntryRefused(vni, describe(error)))
}

fn describe(error: Error) -> String {
    format!("{:#}", anyhow::Error::from(error))
}
