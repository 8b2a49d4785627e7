//! The `evpulse` binary.

fn main() -> std::process::ExitCode {
    evpulse::cli::main()
}
