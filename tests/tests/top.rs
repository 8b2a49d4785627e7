//! `evpulse top` in a real terminal.

use std::process::Command;

use anyhow::{Result, ensure};
use evpulse_lab::{Family, Lab, WAIT_TIMEOUT, config, evpulse_binary, wait_for};

#[test]
fn top_follows_a_backend_across_a_restart_and_gives_the_terminal_back() -> Result<()> {
    let lab = Lab::simulated()?;
    let backend = lab.add_backend(2, 12)?;
    let address = backend.address(Family::V4, 80);
    let mut daemon = lab.host(1).start_daemon(&config("web", &[address]))?;
    let piped = daemon.command(&["top"]).output()?;
    ensure!(String::from_utf8_lossy(&piped.stderr).contains("needs a terminal"));

    // In a namespace of the lab, so that it goes with the lab.
    let socket = lab.dir().join("tmux");
    let tmux = |mut command: Command, args: &[&str]| {
        command.args(["-f", "/dev/null", "-S"]).arg(&socket);
        let output = command.args(args).output()?;
        ensure!(output.status.success(), "{output:?}");
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    };
    let ask = |args: &[&str]| tmux(Command::new("tmux"), args);
    let shows = |text: &str| {
        wait_for(
            &format!("the screen to show {text:?}"),
            WAIT_TIMEOUT,
            || {
                let screen = ask(&["capture-pane", "-p"])?;
                ensure!(screen.contains(text), "it shows:\n{screen}");
                Ok(screen)
            },
        )
    };
    // It is ended once by a key and once by a signal.
    let pid = lab.dir().join("top.pid");
    let script = format!(
        r#"before=$(stty -g)
        for round in 1 2; do
            sh -c 'echo $$ >{}; exec {} top --run-dir {}'
            test $? = 0 -a "$(stty -g)" = "$before" && echo "restored $round"
            read -r _
        done"#,
        pid.display(),
        evpulse_binary()?.display(),
        daemon.run_dir().display()
    );
    let session = [
        "new-session",
        "-d",
        "-x",
        "120",
        "-y",
        "30",
        "sh",
        "-c",
        &script,
    ];
    tmux(lab.host(1).netns().command("tmux"), &session)?;

    shows("1 up")?;
    daemon.kill()?;
    shows("not current")?;
    daemon.start(&[])?;
    daemon.wait_all_up()?;
    // What happens before the stream is back is no event to it.
    wait_for("events to arrive again", WAIT_TIMEOUT, || {
        daemon.cli(&["drain", &address.to_string()])?;
        daemon.cli(&["undrain", &address.to_string()])?;
        ensure!(ask(&["capture-pane", "-p"])?.contains(", drained"));
        Ok(())
    })?;
    backend.stop(address)?;
    shows("is down/refused, not selected (was up/ok)")?;
    shows("1 down")?;

    ask(&["send-keys", "q"])?;
    ensure!(!shows("restored 1")?.contains("Backends"));
    ask(&["send-keys", "Enter"])?;
    shows("1 down")?;
    lab.spine().run(&format!("kill $(cat {})", pid.display()))?;
    shows("restored 2").map(drop)
}
