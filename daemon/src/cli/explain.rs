//! `evpulse explain`.

use std::io::{self, Write};
use std::mem;

use super::client::Client;
use super::columns::{BAD, FAINT, GOOD, STRONG, printable};
use super::dirs::Dirs;
use super::frontends;
use super::output::{counted, print, print_json};
use super::selector::SelectorArgs;
use super::status::{detail_suffix, state_style};
use crate::schema::{ChainLink, Explanation, Explanations, FrontendExplanation, Verdict};

/// Say why a backend is in service or out, or what keeps clients from a frontend, link by link
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  evpulse explain 198.18.0.11:80
  evpulse explain 203.0.113.10:80
  evpulse explain 198.18.0.11 --pool web --json | jq -r '.backends[].broken'")]
pub struct Args {
    #[command(flatten)]
    selector: SelectorArgs,
    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn execute(self, dirs: &Dirs) -> anyhow::Result<()> {
        let client = Client::new(&dirs.run_dir);
        let answer: Explanations = client.get("/v1/explain", &self.selector.query())?;
        if self.json {
            return print_json(&answer);
        }
        print(|out| {
            let mut gap = "";
            for frontend in &answer.frontends {
                write!(out, "{}", mem::replace(&mut gap, "\n"))?;
                write_frontend(out, frontend)?;
            }
            for backend in &answer.backends {
                write!(out, "{}", mem::replace(&mut gap, "\n"))?;
                write_backend(out, backend)?;
            }
            match answer.omitted {
                0 => Ok(()),
                more => writeln!(out, "\n{more} more match; give the port, or --pool"),
            }
        })
    }
}

fn write_frontend(out: &mut dyn Write, it: &FrontendExplanation) -> io::Result<()> {
    let name = frontends::name(it.frontend, it.protocol);
    let (style, service) = match it.serving {
        0 => (BAD, "refuses new connections".to_owned()),
        count => (GOOD, format!("served by {}", counted(count, "backend"))),
    };
    let status = it.status.map_or(String::new(), |it| format!(", {it}"));
    writeln!(
        out,
        "frontend {STRONG}{name}{STRONG:#} of pool {} in {}: {style}{service}{style:#}{status}",
        it.pool, it.tenant
    )?;
    write_chain(out, &it.chain, it.broken.as_deref())
}

fn write_backend(out: &mut dyn Write, it: &Explanation) -> io::Result<()> {
    let style = state_style(it.state);
    let detail = detail_suffix(it.failed_check, it.detail.as_deref());
    writeln!(
        out,
        "{STRONG}{}{STRONG:#} in pool {} of {}: {style}{}/{}{style:#}{detail}",
        it.backend, it.pool, it.tenant, it.state, it.reason
    )?;
    write_chain(out, &it.chain, it.broken.as_deref())
}

fn write_chain(out: &mut dyn Write, chain: &[ChainLink], broken: Option<&str>) -> io::Result<()> {
    for link in chain {
        let (style, mark) = match link.verdict {
            Verdict::Ok => (GOOD, "ok"),
            Verdict::Broken => (BAD, "BROKEN"),
            Verdict::Unused => (FAINT, "-"),
        };
        let (name, detail) = (&link.name, printable(link.detail.clone()));
        let check = link.check.map_or(String::new(), |it| format!("{it}: "));
        writeln!(
            out,
            "  {name:<9}  {style}{mark:<6}{style:#}  {check}{detail}"
        )?;
    }
    match broken {
        Some(name) => writeln!(out, "The first broken link is {BAD}{name}{BAD:#}."),
        None => writeln!(out, "No link is broken."),
    }
}
