//! The `taintsync` command line. Each module imports only those declared before it.

mod flags;
mod manifest;
mod output;

mod inspect;

mod commands;

mod cli;

use std::process::ExitCode;

/// The image's binary is linked with musl, whose own allocator makes a large conversion take twice as long.
#[cfg(target_env = "musl")]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    cli::Command::from_arguments().execute()
}
