//! The command line of Colo.

fn main() -> std::process::ExitCode {
    colo_agent::cli::main()
}
