//! `evpulse completions` and `evpulse manual`, both made from the definitions of the commands.

use std::fs;
use std::path::PathBuf;

use anyhow::Context;
use clap_complete::Shell;

use super::output::print;

/// Print a shell's completions for evpulse
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  source <(evpulse completions bash)
  evpulse completions fish > ~/.config/fish/completions/evpulse.fish")]
pub struct Completions {
    #[arg(ignore_case = true)]
    shell: Shell,
}

impl Completions {
    pub fn execute(self, mut command: clap::Command) -> anyhow::Result<()> {
        // The generator panics if a write fails, so it gets one that cannot.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut command, "evpulse", &mut script);
        print(|out| out.write_all(&script))
    }
}

/// Write the man pages into a folder
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  evpulse manual ~/.local/share/man/man1")]
pub struct Manual {
    /// The folder, which is made if need be
    dir: PathBuf,
}

impl Manual {
    pub fn execute(self, command: clap::Command) -> anyhow::Result<()> {
        let mut command = command.disable_help_subcommand(true);
        command.build();
        fs::create_dir_all(&self.dir)
            .and_then(|()| self.write(&command))
            .with_context(|| format!("cannot write man pages into {}", self.dir.display()))
    }

    fn write(&self, command: &clap::Command) -> std::io::Result<()> {
        // roff would fill the examples into one paragraph, so they get a section of their own.
        let examples = command.get_after_help().map(ToString::to_string);
        let page = clap_mangen::Man::new(command.clone().after_help(None))
            .source(concat!("evpulse ", env!("CARGO_PKG_VERSION")));
        let mut text = Vec::new();
        page.render(&mut text)?;
        if let Some(examples) = examples {
            text.extend(b".SH EXAMPLES\n.nf\n");
            for line in examples.lines().filter(|line| *line != "Examples:") {
                let line = line.trim_start().replace('\\', "\\e").replace('-', "\\-");
                text.extend(format!("\\&{}\n", line.replace('\'', "\\(aq")).bytes());
            }
            text.extend(b".fi\n");
        }
        fs::write(self.dir.join(page.get_filename()), text)?;
        command.get_subcommands().try_for_each(|it| self.write(it))
    }
}
