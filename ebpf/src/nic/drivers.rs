//! What is known of particular NIC drivers: what an attach does to them, and why they refuse one.
//!
//! `BPF_LINK_CREATE` gives a driver's own message only to a tracepoint, and asking again through
//! netlink could drop the link again. So the cause is inferred from the NIC's settings.

use super::survey::NicSurvey;

const LRO: &str = "rx-lro";
const HARDWARE_GRO: &str = "rx-gro-hw";
/// What fits one page beside XDP's headroom, on any driver that uses whole pages.
const USUAL_MAX_MTU: u32 = 3498;
/// What fits one chunk of a zero-copy socket, with two VLAN tags and the checksum.
const ZERO_COPY_MAX_MTU: u32 = 3814;
const NO_XDP: &str = "set dataplane.xdp_mode = \"off\"";
const COPY_MODE: &str = "set dataplane.zero_copy = false";

#[derive(Clone, Copy)]
struct Driver {
    /// Whether it restarts the NIC for the first attach and the last detach; `None` if unknown.
    restarts: Option<bool>,
    /// The largest MTU for XDP, if it never spreads a frame over several buffers.
    max_mtu: Option<u32>,
    refuses_offloads: &'static [&'static str],
    turns_off_offloads: &'static [&'static str],
    /// It takes a transmit queue for XDP beside each queue in use.
    needs_half_its_queues: bool,
    needs_combined_channels: bool,
    /// It refuses for the settings of its peer, which may be in another namespace.
    depends_on_peer: bool,
    /// A cause that the survey cannot see, and its remedy.
    hidden_obstacle: Option<(&'static str, &'static str)>,
}

impl Driver {
    const UNKNOWN: Self = Self {
        restarts: None,
        max_mtu: None,
        refuses_offloads: &[],
        turns_off_offloads: &[],
        needs_half_its_queues: false,
        needs_combined_channels: false,
        depends_on_peer: false,
        hidden_obstacle: None,
    };
    const RESTARTS: Self = Self {
        restarts: Some(true),
        ..Self::UNKNOWN
    };

    /// docs/nics.md says which of these were run, and which were read in the kernel's source.
    fn named(name: &str) -> Self {
        match name {
            "i40e" | "ice" => Self::RESTARTS,
            "igb" => Self {
                max_mtu: Some(3046),
                ..Self::RESTARTS
            },
            "ixgbe" => Self {
                max_mtu: Some(3050),
                refuses_offloads: &[LRO],
                hidden_obstacle: Some(("SR-IOV or DCB is on", "turn both off on this NIC")),
                ..Self::RESTARTS
            },
            "mlx5_core" => Self {
                refuses_offloads: &[LRO, HARDWARE_GRO],
                ..Self::RESTARTS
            },
            "bnxt_en" => Self {
                turns_off_offloads: &[LRO, HARDWARE_GRO],
                needs_combined_channels: true,
                ..Self::RESTARTS
            },
            "ena" => Self {
                max_mtu: Some(USUAL_MAX_MTU),
                needs_half_its_queues: true,
                ..Self::RESTARTS
            },
            "gve" => Self {
                max_mtu: Some(2032),
                refuses_offloads: &[LRO, HARDWARE_GRO],
                needs_half_its_queues: true,
                ..Self::RESTARTS
            },
            "vmxnet3" => Self {
                max_mtu: Some(3492),
                turns_off_offloads: &[LRO],
                ..Self::RESTARTS
            },
            "virtio_net" => Self {
                restarts: Some(false),
                turns_off_offloads: &[HARDWARE_GRO, "rx-checksum"],
                hidden_obstacle: Some((
                    "the hypervisor does not let the guest turn its receive offloads off",
                    "give the device ctrl_guest_offloads=on",
                )),
                ..Self::UNKNOWN
            },
            "veth" => Self {
                restarts: Some(false),
                depends_on_peer: true,
                hidden_obstacle: Some((
                    "its peer has more transmit queues than it has receive queues, or too large an MTU",
                    "give both ends the same queues with `ethtool -L`, and the same MTU",
                )),
                ..Self::UNKNOWN
            },
            _ => Self::UNKNOWN,
        }
    }
}

/// Whether a refusal by this driver can be mended with no change to the NIC itself.
pub(crate) fn depends_on_peer(driver: &str) -> bool {
    Driver::named(driver).depends_on_peer
}

/// A reason for a driver to refuse.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Obstacle {
    pub cause: String,
    pub remedy: String,
}

impl Obstacle {
    fn new(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self {
            cause: cause.into(),
            remedy: remedy.into(),
        }
    }

    /// All of them as one, so that an operator does not meet them one refusal at a time.
    fn all(obstacles: Vec<Self>, alternative: &str) -> Option<Self> {
        let (causes, remedies): (Vec<_>, Vec<_>) = obstacles
            .into_iter()
            .map(|it| (it.cause, it.remedy))
            .unzip();
        let remedy = format!("{}, or {alternative}", remedies.join(" and "));
        (!causes.is_empty()).then(|| Self::new(causes.join(", and "), remedy))
    }
}

