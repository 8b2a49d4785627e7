//! Who owns a lab, and how it goes away: on drop, on a signal, or after its owner has died.
//!
//! A lab is a directory and the namespaces named after it. Its owner holds a lock on a file in
//! that directory, which the kernel releases however the owner ends.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, geteuid, getpid, kill_process};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::netns::{NETNS_DIR, Netns};
use crate::shutdown::{SHUTDOWN, delay_shutdown};
use crate::wait::{WAIT_TIMEOUT, wait_until};
use crate::{lock, process};

pub(crate) const LABS_DIR: &str = "/run/evpulse-lab";
const OWNER_FILE: &str = "owner";
const SHOWN_LOG_LINES: usize = 40;

/// The labs of this process; `None` until the signal handler is installed.
static OWNED: Mutex<Option<HashSet<String>>> = Mutex::new(None);

/// This process's ownership of a lab.
pub(crate) struct Claim {
    name: String,
    _owner: File,
}

impl Claim {
    pub fn new(name: Option<&str>) -> Result<Self> {
        let name = name.map_or_else(|| format!("{:08x}", fastrand::u32(..)), str::to_owned);
        check_name(&name)?;
        sweep()?;
        install_signal_handler()?;

        let _no_shutdown = delay_shutdown();
        let dir = dir(&name);
        fs::create_dir_all(LABS_DIR)?;
        match fs::create_dir(&dir) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                bail!("the lab {name:?} is already up; `evpulse-lab down` removes it")
            }
            result => result?,
        }
        lock(&OWNED).get_or_insert_default().insert(name.clone());
        // Routing daemons drop root, and must reach their folders under any umask.
        for dir in [Path::new(LABS_DIR), &dir] {
            fs::set_permissions(dir, fs::Permissions::from_mode(0o755))?;
        }
        // The file gets its name once locked, or a sweep could take this lab for an abandoned one.
        let draft = dir.join("claim");
        fs::write(&draft, std::process::id().to_string())?;
        let owner = File::open(&draft)?;
        owner.lock()?;
        fs::rename(draft, dir.join(OWNER_FILE))?;
        Ok(Self {
            name,
            _owner: owner,
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn dir(&self) -> PathBuf {
        dir(&self.name)
    }

    pub fn add_netns(&self, role: &str) -> Result<Netns> {
        let _no_shutdown = delay_shutdown();
        Netns::create(&self.name, role, self.dir())
    }

    /// Prints the end of each log and keeps them all, in a folder named after the test. The test
    /// harness shows what a test printed only if it fails, be it by a panic or by an error.
    pub fn show_logs(&self) -> Result<()> {
        let _no_shutdown = delay_shutdown();
        let test = std::thread::current()
            .name()
            .unwrap_or("unnamed")
            .replace('/', "-");
        let kept = Path::new(LABS_DIR).join("logs").join(test);
        let _ = fs::remove_dir_all(&kept);
        fs::create_dir_all(&kept)?;
        for file in file_names(&self.dir())
            .iter()
            .filter(|file| file.ends_with(".log"))
        {
            let text = process::read_log(&self.dir().join(file));
            let lines: Vec<_> = text.lines().collect();
            let tail = &lines[lines.len().saturating_sub(SHOWN_LOG_LINES)..];
            if !tail.is_empty() {
                eprintln!("--- {file}\n{}", tail.join("\n"));
            }
            fs::write(kept.join(file), &text)?;
        }
        eprintln!("--- the whole logs are in {}", kept.display());
        Ok(())
    }

    /// Ends the lab's processes and deletes its namespaces and files. Only the first call acts.
    pub fn release(&self) -> Result<()> {
        let _no_shutdown = delay_shutdown();
        let owned = lock(&OWNED).get_or_insert_default().remove(&self.name);
        if owned { remove(&self.name) } else { Ok(()) }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Err(error) = self.release() {
            eprintln!("cannot remove the lab {}: {error:#}", self.name);
        }
    }
}

/// A lab that another process owns.
pub struct Running {
    name: String,
    owner: Pid,
}

impl Running {
    /// The lab of this name, if it is up.
    pub fn find(name: &str) -> Result<Option<Self>> {
        check_name(name)?;
        sweep()?;
        let owner = fs::read_to_string(dir(name).join(OWNER_FILE)).ok();
        let owner = owner.and_then(|pid| Pid::from_raw(pid.parse().ok()?));
        Ok(owner.map(|owner| Self {
            name: name.to_owned(),
            owner,
        }))
    }

    /// The namespace of a host, backend or client, or of the spine.
    pub fn netns(&self, role: &str) -> Result<Netns> {
        let roles = roles(&self.name);
        ensure!(
            roles.iter().any(|known| known == role),
            "the lab has no {role:?}; it has {}",
            roles.join(", ")
        );
        Ok(Netns::existing(&self.name, role, dir(&self.name)))
    }

    /// Asks the owner to take the lab down, and waits until it has.
    pub fn stop(self) -> Result<()> {
        kill_process(self.owner, Signal::TERM).context("cannot signal the lab's owner")?;
        wait_until("the lab's owner to remove it", WAIT_TIMEOUT, || {
            sweep()?;
            Ok(!dir(&self.name).exists())
        })
    }
}

/// Removes every lab whose owner has died.
pub fn sweep() -> Result<()> {
    ensure!(
        geteuid().is_root(),
        "the lab makes network namespaces, which needs root; use `make test`, `make demo` or sudo"
    );
    for name in file_names(Path::new(LABS_DIR)) {
        let path = dir(&name).join(OWNER_FILE);
        // An unlinked file was a finished lab's, whose name may be in use again.
        if let Ok(owner) = File::open(path)
            && owner.try_lock().is_ok()
            && owner.metadata()?.nlink() > 0
        {
            remove(&name)?;
        }
    }
    Ok(())
}

fn check_name(name: &str) -> Result<()> {
    ensure!(
        (1..=16).contains(&name.len())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric())
            && name != "logs",
        "{name:?} cannot name a lab; use up to 16 letters and digits, other than \"logs\""
    );
    Ok(())
}

