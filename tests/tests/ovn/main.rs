//! evpulse as the health checker of a real OVN. `make matrix ARGS=ovn` runs these.

mod checks;
mod connections;
mod delay;
mod interconnect;
mod mistakes;
mod new_rows;
mod rows;
mod traffic;
mod writers;

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use evpulse_lab::ovn::Central;
use evpulse_lab::{Daemon, VNI, WAIT_TIMEOUT, tenant_config, wait_for, wait_until};

const ONLINE: &str = "online";
const OFFLINE: &str = "offline";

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

/// Every status that has been written for `address`, from the journal of a database of one server.
fn history(ovn: &Central, address: SocketAddr) -> Result<Vec<String>> {
    let journal = std::fs::read_to_string(ovn.path("sb0.db"))?;
    let (mut uuids, mut statuses) = (Vec::new(), Vec::new());
    for record in journal.lines().filter(|line| line.starts_with('{')) {
        let record: serde_json::Value = serde_json::from_str(record)?;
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
