//! Runs evpulse as the shipped systemd unit does: unprivileged, and at an ordinary priority.

use std::fs;
use std::os::unix::fs::chown;

use anyhow::{Context, Result, ensure};
use rustix::fs::Mode;

use crate::{Bpffs, Daemon, Netns};

const UNIT_FILE: &str = include_str!("../../../packaging/systemd/evpulse.service");
/// `nobody`, who stands in for the service's user.
const USER: u32 = 65534;
/// systemd's default.
const LOCKED_MEMORY_BYTES: u32 = 8 << 20;

fn setting(name: &str) -> Option<&'static str> {
    let value = |line: &'static str| line.strip_prefix(name)?.strip_prefix('=');
    UNIT_FILE.lines().find_map(value)
}

fn required_setting(name: &str) -> Result<&'static str> {
    setting(name).with_context(|| format!("the unit has no {name}"))
}

/// A setting that lists capabilities, as setpriv spells them.
fn capabilities(name: &str) -> Result<String> {
    let names = required_setting(name)?.to_lowercase().replace("cap_", "+");
    Ok(format!("-all,{}", names.replace(' ', ",")))
}

/// It keeps the mounts that the daemon runs among, and so the pins of its filter.
pub struct Unit {
    _bpffs: Bpffs,
}

impl Unit {
    /// Prepares what udev, tmpfiles and systemd would, and has `daemon` start by it from now on.
    pub fn install(netns: &Netns, daemon: &mut Daemon) -> Result<Self> {
        for name in ["Nice", "CPUSchedulingPolicy"] {
            ensure!(
                setting(name).is_none(),
                "the unit sets {name}, which the soak must then apply too"
            );
        }
        // The user must be able to read each config that the soak writes.
        rustix::process::umask(Mode::from_raw_mode(0o022));
        daemon.write_config("")?;
        let program_dir = netns.path("program");
        for dir in [&daemon.run_dir(), &daemon.state_dir(), &program_dir] {
            fs::create_dir(dir)?;
            chown(dir, Some(USER), Some(USER))?;
        }
        let (program_dir, umask) = (program_dir.display(), required_setting("UMask")?);
        let ambient = capabilities("AmbientCapabilities")?;
        let bounding = capabilities("CapabilityBoundingSet")?;
        // These mounts are private. The program is copied, as the user may not reach the build.
        let script = format!(
            r#"if [ ! -e {program_dir}/evpulse ]; then
                mount -t tmpfs -o mode=755 tmpfs /dev/net
                mknod -m 666 /dev/net/tun c 10 200
                install -d -o {USER} /sys/fs/bpf/evpulse
                mount -t tmpfs -o mode=755 tmpfs {program_dir}
                install "$0" {program_dir}/evpulse
            fi
            umask {umask}
            renice 0 --pid $$ >/dev/null
            exec chrt --other 0 prlimit --memlock={LOCKED_MEMORY_BYTES} --rtprio=0 --nice=0 \
                setpriv --reuid {USER} --regid {USER} --clear-groups --no-new-privs \
                --bounding-set {bounding} --inh-caps {ambient} --ambient-caps {ambient} \
                {program_dir}/evpulse "$@""#
        );
        let bpffs = Bpffs::mount(netns)?;
        let shell = vec!["sh".into(), "-ec".into(), script];
        daemon.set_launcher([bpffs.launcher(), shell].concat());
        Ok(Self { _bpffs: bpffs })
    }

    pub fn start(&self, daemon: &mut Daemon) -> Result<()> {
        let retains = required_setting("ExecStart")?.contains(" --retain");
        daemon.start(if retains { &["--retain"] } else { &[] })?;
        let status = fs::read_to_string(format!("/proc/{}/status", daemon.pid()?))?;
        let unprivileged = status.contains(&format!("Uid:\t{USER}\t{USER}"));
        ensure!(
            unprivileged,
            "evpulse does not run as user {USER}:\n{status}"
        );
        Ok(())
    }
}
