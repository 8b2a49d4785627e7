//! `evpulse probe`.

mod check;
mod target;
#[cfg(test)]
mod tests;

use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU32;
use std::path::{self, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::{anyhow, bail, ensure};
use evpulse_engine::node::ProbeRequest;
use evpulse_engine::{CheckType, Mac, Protocol, Reason, Vni};
use serde_json::{Map, Value, json};
use tokio::sync::{mpsc, oneshot};

use self::check::CheckArgs;
use self::target::Target;
use super::client::Client;
use super::columns::printable;
use super::dirs::Dirs;
use super::output::Reported;
use super::output::counted;
use super::output::print;
use super::output::print_more;
use super::status::{detail_suffix, state_style};
use crate::failure::Failure;
use crate::message::Request;
use crate::schema::ProbeLine;
use crate::schema::{ProbeQuery, round_trip};
use crate::{cleanup, probe_request, service};
use evpulse_config::Document;
use evpulse_config::Draft;
use evpulse_config::parse_duration;
use evpulse_config::parse_endpoint;

/// An ICMP check uses its backend's port only to identify its echoes.
const ECHO_PORT: u16 = 7;
/// The `[tls.NAME]` section that `--ca-file` makes.
const CA_FILE_SECTION: &str = "ca-file";

/// Ping a port or a host, or check a URL, from inside a tenant's network
///
/// The running daemon sends the probes from the tenant's source. Given a source, it needs no daemon
/// and no config: it advertises that source from a monitor port, and removes both afterwards.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  evpulse probe --vni 10100 198.18.0.11:80
  evpulse probe --vni 10100 --count 1 '[2001:db8:100::12]:443' && echo open
  evpulse probe --vni 10100 --udp 198.18.0.11:53
  evpulse probe --vni 10100 --icmp 198.18.0.11
  evpulse probe --vni 10100 http://198.18.0.11/healthz --body ready
  evpulse probe --vni 10100 https://198.18.0.11/ --host www.example.com --tls internal
  evpulse probe --vni 10100 grpc://198.18.0.11:50051/shop.Cart
  evpulse probe --vni 10100 'dns://198.18.0.11/www.example.com?type=AAAA'
  evpulse probe --vni 10100 198.18.0.11:6379 --send $'PING\\r\\n' --expect PONG
  evpulse probe --vni 10100 --source-mac 02:65:76:00:00:09 --source-ip 198.18.0.249 198.18.0.11:80
  evpulse probe --l3vni 5000 --source-ip 198.20.0.249 198.19.0.11:80

Exit status: 0 if any probe was accepted, 1 if not, 2 for bad usage.")]
pub struct Args {
    /// ADDRESS:PORT, or an http, https, grpc, tls or dns URL whose host is an address
    #[arg(value_name = "ADDRESS:PORT|URL", value_parser = Target::parse)]
    #[arg(required_unless_present = "icmp")]
    target: Option<Target>,
    /// Send datagrams: a port accepts those that it does not refuse, if its host answers an echo
    #[arg(long)]
    udp: bool,
    /// Send the query of a dns URL over TCP
    #[arg(long, conflicts_with = "udp")]
    tcp: bool,
    /// Send echo requests to this address
    #[arg(long, value_name = "ADDRESS", conflicts_with_all = ["target", "udp", "tcp"])]
    icmp: Option<IpAddr>,
    /// The tenant's VNI: its L2VNI or, through a daemon, its L3VNI
    #[arg(long, value_name = "N", value_parser = parse_vni, required_unless_present = "l3vni")]
    vni: Option<Vni>,
    /// With no daemon, follow the routes of this L3VNI; leave --vni out if the host has only that
    #[arg(long, value_name = "N", value_parser = parse_vni, requires = "source_ip")]
    l3vni: Option<Vni>,
    /// How many probes to send
    #[arg(short, long, value_name = "N", default_value = "3")]
    count: NonZeroU32,
    /// The time between probes, from 500ms to 60s
    #[arg(short, long, value_name = "TIME", default_value = "1s")]
    #[arg(value_parser = parse_duration)]
    interval: Duration,
    /// The wait for a reply [default: 1s, or 2s with data, or the interval if shorter]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// Probe with no daemon, from this MAC, which nothing else in the tenant may have
    #[arg(long, value_name = "MAC", requires = "source_ip")]
    source_mac: Option<Mac>,
    /// The address that goes with --source-mac, or with --l3vni alone
    #[arg(long, value_name = "ADDRESS")]
    source_ip: Option<IpAddr>,
    /// With no daemon, use TLS and verify by the authorities in this PEM file
    #[arg(
        long,
        value_name = "FILE",
        requires = "source_ip",
        conflicts_with = "tls"
    )]
    ca_file: Option<PathBuf>,
    /// Print each result as a line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    check: CheckArgs,
}

