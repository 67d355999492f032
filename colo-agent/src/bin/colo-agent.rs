fn main() -> std::process::ExitCode {
    colo_agent::daemon::main()
}
