//! The program is a library, so that the tests on a real node always run this checkout's.

fn main() -> std::process::ExitCode {
    kubectl_janitor::main()
}
