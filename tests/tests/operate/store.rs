//! The state file, through crashes, full disks and damage.

use std::fs;
use std::io::BufRead;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU16, Ordering};

use anyhow::{Result, ensure};
use evpulse_lab::{Daemon, Lab, Signal, WAIT_TIMEOUT, wait_until};
use serde_json::Value;

use crate::api::{call, get, open, refused};
use crate::expect;
use crate::objects::{file_with_web, pool, pool_names};

/// Puts the state directory on a disk of 64 KiB, and gives its path as the test sees it. The disk is
/// in the daemon's own mount namespace, so that it goes with the process.
fn mount_small_disk(daemon: &Daemon) -> Result<PathBuf> {
    let (pid, dir) = (daemon.pid()?.to_string(), daemon.state_dir());
    fs::create_dir(&dir)?;
    let mut mount = Command::new("nsenter");
    mount.args([
        "-m", "-t", &pid, "mount", "-t", "tmpfs", "-o", "size=64k", "state",
    ]);
    ensure!(mount.arg(&dir).status()?.success(), "cannot mount a tmpfs");
    Ok(format!("/proc/{pid}/root{}", dir.display()).into())
}

fn put_numbered(daemon: &Daemon, number: u16, backends: u16) -> Result<u16> {
    let name = format!("p{number}");
    Ok(open(
        daemon,
        &format!("PUT /v1/pools/{name}"),
        &pool(&name, 1..=backends),
    )?
    .code)
}

#[test]
fn kills_during_writes_lose_none_that_was_acknowledged() -> Result<()> {
    let lab = Lab::simulated()?;
    let daemon = &mut lab.host(1).start_daemon(&file_with_web())?;
    let (mut acknowledged, next) = (Vec::new(), AtomicU16::new(0));
    // Pools of this size make the file outgrow its snapshot, and so be compacted, along the way.
    let writer = |daemon: &Daemon| {
        let numbers = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        Vec::from_iter(
            numbers.take_while(|&it| put_numbered(daemon, it, 250).is_ok_and(|code| code == 200)),
        )
    };
    for round in 0..15 {
        let enough = next.load(Ordering::Relaxed) + 5 + round;
        std::thread::scope(|scope| {
            let writers = [(); 3].map(|()| scope.spawn(|| writer(daemon)));
            let written = wait_until("writes", WAIT_TIMEOUT, || {
                Ok(next.load(Ordering::Relaxed) > enough)
            });
            daemon.signal(Signal::KILL)?;
            acknowledged.extend(writers.into_iter().flat_map(|it| it.join().unwrap()));
            written
        })?;
        daemon.wait_exit()?;
        daemon.start(&[])?;
        let stored = get(daemon, "/v1/pools")?.to_string();
        for number in &acknowledged {
            assert!(
                stored.contains(&format!("\"p{number}\"")),
                "round {round} lost p{number}"
            );
        }
    }
    println!("{} writes were acknowledged", acknowledged.len());
    Ok(())
}

