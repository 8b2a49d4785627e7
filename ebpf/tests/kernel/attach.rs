//! Attaching to NICs, living with other programs, and outliving the daemon.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::thread;

use evpulse_ebpf::AttachMode::{Generic, Native};
use evpulse_ebpf::{
    Error, Filter, NicSettings, PinnedLinks, REMEDY, missing_capabilities, pin_dir,
};
use libbpf_rs::{Xdp, XdpFlags};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};

use crate::support::host::{LOOPBACK, SMALL, empty_program, isolate};
use crate::support::{
    FAR, NEAR, add_veth, assert_delivers, bind, good_reply, run, send, serve, veth_and_filter,
    wait_until,
};

/// The id of the XDP program on a link.
fn program_on(name: &str) -> Option<u32> {
    let shown = run(&format!("ip link show {name}"));
    let (_, rest) = shown.split_once("prog/xdp id ")?;
    Some(rest.split_whitespace().next()?.parse().unwrap())
}

/// Mounts a new file system on /sys/fs/bpf, for this thread alone.
fn mount_on_bpf_dir(kind: &str) {
    mount_change(
        "/",
        MountPropagationFlags::REC | MountPropagationFlags::PRIVATE,
    )
    .unwrap();
    mount(kind, "/sys/fs/bpf", kind, MountFlags::empty(), None).unwrap();
}

/// A new namespace with the veth pair and its own bpffs, and the folder to pin in.
fn veth_and_bpffs() -> PathBuf {
    isolate();
    add_veth("");
    mount_on_bpf_dir("bpf");
    pin_dir("evpulse.test").unwrap()
}

/// Leaves a filter on both ends of the pair, as a daemon that has stopped would.
fn retain_filter(dir: &Path) {
    let mut filter = Filter::load(Some(dir)).unwrap();
    assert!(filter.attachments.is_pinned());
    let _socket = serve(&mut filter, Native);
    filter.attachments.attach(FAR, true, Native).unwrap();
    filter.attachments.retain();
}

#[test]
fn an_unpinned_filter_goes_when_detached_dropped_or_retained() {
    let mut filter = veth_and_filter("");
    let mut socket = serve(&mut filter, Native);
    assert!(program_on("near").is_some());
    filter.attachments.detach(NEAR).unwrap();
    assert_eq!(program_on("near"), None);
    assert!(matches!(
        filter.attachments.register(NEAR, 0, &socket),
        Err(Error::NotAttached { .. })
    ));

    // The next NIC gets the same share of the socket map, and must not find the old socket there.
    filter.attachments.attach(FAR, true, Native).unwrap();
    send(&mut socket, &good_reply().bytes());
    wait_until("the reply is passed", || {
        filter.entries.intake().unbound() == 1
    });
    drop(filter);
    assert_eq!(program_on("far"), None);

    mount_on_bpf_dir("tmpfs");
    assert_eq!(pin_dir("evpulse"), None);
    let mut filter = Filter::load(Some(Path::new("/sys/fs/bpf/evpulse"))).unwrap();
    assert!(!filter.attachments.is_pinned());
    filter.attachments.attach(NEAR, true, Native).unwrap();
    filter.attachments.retain();
    assert_eq!(program_on("near"), None);
}

#[test]
fn one_filter_keeps_the_sockets_of_two_nics_apart() {
    let mut filter = veth_and_filter("");
    let mut near = serve(&mut filter, Native);
    filter.attachments.attach(FAR, true, Native).unwrap();
    let mut far = bind(FAR, 0, SMALL);
    filter.attachments.register(FAR, 0, &far).unwrap();
    send(&mut near, &good_reply().bytes());
    send(&mut far, &good_reply().bytes());
    for socket in [&mut near, &mut far] {
        wait_until("the reply arrives", || socket.receive(8, |_, _| ()) == 1);
    }
}

#[test]
fn another_program_is_named_and_left_in_place() {
    let mut filter = veth_and_filter("");
    let bystander = empty_program();
    let other = Xdp::new(bystander.as_fd());
    for flags in [|| XdpFlags::DRV_MODE, || XdpFlags::SKB_MODE] {
        other.attach(NEAR as i32, flags()).unwrap();
        let id = program_on("near").unwrap();
        for mode in [Native, Generic] {
            let error = filter.attachments.attach(NEAR, true, mode).unwrap_err();
            assert!(matches!(error, Error::Occupied { .. }), "{error}");
            assert!(
                error.to_string().contains(&format!("bystander (id {id})")),
                "{error}"
            );
            assert_eq!(program_on("near"), Some(id));
        }
        other.detach(NEAR as i32, flags()).unwrap();
    }
    assert_delivers(&mut serve(&mut filter, Native));
}

#[test]
fn a_nic_without_native_xdp_or_a_missing_one_is_reported() {
    let mut filter = veth_and_filter("");
    let error = filter
        .attachments
        .attach(LOOPBACK, true, Native)
        .unwrap_err();
    assert!(matches!(error, Error::Unsupported { .. }), "{error}");
    assert_eq!(program_on("lo"), None);
    // More than there is room for, so a failure must give its place back.
    for nic in 200..240 {
        let error = filter
            .attachments
            .attach(nic, true, Native)
            .unwrap_err()
            .to_string();
        assert!(error.contains("No such device"), "{error}");
    }
}

