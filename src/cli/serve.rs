//! The `serve` command.

use std::process::ExitCode;

use crate::config::{NodeArgs, Settings};

pub fn run(args: &NodeArgs) -> anyhow::Result<ExitCode> {
    let settings = Settings::resolve(args)?;
    super::runtime()?.block_on(async { anyhow::bail!("no relay for {} yet", settings.listen.display()) })
}
