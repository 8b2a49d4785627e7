//! One host changes its evpulse under traffic, with a pinned filter and a live nftables table.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use evpulse_lab::{
    Backend, Bpffs, Client, Daemon, Family, Lab, VNI, WAIT_TIMEOUT, evpulse_binary, plan,
    tenant_config, wait_for,
};
use evpulse_tests::DaemonExt;

use crate::traffic::{Flow, Frontend, Stream, Traffic, without_loss};
use crate::{apply, install_release, release_binary, reports};

/// Long enough for a start on a loaded machine, and short enough to wait until they have passed.
const MAX_AGE: Duration = Duration::from_secs(12);
const RESTART_GRACE: Duration = Duration::from_secs(3);
const PORT: u16 = 80;
/// The last part of the VIP of the config's pools, and of the pool that is put through the API.
const FILE_VIP: u8 = 1;
const API_VIP: u8 = 2;

const HEAVY: &str = "b11";
const LIGHT: &str = "b12";
const DRAINED: &str = "b13";

/// The release on hv1, which balances over four backends. The last has no listener.
struct Site {
    daemon: Daemon,
    bpffs: Bpffs,
    backends: Vec<Backend>,
    lab: Lab,
}

fn vips(id: u8) -> [SocketAddr; 2] {
    Family::BOTH.map(|family| (plan::vip(family, id), PORT).into())
}

/// Those of a TCP pool and a UDP pool in the config, and of a TCP pool from the API.
fn frontends() -> Vec<Frontend> {
    let [tcp, api] = [FILE_VIP, API_VIP].map(|id| vips(id).map(Frontend::Tcp));
    [tcp, vips(FILE_VIP).map(Frontend::Udp), api].concat()
}

/// A pool of all backends in both families, in which the first has four times the weight.
fn pool(name: &str, protocol: &str, vip: u8, backends: &[Backend]) -> String {
    let mut list = String::new();
    for (backend, weight) in backends.iter().zip([4, 1, 1, 1]) {
        for address in Family::BOTH.map(|family| backend.address(family, PORT)) {
            list += &format!("{{ address = '{address}', weight = {weight} }}, ");
        }
    }
    let ([v4, v6], max_age) = (vips(vip), MAX_AGE.as_secs());
    format!(
        "[[pool]]\nname = '{name}'\ntenant = 'blue'\nprotocol = '{protocol}'\n\
         frontends = ['{v4}', '{v6}']\nbackends = [{list}]\ncheck.max_age = '{max_age}s'\n"
    )
}

impl Site {
    /// `tenant_keys` may name the client's interface, which is `client1`.
    fn start(tenant_keys: &str) -> Result<(Self, Client)> {
        let lab = Lab::new()?;
        let host = lab.host(1);
        host.add_svi(VNI)?;
        let client = lab.add_client(1)?;
        let mut backends = Vec::new();
        for (host, id) in [(2, 11), (3, 12), (4, 13)] {
            let backend = lab.add_backend(host, id)?;
            for family in Family::BOTH {
                backend.listen_udp(backend.address(family, PORT))?;
            }
            backends.push(backend);
        }
        backends.push(lab.backend(4, 14).ports(&[]).start()?);

        // A UDP check takes a closed port for open while its host limits its ICMP errors.
        let config = format!(
            "restart_grace = '{}s'\n[output.nftables]\n{}{tenant_keys}\n{}{}",
            RESTART_GRACE.as_secs(),
            tenant_config("blue", VNI),
            pool("web", "tcp", FILE_VIP, &backends),
            pool("dns", "udp", FILE_VIP, &backends[..3]),
        );
        let bpffs = Bpffs::mount(host.netns())?;
        let mut daemon = install_release(host.netns(), &config)?;
        daemon.set_launcher(bpffs.launcher());
        daemon.start(&["--retain"])?;
        apply(&daemon, &[], &pool("api", "tcp", API_VIP, &backends))?;
        let site = Self {
            daemon,
            bpffs,
            backends,
            lab,
        };
        site.wait_verdicts()?;
        Ok((site, client))
    }

    fn wait_verdicts(&self) -> Result<()> {
        let closed = Family::BOTH.map(|family| self.backends[3].address(family, PORT));
        self.daemon.wait_status("every verdict", |status| {
            let right_state = |address| match closed.contains(address) {
                true => "down",
                false => "up",
            };
            let mut backends = status.backends();
            Ok(backends.all(|it| it.state == right_state(&it.address)))
        })?;
        self.daemon.wait_main_path()
    }

    /// Runs `evpulse drain` or `evpulse undrain` on the third backend.
    fn change_drain(&self, command: &str) -> Result<()> {
        for ip in Family::BOTH.map(|family| self.backends[2].ip(family)) {
            self.daemon.cli(&[command, &ip.to_string()])?;
        }
        let listed = self.backends[2].address(Family::V6, PORT).to_string();
        wait_for("nftables to follow the drain", WAIT_TIMEOUT, || {
            let backends = reports::nftables_backends(self.lab.host(1).netns())?;
            let served = reports::items(&backends).any(|it| *it == listed);
            ensure!(served == (command == "undrain"), "it has {backends}");
            Ok(())
        })
    }

