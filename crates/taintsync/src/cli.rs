use std::{env, path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser};
use tokio::runtime::Builder;

use crate::{
    commands::{Explain, Import, Manifests, Plan, Run, Status, Validate},
    output,
};

/// Keeps each Node's taints in sync with its Machine, in place.
#[derive(Parser)]
#[command(name = "taintsync", version, max_term_width = 100)]
#[command(after_help = "Example:\n  taintsync plan -f gpu-pool.yaml")]
pub(crate) enum Command {
    /// Run the controller, and the webhooks if --webhook-port is given
    #[command(after_help = "Example:\n  taintsync run --trusted-namespace=taintsync")]
    Run(Run),
    /// Print the admission policy and the CRDs
    #[command(after_help = "Example:\n  taintsync manifests | kubectl apply --server-side -f -")]
    Manifests(Manifests),
    /// Check manifests, with no cluster
    #[command(after_help = "Example:\n  taintsync validate -f clusters/prod/")]
    Validate(Validate),
    /// Show what applying manifests would do to Nodes and Pods
    #[command(after_help = "Exits with 0 for no change, 1 for changes, 2 for an error, 3 for --fail-on.\n\
                            Rules that are not given are the installed controller's.\n\n\
                            Examples:\n  taintsync plan -f gpu-pool.yaml\n  \
                            taintsync plan -f taints/ --prune --fail-on=blocked,downtime -o markdown")]
    Plan(Plan),
    /// Show the manager of each taint of a Node and why any is missing, or which taints keep a Pod off
    #[command(after_help = "Rules that are not given are the installed controller's.\n\n\
                            Examples:\n  taintsync explain gpu-1\n  taintsync explain --pod ml/trainer-0")]
    Explain(Explain),
    /// Show whether the Nodes are as declared
    #[command(after_help = "Rules that are not given are the installed controller's.\n\n\
                            Examples:\n  taintsync status\n  taintsync status machinepool/gpu --watch --timeout=30m")]
    Status(Status),
    /// Print manifests for the taints in Talos, k3s, RKE2, kubeadm or kubelet configs, or on live Nodes
    #[command(after_help = "Examples:\n  taintsync import -f worker.yaml --node gpu-1\n  \
                            taintsync import --from-nodes")]
    Import(Import),
    /// Print shell completions
    #[command(after_help = "Example:\n  source <(taintsync completions bash)")]
    Completions {
        /// The shell to complete for
        shell: clap_complete::Shell,
    },
}

fn is_plugin() -> bool {
    let path = PathBuf::from(env::args_os().next().unwrap_or_default());
    path.file_stem().is_some_and(|name| name == "kubectl-taintsync")
}

fn with_plugin_examples(command: clap::Command) -> clap::Command {
    let examples = command.get_after_help().map_or_default(ToString::to_string);
    let examples = examples.replace("  taintsync ", "  kubectl taintsync ");
    command.after_help(examples.replace("(taintsync ", "(kubectl taintsync "))
}

impl Command {
    /// Exits on `--help` or a usage error.
    pub(crate) fn from_arguments() -> Self {
        let mut command = Self::command();
        if is_plugin() {
            command = with_plugin_examples(command).mut_subcommands(with_plugin_examples).bin_name("kubectl taintsync");
        }
        Self::from_arg_matches(&command.get_matches()).unwrap_or_else(|error| error.exit())
    }

    pub(crate) fn execute(self) -> ExitCode {
        // As for `kubectl diff`, 1 means that a plan has changes.
        let failure = if matches!(self, Self::Plan(_)) { 2 } else { 1 };
        self.dispatch().unwrap_or_else(|error| {
            output::print_note(&format!("error: {error:#}"));
            failure.into()
        })
    }

    fn dispatch(self) -> Result<ExitCode> {
        // The controller uses least CPU on one thread. The other commands fetch on a second while decoding on the
        // first.
        let runtime = match self {
            Self::Run(_) => Builder::new_current_thread().enable_all().build()?,
            _ => Builder::new_multi_thread().worker_threads(1).enable_all().build()?,
        };
        let succeeded = |()| ExitCode::SUCCESS;
        match self {
            Self::Run(run) => runtime.block_on(run.execute()).map(succeeded),
            Self::Manifests(manifests) => manifests.execute().map(succeeded),
            Self::Validate(validate) => validate.execute(),
            Self::Plan(plan) => runtime.block_on(plan.execute()),
            Self::Explain(explain) => runtime.block_on(explain.execute()).map(succeeded),
            Self::Status(status) => runtime.block_on(status.execute()),
            Self::Import(import) => runtime.block_on(import.execute()),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "taintsync", &mut script);
                output::print(&String::from_utf8(script)?).map(succeeded)
            }
        }
    }
}