#[test]
fn a_restart_swaps_the_program_on_the_link_that_is_there() {
    let dir = veth_and_bpffs();
    retain_filter(&dir);
    let old = program_on("near").unwrap();
    let pin = dir.join(format!("native-{NEAR}"));
    let link_id = || libbpf_rs::Link::open(&pin).unwrap().info().unwrap().id;
    let link = link_id();

    let mut filter = Filter::load(Some(&dir)).unwrap();
    assert_eq!(program_on("near"), Some(old));
    let mut socket = serve(&mut filter, Native);
    assert_ne!(program_on("near").unwrap(), old);
    assert_eq!(link_id(), link);

    assert_eq!(program_on("far"), Some(old));
    assert_eq!(filter.attachments.nics(), [NEAR, FAR]);
    assert!(!filter.attachments.take_asked_driver());
    filter.attachments.detach(FAR).unwrap();
    assert!(filter.attachments.take_asked_driver());
    assert_eq!(program_on("far"), None);
    assert_delivers(&mut socket);

    filter.attachments.detach(NEAR).unwrap();
    drop(filter);
    assert_eq!(program_on("near"), None);
    assert!(!dir.exists());
}

#[test]
fn a_pin_in_another_mode_or_for_a_nic_that_has_gone_is_replaced() {
    let dir = veth_and_bpffs();
    retain_filter(&dir);
    let mut filter = Filter::load(Some(&dir)).unwrap();
    assert_delivers(&mut serve(&mut filter, Generic));
    assert!(run("ip link show near").contains("xdpgeneric"));
    filter.attachments.retain();

    run("ip link del near");
    add_veth("");
    let mut filter = Filter::load(Some(&dir)).unwrap();
    assert_delivers(&mut serve(&mut filter, Generic));
    drop(filter);
    assert!(!dir.exists());
}

#[test]
fn cleanup_removes_what_was_retained_but_not_what_is_running() {
    let dir = veth_and_bpffs();
    retain_filter(&dir);
    let running = Filter::load(Some(&dir)).unwrap();
    assert!(matches!(
        PinnedLinks::open(Some(&dir)),
        Err(Error::PinsInUse(_))
    ));
    assert!(matches!(Filter::load(Some(&dir)), Err(Error::PinsInUse(_))));
    running.attachments.retain();
    assert!(program_on("near").is_some());

    // Each is removed by itself, and what is not asked for stays.
    for (nic, left) in [(NEAR, true), (FAR, false), (FAR, false)] {
        PinnedLinks::open(Some(&dir)).unwrap().detach(nic).unwrap();
        assert_eq!(program_on("near"), None);
        assert_eq!((program_on("far").is_some(), dir.exists()), (left, left));
    }
}

#[test]
fn a_drivers_refusal_has_a_likely_cause_and_a_remedy() {
    let mut filter = veth_and_filter("numrxqueues 4 numtxqueues 4");
    run("ethtool -L near rx 1");
    let settings = || NicSettings::of(NEAR).unwrap().digest();
    let before = settings();
    let error = filter.attachments.attach(NEAR, true, Native).unwrap_err();
    assert!(filter.attachments.take_asked_driver() && !error.is_taken());
    let text = error.to_string();
    let (cause, remedy) = text.split_once(REMEDY).unwrap();
    assert!(
        cause.contains("the driver veth refused, probably because its peer has more")
            && remedy.contains("ethtool -L"),
        "{text}"
    );
    assert_eq!(settings(), before);
}

#[test]
fn the_settings_follow_ethtool_and_the_mtu_but_not_the_carrier() {
    isolate();
    add_veth("numrxqueues 4 numtxqueues 4");
    let settings = || NicSettings::of(NEAR).unwrap();
    assert!(settings().offloads.contains(&"rx-checksum".into()));
    for (command, differs) in [
        ("ip link set far down", false),
        ("ip link set near down", true),
        ("ip link set near up", true),
        ("ip link set near mtu 9000", true),
        ("ethtool -L near rx 2", true),
        ("ethtool -K near rx off", true),
    ] {
        let before = settings().digest();
        run(command);
        assert_eq!(settings().digest() != before, differs, "{command}");
    }
    assert!(!settings().offloads.contains(&"rx-checksum".into()));
}

#[test]
fn the_named_capabilities_are_enough_and_a_missing_one_is_named() {
    let hold = |held| {
        let inheritable = CapabilitySet::empty();
        let sets = CapabilitySets {
            effective: held,
            permitted: held,
            inheritable,
        };
        set_capabilities(None, sets).unwrap();
    };
    let dir = veth_and_bpffs();
    retain_filter(&dir);
    // Capabilities belong to a thread, and are lost for good.
    let unprivileged = thread::spawn(move || {
        let network = CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW;
        hold(network | CapabilitySet::BPF | CapabilitySet::PERFMON);
        let mut filter = Filter::load(Some(&dir)).unwrap();
        filter.entries.reserve(1000).unwrap();
        assert_delivers(&mut serve(&mut filter, Native));
        filter.attachments.detach(NEAR).unwrap();

        hold(network | CapabilitySet::PERFMON);
        let error = Filter::load(None).err().unwrap();
        assert_eq!(
            error.to_string(),
            "cannot load the XDP filter: needs CAP_BPF"
        );
        assert!(missing_capabilities(false).is_empty());
        hold(CapabilitySet::NET_RAW);
        assert_eq!(missing_capabilities(false), ["CAP_NET_ADMIN"]);
    });
    unprivileged.join().unwrap();
}
