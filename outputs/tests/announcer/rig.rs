//! A host with a routed tenant and one station, and an announcer that is given orders directly.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use evpulse_config::{Document, Draft};
use evpulse_engine::vip::{VipId, VipOrder, VipReport, VipRole, VipState};
use evpulse_engine::{Prefix, Protocol, Tenant, Time};
use evpulse_lab::{Lab, Netns, WAIT_TIMEOUT, wait_for};
use evpulse_outputs::announcer::{Announcer, Balancers};
use tokio::runtime::{Builder, Runtime};

pub const OWNER: &str = "/run/test";
pub const HOLDER: &str = "evpv200";
pub const DORMANT: &str = "evpw200";
pub const VTEP: &str = "192.0.2.101";
pub const NFTABLES: Balancers = Balancers {
    nftables: true,
    haproxy: false,
};
pub const HAPROXY: Balancers = Balancers {
    nftables: false,
    haproxy: true,
};
pub const FOR_EVER: VipRole = VipRole::Announce {
    until: None,
    elected_until: None,
};

/// The L3VNI, and below the L2VNI.
pub const L3_DEVICES: &str = "
    link add l3 up type bridge
    link add vx5 master l3 up type vxlan id 500 local 192.0.2.101 dstport 4789 nolearning";
const L2_DEVICES: &str = "
    link add svi address 02:00:00:00:0b:01 up type bridge
    link add vx2 master svi up type vxlan id 200 local 192.0.2.101 dstport 4789 nolearning
    address add 198.19.0.1/24 dev svi
    address add 2001:db8:19::1/64 dev svi nodad";

pub fn now() -> Time {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    Time::ZERO + START.elapsed()
}

pub fn for_seconds(seconds: u64) -> VipRole {
    VipRole::Announce {
        until: Some(now() + Duration::from_secs(seconds)),
        elected_until: None,
    }
}

fn ips(texts: [&str; 2]) -> [IpAddr; 2] {
    texts.map(|it| it.parse().unwrap())
}

/// An address of each family outside every subnet.
pub fn vips() -> [IpAddr; 2] {
    ips(["203.0.113.1", "2001:db8:f::1"])
}

pub fn subnet_vips() -> [IpAddr; 2] {
    ips(["198.19.0.201", "2001:db8:19::201"])
}

pub struct Rig {
    /// It is on the tenant's bridge, with the host as its gateway.
    pub station: Netns,
    host: Netns,
    pub tenant: Arc<Tenant>,
    _lab: Lab,
}

impl Rig {
    pub fn new() -> Result<Self> {
        let lab = Lab::simulated_builder().hosts(1).build()?;
        let (host, station) = (lab.add_netns("host")?, lab.add_netns("station")?);
        let text = "[[tenant]]\nname = 'blue'\nvni = 200\nl3vni = 500\n\
                    source_mac = '02:65:76:00:00:01'\nsource_ips = ['198.19.0.250']";
        let tenant = Draft::config_of(&Document::new("test", text.into()).unwrap())
            .unwrap()
            .tenants[0]
            .clone();
        host.disable_bridge_netfilter()?;
        host.ip(&format!(
            "{L3_DEVICES}{L2_DEVICES}
             link add vm0 master svi up type veth peer name eth0 netns {}",
            station.name()
        ))?;
        station.ip("link set eth0 up
             address add 198.19.0.11/24 dev eth0
             address add 2001:db8:19::11/64 dev eth0 nodad
             route add 203.0.113.0/24 via 198.19.0.1 src 198.19.0.11
             route add 2001:db8:f::/64 via 2001:db8:19::1 src 2001:db8:19::11")?;
        Ok(Self {
            station,
            host,
            tenant,
            _lab: lab,
        })
    }

    pub fn host(&self) -> &Netns {
        &self.host
    }

    pub fn announcer(&self, owner: &str, balancers: Balancers) -> Result<Run<'_>> {
        let announcer = Announcer::new(now, owner);
        announcer.set_balancers(balancers);
        Ok(Run {
            rig: self,
            runtime: Builder::new_current_thread().enable_time().build()?,
            announcer,
            reports: BTreeMap::new(),
            peers: None,
            ports: vec![80],
        })
    }

    /// What `ip address` shows of an address, a line for each device.
    pub fn shown(&self, ip: IpAddr) -> Result<String> {
        self.host()
            .run(&format!("ip -oneline address show to {ip}"))
    }

    /// Waits until each address is on exactly these devices.
    pub fn wait_on(&self, ips: &[IpAddr], devices: &[&str]) -> Result<()> {
        wait_for(
            &format!("{ips:?} to be on {devices:?}"),
            WAIT_TIMEOUT,
            || self.expect_on(ips, devices),
        )
    }

