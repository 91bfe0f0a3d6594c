fn main() -> std::process::ExitCode {
    cri_janitor::cli::run()
}
