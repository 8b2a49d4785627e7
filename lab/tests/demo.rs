//! The demo runs to its end. It checks each thing that it shows.

use std::process::Command;

use anyhow::Result;

#[test]
fn the_demo_shows_requests_leaving_a_failed_backend_and_returning() -> Result<()> {
    let output = Command::new(env!("CARGO_BIN_EXE_evpulse-lab"))
        .arg("demo")
        .output()?;
    let shown = String::from_utf8(output.stdout)?;
    assert!(
        output.status.success(),
        "{shown}{}",
        String::from_utf8_lossy(&output.stderr)
    );
    for expected in [
        "Type-2  02:65:76:00:00:01",
        "b12 is down",
        "b12   0",
        "b12 is up",
        "the VIP refuses",
        "HTTP 503",
        "b13   0",
    ] {
        assert!(shown.contains(expected), "{expected:?} is not in:\n{shown}");
    }
    Ok(())
}

#[test]
fn the_demo_fails_when_evpulse_does() -> Result<()> {
    let mut demo = Command::new(env!("CARGO_BIN_EXE_evpulse-lab"));
    let output = demo.arg("demo").env("EVPULSE_BIN", "/bin/false").output()?;
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8(output.stderr)?.contains("evpulse ended at once"));
    Ok(())
}

#[test]
fn up_leaves_evpulse_running_where_exec_finds_it() -> Result<()> {
    let name = format!("t{:08x}", fastrand::u32(..));
    let lab = |args: &[&str]| {
        Command::new(env!("CARGO_BIN_EXE_evpulse-lab"))
            .env("EVPULSE_LAB", &name)
            .args(args)
            .output()
    };
    let up = lab(&["up"]);
    let status = lab(&["exec", "hv1", "--", "evpulse", "status"]);
    let down = lab(&["down"]);
    for output in [&up, &status, &down] {
        assert!(
            output.as_ref().is_ok_and(|output| output.status.success()),
            "{output:?}"
        );
    }
    assert!(String::from_utf8(status?.stdout)?.contains("198.18.0.14:80"));
    Ok(())
}
