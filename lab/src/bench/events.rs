//! The kernel's netlink events, each with the time at which it came.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::net::netlink::{self, SocketAddrNetlink};
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SocketFlags, SocketType};

use super::cores::set_realtime_priority;
use crate::{Mac, Netns, WAIT_TIMEOUT};

const BUFFER_BYTES: usize = 64 << 20;
const HEADER: usize = 16;

// From linux/rtnetlink.h and linux/neighbour.h.
const NEIGHBOUR_GROUP: u32 = 3;
pub const DELETE_NEIGHBOUR: u16 = 29;
pub const NEIGHBOUR_HEADER: usize = 12;
pub const LINK_ADDRESS: u16 = 2;

// From linux/netfilter/nfnetlink.h and nf_tables.h.
const NFTABLES_GROUP: u32 = 7;
pub const COMMIT: u16 = 0xa0f;

pub struct Event {
    pub at: Instant,
    pub kind: u16,
    pub body: Vec<u8>,
}

/// A subscription. A thread that waits for no other reads it, so the times are good.
pub struct Events {
    queue: Receiver<Result<Event, Errno>>,
    /// The thread ends when this is gone.
    _wanted: Arc<()>,
}

impl Events {
    pub fn of_neighbours(netns: &Netns) -> Result<Self> {
        Self::subscribe(netns, None, NEIGHBOUR_GROUP)
    }

    pub fn of_nftables(netns: &Netns) -> Result<Self> {
        Self::subscribe(netns, Some(netlink::NETFILTER), NFTABLES_GROUP)
    }

    /// When the first row for `mac` was deleted from an FDB or the neighbour table.
    pub fn withdrawal(&self, mac: Mac) -> Result<Instant> {
        self.first(|event| {
            let attributes = event.body.get(NEIGHBOUR_HEADER..).unwrap_or_default();
            event.kind == DELETE_NEIGHBOUR && find(attributes, &[LINK_ADDRESS]) == Some(&mac.0)
        })
        .with_context(|| format!("the route for {mac} was not withdrawn"))
    }

    /// When the next nftables transaction took effect.
    pub fn commit(&self) -> Result<Instant> {
        self.first(|event| event.kind == COMMIT)
    }

    /// Takes the events that have come so far.
    pub fn pending(&self) -> Result<Vec<Event>> {
        let events: Result<_, _> = self.queue.try_iter().collect();
        events.context("netlink events were lost")
    }

    fn first(&self, wanted: impl Fn(&Event) -> bool) -> Result<Instant> {
        let deadline = Instant::now() + WAIT_TIMEOUT;
        loop {
            let event = self.next(deadline)?;
            if wanted(&event) {
                return Ok(event.at);
            }
        }
    }

    pub fn next(&self, deadline: Instant) -> Result<Event> {
        let left = deadline.saturating_duration_since(Instant::now());
        (self.queue.recv_timeout(left)?).context("netlink events were lost")
    }

    fn subscribe(netns: &Netns, protocol: Option<Protocol>, group: u32) -> Result<Self> {
        let (family, flags) = (AddressFamily::NETLINK, SocketFlags::CLOEXEC);
        let socket =
            netns.enter(|| Ok(net::socket_with(family, SocketType::RAW, flags, protocol)?))?;
        sockopt::set_socket_recv_buffer_size_force(&socket, BUFFER_BYTES)?;
        sockopt::set_socket_timeout(&socket, Timeout::Recv, Some(Duration::from_millis(200)))?;
        net::bind(&socket, &SocketAddrNetlink::new(0, 1 << (group - 1)))?;

        let (sender, queue) = mpsc::channel();
        let (introduce, thread) = mpsc::channel();
        let wanted = Arc::new(());
        let still_wanted = Arc::downgrade(&wanted);
        std::thread::spawn(move || {
            let _ = introduce.send(rustix::thread::gettid());
            let mut buffer = vec![0; 1 << 16];
            while still_wanted.strong_count() > 0 {
                match net::recv(&socket, &mut buffer[..], RecvFlags::empty()) {
                    Ok((length, _)) => split(&buffer[..length], Instant::now())
                        .for_each(|event| drop(sender.send(Ok(event)))),
                    Err(Errno::AGAIN | Errno::INTR) => {}
                    Err(error) => return drop(sender.send(Err(error))),
                }
            }
        });
        set_realtime_priority(thread.recv()?.as_raw_nonzero().get())?;
        Ok(Self {
            queue,
            _wanted: wanted,
        })
    }
}

/// The messages in a datagram.
fn split(mut bytes: &[u8], at: Instant) -> impl Iterator<Item = Event> {
    std::iter::from_fn(move || {
        let &[a, b, c, d, e, f] = bytes.first_chunk()?;
        let length = u32::from_ne_bytes([a, b, c, d]) as usize;
        let (kind, body) = (
            u16::from_ne_bytes([e, f]),
            bytes.get(HEADER..length)?.to_vec(),
        );
        bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(Event { at, kind, body })
    })
}

/// The value at the end of a path through nested attributes.
pub fn find<'a>(mut attributes: &'a [u8], path: &[u16]) -> Option<&'a [u8]> {
    const FLAGS: u16 = 0xc000;
    let Some((&wanted, rest)) = path.split_first() else {
        return Some(attributes);
    };
    loop {
        let &[a, b, c, d] = attributes.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let value = attributes.get(4..length)?;
        if u16::from_ne_bytes([c, d]) & !FLAGS == wanted {
            return find(value, rest);
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
}
