//! A fleet of three balancers on the release is upgraded host by host, under traffic.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use evpulse_lab::etcd::{Etcd, observer_config};
use evpulse_lab::octavia::Octavia;
use evpulse_lab::servers::Nginx;
use evpulse_lab::{
    Backend, Daemon, Family, Lab, VNI, WAIT_TIMEOUT, evpulse_binary, plan, pool_config, wait_for,
};
use serde_json::json;

use crate::reports::{self, items};
use crate::traffic::{Frontend, Stream, without_loss};
use crate::{apply, install_release};

const HOSTS: [u8; 3] = [1, 2, 3];
const SERVICE_PORT: u16 = 80;
/// A backend that fails its check here still answers requests, so none is lost to the test's faults.
const HEALTH_PORT: u16 = 81;
/// Polling could miss a status that lasts for a moment.
const STATUS_HISTORY: &str = "CREATE TABLE history (id, status);
    CREATE TRIGGER record AFTER UPDATE ON member
    WHEN new.operating_status != old.operating_status
    BEGIN INSERT INTO history VALUES (new.id, new.operating_status); END;";

/// Each of hv1 to hv3 balances by the fleet's verdicts, and can write to Octavia.
struct Fleet {
    daemons: Vec<Daemon>,
    octavia: Octavia,
    /// Octavia knows each by its name.
    steady: Backend,
    failing: Backend,
    drained: Backend,
}

fn vip(family: Family) -> SocketAddr {
    (plan::vip(family, 1), SERVICE_PORT).into()
}

impl Fleet {
    fn start(lab: &Lab, etcd: &Etcd) -> Result<Self> {
        let add = |id| lab.backend(4, id).ports(&[SERVICE_PORT, HEALTH_PORT]);
        let mut fleet = Self {
            daemons: Vec::new(),
            octavia: Octavia::new(lab.spine())?,
            steady: add(11).start()?,
            failing: add(12).start()?,
            drained: add(13).start()?,
        };
        let members = fleet.backends().map(Backend::name);
        fleet.octavia.add("lb", "listener", "web", &members)?;
        // Every host has this pool in its config, so its author changes as hosts restart.
        let own = [fleet.steady.address(Family::V4, HEALTH_PORT)];
        let shared_config = format!(
            "{}\n[output.nftables]\n{}{}local_outputs = 'fleet'\nlease = '10s'\n",
            pool_config("own", "blue", &own),
            fleet.octavia.output_config(),
            etcd.config(),
        );
        for host in HOSTS {
            lab.host(host).add_svi(VNI)?;
            let config = observer_config(host) + &shared_config;
            let mut daemon = install_release(lab.host(host).netns(), &config)?;
            daemon.start(&["--retain"])?;
            fleet.daemons.push(daemon);
        }
        fleet.wait_votes("own", own[0], "up")?;
        apply(&fleet.daemons[0], &["--fleet"], &fleet.balanced_pool())?;
        fleet.wait_all_up()?;
        Ok(fleet)
    }

    fn backends(&self) -> [&Backend; 3] {
        [&self.steady, &self.failing, &self.drained]
    }

    fn balanced_pool(&self) -> String {
        let mut list = String::new();
        for backend in self.backends() {
            let [v4, v6] = Family::BOTH.map(|family| backend.address(family, SERVICE_PORT));
            let name = backend.name();
            list += &format!("{{ address = '{v4}', labels.octavia_member = '{name}' }}, '{v6}', ");
        }
        let [v4, v6] = Family::BOTH.map(vip);
        format!(
            "[[pool]]\nname = 'web'\ntenant = 'blue'\nfrontends = ['{v4}', '{v6}']\n\
             backends = [{list}]\ncheck = {{ port = {HEALTH_PORT}, max_age = '20s' }}\n\
             labels = {{ octavia_loadbalancer = 'lb', octavia_listener = 'listener', octavia_pool = 'web' }}\n"
        )
    }