    /// Opens flows to every backend that answers, drains one, and adds new flows to the others.
    fn streams<'a>(&self, client: &'a Client) -> Result<Vec<Stream<'a>>> {
        let mut streams = Vec::new();
        for frontend in frontends() {
            for backend in [LIGHT, DRAINED] {
                streams.push(Stream::of_one_flow(client, frontend, backend)?);
            }
            streams.push(Stream::of_new_flows(client, frontend, &[HEAVY, LIGHT]));
        }
        self.change_drain("drain")?;
        Ok(streams)
    }

    /// The id of the XDP program on the uplink.
    fn filter_id(&self) -> Result<u64> {
        let link = self.lab.host(1).netns().run("ip -json link show eth0")?;
        let link: serde_json::Value = serde_json::from_str(&link)?;
        let id = link[0]["xdp"]["prog"]["id"].as_u64();
        id.context("the uplink has no filter")
    }

    /// Ends the daemon and starts `binary`, which must swap its filter into the pinned link. Returns
    /// once every lease of the old daemon has ended, so that only the new one keeps traffic flowing.
    fn replace_daemon(&mut self, end: End, binary: PathBuf, traffic: &Traffic) -> Result<()> {
        let (pins, old_filter) = (self.bpffs.pins()?, self.filter_id()?);
        ensure!(pins.lines().count() == 1, "the pins are {pins:?}");
        let objects = reports::objects(&self.daemon)?;
        end(&mut self.daemon)?;
        traffic.wait_for_more()?;
        ensure!(self.filter_id()? == old_filter, "the filter did not stay");

        self.daemon.set_binary(binary);
        self.daemon.start(&["--retain"])?;
        sleep(MAX_AGE + RESTART_GRACE);
        self.wait_verdicts()?;
        ensure!(self.filter_id()? != old_filter, "the old filter still runs");
        ensure!(self.bpffs.pins()? == pins, "the link was made anew");
        reports::ensure_includes(&reports::objects(&self.daemon)?, &objects)
    }
}

/// How many of `count` new flows `backend` answers.
fn answers_by(backend: &str, client: &Client, frontend: Frontend, count: usize) -> Result<usize> {
    let is_answerer = |_| {
        Ok(usize::from(
            Flow::open(client, frontend)?.request()? == backend,
        ))
    };
    (0..count).map(is_answerer).sum()
}

type End = fn(&mut Daemon) -> Result<()>;

fn upgrade_loses_nothing(end: End, tenant_keys: &str) -> Result<()> {
    let (mut site, client) = Site::start(tenant_keys)?;
    without_loss(&mut site.streams(&client)?, |traffic| {
        site.replace_daemon(end, evpulse_binary()?, traffic)
    })?;

    for frontend in frontends() {
        // It should get 80. The limits are six standard deviations away.
        let light = answers_by(LIGHT, &client, frontend, 400)?;
        ensure!((32..=128).contains(&light), "{frontend:?}: {light} of 400");
    }
    site.change_drain("undrain")?;
    for frontend in frontends() {
        let undrained = answers_by(DRAINED, &client, frontend, 150)?;
        ensure!(undrained > 0, "{frontend:?} does not serve {DRAINED}");
    }
    Ok(())
}

/// With these, open connections also depend on a conntrack zone and a mark.
const SCOPED_TENANT: &str = "send = 'direct'\ningress = ['client1']\nmark = 100";

#[test]
#[ignore = "needs the release: make matrix ARGS=upgrade"]
fn after_a_clean_stop_no_request_is_lost() -> Result<()> {
    upgrade_loses_nothing(Daemon::stop, "")
}

#[test]
#[ignore = "needs the release: make matrix ARGS=upgrade"]
fn after_a_kill_no_request_is_lost() -> Result<()> {
    upgrade_loses_nothing(Daemon::kill, "")
}

#[test]
#[ignore = "needs the release: make matrix ARGS=upgrade"]
fn a_tenant_with_ingress_and_a_mark_loses_no_request() -> Result<()> {
    upgrade_loses_nothing(Daemon::kill, SCOPED_TENANT)
}

#[test]
#[ignore = "needs the release: make matrix ARGS=upgrade"]
fn going_back_to_the_release_after_a_clean_stop_loses_no_request() -> Result<()> {
    let (mut site, client) = Site::start("")?;
    site.daemon.stop()?;
    site.daemon.set_binary(evpulse_binary()?);
    site.daemon.start(&["--retain"])?;
    site.wait_verdicts()?;
    // The drain is a write of today's daemon, which the release must find.
    without_loss(&mut site.streams(&client)?, |traffic| {
        site.replace_daemon(Daemon::stop, release_binary()?, traffic)
    })
}
