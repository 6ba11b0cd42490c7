use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: seawall::server::Allocator = seawall::server::Allocator;

fn main() -> ExitCode {
    seawall::server::main()
}