    /// Waits until every host has `state` as the verdict on a backend, and as all three votes.
    fn wait_votes(&self, pool: &str, backend: SocketAddr, state: &str) -> Result<()> {
        let votes = json!({"hv1": state, "hv2": state, "hv3": state});
        let expected = json!({"state": state, "votes": votes});
        for (host, daemon) in HOSTS.iter().zip(&self.daemons) {
            let what = format!("hv{host} to count three votes for {backend} in {pool} as {state}");
            wait_for(&what, WAIT_TIMEOUT, || {
                let status = reports::get(daemon, &format!("/v1/status?pool={pool}"))?;
                let mut backends = items(&status["pools"][0]["backends"]);
                let found = backends.find(|it| it["address"] == backend.to_string());
                let verdict = &found.context("it does not list the backend")?["fleet"];
                reports::ensure_includes(verdict, &expected)
            })?;
        }
        Ok(())
    }

    fn wait_all_up(&self) -> Result<()> {
        let own = self.steady.address(Family::V4, HEALTH_PORT);
        self.wait_votes("own", own, "up")?;
        for backend in self.backends() {
            for family in Family::BOTH {
                self.wait_votes("web", backend.address(family, SERVICE_PORT), "up")?;
            }
        }
        Ok(())
    }

    /// A failure and a recovery reach every host and Octavia, whichever build counts and writes.
    fn fail_and_recover(&self) -> Result<()> {
        let [service, health] =
            [SERVICE_PORT, HEALTH_PORT].map(|port| self.failing.address(Family::V4, port));
        self.failing.stop(health)?;
        self.wait_votes("web", service, "down")?;
        self.octavia.wait(&[(self.failing.name(), "ERROR")])?;
        self.failing.listen(health)?;
        self.wait_votes("web", service, "up")?;
        self.octavia.wait(&[(self.failing.name(), "ONLINE")])
    }

    /// Every host checks a pool that any host applies, and none finds fault with a record.
    fn apply_from_each_host(&self, round: usize) -> Result<()> {
        let backend = self.steady.address(Family::V6, SERVICE_PORT);
        for (host, daemon) in HOSTS.iter().zip(&self.daemons) {
            let name = format!("round{round}-hv{host}");
            apply(
                daemon,
                &["--fleet"],
                &pool_config(&name, "blue", &[backend]),
            )?;
            self.wait_votes(&name, backend, "up")?;
        }
        wait_for("no host to warn", WAIT_TIMEOUT, || {
            self.daemons.iter().try_for_each(|daemon| {
                let warnings = &daemon.status_json()?["warnings"];
                ensure!(items(warnings).count() == 0, "one says {warnings}");
                Ok(())
            })
        })
    }
}

#[test]
#[ignore = "needs the release: make matrix ARGS=mixed-fleet"]
fn an_upgrade_host_by_host_loses_no_request_and_no_vote() -> Result<()> {
    let lab = Lab::new()?;
    let etcd = Etcd::start(&lab)?;
    let mut fleet = Fleet::start(&lab, &etcd)?;
    let [steady, failing, drained] = fleet.backends().map(|it| it.name().to_owned());
    let clients = HOSTS.map(|host| lab.add_client(host));
    let clients = clients.into_iter().collect::<Result<Vec<_>>>()?;

    let mut streams = Vec::new();
    for client in &clients {
        for frontend in Family::BOTH.map(vip).map(Frontend::Tcp) {
            streams.push(Stream::of_one_flow(client, frontend, &drained)?);
            streams.push(Stream::of_new_flows(client, frontend, &[&steady, &failing]));
        }
    }
    for (host, daemon) in HOSTS.into_iter().zip(&fleet.daemons) {
        let addresses = Family::BOTH.map(|family| fleet.drained.address(family, SERVICE_PORT));
        for address in addresses {
            daemon.cli(&["drain", &address.to_string()])?;
        }
        wait_for("nftables to follow the drain", WAIT_TIMEOUT, || {
            let served = reports::nftables_backends(lab.host(host).netns())?;
            ensure!(items(&served).count() == 4, "it has {served}");
            Ok(())
        })?;
    }
    let statuses = [
        (&*steady, "ONLINE"),
        (&*failing, "ONLINE"),
        (&*drained, "DRAINING"),
    ];
    fleet.octavia.wait(&statuses)?;
    fleet.octavia.sql(STATUS_HISTORY)?;

    without_loss(&mut streams, |traffic| {
        let ends = [Daemon::stop, Daemon::kill, Daemon::stop];
        for (place, end) in ends.into_iter().enumerate() {
            let daemon = &mut fleet.daemons[place];
            end(daemon)?;
            traffic.wait_for_more()?;
            daemon.set_binary(evpulse_binary()?);
            daemon.start(&["--retain"])?;
            fleet.wait_all_up()?;
            fleet.fail_and_recover()?;
            fleet.apply_from_each_host(place)?;
        }
        Ok(())
    })?;

    let history = fleet.octavia.sql("SELECT * FROM history ORDER BY rowid")?;
    let expected = format!("{failing}|ERROR\n{failing}|ONLINE\n").repeat(HOSTS.len());
    ensure!(history == expected, "Octavia was told:\n{history}");
    Ok(())
}

