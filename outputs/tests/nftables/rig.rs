//! A balancer on `hv1`, a client routed through it, and backends across the fabric.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use evpulse_config::{Document, Draft};
use evpulse_engine::selection::{Choice, Selection, Target, Targets};
use evpulse_lab::{Backend, Client, Family, Lab, Netns, VNI, plan};

pub use crate::balancer::{Balancer, Config, Snapshot, now};

pub const HOUR: Duration = Duration::from_secs(3600);

/// Backends as their number in the lab and their weight.
pub type Members<'a> = &'a [(u8, u16)];

pub struct Rig {
    pub lab: Lab,
    pub client: Client,
    pub decoy: Client,
    pub balancer: Balancer,
    pub backends: Vec<Backend>,
}

impl Rig {
    /// Backends 11 to 13 are for pools. The host routes frontend 1 to a decoy, which turns away
    /// whatever gets past the balancer, with an error other than the balancer's reset.
    pub fn new() -> Result<Self> {
        let lab = Lab::new()?;
        lab.host(1).add_svi(VNI)?;
        let backends = [(2, 11), (3, 12), (1, 13)].map(|(host, id)| lab.add_backend(host, id));
        let decoy = lab.add_client(1)?;
        for family in Family::BOTH {
            let (vip, port) = (plan::vip(family, 1), decoy.host_port());
            let [_, via] = plan::client_ips(family, 1);
            (decoy.netns()).ip(&format!("address add {vip} dev lo"))?;
            (lab.host(1).netns()).ip(&format!("route add {vip} via {via} dev {port}"))?;
        }
        decoy.netns().nft(
            "table inet decoy {
                 chain input {
                     type filter hook input priority 0
                     tcp dport 80 reject with icmpx admin-prohibited
                 }
             }",
        )?;
        Ok(Self {
            client: lab.add_client(1)?,
            backends: backends.into_iter().collect::<Result<_>>()?,
            balancer: Balancer::new(),
            decoy,
            lab,
        })
    }

    pub fn host(&self) -> &Netns {
        self.lab.host(1).netns()
    }

    pub fn reconcile(&mut self, snapshot: &Snapshot) -> Result<()> {
        let balancer = &mut self.balancer;
        self.lab
            .host(1)
            .netns()
            .enter(|| balancer.reconcile(snapshot))
    }

    /// Runs the output until it has no sweep or other work left.
    pub fn finish(&mut self) -> Result<()> {
        let balancer = &mut self.balancer;
        self.lab.host(1).netns().enter(|| balancer.finish())
    }

    /// The host's conntrack entries that match these options of `conntrack`, one a line.
    pub fn entries(&self, family: Family, options: &str) -> Result<String> {
        let family = match family {
            Family::V4 => "ipv4",
            Family::V6 => "ipv6",
        };
        (self.host()).run(&format!("conntrack -L -f {family} {options}"))
    }

    /// Has the backends send what is for clients through the balancer.
    pub fn route_replies(&self) -> Result<()> {
        for family in Family::BOTH {
            let route = format!("route add default via {}", plan::svi_ip(family, 1));
            for backend in &self.backends {
                backend.netns().ip(&route)?;
            }
        }
        Ok(())
    }

    /// The table with the handles of its rules, which any load changes.
    pub fn rules(&self) -> Result<String> {
        self.host()
            .run("nft --handle --terse list table inet evpulse")
    }

    /// Fails unless frontend 1 reaches all of `names` and nobody else, in both families.
    pub fn serves(&self, names: &[&str]) -> Result<()> {
        for family in Family::BOTH {
            let answers = self
                .client
                .requests(frontend(family, 1), 20 * names.len())?;
            ensure!(answers.keys().eq(names), "{answers:?} is not {names:?}");
        }
        Ok(())
    }

    /// Fails unless frontend 1 refuses the client and the host itself, in both families.
    pub fn refuses(&self) -> Result<()> {
        for family in Family::BOTH {
            refused(self.client.request(frontend(family, 1)))?;
            refused(self.host().request(frontend(family, 1)))?;
        }
        Ok(())
    }
}

pub fn refused(answer: Result<String>) -> Result<()> {
    fails_with(&[io::ErrorKind::ConnectionRefused], answer)
}

/// The decoy's error differs between the families.
pub fn reached_decoy(answer: Result<String>) -> Result<()> {
    use io::ErrorKind::{HostUnreachable, PermissionDenied};
    fails_with(&[HostUnreachable, PermissionDenied], answer)
}

fn fails_with(kinds: &[io::ErrorKind], answer: Result<String>) -> Result<()> {
    match answer {
        Ok(name) => bail!("{name} answered"),
        Err(error) => match error.downcast_ref().map(io::Error::kind) {
            Some(kind) if kinds.contains(&kind) => Ok(()),
            _ => Err(error),
        },
    }
}

pub fn frontend(family: Family, id: u8) -> SocketAddr {
    (plan::vip(family, id), 80).into()
}

/// One tenant, with backends 11 to 13 in one pool behind frontend 1, in both families.
pub fn web() -> Config {
    static WEB: LazyLock<Config> = LazyLock::new(|| {
        let backends = Family::BOTH.map(|family| targets(family, &[(11, 1), (12, 1), (13, 1)]));
        let backends: Vec<_> = backends
            .iter()
            .flat_map(Targets::iter)
            .map(|it| it.address)
            .collect();
        let [v4, v6] = Family::BOTH.map(|family| frontend(family, 1));
        let text = evpulse_lab::config("web", &backends)
            + &format!("frontends = [\"{v4}\", \"{v6}\"]\n[output.nftables]\nmasquerade = true\n");
        let config = Document::new("test", text.into()).and_then(|it| Draft::config_of(&it));
        let config = config.expect("a valid config");
        Config {
            host: Arc::unwrap_or_clone(config.host),
            tenants: config
                .tenants
                .into_iter()
                .map(Arc::unwrap_or_clone)
                .collect(),
            pools: config.pools.into_iter().map(Arc::unwrap_or_clone).collect(),
        }
    });
    WEB.clone()
}

pub fn targets(family: Family, members: Members) -> Targets {
    let target = |&(id, weight)| Target {
        address: (plan::backend_ip(family, id), 80).into(),
        weight,
    };
    members.iter().map(target).collect()
}

/// Gives every pool the same selection, in both families, with a lease that starts now.
pub fn snapshot(
    config: &Config,
    serving: Members,
    lease: Option<Duration>,
    fallback: Members,
) -> Snapshot {
    let [v4, v6] = Family::BOTH.map(|family| Choice {
        serving: targets(family, serving),
        overdue: None,
        lease: lease.map(|lease| now() + lease),
        fallback: targets(family, fallback),
    });
    Snapshot {
        config: config.clone(),
        pools: vec![
            Selection {
                v4,
                v6,
                ..Selection::default()
            };
            config.pools.len()
        ],
    }
}

/// A snapshot that serves `members` for longer than any test runs, and then rejects.
pub fn serving(config: &Config, members: Members) -> Snapshot {
    snapshot(config, members, Some(HOUR), &[])
}
