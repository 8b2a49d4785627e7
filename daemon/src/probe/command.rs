//! What control tells the probe thread.

use evpulse_ebpf::{Intake, Resets, Socket, Tap};
use evpulse_engine::Vni;
use evpulse_engine::message::ProberCommand;
use tokio::sync::oneshot;

use super::TlsProfiles;

pub enum Command {
    Prober(Vec<ProberCommand>),
    OpenPort(Vni, Tap),
    ClosePort(Vni),
    /// Adds a socket of a NIC, with the size of its receive ring. A NIC's first socket also sends.
    AddSocket(u32, Box<Socket>, u32),
    CloseNic(u32),
    /// The filter has been loaded, or unloaded.
    Filter(Option<Box<(Intake, Resets)>>),
    TlsProfiles(TlsProfiles),
    /// Answered when all earlier commands have been carried out.
    Sync(oneshot::Sender<()>),
    /// Resets the probes in flight, closes everything, and answers.
    Stop(oneshot::Sender<()>),
}
