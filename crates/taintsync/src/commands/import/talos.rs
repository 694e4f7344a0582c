//! Talos's machine configs, and patches for them of both kinds: strategic merge and JSON Patch.

use serde_json::json;
use taintsync_api::{Effect, Propagation, text};

use super::{
    config::{Config, TAINTS_FLAG, TaintSetting, normalize_flag_name},
    field::Field,
};

#[derive(Clone, Copy)]
enum FieldRole {
    HostName,
    KeepsDomain,
    Taints(TaintSetting),
}

/// The original v1alpha1 config has no `kind`.
fn list_field_roles(kind: &str) -> &'static [(&'static str, FieldRole)] {
    const NODE_TAINTS: FieldRole = FieldRole::Taints(TaintSetting::NodeTaints);
    const REGISTERED: FieldRole = FieldRole::Taints(TaintSetting::Registered);
    const FLAGS: FieldRole = FieldRole::Taints(TaintSetting::Flag);
    match kind {
        "" => &[
            ("machine.network.hostname", FieldRole::HostName),
            ("machine.kubelet.registerWithFQDN", FieldRole::KeepsDomain),
            ("machine.nodeTaints", NODE_TAINTS),
            ("machine.kubelet.extraConfig.registerWithTaints", REGISTERED),
            ("machine.kubelet.extraArgs", FLAGS),
        ],
        "HostnameConfig" => &[("hostname", FieldRole::HostName)],
        "KubeNodeConfig" => &[("registerWithFQDN", FieldRole::KeepsDomain), ("taints", NODE_TAINTS)],
        "KubeletConfig" => &[("config.registerWithTaints", REGISTERED), ("extraArgs", FLAGS)],
        _ => &[],
    }
}

/// Reads a document or an operation of a JSON Patch, and says whether it is Talos's.
pub(super) fn read(config: &mut Config, root: &Field<'_>) -> bool {
    let kind = root.get_path("kind").get_str();
    if root.get_path("op").is_set() {
        return read_operation(config, root);
    }
    let is_talos = if kind.is_empty() {
        root.get_path("machine").value.is_object() || root.get_path("cluster").value.is_object()
    } else {
        // Other projects have kinds of these names too, but in a group.
        let api_version = root.get_path("apiVersion").get_str();
        api_version == "v1alpha1" || (api_version.is_empty() && !list_field_roles(kind).is_empty())
    };
    if !is_talos {
        return false;
    }
    // These are other programs' manifests, and Cilium's mentions taints.
    root.get_path("cluster.inlineManifests").mark_read();
    if kind == "KubeInlineManifestConfig" {
        root.mark_read();
    }
    for (path, role) in list_field_roles(kind) {
        read_field(config, *role, root.clone(), path.split('.'));
    }
    true
}

fn is_deletion(field: &Field<'_>) -> bool {
    field.value["$patch"] == "delete"
}

/// Follows `segments` from `field`, stopping at a `$patch: delete`.
fn read_field<'a>(config: &mut Config, role: FieldRole, mut field: Field<'_>, segments: impl Iterator<Item = &'a str>) {
    for segment in segments {
        if !is_deletion(&field) {
            field = field.get_child(segment);
        }
    }
    match role {
        FieldRole::Taints(setting) if is_deletion(&field) => {
            field.mark_read();
            config.remove(setting, None);
        }
        _ if is_deletion(&field) => {}
        FieldRole::HostName => config.naming.host = config.parse_name(&field).or(config.naming.host.take()),
        FieldRole::KeepsDomain => config.naming.keeps_domain = field.value.as_bool().or(config.naming.keeps_domain),
        FieldRole::Taints(TaintSetting::NodeTaints) => read_node_taints(config, &field),
        FieldRole::Taints(TaintSetting::Registered) if field.value.is_array() => {
            field.mark_read();
            field.list_items().iter().for_each(|item| read_entry(config, TaintSetting::Registered, "", item));
        }
        FieldRole::Taints(TaintSetting::Registered) => config.read_registered(&field),
        FieldRole::Taints(TaintSetting::Flag) => {
            field.list_children().for_each(|(name, value)| read_entry(config, TaintSetting::Flag, name, &value));
        }
    }
}

