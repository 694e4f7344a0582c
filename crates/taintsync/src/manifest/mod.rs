//! Reads and validates manifests.

mod cluster_api;
mod document;
mod manifests;
mod native;
mod outline;
mod parser;
mod reader;
mod taints;
mod walk;

pub(crate) use self::{
    document::{Document, InputError, fail_on_errors},
    manifests::{Manifests, read_manifests},
    native::{TAINT_ANNOTATIONS, check_native_object, check_node},
    reader::{FileReader, ParsedFile, expand_path, has_yaml_extension, read_text_file},
    taints::{check_core_taint, is_template},
    walk::{Visit, walk},
};