fn install_signal_handler() -> Result<()> {
    let mut owned = lock(&OWNED);
    if owned.is_some() {
        return Ok(());
    }
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP])?;
    std::thread::spawn(move || {
        let Some(signal) = signals.forever().next() else {
            return;
        };
        let _until_exit = SHUTDOWN.write();
        for name in lock(&OWNED).iter().flatten() {
            // What cannot be removed now is left to the next sweep.
            let _ = remove(name);
        }
        let _ = signal_hook::low_level::emulate_default_handler(signal);
    });
    *owned = Some(HashSet::new());
    Ok(())
}

fn dir(name: &str) -> PathBuf {
    Path::new(LABS_DIR).join(name)
}

fn file_names(dir: &Path) -> Vec<String> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries
        .filter_map(|entry| entry.file_name().into_string().ok())
        .collect();
    names.sort();
    names
}

fn roles(name: &str) -> Vec<String> {
    let prefix = Netns::full_name(name, "");
    let all = file_names(Path::new(NETNS_DIR));
    all.iter()
        .filter_map(|netns| Some(netns.strip_prefix(&prefix)?.to_owned()))
        .collect()
}

fn remove(name: &str) -> Result<()> {
    let namespaces: Vec<_> = roles(name)
        .iter()
        .map(|role| Netns::full_name(name, role))
        .collect();
    let identity = |path: PathBuf| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    let ours: HashSet<_> = namespaces
        .iter()
        .filter_map(|netns| identity(Path::new(NETNS_DIR).join(netns)))
        .collect();

    wait_until("the lab's processes to end", WAIT_TIMEOUT, || {
        let inside = file_names(Path::new("/proc"))
            .into_iter()
            .filter_map(|entry| Pid::from_raw(entry.parse().ok()?))
            .filter(|&pid| pid != getpid())
            .filter(|pid| {
                identity(format!("/proc/{}/ns/net", pid.as_raw_nonzero()).into())
                    .is_some_and(|netns| ours.contains(&netns))
            });
        Ok(inside
            .filter(|&pid| kill_process(pid, Signal::KILL).is_ok())
            .count()
            == 0)
    })?;

    let script: String = namespaces
        .iter()
        .map(|netns| format!("netns delete {netns}\n"))
        .collect();
    process::run(Command::new("ip").args(["-force", "-batch", "-"]), &script)?;
    Ok(fs::remove_dir_all(dir(name))?)
}
