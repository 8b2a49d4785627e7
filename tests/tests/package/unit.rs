//! What the files of the package promise, tried without installing it.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use evpulse_lab::{Lab, Signal, evpulse_binary};

use crate::Site;

const UNIT: &str = include_str!("../../../packaging/systemd/evpulse.service");
const EXAMPLE: &str = include_str!("../../../packaging/evpulse.toml");
/// `nobody`, who stands in for the service's user.
const USER: u32 = 65534;

/// A setting of the unit that lists capabilities, as setpriv spells them.
fn capabilities(setting: &str) -> Result<String> {
    let line = UNIT.lines().find_map(|line| line.strip_prefix(setting));
    let names = line.with_context(|| format!("the unit has no {setting}"))?;
    let names = names.to_lowercase().replace("cap_", "+");
    Ok(format!("-all,{}", names.replace(' ', ",")))
}

#[test]
fn the_units_capabilities_are_enough_for_an_unprivileged_user() -> Result<()> {
    let site = Site::new()?;
    let host = site.lab.host(1).netns();
    let (binary, config) = (evpulse_binary()?, host.path("unit.toml"));
    fs::write(&config, site.config())?;
    let ambient = capabilities("AmbientCapabilities=")?;
    let bounding = capabilities("CapabilityBoundingSet=")?;
    // The mounts are private to this command. They give it what udev, tmpfiles and the unit would.
    let script = format!(
        r#"exec 3<"$1" 4<"$2"
        mount -t tmpfs -o mode=755 tmpfs /dev/net
        mknod -m 666 /dev/net/tun c 10 200
        mount -t bpf -o mode=755 bpf /sys/fs/bpf
        mount -t tmpfs -o mode=755 tmpfs /mnt
        install -d -o {USER} /sys/fs/bpf/evpulse /mnt/run /mnt/state
        cd /mnt
        cat <&3 >evpulse
        cat <&4 >config
        chmod 755 evpulse config
        exec prlimit --memlock=65536 setpriv --reuid {USER} --regid {USER} --clear-groups \
            --no-new-privs --bounding-set {bounding} --inh-caps {ambient} --ambient-caps {ambient} \
            ./evpulse run --config config --run-dir run --state-dir state --retain 3<&- 4<&-"#
    );
    let mut command = host.command("sh");
    command.args(["-ec", &script, "sh"]).args([binary, config]);
    let mut daemon = host.spawn("evpulse-unit", &mut command)?;

    site.fail_and_heal()?;
    let process = Path::new("/proc").join(daemon.pid().to_string());
    let status = fs::read_to_string(process.join("status"))?;
    ensure!(
        status.contains(&format!("Uid:\t{USER}\t{USER}")),
        "{status}"
    );
    ensure!(site.has_filter()?);

    // The pins last only as long as this bpffs does.
    let _mounts = fs::File::open(process.join("ns/mnt"))?;
    ensure!(daemon.end(Signal::TERM)?.success(), "{}", daemon.log());
    ensure!(site.has_filter()?, "the filter was not pinned");
    Ok(())
}

#[test]
fn the_example_config_is_valid_as_shipped_and_with_its_examples() -> Result<()> {
    let lab = Lab::simulated()?;
    let uncommented = EXAMPLE.lines().map(|line| match line.strip_prefix('#') {
        Some(rest) if !rest.starts_with(' ') => rest,
        _ => line,
    });
    let uncommented = uncommented.collect::<Vec<_>>().join("\n");
    for (text, pools) in [(EXAMPLE, 0), (uncommented.as_str(), 1)] {
        let status = lab.host(1).start_daemon(text)?.status()?;
        ensure!(status.pools.len() == pools, "{status:?}");
    }
    Ok(())
}
