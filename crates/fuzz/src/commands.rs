//! Targets for the commands that read files. They may reject any input, but must not panic, hang or exhaust memory.

use std::{fs, ops::ControlFlow::Continue};

use clap::Parser;
use futures::FutureExt;

use crate::{
    import::Import,
    manifest::{FileReader, Visit, walk},
    validate::Validate,
};

/// Relative to the target's own working directory, which `run` creates.
const INPUT_FILE: &str = "input.yaml";

#[derive(Parser)]
enum Command {
    Validate(Validate),
    Import(Import),
}

fn execute(arguments: &[&str], bytes: &[u8]) {
    fs::write(INPUT_FILE, bytes).unwrap();
    let result = match Command::parse_from([&["taintsync"], arguments, &["-f", INPUT_FILE]].concat()) {
        Command::Validate(command) => command.execute(),
        Command::Import(command) => command.execute().now_or_never().expect("an import from files must not await"),
    };
    assert!(result.err().is_none_or(|error| !error.to_string().is_empty()));
}

pub(crate) fn check_validate(bytes: &[u8]) {
    execute(&["validate"], bytes);
}

pub(crate) fn check_import(bytes: &[u8]) {
    if !may_reference_external_file(bytes) {
        let argument_lists: [&[_]; 3] = [&["import"], &["import", "--node=a"], &["import", "--node-selector=pool=a"]];
        execute(argument_lists[bytes.len() % argument_lists.len()], bytes);
    }
}

/// A talconfig names files for `import` to read. Generated names must stay within the working directory.
fn may_reference_external_file(bytes: &[u8]) -> bool {
    let Ok(contents) = FileReader::default().read_bytes(INPUT_FILE.into(), bytes) else { return false };
    let mut found = false;
    for document in &contents.documents {
        walk(&document.value, |Visit { path, value, .. }| {
            let text = value.as_str().unwrap_or_default();
            let is_path = text.starts_with('@') || path.contains("extraManifests");
            found |= is_path && (text.contains('/') || text.contains(".."));
            Continue(())
        });
    }
    found
}
