//! evpulse as the health checker of a real OVN. `make matrix ARGS=ovn` runs these.

mod checks;
mod connections;
mod delay;
mod interconnect;
mod live_vip;
mod mistakes;
mod new_rows;
mod rows;
mod traffic;
mod writers;

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use evpulse_lab::ovn::{Central, Interconnect, Suite};
use evpulse_lab::{Daemon, Lab, VNI, WAIT_TIMEOUT, tenant_config, wait_for, wait_until};

const GUIDE: &str = include_str!("../../../docs/ovn.md");
const ONLINE: &str = "online";
const OFFLINE: &str = "offline";

/// The code blocks of the guide that are in `language`.
fn guide_blocks(language: &str) -> Vec<&'static str> {
    let fenced = GUIDE.split("```").skip(1).step_by(2);
    (fenced.filter_map(|block| block.strip_prefix(language))).collect()
}

/// Keys that are appended to it join the table.
fn section(southbound: &str) -> String {
    format!("\n[[ovn]]\nsouthbound = '{southbound}'\nzone = 'evpn'\ntenant = 'blue'\n")
}

fn config(southbound: &str) -> String {
    tenant_config("blue", VNI) + &section(southbound)
}

/// The `ovn-nbctl` commands that give the health check of `vip` an option, which has no `'` in it.
fn set_option(vip: &str, key: &str, value: &str) -> String {
    format!(
        r#" -- set Load_Balancer_Health_Check \
               $(ovn-nbctl --bare --columns=_uuid find Load_Balancer_Health_Check vip='"{vip}"') \
               'options:{key}={value:?}'"#
    )
}

/// The `ovn-nbctl` argument that leaves the check of `backend` to `zone`.
fn mapping(backend: SocketAddr, zone: &str) -> String {
    match backend {
        SocketAddr::V4(it) => format!("ip_port_mappings:{}=fabric:198.18.0.250:{zone}", it.ip()),
        SocketAddr::V6(it) => format!(
            r#"'ip_port_mappings:"[{}]"="fabric:[2001:db8:100::250]:{zone}"'"#,
            it.ip()
        ),
    }
}

/// The `ovn-nbctl` commands that add a load balancer, checked each second from the zone `evpn`.
fn balancer(name: &str, protocol: &str, vip: &str, backends: &[SocketAddr]) -> String {
    let list = Vec::from_iter(backends.iter().map(SocketAddr::to_string)).join(",");
    let mappings = Vec::from_iter(backends.iter().map(|it| mapping(*it, "evpn"))).join(" ");
    format!(
        r#" -- --id=@{name} create Load_Balancer_Health_Check vip='"{vip}"' \
               options:interval=1 options:failure_count=3 \
            -- --id=@{name}_lb create Load_Balancer name={name} protocol={protocol} \
               'vips:"{vip}"="{list}"' health_check=@{name} {mappings} \
            -- add Logical_Router gateway load_balancer @{name}_lb"#
    )
}

/// Runs `ovn-nbctl`, and waits for northd.
fn nbctl(ovn: &Central, commands: &str) -> Result<()> {
    let router =
        "ovn-nbctl --may-exist lr-add gateway -- set Logical_Router gateway options:chassis=hv1";
    (ovn.run(&format!("{router}; ovn-nbctl --wait=sb {commands}"))).map(drop)
}

/// Starts OVN on host 1, in an interconnect if it is to be an `availability_zone`. It also gives the
/// keys that a section then needs.
fn start_ovn(
    lab: &Lab,
    suite: Suite,
    availability_zone: Option<&str>,
) -> Result<(Central, Option<Interconnect>, String)> {
    let ovn = Central::of_suite(lab.host(1).netns(), 1, suite)?;
    let Some(name) = availability_zone else {
        return Ok((ovn, None, String::new()));
    };
    let mut interconnect = Interconnect::of_suite(lab.spine(), suite)?;
    interconnect.join(&ovn, name)?;
    let keys = format!("ic_southbound = '{}'\n", interconnect.unix());
    Ok((ovn, Some(interconnect), keys))
}

