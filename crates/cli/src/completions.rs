//! `sluice completions`.

use std::io::{self, Write};

use clap_complete::Shell;

const EXAMPLES: &str = "\
Examples:
  source <(sluice completions bash)      In ~/.bashrc
  source <(sluice completions zsh)       In ~/.zshrc, after compinit
  sluice completions fish > ~/.config/fish/completions/sluice.fish";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// The shell that will read it
    shell: Shell,
}

pub(crate) fn run(args: &Args, whole: clap::Command) -> anyhow::Result<()> {
    // The generators would offer hidden commands too.
    let visible = whole.get_subcommands().filter(|it| !it.is_hide_set());
    let mut command = clap::Command::new("sluice")
        .version(env!("CARGO_PKG_VERSION"))
        .subcommands(visible.cloned());
    // They also panic if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "sluice", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
