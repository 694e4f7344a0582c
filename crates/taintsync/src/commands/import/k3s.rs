//! The config of k3s and RKE2, whose keys are their flags.

use std::path::{Path, PathBuf};

use super::{
    config::{Config, TaintSetting},
    field::{Field, mentions_taints},
};
use crate::manifest::has_yaml_extension;

/// The config has no `kind`, so it is identified by its keys.
pub(super) fn is_config(root: &Field<'_>) -> bool {
    let is_typical = |name: &str| {
        ["node-taint", "kubelet-arg", "node-name", "with-node-id", "server", "token"]
            .contains(&name.trim_end_matches('+'))
    };
    root.list_children().any(|(name, field)| is_typical(name) && !field.value.is_object())
}

/// Returns `config.yaml.d` for `config.yaml`.
pub(super) fn get_drop_in_directory(config: &Path) -> PathBuf {
    config.with_added_extension("d")
}

pub(super) fn find_base_config(file: &Path) -> Option<PathBuf> {
    let directory =
        file.parent().filter(|directory| directory.extension().is_some_and(|extension| extension == "d"))?;
    Some(directory.with_extension("")).filter(|base| has_yaml_extension(base))
}

/// Reads a config and its drop-ins, in order. A key replaces its earlier value, unless it ends with `+`.
pub(super) fn read(config: &mut Config, roots: &[Field<'_>]) {
    let values = |key: &str| {
        let mut values = Vec::new();
        for root in roots {
            if root.value.get(key).is_some() {
                values.clear();
            }
            for field in [root.get_child(key), root.get_child(&format!("{key}+"))] {
                values.extend(field.list_items());
            }
        }
        values
    };
    if let Some(name) = values("node-name").last() {
        config.read_name(name);
    }
    for taint in values("node-taint") {
        config.read_text(TaintSetting::Registered, &taint, taint.get_str());
    }
    for argument in values("kubelet-arg") {
        match argument.get_str().split_once('=') {
            Some((name, value)) => config.read_flag(name, &argument, value),
            None if mentions_taints(&argument.value.to_string()) => {
                config.add_error(&argument, "write it as \"register-with-taints=key=value:NoSchedule\"");
            }
            None => {}
        }
    }
    // The name then ends with an ID that only the Node knows.
    if values("with-node-id").last().is_some_and(|field| *field.value == true || field.get_str() == "true") {
        config.naming.node = None;
    }
    for root in roots {
        for key in ["node-taint", "node-taint+", "kubelet-arg", "kubelet-arg+"] {
            root.get_child(key).mark_read();
        }
    }
}
