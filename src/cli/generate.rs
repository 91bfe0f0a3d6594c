//! Man pages and shell completions, from the same definitions as `--help`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::CommandFactory;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write a man page for each command into a folder
    Man { dir: PathBuf },
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
}

pub fn run(command: Command) -> Result<()> {
    let mut cli = super::Cli::command();
    match command {
        Command::Man { dir } => (std::fs::create_dir_all(&dir)
            .and_then(|()| clap_mangen::generate_to(cli, &dir)))
        .with_context(|| format!("write man pages to {}", dir.display())),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut cli, "cri-janitor", &mut script);
            super::output::print(String::from_utf8(script)?.trim_end());
            Ok(())
        }
    }
}
