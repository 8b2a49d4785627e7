//! The man pages and completions.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

fn evpulse(args: &[&str]) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_evpulse"));
    let output = command.args(args).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn every_command_has_a_man_page_with_examples() {
    let folder = TempDir::new().unwrap();
    evpulse(&["manual", folder.path().to_str().unwrap()]);
    let help = evpulse(&["--help"]);
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands = listed.map_while(|line| line.split_whitespace().next());
    let commands: Vec<_> = commands.filter(|name| *name != "help").collect();
    assert!(commands.contains(&"doctor"), "{help}");
    for command in commands {
        let page = fs::read_to_string(folder.path().join(format!("evpulse-{command}.1"))).unwrap();
        assert!(page.contains(".SH EXAMPLES\n.nf\n"), "{page}");
    }
}

#[test]
fn bash_completes_a_commands_options() {
    let script = evpulse(&["completions", "bash"])
        + "COMP_WORDS=(evpulse doctor --co); COMP_CWORD=2
           _evpulse evpulse --co doctor; echo \"${COMPREPLY[@]}\"";
    let output = Command::new("bash").args(["-c", &script]).output().unwrap();
    assert_eq!(output.stdout, b"--config\n", "{output:?}");
}
