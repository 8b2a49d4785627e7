//! The command line: one module a command, and the exit status.

mod change;
mod cleanup;
mod client;
mod columns;
mod dirs;
mod doctor;
mod drain;
mod events;
mod explain;
mod fleet;
mod frontends;
mod manual;
mod output;
mod probe;
mod run;
mod selector;
mod status;
mod top;
mod validate;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use evpulse_config::ConfigErrors;

use self::columns::{BAD, printable};
use self::dirs::Dirs;
use self::output::{Reported, print_json, print_more};
use crate::failure::{Cause, Failure};
use crate::schema::ErrorBody;
use crate::state::Unusable;

/// The exit status for a bad config or state file. clap uses the same for bad usage.
const BAD_CONFIG: u8 = 2;

/// Health checks for load balancer backends across a BGP EVPN/VXLAN fabric
#[derive(Debug, Parser)]
#[command(
    name = "evpulse",
    version,
    after_help = "\
Examples:
  evpulse validate --config /etc/evpulse/evpulse.toml
  evpulse run --config /etc/evpulse/evpulse.toml
  evpulse status web
  evpulse explain 198.18.0.11:80

Exit status: 0 success, 1 failure, 2 bad usage, config or state file."
)]
struct Cli {
    #[command(flatten)]
    dirs: Dirs,
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    Run(run::Args),
    Validate(validate::Args),
    Status(status::Args),
    Top(top::Args),
    Events(events::Args),
    Explain(explain::Args),
    Fleet(fleet::Args),
    Probe(Box<probe::Args>),
    Reload(change::Reload),
    Apply(change::Apply),
    Delete(change::Delete),
    Drain(drain::Drain),
    Undrain(drain::Undrain),
    Cleanup(cleanup::Args),
    Doctor(doctor::Args),
    Completions(manual::Completions),
    Manual(manual::Manual),
}

pub fn main() -> ExitCode {
    // Bad usage is to be told in JSON too, so this cannot wait for the parser.
    let mut options = std::env::args_os().take_while(|it| it != "--");
    let json = options.any(|it| it == "--json");
    let Cli { dirs, command } = Cli::try_parse().unwrap_or_else(|usage| {
        if json && usage.use_stderr() {
            let text = usage.to_string();
            let cause = text.split("\n\n").next().unwrap_or_default();
            let error = cause.trim_start_matches("error: ");
            let _ = print_json(&serde_json::json!({ "error": error }));
        }
        usage.exit()
    });
    let streams = matches!(command, Command::Events(_) | Command::Probe(_));
    let outcome = match command {
        Command::Run(args) => args.execute(&dirs),
        Command::Validate(args) => args.execute(&dirs),
        Command::Status(args) => args.execute(&dirs),
        Command::Top(args) => args.execute(&dirs),
        Command::Events(args) => args.execute(&dirs),
        Command::Explain(args) => args.execute(&dirs),
        Command::Fleet(args) => args.execute(&dirs),
        Command::Probe(args) => args.execute(&dirs),
        Command::Reload(args) => args.execute(&dirs),
        Command::Apply(args) => args.execute(&dirs),
        Command::Delete(args) => args.execute(&dirs),
        Command::Drain(args) => args.execute(&dirs),
        Command::Undrain(args) => args.execute(&dirs),
        Command::Cleanup(args) => args.execute(&dirs),
        Command::Doctor(args) => args.execute(&dirs),
        Command::Completions(args) => args.execute(Cli::command()),
        Command::Manual(args) => args.execute(Cli::command()),
    };
    let Err(error) = outcome else {
        return ExitCode::SUCCESS;
    };
    let summary = format!("{BAD}error{BAD:#}: {}", printable(format!("{error:#}")));
    let refusal = error.downcast_ref::<Failure>();
    let details = refusal.and_then(|refusal| refusal.body.details.as_ref());
    let problems = error.downcast_ref::<ConfigErrors>();
    if json && !error.is::<Reported>() {
        let body = ErrorBody {
            error: match problems {
                Some(_) => "the config is not valid".to_owned(),
                None => format!("{error:#}"),
            },
            details: problems.or(details).cloned(),
        };
        let _ = match streams {
            true => print_more(true, &body, |_| Ok(())).map(drop),
            false => print_json(&body),
        };
    }
    let (message, code) = match (problems, details) {
        (Some(errors), _) => (errors.styled(), BAD_CONFIG.into()),
        (_, Some(errors)) => (errors.styled() + "\n\n" + &summary, BAD_CONFIG.into()),
        _ if refusal.is_some_and(|it| matches!(it.cause, Cause::Malformed | Cause::TooLarge)) => {
            (summary, BAD_CONFIG.into())
        }
        _ if error.is::<Unusable>() => (summary, BAD_CONFIG.into()),
        _ => (summary, ExitCode::FAILURE),
    };
    // With standard error gone, the exit status is all that can be said.
    let _ = writeln!(anstream::stderr(), "{message}");
    code
}