fn parse_vni(text: &str) -> anyhow::Result<Vni> {
    Ok(Vni::new(text.trim().parse()?)?)
}

impl Args {
    pub fn execute(self, dirs: &Dirs) -> anyhow::Result<()> {
        let query = self.query().map_err(Failure::malformed)?;
        let request = probe_request::read(&query)?;
        match self.source_ip {
            Some(_) if self.vni.is_some() && self.source_mac.is_none() => {
                bail!(Failure::malformed(
                    "a source in an L2VNI needs --source-mac too; for an L3VNI, give --l3vni in place of --vni"
                ))
            }
            Some(source) => self.alone(source, request, dirs),
            None => {
                let client = Client::new(&dirs.run_dir);
                self.report(query.backend, client.stream("POST", "/v1/probe", &query)?)
            }
        }
    }

    fn query(&self) -> Result<ProbeQuery, String> {
        let mut keys = Map::new();
        let scheme = match &self.target {
            Some(Target::Url(url)) => {
                keys.clone_from(&url.keys);
                Some(url.scheme)
            }
            Some(Target::Endpoint(_)) => None,
            None => Some(CheckType::Icmp),
        };
        keys.extend(scheme.map(|it| ("type".into(), it.word().into())));
        self.check.add_to(&mut keys)?;
        if self.ca_file.is_some() {
            check::add(&mut keys, "tls", CA_FILE_SECTION.into())?;
        }
        let uses_tls = (keys.get("tls")).is_some_and(|it| it != false && it != "false");
        let backend = match (&self.target, self.icmp) {
            (Some(Target::Endpoint(address)), _) => *address,
            (Some(Target::Url(url)), _) => url.address(uses_tls),
            (None, Some(ip)) => SocketAddr::new(ip, ECHO_PORT),
            (None, None) => return Err("give ADDRESS:PORT, a URL, or --icmp ADDRESS".into()),
        };
        let is_udp = match scheme {
            Some(CheckType::Dns) => self.udp || !(self.tcp || uses_tls),
            Some(scheme) if self.udp => return Err(format!("{scheme} cannot go over UDP")),
            _ => self.udp,
        };
        // A daemon refuses the parameters that are newer than it, so none is sent needlessly.
        let (kind, check) = match scheme {
            None if keys.is_empty() => (is_udp.then_some(CheckType::Udp), None),
            Some(CheckType::Icmp) if keys.len() == 1 => (scheme, None),
            _ => (None, Some(Value::Object(keys).to_string())),
        };
        let millis = |time: Duration| u64::try_from(time.as_millis()).unwrap_or(u64::MAX);
        Ok(ProbeQuery {
            vni: self.vni.or(self.l3vni).ok_or("give --vni")?,
            backend: parse_endpoint(&backend.to_string())?,
            kind,
            protocol: (is_udp && check.is_some()).then_some(Protocol::Udp),
            check,
            count: Some(self.count),
            interval_ms: Some(millis(self.interval)),
            timeout_ms: self.timeout.map(millis),
        })
    }

