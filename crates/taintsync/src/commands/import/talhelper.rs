//! talhelper's `talconfig.yaml`, which describes many Talos Nodes.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    rc::Rc,
};

use anyhow::Result;

use super::{
    config::{Config, ImportErrors},
    field::{Field, TrackedDocument},
    mentions::{DocumentKind, find_syntax_error, find_unread_taints},
    talos,
};
use crate::manifest::{FileReader, ParsedFile};

pub(super) fn is_config(root: &Field<'_>) -> bool {
    root.get_path("nodes").value.is_array()
        && (root.get_path("clusterName").is_set() || root.get_path("endpoint").is_set())
}

pub(super) struct Talhelper<'a> {
    pub(super) reader: &'a mut FileReader,
    pub(super) rejections: &'a mut ImportErrors,
    /// The patches that are in files, by their canonical paths.
    pub(super) patch_files: BTreeMap<PathBuf, Rc<Config>>,
}

/// A path begins with `@`, which is optional in a list of `Paths`.
#[derive(Clone, Copy, PartialEq)]
enum ListItems {
    InlineOrPaths,
    Paths,
}

struct NodeSettings {
    taints: Option<Config>,
    patches: Vec<Rc<Config>>,
    extra_manifests: Vec<Rc<Config>>,
}

impl Talhelper<'_> {
    /// Returns a config for each Node, merged in talhelper's order. `directory` contains the talconfig.
    pub(super) fn read(&mut self, root: &Field<'_>, directory: &Path) -> Result<Vec<Config>> {
        root.get_path("inlineManifests").mark_read();
        let cluster_patches = self.read_patches(&root.get_path("patches"), directory, ListItems::InlineOrPaths)?;
        let control_plane = self.read_settings(&root.get_path("controlPlane"), directory)?;
        let worker = self.read_settings(&root.get_path("worker"), directory)?;
        let mut configs = Vec::new();
        for node in root.get_path("nodes").list_items() {
            let is_on = |flag: &str| *node.get_path(flag).value == true;
            let group = if is_on("controlPlane") { &control_plane } else { &worker };
            let own = self.read_settings(&node, directory)?;
            let mut config = Config::new(format!("{}: {}", root.get_file_name(), node.path));
            config.object = Some(node.path.clone());
            let host = config.parse_name(&node.get_path("hostname"));
            if !is_on("ignoreHostname") {
                config.naming.host = host;
            }
            let patches = [
                if is_on("overridePatches") { &[] } else { &group.patches[..] },
                &own.patches,
                &cluster_patches,
                &own.extra_manifests,
                if is_on("overrideExtraManifests") { &[] } else { &group.extra_manifests },
            ];
            // A Node's map replaces its group's; the two are not merged.
            let taints = own.taints.as_ref().or(group.taints.as_ref());
            for layer in taints.into_iter().chain(patches.into_iter().flatten().map(Rc::as_ref)) {
                self.reader.count_values(1 + layer.taints().count())?;
                config.patch(layer);
            }
            configs.push(config);
        }
        Ok(configs)
    }

    fn read_settings(&mut self, field: &Field<'_>, directory: &Path) -> Result<NodeSettings> {
        let taints = field.get_path("nodeTaints").is_set().then(|| {
            let mut config = Config::default();
            talos::read_node_taints(&mut config, &field.get_path("nodeTaints"));
            self.rejections.extend(config.errors.clone());
            config
        });
        Ok(NodeSettings {
            taints,
            patches: self.read_patches(&field.get_path("patches"), directory, ListItems::InlineOrPaths)?,
            extra_manifests: self.read_patches(&field.get_path("extraManifests"), directory, ListItems::Paths)?,
        })
    }

    fn read_patches(&mut self, list: &Field<'_>, directory: &Path, items: ListItems) -> Result<Vec<Rc<Config>>> {
        let mut patches = Vec::new();
        for item in list.list_items() {
            item.mark_read();
            let text = item.get_str();
            patches.push(if !item.value.is_string() {
                build_invalid_patch(&item, "must be a string; begin it with |-")
            } else if items == ListItems::Paths || text.starts_with('@') {
                match directory.join(text.trim_start_matches('@').trim()).canonicalize() {
                    Ok(path) => self.read_patch_file(path)?,
                    Err(error) => build_invalid_patch(&item, &format!("cannot read the file that it names: {error}")),
                }
            } else {
                let contents =
                    self.reader.read_bytes(format!("{}: {}", item.get_file_name(), item.path), text.as_bytes())?;
                self.parse_patch(&contents)
            });
        }
        Ok(patches)
    }

    fn read_patch_file(&mut self, path: PathBuf) -> Result<Rc<Config>> {
        if let Some(patch) = self.patch_files.get(&path) {
            return Ok(patch.clone());
        }
        let contents = self.reader.read_file(&path)?;
        let patch = self.parse_patch(&contents);
        self.patch_files.insert(path, patch.clone());
        Ok(patch)
    }

    fn parse_patch(&mut self, contents: &ParsedFile) -> Rc<Config> {
        let mut patch = Config::default();
        for tracked in contents.documents.iter().map(TrackedDocument::new) {
            let kind =
                if talos::read(&mut patch, &tracked.get_root()) { DocumentKind::Known } else { DocumentKind::Unknown };
            self.rejections.extend(find_unread_taints(&tracked, kind));
        }
        // A patch may be a Go template, which is no YAML until talhelper has filled it in.
        patch.errors.extend(find_syntax_error(contents));
        self.rejections.extend(patch.errors.clone());
        patch.into()
    }
}

fn build_invalid_patch(item: &Field<'_>, reason: &str) -> Rc<Config> {
    let mut patch = Config::default();
    patch.add_error(item, reason);
    patch.into()
}
