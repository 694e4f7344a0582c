//! The demo, the generators, the image and the benchmark.

mod bench;
mod demo;
mod generate;
mod image;
mod program;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Start a local control plane and the controller, and show what it does
    Demo(demo::Demo),
    /// Write the chart's CRDs and the plain manifests
    Generate(generate::Generate),
    /// Write the container image as an OCI archive, with no container engine
    Image(image::Image),
    /// Measure the controller, the webhooks and the commands
    Bench(bench::Bench),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    match Task::parse() {
        Task::Demo(demo) => demo.run().await,
        Task::Generate(generate) => generate.run(),
        Task::Image(image) => image.run(),
        Task::Bench(bench) => bench.run().await,
    }
}

#[cfg(test)]
mod tests {
    use clap::error::ErrorKind;

    use super::*;

    #[test]
    fn an_unknown_benchmark_part_is_rejected() {
        let parse = |part| Task::try_parse_from(["xtask", "bench", "pool", part]).err().map(|error| error.kind());
        assert_eq!((parse("join"), parse("joins")), (None, Some(ErrorKind::InvalidValue)));
    }
}