/// Reads `key: value:Effect` or `key: Effect`, in a map or in a list of maps.
pub(super) fn read_node_taints(config: &mut Config, field: &Field<'_>) {
    field.mark_read();
    for map in field.list_items() {
        if !map.value.is_object() {
            config.add_error(&map, "write each taint as key: value:Effect");
        }
        map.list_children().for_each(|(key, value)| read_entry(config, TaintSetting::NodeTaints, key, &value));
    }
}

fn read_entry(config: &mut Config, setting: TaintSetting, name: &str, field: &Field<'_>) {
    if is_deletion(field) {
        field.mark_read();
        return match (setting, field.get_path("key").get_str()) {
            (TaintSetting::Registered, "") => config.add_error(field, "say which taint to delete, by its key"),
            (TaintSetting::Registered, key) => config.remove(setting, Some(key)),
            _ => remove_entry(config, setting, name),
        };
    }
    match setting {
        TaintSetting::NodeTaints => {
            let rest = field.get_str();
            let separator = if Effect::named(rest.trim()).is_some() { ':' } else { '=' };
            match text::parse_one(&format!("{name}{separator}{rest}"), Propagation::Always) {
                Ok(taint) => config.add(setting, field, &json!(taint)),
                Err(error) => config.add_error(field, error.to_string()),
            }
        }
        TaintSetting::Registered => config.add(setting, field, field.value),
        TaintSetting::Flag => config.read_flag_field(name, field),
    }
}

fn remove_entry(config: &mut Config, setting: TaintSetting, name: &str) {
    if setting == TaintSetting::NodeTaints {
        config.remove(setting, Some(name));
    } else if normalize_flag_name(name) == TAINTS_FLAG {
        config.remove(setting, None);
    }
}

/// Reads an operation of a JSON Patch, and says whether it is one for Talos.
fn read_operation(config: &mut Config, root: &Field<'_>) -> bool {
    let (operation, pointer, value) = (root.get_path("op").get_str(), root.get_path("path"), root.get_path("value"));
    let segments: Vec<_> =
        pointer.get_str().split('/').skip(1).map(|segment| segment.replace("~1", "/").replace("~0", "~")).collect();
    let segments: Vec<_> = segments.iter().map(String::as_str).collect();
    match (operation, segments.as_slice()) {
        ("test", ["machine" | "cluster", ..]) | (_, ["cluster", "inlineManifests", ..]) => {
            root.mark_read();
            return true;
        }
        ("add" | "replace" | "remove", ["machine" | "cluster", ..]) => {}
        _ => return false,
    }
    for (path, role) in list_field_roles("") {
        let field_path: Vec<_> = path.split('.').collect();
        if let Some(rest) = field_path.strip_prefix(segments.as_slice()) {
            // It replaces all that is at its path.
            pointer.mark_read();
            if let FieldRole::Taints(setting) = role {
                config.remove(*setting, None);
            }
            read_field(config, *role, value.clone(), rest.iter().copied());
        } else if let (Some(rest), FieldRole::Taints(setting)) = (segments.strip_prefix(field_path.as_slice()), *role) {
            pointer.mark_read();
            match (setting, operation, rest) {
                (TaintSetting::Registered, "add", [_]) => read_entry(config, setting, "", &value),
                (TaintSetting::Flag, "add", [name, _]) => read_entry(config, setting, name, &value),
                (TaintSetting::NodeTaints | TaintSetting::Flag, "remove", [name]) => {
                    remove_entry(config, setting, name);
                }
                (TaintSetting::NodeTaints | TaintSetting::Flag, _, [name]) => {
                    remove_entry(config, setting, name);
                    read_entry(config, setting, name, &value);
                }
                (TaintSetting::Flag, _, [name, ..]) if normalize_flag_name(name) != TAINTS_FLAG => {}
                _ => config.add_error(&pointer, "edits a taint by its position; import the patched config instead"),
            }
            if setting != TaintSetting::Flag {
                value.mark_read();
            }
        }
    }
    true
}
