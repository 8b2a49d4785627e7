//! The monitor port: a persistent tap device.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use evpulse_engine::{Mac, Source};
use libc::sock_filter;

use crate::error::{Context, Result, checked};
use crate::{classic, nic};

/// The kernel frees a tap's queue slots in batches, so it can be full with this many to spare.
const QUEUE_SLACK: u32 = 32;

/// Our end of a monitor port. The device outlives it, without carrier.
#[derive(Debug)]
pub struct Tap {
    file: File,
    index: u32,
    queue_len: AtomicU32,
    /// Frames read since the queue was last found empty.
    streak: AtomicU32,
    overflows: AtomicU64,
}

impl Tap {
    /// Creates the device, or takes over the one that an earlier run left.
    pub fn open(name: &str, source: &Source) -> Result<Self> {
        let action = &format!("open the monitor port {name}");
        let file = File::options()
            .read(true)
            .write(true)
            .custom_flags(libc::O_NONBLOCK)
            .open("/dev/net/tun")
            .needing(
                action,
                "access to /dev/net/tun (CONFIG_TUN)",
                &[libc::ENOENT, libc::ENODEV, libc::EACCES, libc::EPERM],
            )?;
        let fd = file.as_raw_fd();
        let mut request = nic::request(name).doing(action)?;
        // Without IFF_NOFILTER the kernel reloads the old filter from where its dead owner kept it.
        request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_NOFILTER) as _;
        // SAFETY: TUNSETIFF reads and writes one ifreq.
        checked(unsafe { libc::ioctl(fd, libc::TUNSETIFF, &mut request) }).needing(
            action,
            "a name that no other device or process is using",
            &[libc::EBUSY, libc::EINVAL],
        )?;

        let mut instructions = frames_for(source.mac);
        let program = libc::sock_fprog {
            len: instructions.len() as u16,
            filter: instructions.as_mut_ptr(),
        };
        // SAFETY: the kernel copies the program, which points at `len` live instructions.
        checked(unsafe { libc::ioctl(fd, libc::TUNATTACHFILTER, &program) }).doing(action)?;
        let index = nic::index(name).doing(action)?;
        let queue_len = nic::transmit_queue_len(index).doing(action)?;
        // With no offloads, checksums arrive finished. Persistence comes last, so that a failure
        // leaves no new device behind.
        for (setting, value) in [(libc::TUNSETOFFLOAD, 0_usize), (libc::TUNSETPERSIST, 1)] {
            // SAFETY: both ioctls take their argument by value.
            checked(unsafe { libc::ioctl(fd, setting, value) }).doing(action)?;
        }
        Ok(Self {
            file,
            index,
            queue_len: queue_len.into(),
            streak: 0.into(),
            overflows: 0.into(),
        })
    }

    pub fn index(&self) -> u32 {
        self.index
    }

    /// Whether receive packet steering is on, so that another CPU may handle a frame after
    /// [`Self::send`] has returned. The bridge's counts too, since a frame that is routed is
    /// received again there. Only sysfs tells.
    pub fn has_rps(&self) -> bool {
        let Ok(name) = nic::name(self.index) else {
            return false;
        };
        ["queues", "master/queues"].iter().any(|queues| {
            std::fs::read_to_string(format!("/sys/class/net/{name}/{queues}/rx-0/rps_cpus"))
                .is_ok_and(|mask| mask.chars().any(|it| it.is_ascii_hexdigit() && it != '0'))
        })
    }

    /// Hands a frame to the bridge. Fails while the port is down.
    pub fn send(&self, frame: &[u8]) -> io::Result<()> {
        (&self.file).write(frame).map(drop)
    }

    /// Reads the next frame, cut to fit, and gives its length; `None` if there is none.
    pub fn receive(&self, buffer: &mut [u8]) -> io::Result<Option<usize>> {
        match (&self.file).read(buffer) {
            Ok(len) => {
                self.extend_streak();
                Ok(Some(len))
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.streak.store(0, Relaxed);
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// How often the queue may have overflowed. Up to date once `receive` has given `None`.
    ///
    /// The kernel's drop counter is no use, as it includes every flooded frame that we filter out.
    /// But after an overflow, a queue's worth of frames is read before the queue is found empty.
    pub fn overflows(&self) -> u64 {
        self.overflows.load(Relaxed)
    }

    fn extend_streak(&self) {
        let streak = self.streak.fetch_add(1, Relaxed) + 1;
        let is_full = || streak + QUEUE_SLACK >= self.queue_len.load(Relaxed);
        if !is_full() {
            return;
        }
        // The queue may have been lengthened since we last looked.
        if let Ok(len) = nic::transmit_queue_len(self.index) {
            self.queue_len.store(len, Relaxed);
        }
        if is_full() {
            self.overflows.fetch_add(1, Relaxed);
            self.streak.store(0, Relaxed);
        }
    }
}

impl AsFd for Tap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// Classic BPF that keeps frames to `mac`, ARP, and neighbour solicitations and advertisements.
///
/// It drops ICMP redirects, which the kernel may send for each probe that it routes out of the
/// interface that it came in on.
fn frames_for(mac: Mac) -> Vec<sock_filter> {
    use libc::{BPF_B, BPF_H};
    const SOLICITATION: u32 = 135;
    const ADVERTISEMENT: u32 = 136;
    const IPV6_REDIRECT: u32 = 137;
    const IPV4_REDIRECT: u32 = 5;
    const IPV4_WITHOUT_OPTIONS: u32 = 0x45;
    let ether_type = |value: i32| (BPF_H, 12, value.cast_unsigned());
    let icmpv6 = |kind| {
        let next_header = (BPF_B, 20, libc::IPPROTO_ICMPV6.cast_unsigned());
        [ether_type(libc::ETH_P_IPV6), next_header, (BPF_B, 54, kind)]
    };
    let ipv4_redirect = [
        ether_type(libc::ETH_P_IP),
        (BPF_B, 14, IPV4_WITHOUT_OPTIONS),
        (BPF_B, 23, libc::IPPROTO_ICMP.cast_unsigned()),
        (BPF_B, 34, IPV4_REDIRECT),
    ];
    classic::any_of(
        &[
            &classic::mac_at(0, mac),
            &[ether_type(libc::ETH_P_ARP)],
            &icmpv6(SOLICITATION),
            &icmpv6(ADVERTISEMENT),
        ],
        &[&ipv4_redirect, &icmpv6(IPV6_REDIRECT)],
    )
}