#[test]
#[ignore = "needs the release: make matrix ARGS=mixed-fleet"]
fn a_host_on_the_release_is_given_no_newer_check_and_loses_no_pool_to_one() -> Result<()> {
    let lab = Lab::new()?;
    let etcd = Etcd::start(&lab)?;
    let backend = lab.backend(4, 11).ports(&[]).start()?;
    let address = backend.address(Family::V4, SERVICE_PORT);
    let listen = Nginx::listen(SERVICE_PORT, "");
    let server = format!(
        "server {{ {listen} {} return 200; }}",
        Nginx::UNLESS_FAILING
    );
    let nginx = Nginx::start(backend.netns(), &server)?;
    let config = |host| observer_config(host) + &etcd.config();
    let mut old = install_release(lab.host(1).netns(), &(config(1) + "[output.nftables]"))?;
    old.start(&[])?;
    let new = [
        lab.host(2).start_daemon(&config(2))?,
        lab.host(3).start_daemon(&config(3))?,
    ];
    let pool = |name: &str, port: u16, check: &str| {
        let (pool, vip) = (
            pool_config(name, "blue", &[address]),
            plan::vip(Family::V4, 1),
        );
        format!("{pool}frontends = ['{vip}:{port}']\ncheck = {check}\n")
    };
    let wait_verdict = |daemon: &Daemon, pool: &str, expected: serde_json::Value| {
        wait_for(&format!("{pool} to have {expected}"), WAIT_TIMEOUT, || {
            let status = reports::get(daemon, &format!("/v1/status?pool={pool}"))?;
            let verdict = &status["pools"][0]["backends"][0]["fleet"];
            let found = json!([verdict["reason"], verdict["votes"]]);
            ensure!(found == expected, "it has {found}");
            Ok(())
        })
    };
    let all_up = json!(["ok", {"hv1": "up", "hv2": "up", "hv3": "up"}]);
    wait_for("a host to observe", WAIT_TIMEOUT, || {
        apply(&new[0], &["--fleet"], &pool("plain", 1, "{}"))
    })?;
    wait_verdict(&new[0], "plain", all_up.clone())?;

    let newer = [
        ("http", "{ type = 'http' }"),
        ("list", "[{}, { type = 'http' }]"),
    ];
    for (port, (name, check)) in (2..).zip(newer) {
        let refusal = apply(&new[0], &["--fleet"], &pool("plain", 1, check)).unwrap_err();
        ensure!(
            format!("{refusal:#}").contains("hv1 lacks http checks"),
            "{refusal:#}"
        );
        apply(&new[0], &["--fleet"], &pool(name, port, check))?;
        wait_verdict(&new[1], name, json!(["ok", {"hv2": "up", "hv3": "up"}]))?;
    }
    nginx.set_failing(true)?;
    for (name, _) in newer {
        wait_verdict(
            &new[1],
            name,
            json!(["status", {"hv2": "down", "hv3": "down"}]),
        )?;
    }
    // The release runs neither pool, by any check, and goes on with the one that it can read.
    wait_verdict(&old, "plain", all_up)?;
    let running = reports::get(&old, "/v1/pools")?;
    ensure!(
        items(&running).map(|it| &it["name"]).eq(["plain"]),
        "it runs {running}"
    );
    let warnings = new[1].status_json()?["warnings"].to_string();
    ensure!(
        warnings.contains("left out of any output of the host hv1"),
        "{warnings}"
    );

    old.stop()?;
    old.set_binary(evpulse_binary()?);
    old.start(&[])?;
    let all_down = json!(["status", {"hv1": "down", "hv2": "down", "hv3": "down"}]);
    wait_verdict(&old, "list", all_down)?;
    apply(&old, &["--fleet"], &pool("plain", 1, "{ type = 'http' }"))
}
