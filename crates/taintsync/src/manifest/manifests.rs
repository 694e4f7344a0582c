//! Selects the declarations and Nodes among the documents, and validates the declarations.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use taintsync_api::{
    Kind,
    names::{self, cluster_api},
};
use taintsync_core::model::Origin;

use super::{
    cluster_api::check_cluster_api_object,
    document::{Document, InputError},
    native::check_native_object,
    reader::read_documents,
};

pub(crate) struct Manifests {
    /// `taintsync.dev` objects, converted to v1beta2, and Cluster API objects.
    pub(crate) documents: Vec<(Origin, Document)>,
    pub(crate) nodes: Vec<Document>,
    /// How many documents are of other kinds, Nodes included.
    pub(crate) others: usize,
    pub(crate) errors: Vec<InputError>,
}

pub(crate) fn read_manifests(paths: &[PathBuf]) -> Result<Manifests> {
    let (documents, errors) = read_documents(paths)?;
    let mut manifests = Manifests { documents: Vec::new(), nodes: Vec::new(), others: 0, errors };
    for mut document in documents {
        let (api_version, kind) = (document.get_str("apiVersion"), document.get_str("kind"));
        // A misspelled `apiVersion` counts as taintsync's, so that it is reported instead of skipped.
        let is_native = api_version.to_lowercase().contains("taintsync")
            || (Kind::named(kind).is_some() && !api_version.contains('/'));
        let (origin, errors) = if is_native {
            (Origin::Taintsync, check_native_object(&mut document.value))
        } else if api_version.contains(cluster_api::GROUP) {
            (Origin::ClusterApi, check_cluster_api_object(&document.value))
        } else {
            manifests.others += 1;
            let word = kind.trim_matches(|character: char| !character.is_alphanumeric());
            if word.eq_ignore_ascii_case("Node") && !api_version.contains('/') {
                manifests.nodes.push(document);
            }
            continue;
        };
        let mut errors: Vec<_> = errors.into_iter().map(|error| document.to_input_error(error)).collect();
        errors.sort_by_key(|error| error.line);
        manifests.errors.append(&mut errors);
        manifests.documents.push((origin, document));
    }
    Ok(manifests)
}

impl Manifests {
    /// Fails if there is neither a declaration nor an error, as when a path is wrong.
    pub(crate) fn require_declarations(&self) -> Result<()> {
        let is_empty = self.documents.is_empty() && self.errors.is_empty();
        ensure!(!is_empty, "the input has no object of {} or {}", names::GROUP, cluster_api::GROUP);
        Ok(())
    }
}
