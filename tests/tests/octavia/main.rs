//! evpulse and Octavia's real driver agent, judged by what Octavia's database holds.

mod guide;
mod life;
mod outages;

use anyhow::{Result, ensure};
use evpulse_lab::octavia::Octavia;
use evpulse_lab::{Daemon, WAIT_TIMEOUT, wait_for};
use serde_json::{Value, json};

const ONLINE: &str = "ONLINE";
const DEGRADED: &str = "DEGRADED";
const ERROR: &str = "ERROR";
const NO_MONITOR: &str = "NO_MONITOR";

/// The ids of a load balancer with two members.
struct Ids {
    members: [&'static str; 2],
    /// Its pool, its listener and itself.
    parents: [&'static str; 3],
}

const WEB: Ids = Ids {
    members: ["m11", "m12"],
    parents: ["pool", "listener", "lb"],
};

impl Ids {
    fn create(&self, octavia: &Octavia) -> Result<()> {
        let [pool, listener, balancer] = self.parents;
        octavia.add(balancer, listener, pool, &self.members)
    }

    fn statuses<'a>(&self, members: [&'a str; 2], parents: &'a str) -> Vec<(&'a str, &'a str)> {
        let members = self.members.into_iter().zip(members);
        members
            .chain(self.parents.map(|id| (id, parents)))
            .collect()
    }

    /// The pool `name`, with backends 11 and 12 and no check.
    fn pool(&self, name: &str, tenant: &str) -> Value {
        let [pool, listener, balancer] = self.parents;
        json!({
            "name": name,
            "tenant": tenant,
            "check": { "type": "none" },
            "backends": [
                { "address": "198.18.0.11:80", "labels": { "octavia_member": self.members[0] } },
                { "address": "198.18.0.12:80", "labels": { "octavia_member": self.members[1] } },
            ],
            "labels": {
                "octavia_pool": pool,
                "octavia_listener": listener,
                "octavia_loadbalancer": balancer,
            },
        })
    }
}

/// Quick verdicts, which outlast any pause of a loaded machine.
fn quick() -> Value {
    json!({ "interval": "200ms", "fall": 5, "max_age": "1m" })
}

/// Makes a request that must succeed.
fn api(daemon: &Daemon, method: &str, path: &str, body: Option<&Value>) -> Result<String> {
    let mut curl = std::process::Command::new("curl");
    curl.args(["-sS", "--fail-with-body", "-m", "60", "--noproxy", "*"]);
    curl.arg("--unix-socket")
        .arg(daemon.run_dir().join("api.sock"));
    curl.args(["-X", method, &format!("http://evpulse{path}")]);
    curl.args(body.iter().flat_map(|body| ["-d".into(), body.to_string()]));
    let output = curl.output()?;
    let said = String::from_utf8([output.stdout, output.stderr].concat())?;
    ensure!(output.status.success(), "{method} {path}: {said}");
    Ok(said)
}

fn put(daemon: &Daemon, kind: &str, object: &Value) -> Result<()> {
    let path = format!("/v1/{kind}/{}", object["name"].as_str().unwrap_or_default());
    api(daemon, "PUT", &path, Some(object)).map(drop)
}

/// Waits until this part of the status contains `text`, or no longer does.
fn wait_says(daemon: &Daemon, part: &str, text: &str, present: bool) -> Result<()> {
    wait_for(&format!("{text:?} to be {present}"), WAIT_TIMEOUT, || {
        let said = daemon.status_json()?[part].to_string();
        ensure!(said.contains(text) == present, "{part} is {said}");
        Ok(())
    })
}