    pub fn expect_on(&self, ips: &[IpAddr], devices: &[&str]) -> Result<()> {
        for &ip in ips {
            let shown = self.shown(ip)?;
            let found = shown.lines().filter_map(|it| it.split_whitespace().nth(1));
            ensure!(found.eq(devices.iter().copied()), "{ip}: {shown}");
        }
        Ok(())
    }

    /// Waits until the host has none of the announcer's devices and tables.
    pub fn wait_clean(&self) -> Result<()> {
        wait_for("everything to be removed", WAIT_TIMEOUT, || {
            let left = self.host().run("ip -oneline link; nft list tables")?;
            ensure!(!left.contains("evp"), "{left}");
            Ok(())
        })
    }

    pub fn connect(&self, ip: IpAddr, port: u16) -> Result<TcpStream> {
        let to = SocketAddr::new(ip, port);
        self.station
            .enter(|| Ok(TcpStream::connect_timeout(&to, Duration::from_millis(500))?))
    }

    pub fn wait_connects(&self, ips: &[IpAddr], port: u16) -> Result<()> {
        wait_for(&format!("connections to {ips:?}"), WAIT_TIMEOUT, || {
            ips.iter()
                .try_for_each(|&ip| self.connect(ip, port).map(drop))
        })
    }
}

pub fn host_length(ip: IpAddr) -> u8 {
    Prefix::host(ip).length()
}

/// One run of a daemon's announcer.
pub struct Run<'a> {
    rig: &'a Rig,
    runtime: Runtime,
    announcer: Announcer,
    reports: BTreeMap<IpAddr, VipReport>,
    pub peers: Option<Vec<IpAddr>>,
    pub ports: Vec<u16>,
}

impl Run<'_> {
    /// With no role, the addresses are no longer configured.
    pub fn order(&self, ips: &[IpAddr], role: impl Into<Option<VipRole>>) -> Result<()> {
        let order = role.into().map(|role| self.order_for(role));
        let id = |&address| VipId {
            tenant: "blue".into(),
            address,
        };
        self.send(ips.iter().map(|ip| (id(ip), order.clone())).collect())
    }

    fn send(&self, orders: Vec<(VipId, Option<VipOrder>)>) -> Result<()> {
        let announcer = &self.announcer;
        self.rig.host().enter(|| {
            announcer.send(orders);
            Ok(())
        })
    }

    /// Takes an address away and orders it again in one batch, and forgets its report, as the node does.
    pub fn order_anew(&mut self, address: IpAddr, role: VipRole) -> Result<()> {
        let id = VipId {
            tenant: "blue".into(),
            address,
        };
        self.reports.remove(&address);
        self.send(vec![(id.clone(), None), (id, Some(self.order_for(role)))])
    }

    fn order_for(&self, role: VipRole) -> VipOrder {
        VipOrder {
            tenant: self.rig.tenant.clone(),
            ports: self.ports.iter().map(|&it| (Protocol::Tcp, it)).collect(),
            peers: (self.peers.as_ref()).map(|it| it.iter().copied().collect()),
            role,
        }
    }

    /// Waits until the last report of each address passes `check`.
    pub fn wait(&mut self, ips: &[IpAddr], check: impl Fn(&VipReport) -> bool) -> Result<()> {
        while !ips
            .iter()
            .all(|ip| self.reports.get(ip).is_some_and(&check))
        {
            let reports =
                async { tokio::time::timeout(WAIT_TIMEOUT, self.announcer.reports()).await };
            let reports = self.runtime.block_on(reports);
            let reports =
                reports.with_context(|| format!("the reports stay {:#?}", self.reports))?;
            self.reports
                .extend(reports.into_iter().map(|it| (it.0.address, it.1)));
        }
        Ok(())
    }

    pub fn wait_state(&mut self, ips: &[IpAddr], state: VipState) -> Result<()> {
        self.wait(ips, |it| it.state == state)
    }

    /// Waits for a conflict or a failure whose cause has `words`.
    pub fn wait_cause(&mut self, ips: &[IpAddr], words: &str) -> Result<()> {
        self.wait(ips, |it| matches!(&it.state, VipState::Conflict(cause) | VipState::Failed(cause) if cause.contains(words)))
    }

    pub fn announce(&mut self, ips: &[IpAddr], role: VipRole) -> Result<()> {
        self.order(ips, role)?;
        self.wait_state(ips, VipState::Announced)
    }

    pub fn stop(self, retain: bool) {
        self.runtime.block_on(self.announcer.stop(retain));
    }
}
