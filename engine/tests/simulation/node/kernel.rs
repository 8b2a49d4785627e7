//! A host's kernel: its devices, the rows of sources, the filter, and the lock that jobs wait for.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;

use evpulse_engine::dataplane::{
    Command, Completion, FilterChange, FilterJob, FilterOutcome, SourceJob, SourceOutcome,
};
use evpulse_engine::{
    DevicesError, Fabric, FabricChange, FabricView, Interface, Location, Mac, Nic, Source,
    SourceHolder, Time, UnderlayRoute, Vni, VniDevices, Vteps,
};

use crate::network::{HOP, Network, vtep};
use crate::world::ms;

const UPLINK: &str = "eth0";

pub struct Kernel {
    pub network: Network,
    /// Every VNI has its devices, and these are the watched ones.
    watched: BTreeMap<Vni, VniDevices>,
    pub ports: BTreeSet<Vni>,
    pub rows: BTreeMap<Vni, Source>,
    /// The VNIs in which another host has the source's MAC.
    pub conflicts: BTreeSet<Vni>,
    pub filtered_sources: BTreeSet<Vni>,
    /// No job ends before this.
    pub locked_until: Time,
    jobs: VecDeque<(Time, Command)>,
    pub changes: Vec<FabricChange>,
}

fn uplink() -> Nic {
    Nic {
        index: HOP.nic,
        name: UPLINK.into(),
        software: false,
        mtu: 1500,
    }
}

fn devices(vni: Vni) -> VniDevices {
    let interface = |kind, index| Interface {
        index,
        name: format!("{kind}{vni}"),
    };
    VniDevices {
        vni,
        bridge: interface("br", 10),
        vxlan: interface("vx", 11),
        external: false,
        vlan: None,
        svi: Some(interface("br", 10)),
        mtu: 1450,
        port_mtu: 1450,
        udp_port: 4789,
        local: Some(vtep(1)),
    }
}

impl Kernel {
    pub fn new(network: Network) -> Self {
        Self {
            network,
            watched: BTreeMap::new(),
            ports: BTreeSet::new(),
            rows: BTreeMap::new(),
            conflicts: BTreeSet::new(),
            filtered_sources: BTreeSet::new(),
            locked_until: Time::ZERO,
            jobs: VecDeque::new(),
            changes: Vec::new(),
        }
    }

    /// The daemon has died. Its ports and rows stay.
    pub fn forget_daemon(&mut self) {
        (self.watched, self.filtered_sources, self.jobs, self.changes) = Default::default();
    }

    pub fn execute(&mut self, command: Command) {
        match command {
            Command::Watch(vnis) => {
                let new = vnis.iter().filter(|vni| !self.watched.contains_key(vni));
                self.changes.extend(new.copied().map(FabricChange::Devices));
                self.watched = vnis.into_iter().map(|vni| (vni, devices(vni))).collect();
            }
            Command::Filter(FilterChange::PutSource(vni, ..)) => {
                self.filtered_sources.extend([vni])
            }
            Command::Filter(FilterChange::RemoveSource(vni, _)) => {
                self.filtered_sources.retain(|it| *it != vni)
            }
            Command::SourceJob(..) | Command::FilterJob(_) | Command::LookUpRoutes(_) => {
                let takes = ms(self.network.random.u64(1..20));
                self.jobs.push_back((self.network.now + takes, command));
            }
            Command::Prober(_)
            | Command::Filter(_)
            | Command::ClosePort(_)
            | Command::CloseNic(_) => {}
        }
    }

    pub fn next_completion(&self) -> Option<Time> {
        self.jobs.front().map(|job| job.0.max(self.locked_until))
    }

    /// Ends the oldest job, if its time has come.
    pub fn complete(&mut self) -> Option<Completion> {
        self.next_completion()
            .filter(|&at| at <= self.network.now)?;
        Some(match self.jobs.pop_front()?.1 {
            Command::SourceJob(vni, job) => Completion::SourceJob(vni, self.run(vni, job)),
            Command::FilterJob(job) => Completion::FilterJob(FilterOutcome {
                queues: matches!(job, FilterJob::Attach { .. }).into(),
                failure: None,
            }),
            Command::LookUpRoutes(vteps) => {
                let route = UnderlayRoute {
                    source: vtep(1),
                    hops: vec![HOP],
                    nics: vec![uplink()],
                };
                Completion::Routes(
                    vteps
                        .into_iter()
                        .map(|it| (it.0, Some(route.clone())))
                        .collect(),
                )
            }
            other => unreachable!("{other:?} is no job"),
        })
    }

    fn run(&mut self, vni: Vni, job: SourceJob) -> SourceOutcome {
        match job {
            SourceJob::Reread => {}
            SourceJob::SetUpPort { .. } => {
                self.ports.insert(vni);
                self.changes.push(FabricChange::Devices(vni));
                return SourceOutcome::PortReady(vni.get());
            }
            SourceJob::Advertise { source, .. } => {
                if let Some(holder) = self.holder(vni, &source) {
                    return SourceOutcome::Conflict(holder.to_string());
                }
                assert!(self.ports.contains(&vni), "rows need the port");
                self.rows.insert(vni, source);
                self.changes.push(FabricChange::Mac(vni, source.mac));
            }
            SourceJob::Withdraw | SourceJob::Remove => {
                let removed = self.rows.remove(&vni);
                self.changes
                    .extend(removed.map(|it| FabricChange::Mac(vni, it.mac)));
                self.ports
                    .retain(|it| *it != vni || job == SourceJob::Withdraw);
            }
        }
        SourceOutcome::Done
    }
}

impl Fabric for Kernel {
    fn neighbour(&self, vni: Vni, ip: IpAddr) -> Option<Mac> {
        self.watched.get(&vni).and(self.network.neighbour(vni, ip))
    }

    fn locate(&self, vni: Vni, mac: Mac) -> Option<Location> {
        self.watched.get(&vni).and(self.network.locate(vni, mac))
    }
}

impl FabricView for Kernel {
    fn devices(&self, vni: Vni) -> Result<&VniDevices, DevicesError> {
        self.watched.get(&vni).ok_or(DevicesError::NotRead(vni))
    }

    fn flood_list(&self, vni: Vni) -> Vteps {
        (2..=4)
            .map(vtep)
            .filter(|_| self.watched.contains_key(&vni))
            .collect()
    }

    fn known_vteps(&self, vni: Vni) -> Vteps {
        self.flood_list(vni)
    }

    fn holder(&self, vni: Vni, source: &Source) -> Option<SourceHolder> {
        let (mac, vteps) = (source.mac, Vteps::from_iter([vtep(4)]));
        self.conflicts
            .contains(&vni)
            .then_some(SourceHolder::Remote { mac, vteps })
    }

    fn is_advertised(&self, vni: Vni, source: &Source) -> bool {
        self.rows.get(&vni) == Some(source)
    }

    fn port(&self, vni: Vni) -> Option<u32> {
        self.ports.get(&vni).map(|vni| vni.get())
    }

    fn ports(&self) -> Vec<Vni> {
        self.ports.iter().copied().collect()
    }

    fn port_obstacle(&self, _: Vni) -> Option<String> {
        None
    }

    fn interface(&self, name: &str) -> Option<Interface> {
        (name == UPLINK).then(|| Interface {
            index: HOP.nic,
            name: name.into(),
        })
    }

    fn nics(&self, name: &str) -> Result<Vec<Nic>, String> {
        (name == UPLINK)
            .then(|| vec![uplink()])
            .ok_or(format!("there is no {name}"))
    }
}
