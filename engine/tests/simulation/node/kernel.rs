//! A host's kernel: its devices, the rows of sources, the filter, and the lock that jobs wait for.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;

use evpulse_engine::dataplane::{
    Command, Completion, FilterChange, FilterJob, FilterOutcome, SourceJob, SourceOutcome,
};
use evpulse_engine::{
    DevicesError, Fabric, FabricChange, FabricView, Interface, Location, Mac, Nic, RouteMatch,
    Routing, Source, SourceHolder, Time, UnderlayRoute, Vni, VniDevices, Vteps,
};

use super::links::{Frames, Link};
use crate::network::{Network, VNI, vtep};
use crate::router::{GATEWAY, own_end};
use crate::world::ms;

pub struct Kernel {
    pub network: Network,
    /// Every VNI has its devices, and these are the watched ones.
    watched: BTreeMap<Vni, VniDevices>,
    pub ports: BTreeSet<Vni>,
    pub rows: BTreeMap<Vni, Source>,
    /// The VNIs in which another host has the source's MAC.
    pub conflicts: BTreeSet<Vni>,
    pub filtered_sources: BTreeSet<Vni>,
    pub links: Vec<Link>,
    /// Which links had routes when the node was last told.
    announced: Vec<bool>,
    had_paths: bool,
    /// No job ends before this.
    pub locked_until: Time,
    jobs: VecDeque<(Time, Command)>,
    pub changes: Vec<FabricChange>,
}

