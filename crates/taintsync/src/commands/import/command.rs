use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::{Result, bail, ensure};
use clap::{ArgGroup, Args};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde::Serialize;
use serde_json::json;
use taintsync_api::{
    Taints,
    v1beta2::{GroupSpec, Machine, MachinePool, MachinePoolSpec, MachineSpec, NodeTaints, Template},
    validation,
};

use super::{
    config::{Config, ImportErrors, ImportTarget, ImportedTaints},
    files::read_configs,
    nodes::import_from_nodes,
};
use crate::{
    flags::ConnectionFlags,
    manifest::check_native_object,
    output::{self, format_list},
};

#[derive(Args)]
#[command(group(ArgGroup::new("source").required(true)))]
pub(crate) struct Import {
    /// Talos, talhelper, k3s, RKE2, kubeadm or kubelet configs and patches; directories of them; or -
    #[arg(short, long = "filename", value_name = "FILE", num_args = 1.., group = "source")]
    files: Vec<PathBuf>,
    /// Take the taints that the cluster's Nodes carry now
    #[arg(long, group = "source")]
    from_nodes: bool,
    /// The Node that the configs are for, in place of the host name in them
    #[arg(long, value_name = "NAME", conflicts_with = "from_nodes")]
    node: Option<String>,
    /// Or the label of the Nodes that it is for, which gives a MachinePool
    #[arg(long, value_name = "KEY=VALUE", conflicts_with_all = ["from_nodes", "node"])]
    node_selector: Option<String>,
    /// The namespace to put in the manifests
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    #[command(flatten)]
    connection: ConnectionFlags,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Manifest {
    Machine(Box<Machine>),
    Pool(Box<MachinePool>),
}

impl Import {
    /// Prints what can be imported, and fails if anything cannot.
    pub(crate) async fn execute(self) -> Result<ExitCode> {
        let mut rejections = ImportErrors::new();
        let imports = if self.from_nodes {
            import_from_nodes(self.connection.create_client().await?).await?
        } else {
            self.import_from_files(&mut rejections)?
        };
        let mut manifests = Vec::new();
        for (target, imported) in imports.into_iter().filter(|(_, it)| !it.taints.is_empty() || !it.absent.is_empty()) {
            match self.build_manifest(target, imported) {
                Ok(manifest) => manifests.push(manifest),
                Err(error) => rejections.push(error.to_string()),
            }
        }
        if !manifests.is_empty() {
            output::print_yaml(&manifests)?;
        } else if rejections.is_empty() {
            output::print_note("there are no taints to import");
        }
        for rejection in &rejections {
            output::print_note(&format!("not imported: {rejection}"));
        }
        Ok(u8::from(!rejections.is_empty()).into())
    }

    fn parse_target_flags(&self) -> Result<Option<ImportTarget>> {
        let Some(label) = &self.node_selector else { return Ok(self.node.clone().map(ImportTarget::Node)) };
        match label.split_once('=') {
            Some((key, value)) if !label.contains(',') => Ok(Some(ImportTarget::Label(key.into(), value.into()))),
            _ => bail!("--node-selector takes one label, as KEY=VALUE"),
        }
    }

    fn import_from_files(&self, rejections: &mut ImportErrors) -> Result<BTreeMap<ImportTarget, ImportedTaints>> {
        let flag_target = self.parse_target_flags()?;
        let configs = read_configs(&self.files, rejections)?;
        if let Some(target) = &flag_target {
            check_same_target(&configs, target)?;
        }
        let (mut merged, mut unnamed) = (BTreeMap::<ImportTarget, Config>::new(), Vec::new());
        for config in configs {
            match flag_target.clone().or_else(|| config.get_node_name().map(ImportTarget::Node)) {
                Some(target) => merged.entry(target).or_default().merge(config),
                None => unnamed.push(config),
            }
        }
        for config in unnamed {
            // A deletion matters only if it may be meant for one of the other Nodes.
            if config.has_taints() || merged.values().any(|other| config.would_remove_from(other)) {
                let hint = "pass --node NAME or --node-selector KEY=VALUE";
                rejections.push(format!("{} does not say which Node it is for; {hint}", config.source));
            } else if config.removes_taints() {
                output::print_note(&format!("{}: sets no taint, so there is nothing to import", config.source));
            }
            rejections.extend(config.errors);
        }
        let mut imports = BTreeMap::new();
        for (target, config) in merged {
            match config.into_taints() {
                Ok(imported) => drop(imports.insert(target, imported)),
                Err(errors) => rejections.extend(errors),
            }
        }
        // A shared patch repeats its errors for each Node.
        let mut seen = BTreeSet::new();
        rejections.retain(|rejection| seen.insert(rejection.clone()));
        Ok(imports)
    }

    fn build_manifest(&self, target: ImportTarget, imported: ImportedTaints) -> Result<Manifest> {
        let taints = Some(Taints(imported.taints)).filter(|taints| !taints.is_empty());
        let node = NodeTaints { taints, absent_taints: imported.absent, lift: Vec::new() };
        let (name, manifest) = match target {
            ImportTarget::Node(name) => {
                let mut machine =
                    Machine::new(&name, MachineSpec { node_name: Some(name.clone()), node, ..<_>::default() });
                machine.metadata.namespace.clone_from(&self.namespace);
                (name, Manifest::Machine(machine.into()))
            }
            ImportTarget::Label(key, value) => {
                let name = if value.is_empty() { key.rsplit('/').next().unwrap_or(&key) } else { &value };
                let name = name.to_lowercase().replace('_', "-");
                let node_selector = Some(LabelSelector { match_labels: Some([(key, value)].into()), ..<_>::default() });
                let group = GroupSpec { template: Template { spec: node }, ..<_>::default() };
                let mut pool =
                    MachinePool::new(&name, MachinePoolSpec { node_selector, provider_id_list: None, group });
                pool.metadata.namespace.clone_from(&self.namespace);
                (name, Manifest::Pool(pool.into()))
            }
        };
        let errors = check_native_object(&mut json!(manifest));
        ensure!(errors.is_empty(), "the manifest for {name} would be invalid: {}", validation::summary(&errors));
        Ok(manifest)
    }
}

/// Rejects merging configs for different Nodes into one manifest, which would give each the others' taints.
fn check_same_target(configs: &[Config], target: &ImportTarget) -> Result<()> {
    let mut owners = BTreeMap::<_, BTreeSet<_>>::new();
    for config in configs {
        if let Some(owner) = config.get_node_name().or_else(|| config.object.clone()) {
            owners.entry(owner).or_default().extend(config.taints().map(ToString::to_string));
        }
    }
    let names = format_list(owners.keys(), 3);
    match target {
        ImportTarget::Node(_) => ensure!(owners.len() < 2, "--node is for one Node, but the input names {names}"),
        ImportTarget::Label(..) => ensure!(
            owners.values().collect::<BTreeSet<_>>().len() < 2,
            "--node-selector is for Nodes with the same taints, but those of {names} differ; import them apart"
        ),
    }
    Ok(())
}