#[test]
fn a_write_adds_one_line_and_a_stop_leaves_one_snapshot() -> Result<()> {
    let lab = Lab::simulated()?;
    let daemon = &mut lab.host(1).start_daemon(&file_with_web())?;
    let path = daemon.state_dir().join("objects.json");
    call(daemon, "PUT /v1/pools/large", &pool("large", 1..1000), 200)?;
    let before = fs::read_to_string(&path)?;
    call(daemon, "PUT /v1/pools/db", &pool("db", [1]), 200)?;
    call(
        daemon,
        "POST /v1/drain?backend=198.18.0.11:1&pool=db",
        "",
        200,
    )?;
    call(daemon, "DELETE /v1/pools/large", "", 200)?;
    let after = fs::read_to_string(&path)?;
    assert_eq!(
        after.strip_prefix(&before).map(|it| it.lines().count()),
        Some(3)
    );

    daemon.kill()?;
    daemon.start(&[])?;
    assert_eq!(pool_names(daemon)?, ["web", "db"]);
    daemon.stop()?;
    let snapshot: Value = serde_json::from_slice(&fs::read(&path)?)?;
    assert_eq!(snapshot["objects"].as_array().map(Vec::len), Some(1));
    assert_eq!(snapshot["drained"]["db"][0], "198.18.0.11:1");

    let whole = fs::read_to_string(&path)?;
    fs::write(&path, whole + r#"{"half":"#)?;
    daemon.start(&[])?;
    daemon.stop()?;
    assert_eq!(
        serde_json::from_slice::<Value>(&fs::read(&path)?)?,
        snapshot
    );
    Ok(())
}

#[test]
fn a_compaction_that_fails_is_not_tried_after_every_write() -> Result<()> {
    let lab = Lab::simulated()?;
    let daemon = &mut lab.host(1).start_daemon(&file_with_web())?;
    let path = daemon.state_dir().join("objects.json");
    assert_eq!(put_numbered(daemon, 0, 1000)?, 200);
    fs::create_dir(path.with_extension("new"))?;
    for backends in 1001.. {
        assert_eq!(put_numbered(daemon, 0, backends)?, 200);
        if fs::metadata(&path)?.len() > 3 << 19 {
            break;
        }
    }
    daemon.kill()?;
    assert_eq!(daemon.log().matches("was not compacted").count(), 1);
    Ok(())
}

#[test]
fn a_line_that_a_full_disk_cuts_short_is_refused_and_taken_back() -> Result<()> {
    let lab = Lab::simulated()?;
    let daemon = &mut lab.host(1).start_daemon(&file_with_web())?;
    let file = mount_small_disk(daemon)?.join("objects.json");
    let (mut count, mut stored) = (0, Vec::new());
    while put_numbered(daemon, count, 250)? == 200 {
        (count, stored) = (count + 1, fs::read(&file)?);
        assert!(count < 100, "the disk never fills");
    }
    assert!(stored.lines().count() > 1);
    refused(
        daemon,
        "PUT /v1/pools/db",
        &pool("db", 1..=250),
        507,
        "No space left",
    )?;
    assert_eq!(fs::read(&file)?, stored);
    assert_eq!(pool_names(daemon)?.len(), 1 + usize::from(count));

    // The next daemon has another mount namespace, and so the directory below.
    daemon.kill()?;
    fs::write(daemon.state_dir().join("objects.json"), stored)?;
    daemon.start(&[])?;
    assert_eq!(pool_names(daemon)?.len(), 1 + usize::from(count));
    Ok(())
}

#[test]
fn a_full_disk_refuses_the_write_and_loses_nothing() -> Result<()> {
    let lab = Lab::simulated()?;
    let daemon = &lab.host(1).start_daemon(&file_with_web())?;
    let disk = mount_small_disk(daemon)?;
    let inside = |file| disk.join(file);

    call(daemon, "PUT /v1/pools/db", &pool("db", [1]), 200)?;
    let stored = fs::read(inside("objects.json"))?;
    let large = pool("db", 1..5000);
    refused(daemon, "PUT /v1/pools/db", &large, 507, "No space left")?;
    assert_eq!(fs::read_dir(inside(""))?.count(), 1);
    assert!(fs::write(inside("filler"), [0; 1 << 16]).is_err());
    let drain = ["drain", "198.18.0.11:1"];
    expect(daemon, &drain, 1, &["nothing was changed", "No space left"])?;
    assert_eq!(fs::read(inside("objects.json"))?, stored);
    let status = daemon.status()?;
    assert!(matches!(&status.pool("db")?.backends[..], [only] if only.selected));

    fs::remove_file(inside("filler"))?;
    expect(daemon, &drain, 0, &["drained"]).map(drop)
}

#[test]
fn a_damaged_state_file_is_named_and_never_overwritten() -> Result<()> {
    let lab = Lab::simulated()?;
    let daemon = &mut lab.host(1).start_daemon(&file_with_web())?;
    call(daemon, "PUT /v1/pools/db", &pool("db", [1]), 200)?;
    let path = daemon.state_dir().join("objects.json");
    let good = fs::read_to_string(&path)?;
    fs::write(&path, "damage")?;
    refused(daemon, "DELETE /v1/pools/db", "", 507, "not overwritten")?;
    assert_eq!(fs::read_to_string(&path)?, "damage");
    daemon.stop()?;

    let config = daemon.config_path();
    let run = ["run", "--config", config.to_str().unwrap()];
    for (damaged, cause) in [
        (good[..good.len() / 2].to_owned(), "EOF"),
        (String::new(), "EOF"),
        (good.replace("\"version\":1", "\"version\":2"), "version 2"),
        (good.replace("198.18.0.11", "198.18.0.1!"), "not an IP"),
    ] {
        fs::write(&path, &damaged)?;
        let said = [path.to_str().unwrap(), cause];
        expect(daemon, &run, 2, &said)?;
        expect(daemon, &["validate", "--stored", "-c", run[2]], 2, &said)?;
        assert_eq!(fs::read_to_string(&path)?, damaged);
    }
    expect(daemon, &["doctor"], 1, &["a start would fail"])?;
    fs::write(&path, good)?;
    daemon.start(&[])?;
    assert_eq!(pool_names(daemon)?, ["web", "db"]);
    Ok(())
}