fn devices(vni: Vni, l3vni: Option<Vni>) -> VniDevices {
    let interface = |kind, index| Interface {
        index,
        name: format!("{kind}{vni}"),
    };
    VniDevices {
        vni,
        routing: l3vni.map(|l3vni| Routing {
            l3vni: own_end(l3vni),
            svi: interface("l3br", 12),
            vrf: None,
            table: 254,
            gateway: GATEWAY,
        }),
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
            links: vec![Link::new(0)],
            announced: vec![true],
            had_paths: true,
            locked_until: Time::ZERO,
            jobs: VecDeque::new(),
            changes: Vec::new(),
        }
    }

    /// The daemon has died. Its ports and rows stay.
    pub fn forget_daemon(&mut self) {
        (self.watched, self.filtered_sources, self.jobs, self.changes) = Default::default();
        self.links.iter_mut().for_each(|it| it.sockets = None);
    }

    pub fn execute(&mut self, command: Command) {
        match command {
            Command::Watch(vnis) => {
                let watched = vnis.into_iter().map(|it| (it.0, devices(it.0, it.1)));
                let old = std::mem::replace(&mut self.watched, watched.collect());
                let new = self.watched.iter().filter(|it| old.get(it.0) != Some(it.1));
                (self.changes).extend(new.map(|(&vni, _)| FabricChange::Devices(vni)));
            }
            Command::Filter(FilterChange::PutSource(vni, ..)) => {
                self.filtered_sources.extend([vni])
            }
            Command::Filter(FilterChange::RemoveSource(vni, _)) => {
                self.filtered_sources.retain(|it| *it != vni)
            }
            Command::SourceJob(..)
            | Command::FilterJob(_)
            | Command::LookUpRoutes(_)
            | Command::ReadLink(_) => {
                let takes = ms(self.network.random.u64(1..20));
                self.jobs.push_back((self.network.now + takes, command));
            }
            Command::CloseNic(index) => {
                let closed = self.links.iter_mut().filter(|it| it.nic.index == index);
                closed.for_each(|it| it.sockets = None);
            }
            Command::Prober(_) | Command::Filter(_) | Command::ClosePort(_) => {}
        }
    }

    /// When a job ends, or a link comes or goes.
    pub fn next_completion(&self) -> Option<Time> {
        let now = self.network.now;
        let links = self.links.iter().filter_map(|it| it.next_change(now));
        let unannounced = (self.routed() != self.announced).then_some(now);
        links.chain(unannounced).chain(self.next_job()).min()
    }

    fn next_job(&self) -> Option<Time> {
        self.jobs.front().map(|job| job.0.max(self.locked_until))
    }

    fn routed(&self) -> Vec<bool> {
        let links = self.links.iter();
        links.map(|it| it.is_routed(self.network.now)).collect()
    }

    /// Without a link, BGP withdraws every path. They return a while after the underlay's routes.
    fn has_paths(&self) -> bool {
        (self.links.iter()).any(|it| it.has_paths(self.network.now))
    }

    fn announce_links(&mut self) {
        let routed = self.routed();
        if std::mem::replace(&mut self.announced, routed) != self.announced {
            self.changes.push(FabricChange::Underlay);
        }
        if self.had_paths != self.has_paths() {
            self.had_paths = !self.had_paths;
            let macs = self.network.backends.iter().map(|it| it.mac);
            (self.changes).extend(macs.map(|mac| FabricChange::Mac(VNI, mac)));
        }
        // The far end goes on sending to a link until it has noticed the drop.
        let now = self.network.now;
        if self.links.iter().any(|it| it.loses_frames(now)) || !self.has_paths() {
            self.network.arrivals.clear();
        }
    }

    /// Ends the oldest job, if its time has come.
    pub fn complete(&mut self) -> Option<Completion> {
        let completion = self.end_job();
        self.announce_links();
        completion
    }

    fn end_job(&mut self) -> Option<Completion> {
        let now = self.network.now;
        self.next_job().filter(|&at| at <= now)?;
        Some(match self.jobs.pop_front()?.1 {
            Command::SourceJob(vni, job) => Completion::SourceJob(vni, self.run(vni, job)),
            Command::FilterJob(FilterJob::ListAttached) => {
                let attached = self.links.iter().filter(|it| it.has_filter);
                Completion::Attached(attached.map(|it| it.nic.clone()).collect())
            }
            Command::FilterJob(job) => Completion::FilterJob(match job {
                FilterJob::Attach {
                    nic,
                    queues,
                    long_frames,
                    ..
                } => {
                    let frames = if long_frames {
                        Frames::Long
                    } else {
                        Frames::Short
                    };
                    self.link(&nic).bind_and_attach(queues, frames, now)
                }
                FilterJob::Detach(nic) => self.link(&nic).detach(now),
                FilterJob::Load(_) => {
                    let changed = self.links.iter().filter(|it| it.requests > 0);
                    FilterOutcome {
                        last_uplinks: changed.map(|it| it.nic.clone()).collect(),
                        ..FilterOutcome::default()
                    }
                }
                _ => FilterOutcome::default(),
            }),
            Command::ReadLink(query) => Completion::Link(self.link(&query.nic).read(&query, now)),
            Command::LookUpRoutes(vteps) => {
                let routed = self.links.iter().filter(|it| it.is_routed(now));
                let route = UnderlayRoute {
                    source: vtep(1),
                    hops: routed.clone().map(Link::hop).collect(),
                    nics: routed.map(|it| it.nic.clone()).collect(),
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

    fn link(&mut self, nic: &Nic) -> &mut Link {
        let mut links = self.links.iter_mut();
        links.find(|it| it.nic == *nic).expect("a known NIC")
    }

    fn named(&self, name: &str) -> Option<Nic> {
        let link = self.links.iter().find(|it| it.nic.name == name);
        link.map(|it| it.nic.clone())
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
        let location = self.network.locate(vni, mac).filter(|_| self.has_paths());
        self.watched.get(&vni).and(location)
    }

    fn route(&self, vni: Vni, ip: IpAddr) -> RouteMatch {
        let routing = self.watched.get(&vni).and_then(|it| it.routing.as_ref());
        routing.map_or(RouteMatch::OwnVni, |_| self.network.route(vni, ip))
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
        let Nic { index, name, .. } = self.named(name)?;
        Some(Interface { index, name })
    }

    fn nics(&self, name: &str) -> Result<Vec<Nic>, String> {
        let nic = self.named(name).ok_or(format!("there is no {name}"))?;
        Ok(vec![nic])
    }
}