impl NicSurvey {
    fn known(&self) -> Driver {
        Driver::named(self.driver.as_deref().unwrap_or_default())
    }

    fn offloads_among(&self, names: &[&'static str]) -> Vec<&'static str> {
        let is_on = |name: &&str| self.settings.offloads.iter().any(|it| it == name);
        names.iter().copied().filter(is_on).collect()
    }

    /// Whether the first attach and the last detach restart the NIC; `None` if that is not known.
    pub fn restarts_for_xdp(&self) -> Option<bool> {
        self.known().restarts
    }

    /// The offloads that are on, and that the driver does without while it runs an XDP program.
    pub fn offloads_lost_to_xdp(&self) -> Vec<&'static str> {
        self.offloads_among(self.known().turns_off_offloads)
    }

    /// Whether a frame that a native program sends back by `XDP_TX` leaves. Every driver has that
    /// verdict, but a veth drops the frame unless its peer has GRO on or runs a program, which
    /// makes it a target for redirects too.
    pub fn can_transmit_from_xdp(&self) -> bool {
        !self.known().depends_on_peer || self.features.is_some_and(|has| has.redirect_target)
    }

    /// Older versions of gve take a copy-mode socket that is there at the attach for a zero-copy
    /// one, and would have the NIC write whole frames into its overlapping buffers.
    pub fn must_attach_before_copy_bind(&self) -> bool {
        self.driver.as_deref() == Some("gve")
    }

    /// What is known to make the driver refuse native XDP with the NIC's present settings.
    pub fn attach_obstacle(&self) -> Option<Obstacle> {
        let (driver, nic, mut found) = (self.known(), &self.name, Vec::new());
        let (mtu, channels) = (self.settings.mtu, self.settings.channels);
        let takes_any_mtu = self.features.is_some_and(|has| has.multi_buffer);
        if let Some(most) = driver.max_mtu.filter(|&most| mtu > most && !takes_any_mtu) {
            found.push(Obstacle::new(
                format!("its XDP does not work at MTU {mtu}"),
                format!("lower the MTU of {nic} to {most} or less"),
            ));
        }
        found.extend(self.offload_obstacles(driver.refuses_offloads));
        let half = channels.most / 2;
        if driver.needs_half_its_queues && half > 0 && self.queues > half {
            let counts = match channels.combined {
                0 => format!("rx {half} tx {half}"),
                _ => format!("combined {half}"),
            };
            found.push(Obstacle::new(
                format!("XDP needs half of its {} queues", channels.most),
                format!("run `ethtool -L {nic} {counts}`"),
            ));
        }
        if driver.needs_combined_channels && channels.rx > 0 {
            found.push(Obstacle::new(
                "its receive and transmit channels are separate",
                format!("run `ethtool -L {nic} rx 0 tx 0 combined {}`", channels.rx),
            ));
        }
        Obstacle::all(found, NO_XDP)
    }

    fn offload_obstacles(&self, names: &[&'static str]) -> impl Iterator<Item = Obstacle> {
        self.offloads_among(names).into_iter().map(|name| {
            let remedy = format!("run `ethtool -K {} {name} off`", self.name);
            Obstacle::new(format!("the offload {name} is on"), remedy)
        })
    }

    /// Why the driver has most likely refused an attach. `None` if it has no native XDP at all.
    pub(crate) fn explain_attach_refusal(&self, errno: Option<i32>) -> Option<Obstacle> {
        let (driver, nic, mtu) = (self.known(), &self.name, self.settings.mtu);
        if let Some(known) = self.attach_obstacle() {
            return Some(known);
        }
        let has_xdp = driver.restarts.is_some() || self.features.is_some_and(|has| has.native);
        if errno == Some(libc::EOPNOTSUPP) && !has_xdp {
            return None;
        }
        let mut likely = Vec::new();
        if errno == Some(libc::ENOMEM) {
            let remedy = format!("give {nic} fewer queues with `ethtool -L`");
            likely.push(Obstacle::new("it lacks memory or queues for XDP", remedy));
        } else if errno == Some(libc::EBUSY) {
            let remedy = "look for its reason in `dmesg`";
            likely.push(Obstacle::new("it is busy, as during a reset", remedy));
        } else if let Some((cause, remedy)) = driver.hidden_obstacle {
            likely.push(Obstacle::new(cause, remedy));
        } else if mtu > 1500 && !self.features.is_some_and(|has| has.multi_buffer) {
            let cause = format!("its XDP does not work at MTU {mtu}");
            likely.push(Obstacle::new(cause, format!("lower the MTU of {nic}")));
        } else if self.settings.rings.tcp_data_split {
            let remedy = format!("run `ethtool -G {nic} tcp-data-split off`");
            likely.push(Obstacle::new("it splits headers from data", remedy));
        } else {
            likely.extend(self.offload_obstacles(&[LRO, HARDWARE_GRO]));
        }
        Some(Obstacle::all(likely, NO_XDP).unwrap_or_else(|| {
            Obstacle::new(
                "it has no queues to spare for XDP",
                format!(
                    "look for its reason in `dmesg`, give {nic} fewer queues with `ethtool -L`, or {NO_XDP}"
                ),
            )
        }))
    }

    /// What is known to make the driver refuse a zero-copy socket.
    pub fn zero_copy_obstacle(&self) -> Option<Obstacle> {
        let (has, mtu) = (self.features?, self.settings.mtu);
        if !has.zero_copy {
            return Some(no_zero_copy());
        }
        (mtu > ZERO_COPY_MAX_MTU && !has.zero_copy_multi_buffer).then(|| self.zero_copy_mtu())
    }

    fn zero_copy_mtu(&self) -> Obstacle {
        Obstacle::new(
            format!("its zero-copy does not work at MTU {}", self.settings.mtu),
            format!("{COPY_MODE}, or lower the MTU of {} to 3000", self.name),
        )
    }

    /// Why the driver has most likely refused a zero-copy socket.
    pub(crate) fn explain_zero_copy_refusal(&self, errno: Option<i32>) -> Obstacle {
        self.zero_copy_obstacle().unwrap_or_else(|| {
            if errno == Some(libc::EOPNOTSUPP) {
                no_zero_copy()
            } else if !self.settings.is_up {
                let remedy = format!("run `ip link set {} up`", self.name);
                Obstacle::new("the NIC is down", remedy)
            } else if self.driver.as_deref() == Some("virtio_net") {
                Obstacle::new(
                    "the device does not use the guest's DMA mappings (VIRTIO_F_ACCESS_PLATFORM)",
                    format!("{COPY_MODE}, or give the device iommu_platform=on"),
                )
            } else if self.settings.mtu > 3000 {
                self.zero_copy_mtu()
            } else {
                Obstacle::new(
                    "its queues cannot be given to a socket as they are set up",
                    format!("{COPY_MODE}, or look for its reason in `dmesg`"),
                )
            }
        })
    }
}

fn no_zero_copy() -> Obstacle {
    Obstacle::new("this needs a driver with zero-copy AF_XDP", COPY_MODE)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nic::ethtool::Channels;
    use crate::nic::survey::{NicSettings, XdpFeatures};

    const NATIVE: XdpFeatures = XdpFeatures {
        native: true,
        redirect_target: true,
        multi_buffer: false,
        zero_copy: true,
        zero_copy_multi_buffer: false,
    };

    fn nic(driver: &str, mtu: u32, offloads: &[&str]) -> NicSurvey {
        NicSurvey {
            name: "eth0".into(),
            driver: Some(driver.into()),
            queues: 8,
            settings: NicSettings {
                is_up: true,
                mtu,
                offloads: offloads.iter().map(|&it| it.into()).collect(),
                channels: Channels {
                    combined: 8,
                    most: 8,
                    ..Channels::default()
                },
                ..NicSettings::default()
            },
            program: None,
            features: Some(NATIVE),
        }
    }

    #[test]
    fn a_refusal_is_put_down_to_the_settings_that_the_driver_is_known_to_refuse() {
        for (survey, remedies) in [
            (nic("ixgbe", 9000, &[LRO]), &["3050", "rx-lro off"][..]),
            (nic("ixgbe", 1500, &[]), &["turn both off"]),
            (nic("mlx5_core", 9000, &[HARDWARE_GRO]), &["rx-gro-hw off"]),
            (nic("ena", 9001, &[]), &["3498", "-L eth0 combined 4"]),
            (nic("new", 9000, &[]), &["lower the MTU of eth0"]),
            (nic("new", 1500, &[LRO]), &["rx-lro off"]),
            (nic("new", 1500, &[]), &["dmesg"]),
        ] {
            let found = survey.explain_attach_refusal(Some(libc::EINVAL)).unwrap();
            let has_all = remedies.iter().all(|it| found.remedy.contains(it));
            assert!(has_all && found.remedy.ends_with(NO_XDP), "{found:?}");
        }
    }

    #[test]
    fn a_driver_that_hides_its_xdp_at_a_large_mtu_is_not_said_to_have_none() {
        let explain = |driver| {
            let mut survey = nic(driver, 9000, &[]);
            survey.features.as_mut().unwrap().native = false;
            survey.explain_attach_refusal(Some(libc::EOPNOTSUPP))
        };
        assert!(explain("ena").unwrap().cause.contains("MTU 9000"));
        assert_eq!(explain("e1000e"), None);
    }

    #[test]
    fn a_jumbo_mtu_is_no_obstacle_where_the_driver_takes_several_buffers() {
        let mut survey = nic("igb", 9000, &[]);
        assert!(survey.attach_obstacle().is_some() && survey.zero_copy_obstacle().is_some());
        survey.features = Some(XdpFeatures {
            multi_buffer: true,
            zero_copy_multi_buffer: true,
            ..NATIVE
        });
        assert_eq!(survey.attach_obstacle(), None);
        assert_eq!(survey.zero_copy_obstacle(), None);
    }

    #[test]
    fn only_offloads_that_are_on_are_said_to_be_lost() {
        let survey = nic("bnxt_en", 1500, &[HARDWARE_GRO, "rx-checksum"]);
        assert_eq!(survey.offloads_lost_to_xdp(), [HARDWARE_GRO]);
    }
}
