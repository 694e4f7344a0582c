//! Finds the configs in files and directories, and dispatches each to the module for its tool.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use taintsync_api::names;

use super::{
    config::{Config, ImportErrors},
    field::TrackedDocument,
    k3s, kubeadm,
    mentions::{DocumentKind, find_syntax_error, find_unread_taints, mentions_taints_outside_comments},
    talhelper::{self, Talhelper},
    talos,
};
use crate::{
    manifest::{FileReader, ParsedFile, expand_path, has_yaml_extension, read_text_file},
    output,
};

struct Source {
    path: PathBuf,
    canonical_path: PathBuf,
    /// True if it is a command-line argument, false if it was found in a directory.
    is_explicit: bool,
}

/// Returns the configs in file order. Any other mention of taints is added to `rejections`.
pub(super) fn read_configs(paths: &[PathBuf], rejections: &mut ImportErrors) -> Result<Vec<Config>> {
    let mut reader = FileReader::default();
    let is_parsed = |source: &Source| source.is_explicit || has_yaml_extension(&source.path);
    let (parsed, mut others): (Vec<_>, Vec<_>) = collect_sources(paths)?.into_iter().partition(is_parsed);
    let files = parsed.into_iter().map(|source| Ok((reader.read_file(&source.path)?, source)));
    let mut files = files.collect::<Result<Vec<_>>>()?;

    // A talconfig says which Nodes its patch files are for, so it is read first and they are not read again.
    let mut talhelper = Talhelper { reader: &mut reader, rejections, patch_files: BTreeMap::new() };
    let mut configs = Vec::new();
    for (contents, source) in &files {
        for tracked in contents.documents.iter().map(TrackedDocument::new) {
            if talhelper::is_config(&tracked.get_root()) {
                configs.extend(talhelper.read(&tracked.get_root(), source.path.parent().unwrap_or(Path::new("")))?);
                talhelper.rejections.extend(find_unread_taints(&tracked, DocumentKind::Known));
            }
        }
    }
    let patch_files = talhelper.patch_files;
    files.retain(|(_, source)| !patch_files.contains_key(&source.canonical_path));
    others.retain(|source| !patch_files.contains_key(&source.canonical_path));

    let (mut groups, mut indexes) = (Vec::<Vec<_>>::new(), BTreeMap::new());
    for file @ (_, Source { path, .. }) in &files {
        let index = *indexes.entry(k3s::find_base_config(path).unwrap_or(path.clone())).or_insert(groups.len());
        groups.resize_with(groups.len().max(index + 1), Vec::new);
        groups[index].push(file);
    }
    for mut group in groups {
        group.sort_by_key(|(_, source)| &source.path);
        configs.extend(read_file_group(&group, rejections));
    }
    for Source { path, .. } in others {
        let text = read_text_file(&path)?;
        let is_binary = text.contains('\0');
        if !is_binary && mentions_taints_outside_comments(&text) {
            let reason = "mentions taints, but only .yaml, .yml and .json files are read from a directory";
            rejections.push(format!("{}: {reason}", path.display()));
        }
    }
    let is_empty = configs.is_empty() && rejections.is_empty();
    ensure!(!is_empty, "the input has no Talos, talhelper, k3s, RKE2, kubeadm or kubelet config");
    Ok(configs)
}

/// Returns each file once, including the drop-ins of each config.
fn collect_sources(paths: &[PathBuf]) -> Result<Vec<Source>> {
    let (mut sources, mut seen) = (Vec::new(), BTreeSet::new());
    for argument in paths {
        let mut found = expand_path(argument)?;
        if argument.is_file() && k3s::get_drop_in_directory(argument).is_dir() {
            found.extend(expand_path(&k3s::get_drop_in_directory(argument))?);
        }
        for path in found {
            let canonical_path = path.canonicalize().unwrap_or(path.clone());
            // Many Nodes may link to one drop-in.
            if seen.insert((canonical_path.clone(), k3s::find_base_config(&path))) {
                sources.push(Source { is_explicit: path == *argument, path, canonical_path });
            }
        }
    }
    Ok(sources)
}

/// Reads a file, or a config and its drop-ins. They are for one Node, except for Cluster API's objects.
fn read_file_group(files: &[&(ParsedFile, Source)], rejections: &mut ImportErrors) -> Vec<Config> {
    let mut config = Config::new(&files[0].0.file.name);
    // The lines before a syntax error can pass for a document of plain text.
    let documents = files.iter().flat_map(|(contents, _)| {
        contents.documents.iter().filter(|document| contents.error.is_none() || document.value.is_object())
    });
    let documents: Vec<_> = documents.map(TrackedDocument::new).collect();
    let documents = documents.iter().filter(|tracked| !talhelper::is_config(&tracked.get_root()));
    let (k3s_documents, documents): (Vec<_>, Vec<_>) = documents
        .partition(|tracked| !tracked.get_root().get_path("kind").is_set() && k3s::is_config(&tracked.get_root()));

    k3s::read(&mut config, &k3s_documents.iter().map(|tracked| tracked.get_root()).collect::<Vec<_>>());
    rejections.extend(k3s_documents.iter().filter_map(|tracked| find_unread_taints(tracked, DocumentKind::Known)));
    let mut is_config = !k3s_documents.is_empty();
    let (mut configs, mut has_declarations) = (Vec::new(), false);
    for tracked in documents {
        if tracked.document.get_str("apiVersion").starts_with(names::GROUP) {
            has_declarations = true;
        } else if let Some(object) = kubeadm::read_cluster_api(&tracked.get_root()) {
            configs.push(object);
            rejections.extend(find_unread_taints(tracked, DocumentKind::Known));
        } else {
            let kind = read_document(&mut config, tracked);
            is_config |= kind == DocumentKind::Known;
            rejections.extend(find_unread_taints(tracked, kind));
        }
    }
    if has_declarations {
        output::print_note(&format!("{}: left out taintsync's own manifests, which need no import", config.source));
    }
    for (contents, source) in files {
        // A directory may contain templates, whose syntax errors matter only if they mention taints.
        if source.is_explicit {
            config.errors.extend(contents.error.as_ref().map(ToString::to_string));
        } else {
            config.errors.extend(find_syntax_error(contents));
        }
    }
    if is_config || !config.errors.is_empty() {
        configs.push(config);
    }
    configs
}

fn read_document(config: &mut Config, tracked: &TrackedDocument<'_>) -> DocumentKind {
    let (root, earlier) = (tracked.get_root(), config.naming.clone());
    match root.get_path("kind").get_str() {
        "InitConfiguration" | "JoinConfiguration" => kubeadm::read(config, &root),
        "KubeletConfiguration" => config.read_registered(&root.get_path("registerWithTaints")),
        "ClusterConfiguration" => {}
        _ if talos::read(config, &root) => {}
        _ => return DocumentKind::Unknown,
    }
    let names = [(earlier.node, &config.naming.node), (earlier.host, &config.naming.host)];
    if names.iter().any(|(before, now)| before.is_some() && before != *now) {
        config.errors.push(root.format_error("an earlier document names another Node; use one file for each Node"));
    }
    DocumentKind::Known
}
