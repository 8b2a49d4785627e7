//! Compiles the XDP filter with clang, for the library to embed.

use std::env;
use std::path::Path;
use std::process::{Command, ExitCode};

fn main() -> ExitCode {
    println!("cargo::rerun-if-changed=bpf");
    println!("cargo::rerun-if-env-changed=CLANG");
    let clang = env::var("CLANG").unwrap_or_else(|_| "clang".to_owned());
    let from_cargo = |name| env::var(name).expect("cargo sets this for build scripts");
    let target = match from_cargo("CARGO_CFG_TARGET_ENDIAN").as_str() {
        "big" => "bpfeb",
        _ => "bpfel",
    };
    let status = Command::new(&clang)
        .args(["-O2", "-Wall", "-Wextra", "-Werror", "-target", target])
        // The maps are described in BTF, which comes with the debug information.
        .args(["-g", "-fdebug-compilation-dir=."])
        // Debian keeps <asm/types.h> where clang does not look when the target is BPF.
        .arg("-idirafter")
        .arg(format!("/usr/include/{}-linux-gnu", env::consts::ARCH))
        .args(["-c", "bpf/filter.c", "-o"])
        .arg(Path::new(&from_cargo("OUT_DIR")).join("filter.o"))
        .status();
    match status {
        Ok(status) if status.success() => return ExitCode::SUCCESS,
        Ok(_) => eprintln!("{clang} failed on the XDP filter, which needs libbpf-dev's headers"),
        Err(error) => eprintln!("cannot run {clang}: {error}; install clang, or set CLANG"),
    }
    ExitCode::FAILURE
}