/// Waits until the interconnect's row for `address` has this status.
fn wait_interconnect_status(
    interconnect: &Interconnect,
    address: SocketAddr,
    status: &str,
) -> Result<()> {
    wait_for(
        &format!("{address} to be {status:?} in the interconnect"),
        WAIT_TIMEOUT,
        || {
            let find = format!(
                "--bare --columns=status find Service_Monitor ip={}",
                address.ip()
            );
            let found = interconnect.sbctl(&find)?;
            ensure!(found.trim() == status, "it is {found:?}");
            Ok(())
        },
    )
}

/// The backend `198.18.0.HOST:80`, which need not exist.
fn endpoint(host: u8) -> SocketAddr {
    ([198, 18, 0, host], 80).into()
}

fn output_error(daemon: &Daemon) -> Result<Option<String>> {
    let status = daemon.status_json()?;
    let mut outputs = status["outputs"].as_array().into_iter().flatten();
    let output = outputs.find(|output| output["name"] == "ovn");
    let error = &output.context("status has no such output")?["error"];
    Ok(error.as_str().map(str::to_owned))
}

fn wait_error(daemon: &Daemon, cause: &str) -> Result<()> {
    wait_for(
        &format!("the output to report {cause:?}"),
        WAIT_TIMEOUT,
        || {
            let error = output_error(daemon)?;
            ensure!(
                error.as_ref().is_some_and(|it| it.contains(cause)),
                "it reports {error:?}"
            );
            Ok(())
        },
    )
}

fn wait_no_error(daemon: &Daemon) -> Result<()> {
    wait_for("the output to work", WAIT_TIMEOUT, || {
        let error = output_error(daemon)?;
        ensure!(error.is_none(), "it reports {error:?}");
        Ok(())
    })
}

/// The status's warnings of the zone's rows and load balancers.
fn warnings(daemon: &Daemon) -> Result<Vec<String>> {
    let all: Vec<String> = serde_json::from_value(daemon.status_json()?["warnings"].take())?;
    Ok(all
        .into_iter()
        .filter(|it| it.contains("zone \""))
        .collect())
}

/// Waits until there is one of those warnings for each of `texts`, and no other.
fn wait_warnings(daemon: &Daemon, texts: &[&str]) -> Result<()> {
    wait_for(&format!("warnings of {texts:?}"), WAIT_TIMEOUT, || {
        let warnings = warnings(daemon)?;
        let is_given = |text: &&str| warnings.iter().any(|it| it.contains(text));
        ensure!(
            warnings.len() == texts.len() && texts.iter().all(is_given),
            "there are {warnings:#?}"
        );
        Ok(())
    })
}

fn wait_more_checks(daemon: &Daemon, address: SocketAddr) -> Result<()> {
    let checks = daemon.wait_backend(address, "up", "ok")?.checks;
    wait_until("two more checks", WAIT_TIMEOUT, || {
        Ok(daemon.backend(address)?.checks >= checks + 2)
    })
}

/// The transactions of a database of one server.
fn journal(ovn: &Central) -> Result<Vec<serde_json::Value>> {
    let journal = std::fs::read_to_string(ovn.path("sb0.db"))?;
    // The last line may be half written.
    let lines = journal.split_inclusive('\n');
    let records = lines.filter(|line| line.starts_with('{') && line.ends_with('\n'));
    records.map(|it| Ok(serde_json::from_str(it)?)).collect()
}

/// Every status that has been written for `address`, from the journal.
fn history(ovn: &Central, address: SocketAddr) -> Result<Vec<String>> {
    let (mut uuids, mut statuses) = (Vec::new(), Vec::new());
    for record in journal(ovn)? {
        for (uuid, row) in record["Service_Monitor"].as_object().into_iter().flatten() {
            if row["ip"] == address.ip().to_string() && row["port"] == address.port() {
                uuids.push(uuid.clone());
            }
            let status = row["status"].as_str().filter(|_| uuids.contains(uuid));
            statuses.extend(status.map(str::to_owned));
        }
    }
    Ok(statuses)
}

/// How many of evpulse's transactions have changed that database.
fn transactions(ovn: &Central) -> Result<usize> {
    let journal = std::fs::read_to_string(ovn.path("sb0.db"))?;
    Ok(journal.matches(r#""_comment":"evpulse""#).count())
}
