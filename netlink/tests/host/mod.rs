//! A host in a network namespace of its own, set up with `ip` and `bridge`.

use std::collections::HashSet;
use std::fs::File;
use std::io::Write;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use evpulse_engine::FabricView;
use evpulse_engine::{FabricChange, Location, Mac, Source, UnderlayRoute, Vni, VniDevices};
use evpulse_netlink::{Follower, Kernel, Update, View, port_name};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

const DEADLINE: Duration = Duration::from_secs(60);
pub const BLUE: Vni = vni(10100);
pub const RED: Vni = vni(10200);
pub const BACKEND: &str = "02:00:00:00:00:11";
pub const SOURCE: &str = "02:65:76:00:00:01";

pub const fn vni(number: u32) -> Vni {
    match Vni::new(number) {
        Ok(vni) => vni,
        Err(_) => panic!("not a VNI"),
    }
}

pub fn mac(text: &str) -> Mac {
    text.parse().unwrap()
}

pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

pub fn source() -> Source {
    Source {
        mac: mac(SOURCE),
        ipv4: "198.18.0.250".parse().ok(),
        ipv6: "2001:db8:100::250".parse().ok(),
    }
}

pub fn behind(vteps: &[&str]) -> Option<Location> {
    Some(Location::Remote(
        vteps.iter().map(|text| ip(text)).collect(),
    ))
}

/// Runs a shell script, which must succeed, and returns what it printed.
pub fn sh(script: &str) -> String {
    let mut shell = Command::new("sh")
        .arg("-e")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    shell
        .stdin
        .take()
        .unwrap()
        .write_all(script.as_bytes())
        .unwrap();
    let output = shell.wait_with_output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{errors}in: {script:.2000}");
    String::from_utf8(output.stdout).unwrap()
}

/// Moves this thread into a new namespace, which ends with it.
fn enter_namespace() {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    let count = COUNT.fetch_add(1, Ordering::Relaxed);
    let name = format!("evpulse-netlink-{}-{count}", std::process::id());
    sh(&format!("ip netns add {name}"));
    let namespace = File::open(format!("/run/netns/{name}"));
    sh(&format!("ip netns del {name}"));
    move_into_link_name_space(namespace.unwrap().as_fd(), Some(LinkNameSpaceType::Network))
        .unwrap();
}

pub struct Host {
    pub fabric: Follower,
    pub kernel: Kernel,
    /// The changes told since the last `run`.
    pub told: HashSet<FabricChange>,
}

impl Host {
    /// A new host, set up by `script`, with the rows of `vnis` read.
    pub async fn new(script: &str, vnis: &[Vni]) -> Self {
        enter_namespace();
        sh(&format!("ip link set lo up\n{script}"));
        Self::open("test", vnis).await
    }

    /// Another daemon on this thread's host.
    pub async fn open(owner: &str, vnis: &[Vni]) -> Self {
        let tenants: Vec<_> = vnis.iter().map(|&vni| (vni, None)).collect();
        Self::open_routed(owner, &tenants).await
    }

    /// The same for tenants that each may have an L3VNI.
    pub async fn open_routed(owner: &str, tenants: &[(Vni, Option<Vni>)]) -> Self {
        let mut fabric = Follower::open(owner).await.unwrap();
        fabric.watch(tenants.iter().copied());
        let (kernel, told) = (fabric.kernel(), HashSet::new());
        let mut host = Self {
            fabric,
            kernel,
            told,
        };
        let vnis: Vec<Vni> = tenants.iter().map(|&(vni, _)| vni).collect();
        host.until_read(&vnis).await;
        host
    }

    pub fn view(&self) -> &View {
        self.fabric.view()
    }

    pub fn index(&self, name: &str) -> u32 {
        self.view().interface(name).unwrap().index
    }

    pub fn devices(&self, vni: Vni) -> VniDevices {
        self.view().devices(vni).unwrap().clone()
    }

    pub async fn take_changes(&mut self) {
        if let Update::Changed(changes) = self.fabric.next().await {
            self.told.extend(changes);
        }
    }

    /// Waits for a condition, and looks at it only when a change says to.
    pub async fn until(&mut self, what: &str, condition: impl Fn(&Self) -> bool) {
        let wait = async {
            while !condition(self) {
                self.take_changes().await;
            }
        };
        let result = tokio::time::timeout(DEADLINE, wait).await;
        assert!(result.is_ok(), "timed out waiting for {what}");
    }

    pub async fn until_read(&mut self, vnis: &[Vni]) {
        let all_read = |host: &Self| vnis.iter().all(|&vni| host.view().devices(vni).is_ok());
        self.until("the devices", all_read).await;
    }

    /// Runs a script, and has the view and `told` catch up with it.
    pub async fn run(&mut self, script: &str) {
        self.catch_up().await;
        self.told.clear();
        sh(script);
        self.catch_up().await;
    }

    pub async fn catch_up(&mut self) {
        self.fabric.sync().await;
        // A queued batch is at most one turn of the runtime away.
        loop {
            tokio::select! {
                biased;
                () = self.take_changes() => {}
                () = async { for _ in 0..3 { tokio::task::yield_now().await } } => break,
            }
        }
    }

    pub async fn join(&mut self, vni: Vni) -> u32 {
        let name = port_name(vni);
        self.run(&format!("ip tuntap add {name} mode tap")).await;
        let port = self.index(&name);
        self.kernel.join(port, &self.devices(vni)).await.unwrap();
        self.catch_up().await;
        port
    }

    pub async fn advertise(&mut self, vni: Vni, source: &Source) -> evpulse_netlink::Result<()> {
        let port = self.view().port(vni).unwrap();
        let result = self
            .kernel
            .advertise(port, &self.devices(vni), source)
            .await;
        self.catch_up().await;
        result
    }

    /// Asks for a route after each `FabricChange::Underlay`, until it has this many hops.
    pub async fn route(&mut self, vtep: &str, hops: usize) -> UnderlayRoute {
        loop {
            self.told.clear();
            let route = self.kernel.route(ip(vtep), None).await.unwrap();
            if route.hops.len() == hops {
                return route;
            }
            let what = format!("{hops} hops, after {route:?}");
            self.until(&what, |host| host.told.contains(&FabricChange::Underlay))
                .await;
        }
    }
}
