fn main() -> std::process::ExitCode {
    colo_agent::runtime::main()
}