    /// Runs a control loop of its own for as long as the probes last.
    fn alone(&self, source: IpAddr, request: ProbeRequest, dirs: &Dirs) -> anyhow::Result<()> {
        let mut config = json!({
            "dataplane": { "xdp_mode": "off" },
            "tenant": {
                "name": "probe", "vni": self.vni, "l3vni": self.l3vni,
                "source_mac": self.source_mac, "source_ips": source,
            },
        });
        let tls = request.kind.data().and_then(|it| it.tls.as_ref());
        if let Some(file) = &self.ca_file {
            let file = path::absolute(file)?;
            config["tls"] = json!({ CA_FILE_SECTION: { "ca_file": file.to_string_lossy() } });
        } else if let Some(name) = tls.and_then(|it| it.profile.as_ref()) {
            bail!(Failure::malformed(format!(
                "with no daemon there is no section [tls.{name}]; give --ca-file FILE instead"
            )));
        }
        let backend = request.backend;
        let document = Document::new("the command line", config.to_string().into())?;
        let config = Draft::config_of(&document)?;
        let run_dir = cleanup::probe_dir(&dirs.run_dir, request.vni);
        let (requests, inbox) = mpsc::channel(1);
        thread::scope(|scope| {
            let control = scope.spawn(|| service::run_alone(&run_dir, config, inbox));
            let (reply, replied) = oneshot::channel();
            let _ = requests.blocking_send(Request::Probe(request, reply));
            let outcome = match replied.blocking_recv() {
                Ok(Ok(mut lines)) => self.report(
                    backend,
                    std::iter::from_fn(|| lines.blocking_recv()).map(Ok),
                ),
                Ok(Err(failure)) => Err(failure.into()),
                Err(_) => Err(anyhow!("interrupted")),
            };
            drop(requests);
            let ended = control.join().map_err(|_| anyhow!("the probe failed"))?;
            ended.and(outcome)
        })
    }

    fn report(
        &self,
        backend: SocketAddr,
        mut lines: impl Iterator<Item = anyhow::Result<ProbeLine>>,
    ) -> anyhow::Result<()> {
        let (mut results, mut accepted) = (0, 0);
        while results < self.count.get() as usize {
            let line = lines.next().transpose()?.unwrap_or_else(|| {
                let cause = format!("cut short after {results} of {} probes", self.count);
                ProbeLine::Failed { cause }
            });
            let wanted = print_more(self.json, &line, |out| self.write(out, &line))?;
            match line {
                ProbeLine::Result { reason, .. } => accepted += usize::from(reason == Reason::Ok),
                ProbeLine::Failed { cause } if accepted == 0 => bail!(Reported(cause)),
                ProbeLine::Failed { cause } => {
                    let _ = writeln!(io::stderr(), "stopped early: {cause}");
                    break;
                }
            }
            results += 1;
            if !wanted {
                break;
            }
        }
        let probes = counted(results, "probe");
        let target = (self.icmp).map_or(backend.to_string(), |it| it.to_string());
        let none = format!("{target} accepted none of {probes}");
        ensure!(accepted > 0, Reported(none));
        match self.json {
            true => Ok(()),
            false => print(|out| writeln!(out, "{target} accepted {accepted} of {probes}")),
        }
    }

    fn write(&self, out: &mut dyn Write, line: &ProbeLine) -> io::Result<()> {
        let ProbeLine::Result {
            sequence,
            reason,
            detail,
            rtt_us,
            steps_us,
            certificate,
            mac,
            route,
            vteps,
            rejected,
        } = line
        else {
            return Ok(());
        };
        let style = state_style(reason.state());
        let detail = detail_suffix(None, detail.as_deref());
        write!(out, "{sequence}: {style}{reason}{style:#}{detail}")?;
        match (steps_us, rtt_us) {
            (Some(steps), _) => write!(out, ", {steps}")?,
            (None, Some(rtt)) => write!(out, " in {}", round_trip((*rtt).into()))?,
            (None, None) => {}
        }
        let vteps: Vec<_> = vteps.iter().map(IpAddr::to_string).collect();
        match (mac, vteps.join(",").as_str()) {
            (Some(mac), "") => write!(out, ", {mac} on this host")?,
            (Some(mac), vteps) => write!(out, ", {mac} behind {vteps}")?,
            (None, _) => {}
        }
        if let Some(route) = route {
            match &route.interface {
                Some(name) => write!(out, ", {} on {}", route.prefix, printable(name.clone()))?,
                None => write!(out, ", {} behind {}", route.prefix, vteps.join(","))?,
            }
        }
        (certificate.iter()).try_for_each(|it| write!(out, "; certificate {it}"))?;
        (rejected.iter()).try_for_each(|cause| write!(out, "; {cause}"))?;
        writeln!(out)
    }
}
