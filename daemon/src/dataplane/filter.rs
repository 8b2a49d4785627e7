//! The jobs of the XDP filter, and the writes to its tables.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use evpulse_ebpf::{
    AttachMode, Attachments, Entries, Error, Filter, FrameSize, NicSurvey, PinnedLinks, Resets,
    Socket, SocketOptions, other_xdp_users, receive_queues,
};
use evpulse_engine::dataplane::{
    Completion, FilterChange, FilterFailure, FilterJob, FilterOutcome,
};
use evpulse_engine::prober::{LARGEST_DIRECT_BATCH, Setup};
use evpulse_engine::{Nic, ReplyFrom, Vni, XdpMode};

use super::last_uplinks;
use crate::probe;

/// Receive frames for a whole NIC, and the bounds for one queue.
const RX_FRAMES: u32 = 8192;
const RX_FRAMES_PER_QUEUE: (u32, u32) = (512, 4096);
/// The same for sockets that copy long frames, each of which takes 5.5 times the memory.
const LONG_RX_FRAMES: u32 = 3200;
const LONG_RX_FRAMES_PER_QUEUE: (u32, u32) = (256, 2048);
const TX_FRAMES: u32 = LARGEST_DIRECT_BATCH;
/// The ring of a NIC that does not say: the largest default among common drivers.
const USUAL_NIC_RING: u32 = 2048;
/// How long a queue may stay busy after the probe thread was told to close its socket. The kernel
/// frees it some milliseconds after the close.
const QUEUE_RELEASE_TIMEOUT: Duration = Duration::from_secs(2);
const QUEUE_RELEASE_POLL: Duration = Duration::from_millis(5);

/// What a job leaves.
#[derive(Default)]
pub struct FilterWork {
    pub attachments: Option<Attachments>,
    /// Those of a filter that it has loaded.
    pub loaded: Option<(Entries, Resets)>,
    /// The commands that give the probe thread the sockets that it has bound.
    pub sockets: Vec<probe::Command>,
    /// The answer to [`FilterJob::ListAttached`].
    pub attached: Option<Vec<u32>>,
    /// For [`FilterOutcome::last_uplinks`].
    pub last_uplinks: Vec<u32>,
    pub outcome: FilterOutcome,
}

/// It blocks, for as long as the kernel's network lock is held.
pub fn run(
    job: &FilterJob,
    attachments: Option<Attachments>,
    pin_dir: Option<&Path>,
    run_dir: &Path,
    setup: &Setup,
) -> FilterWork {
    let mut work = FilterWork {
        attachments,
        ..FilterWork::default()
    };
    work.outcome.failure =
        work.run(job, pin_dir, run_dir, setup)
            .err()
            .map(|error| FilterFailure {
                taken: error.downcast_ref().is_some_and(Error::is_taken),
                may_pass: error.downcast_ref().is_none_or(Error::may_pass),
                users: match error.downcast_ref() {
                    Some(Error::Busy { .. }) => other_xdp_users(),
                    _ => Vec::new(),
                },
                cause: format!("{error:#}"),
            });
    work.outcome.asked_driver |=
        (work.attachments.as_mut()).is_some_and(|it| it.take_asked_driver());
    work
}

impl FilterWork {
    fn run(
        &mut self,
        job: &FilterJob,
        pin_dir: Option<&Path>,
        run_dir: &Path,
        setup: &Setup,
    ) -> anyhow::Result<()> {
        match (job, &mut self.attachments) {
            (&FilterJob::Load(backends), _) => {
                let Filter {
                    attachments,
                    mut entries,
                    resets,
                } = Filter::load(pin_dir)?;
                entries.reserve(backends)?;
                resets.set_secret(setup);
                self.last_uplinks = [last_uplinks::read(run_dir), attachments.nics()].concat();
                (self.attachments, self.loaded) = (Some(attachments), Some((entries, resets)));
                evpulse_ebpf::release_free_memory();
            }
            (FilterJob::Unload, attachments) => {
                attachments.take().into_iter().for_each(Attachments::retain);
            }
            (
                &FilterJob::Attach {
                    ref nic,
                    queues,
                    mode,
                    zero_copy,
                    long_frames,
                    rebinds,
                },
                Some(attachments),
            ) => {
                self.outcome.queues = queues;
                if !nic.software {
                    let nics = attachments.nics().into_iter().chain([nic.index]);
                    last_uplinks::write(run_dir, BTreeSet::from_iter(nics));
                }
                let mode = match mode {
                    XdpMode::Generic => AttachMode::Generic,
                    XdpMode::Auto | XdpMode::Native | XdpMode::Off => AttachMode::Native,
                };
                let mut attach = Attach {
                    attachments,
                    nic,
                    mode,
                    zero_copy,
                    frame_size: match long_frames {
                        true => FrameSize::Long,
                        false => FrameSize::Short,
                    },
                    rebinds,
                    outcome: &mut self.outcome,
                };
                attach.run(&mut self.sockets)?;
            }
            (FilterJob::Attach { .. }, None) => {}
            (FilterJob::Detach(nic), Some(attachments)) => attachments.detach(nic.index)?,
            (FilterJob::Detach(nic), None) => {
                self.outcome.asked_driver = PinnedLinks::open(pin_dir)?.detach(nic.index)?;
            }
            (FilterJob::ListAttached, Some(attachments)) => {
                self.attached = Some(attachments.nics())
            }
            (FilterJob::ListAttached, None) => {
                self.attached = Some(PinnedLinks::open(pin_dir)?.nics());
            }
        }
        Ok(())
    }
}

