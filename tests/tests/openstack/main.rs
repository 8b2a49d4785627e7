//! The `ovn-evpulse` provider in a real Neutron, Octavia and OVN. `make matrix ARGS=openstack` runs these.

mod balancer;
mod flows;
mod monitors;
mod orders;
mod others;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use evpulse_lab::openstack::Cloud;
use evpulse_lab::ovn::Suite;
use evpulse_lab::servers::Nginx;
use evpulse_lab::{Backend, Daemon, Lab, Netns, WAIT_TIMEOUT, wait_for};
use evpulse_tests::Guide;
use serde_json::{Value, json};

const PROVIDER: &str = "ovn-evpulse";
/// One of four members is missed by all of them once in a hundred million times.
const REQUESTS: usize = 70;
/// The ids that the guide's networks have.
const NETWORKS: [(&str, &str); 2] = [
    ("blue", "6b1e0c52-3f7a-4d19-8e44-0a9c5d2f7b01"),
    ("green", "c84d7a10-95be-4c63-b2f8-1e6f3a0d9c02"),
];

/// A cloud with the provider, and evpulse on hv4, as the guide sets them up.
struct Setup {
    daemon: Daemon,
    cloud: Cloud,
    /// What the guide adds to octavia.conf.
    settings: String,
    /// The rest of the guide.
    guide: Guide,
    lab: Lab,
}

impl Setup {
    fn start() -> Result<Self> {
        Self::on(Suite::usual()?)
    }

    fn on(suite: Suite) -> Result<Self> {
        let lab = Lab::new()?;
        let filter = Guide::read("frr.md", &[])?.split_off("frr")?.take("frr")?;
        lab.host(1).router().configure(&filter)?;
        let mut cloud = Cloud::start(&lab, suite)?;
        let socket = cloud.ovn.path("sb0.sock");
        let places = [("/run/ovn/ovnsb_db.sock", socket.as_path())];
        let mut guide = Guide::read("octavia-provider.md", &places)?;
        // The cloud has built and installed the wheel, with no network.
        guide.take("sh")?;
        let mut settings = guide.take("ini")?;
        for (name, id) in NETWORKS {
            settings = settings.replace(id, &cloud.neutron().id("networks", name)?);
        }
        cloud.start_octavia(&settings)?;
        Ok(Self {
            daemon: lab.host(4).start_daemon(&guide.take("toml")?)?,
            cloud,
            settings,
            guide,
            lab,
        })
    }

    /// A fabric member whose nginx answers with its name on port 80. `more` are further servers.
    fn add_web_server(&self, host: u8, id: u8, more: &str) -> Result<(Backend, Nginx)> {
        let backend = self.cloud.add_backend(&self.lab, host, id)?;
        let nginx = web_server(backend.netns(), backend.name(), more)?;
        Ok((backend, nginx))
    }

    /// Waits until the connections to `vip` are answered by these members and no others, and sees
    /// that it stays so.
    fn wait_answers(&self, client: &Netns, vip: &str, expected: &str) -> Result<()> {
        let vip = vip.parse()?;
        let expect = || {
            self.cloud.ovn.run("ovn-nbctl --wait=hv sync")?;
            let names = answers(client, vip)?;
            ensure!(names == expected, "{names} did");
            Ok(())
        };
        wait_for(&format!("{expected} to answer {vip}"), WAIT_TIMEOUT, expect)?;
        expect()
    }

    /// Fails if Octavia has logged an exception, evpulse has a warning, or ovn-controller has been
    /// deleting a row of FRR's.
    fn ensure_quiet(&self) -> Result<()> {
        let log = std::fs::read_to_string(self.lab.host(1).netns().path("controller.log"))?;
        ensure!(!log.contains("Delete neigh"), "ovn-controller logged {log}");
        for log in self.cloud.octavia_logs() {
            let is_exception = |line: &str| {
                line.contains(" ERROR ") && line.contains("Traceback")
                    || line.starts_with("Exception ")
            };
            let rest = Vec::from_iter(log.lines().skip_while(|line| !is_exception(line)));
            ensure!(rest.is_empty(), "Octavia logged {}", rest.join("\n"));
        }
        let status = self.daemon.status_json()?;
        let is_quiet = status["outputs"][0]["error"].is_null() && status["warnings"] == json!([]);
        ensure!(is_quiet, "evpulse has {status:#}");
        Ok(())
    }
}

/// Only `/healthz` fails on demand, so a member that gets connections though it fails shows its name.
fn web_server(netns: &Netns, name: &str, more: &str) -> Result<Nginx> {
    let (listen, switch) = (Nginx::listen(80, ""), Nginx::UNLESS_FAILING);
    let server = format!(
        "server {{ {listen} location = /healthz {{ {switch} return 200; }} \
         location / {{ return 200 {name}; }} }}"
    );
    Nginx::start(netns, &(server + more))
}

/// The names of the members that answer new connections.
fn answers(client: &Netns, vip: SocketAddr) -> Result<String> {
    let names = (0..REQUESTS).map(|_| client.http_request(vip));
    Ok(Vec::from_iter(names.collect::<Result<BTreeSet<_>>>()?).join(" "))
}

/// A load balancer's tree of statuses as `balancer=ONLINE listener=ONLINE pool=ONLINE b12=ONLINE`.
fn summary(tree: &Value) -> Result<String> {
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let balancer = &tree["loadbalancer"];
    let (mut objects, mut members) = (vec![("balancer".into(), balancer.clone())], BTreeMap::new());
    for listener in list(&balancer["listeners"]) {
        objects.push(("listener".into(), listener.clone()));
        for pool in list(&listener["pools"]) {
            objects.push(("pool".into(), pool.clone()));
            for member in list(&pool["members"]) {
                let name = member["name"].as_str().context("a member has no name")?;
                members.insert(name.to_owned(), member.clone());
            }
        }
    }
    let word = |(name, object): (String, Value)| {
        ensure!(object["provisioning_status"] == "ACTIVE", "{tree:#}");
        let status = object["operating_status"].as_str().unwrap_or_default();
        Ok(format!("{name}={status}"))
    };
    let words = objects.into_iter().chain(members).map(word);
    Ok(words.collect::<Result<Vec<_>>>()?.join(" "))
}

/// Waits until the tree that `read` gives has `parents` for all but its `members`.
fn wait_statuses(read: impl Fn() -> Result<Value>, parents: &str, members: &str) -> Result<()> {
    let expected = format!("balancer={parents} listener={parents} pool={parents} {members}");
    wait_for(&expected, WAIT_TIMEOUT, || {
        let found = summary(&read()?)?;
        ensure!(found == expected, "it has {found}");
        Ok(())
    })
}
