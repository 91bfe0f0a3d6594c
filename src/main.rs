//! The command line. `docs/contributing/architecture.md` has the map of the crates behind it.

mod cli;

fn main() -> std::process::ExitCode {
    cli::run()
}