/// Binding a socket to each queue of a NIC that lacks one, and putting the filter in front of them.
struct Attach<'a> {
    attachments: &'a mut Attachments,
    nic: &'a Nic,
    mode: AttachMode,
    zero_copy: bool,
    frame_size: FrameSize,
    /// The queues' last sockets are being closed.
    rebinds: bool,
    outcome: &'a mut FilterOutcome,
}

impl Attach<'_> {
    fn run(&mut self, sockets: &mut Vec<probe::Command>) -> anyhow::Result<()> {
        let nic = self.nic.index;
        let survey = NicSurvey::of(nic)?;
        if self.zero_copy {
            // A zero-copy bind can restart a queue, which must not recur while the NIC is taken.
            self.attachments.check_vacant(nic)?;
        } else if survey.must_attach_before_copy_bind() {
            self.attachments.attach(nic, self.nic.software, self.mode)?;
        }
        // Attaching can itself add queues, so count again until none is left.
        while let count = receive_queues(nic)?
            && count > self.outcome.queues
        {
            let unread = self.unread_frames(count);
            // A zero-copy driver fills the NIC's own ring from the socket's frames.
            let in_nic = match self.zero_copy {
                true => survey.settings.rings.rx.unwrap_or(USUAL_NIC_RING),
                false => 0,
            };
            // Sockets come first: attaching can reset a NIC, so it is not done only to be undone.
            let queues = self.outcome.queues..count;
            let bound = queues.map(|queue| self.bind(queue, unread + in_nic));
            let bound: Vec<_> = bound.collect::<Result<_, _>>()?;
            self.attachments.attach(nic, self.nic.software, self.mode)?;
            for socket in bound {
                (self.attachments).register(nic, self.outcome.queues, &socket)?;
                sockets.push(probe::Command::AddSocket(nic, Box::new(socket), unread));
                self.outcome.queues += 1;
            }
        }
        // In generic mode the verdict saves nothing, since the frame has its socket buffer already.
        // With zero-copy a driver must copy the frame for it, and virtio_net's do not arrive.
        if self.mode == AttachMode::Native && !self.zero_copy && survey.can_transmit_from_xdp() {
            self.attachments.allow_transmit(nic)?;
            self.outcome.transmits = true;
        }
        Ok(())
    }

    /// How many frames may wait to be read on each of a NIC's `queues`.
    fn unread_frames(&self, queues: u32) -> u32 {
        if self.frame_size == FrameSize::Long && !self.zero_copy {
            let (fewest, most) = LONG_RX_FRAMES_PER_QUEUE;
            return (LONG_RX_FRAMES / queues).clamp(fewest, most);
        }
        let (fewest, most) = RX_FRAMES_PER_QUEUE;
        (RX_FRAMES / queues).clamp(fewest, most).next_power_of_two()
    }

    fn bind(&mut self, queue: u32, rx_frames: u32) -> Result<Socket, Error> {
        let options = SocketOptions {
            rx_frames,
            tx_frames: if queue == 0 { TX_FRAMES } else { 0 },
            frame_size: self.frame_size,
            zero_copy: self.zero_copy,
        };
        let deadline = Instant::now() + QUEUE_RELEASE_TIMEOUT;
        let bound = loop {
            match Socket::bind(self.nic.index, queue, options) {
                Err(Error::Busy { .. }) if self.rebinds && Instant::now() < deadline => {
                    thread::sleep(QUEUE_RELEASE_POLL);
                }
                bound => break bound,
            }
        };
        self.outcome.asked_driver |=
            self.zero_copy && matches!(bound, Ok(_) | Err(Error::Refused { .. }));
        bound
    }
}

/// Lets a backend's replies through, if the filter has its source. Gives the refusal, if any.
pub fn admit(
    entries: &mut Entries,
    vni: Vni,
    backend: SocketAddr,
    from: &ReplyFrom,
) -> Option<Completion> {
    let written = entries
        .has_source(vni)
        .then(|| entries.set_backend(vni, backend, from));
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
                entries.set_routed(vni, entry.routed)?;
                for (address, from) in &backends {
                    entries.set_backend(vni, *address, from)?;
                }
                entries.set_carries_data(vni, entry.carries_data)?;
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
