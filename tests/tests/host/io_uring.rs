//! Port mode with io_uring, and on a host that forbids it.

use anyhow::{Result, ensure};
use evpulse_lab::{Daemon, Lab};
use evpulse_tests::{DaemonExt, QUICK, addresses, config_with};

/// Runs its arguments under a seccomp filter that gives EPERM for `io_uring_setup`.
const FORBID_IO_URING: &str = "
import ctypes, os, struct, sys
rules = [(0x20, 0, 0, 0), (0x15, 0, 1, 425), (0x06, 0, 0, 0x50001), (0x06, 0, 0, 0x7fff0000)]
code = ctypes.create_string_buffer(b''.join(struct.pack('HBBI', *rule) for rule in rules))
program = struct.pack('HP', len(rules), ctypes.addressof(code))
assert ctypes.CDLL(None).prctl(22, 2, program) == 0
os.execv(sys.argv[1], sys.argv[1:])
";

#[test]
fn port_mode_works_without_io_uring_and_the_log_says_so_only_then() -> Result<()> {
    let lab = Lab::simulated()?;
    let backends = [lab.add_backend(1, 11)?, lab.add_backend(2, 12)?];
    let web = addresses(&backends.each_ref(), 80);
    for launcher in [&[][..], &["python3", "-c", FORBID_IO_URING]] {
        let mut daemon = Daemon::new(lab.host(1).netns(), &config_with("", &web, QUICK))?;
        daemon.set_launcher(launcher.iter().map(|&word| word.into()).collect());
        daemon.start(&[])?;
        daemon.wait_status("many checks", |status| {
            Ok(status.backends().all(|it| it.checks > 10))
        })?;
        daemon.ensure_always_up(&web)?;
        let says_so = daemon.log().contains("io_uring cannot be used");
        ensure!(says_so != launcher.is_empty(), "{}", daemon.log());
        daemon.stop()?;
    }
    Ok(())
}
