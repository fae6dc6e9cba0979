fn main() -> std::process::ExitCode {
    leasepool::cli::main()
}
