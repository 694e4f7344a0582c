//! Fuzzes taintsync's own parsers. `TAINTSYNC_FUZZ` selects the target; the script `run` builds and starts it.
#![no_main]

mod annotations;
mod commands;
mod mutator;
mod node;

// The command line is a binary crate, so its modules are included by path.
#[path = "../../taintsync/src/flags.rs"]
#[expect(dead_code)]
mod flags;
#[path = "../../taintsync/src/commands/import/mod.rs"]
mod import;
#[path = "../../taintsync/src/manifest/mod.rs"]
#[expect(dead_code, unused_imports)]
mod manifest;
#[path = "../../taintsync/src/output/mod.rs"]
#[expect(dead_code, unused_imports)]
mod output;
#[path = "../../taintsync/src/commands/validate.rs"]
mod validate;

use std::{env, sync::LazyLock};

enum Target {
    Text(fn(&str)),
    Bytes(fn(&[u8])),
}

/// Each has a file of the same name in `seeds`.
static TARGET: LazyLock<Target> = LazyLock::new(|| match env::var("TAINTSYNC_FUZZ").unwrap_or_default().as_str() {
    "taints" => Target::Text(annotations::check_taints),
    "managed-taints" => Target::Text(annotations::check_managed_taints),
    "declared-by" => Target::Text(annotations::check_declared_by),
    "rollout" => Target::Text(annotations::check_rollout),
    "conversion" => Target::Text(annotations::check_conversion),
    "gates" => Target::Text(annotations::check_gates),
    "decide" => Target::Text(node::check_decide),
    "validate" => Target::Bytes(commands::check_validate),
    "import" => Target::Bytes(commands::check_import),
    other => panic!("TAINTSYNC_FUZZ={other:?} is not a known target"),
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| match *TARGET {
    Target::Text(check) => check(&String::from_utf8_lossy(bytes)),
    Target::Bytes(check) => check(bytes),
});

libfuzzer_sys::fuzz_mutator!(|bytes: &mut [u8], length: usize, max_length: usize, seed: u32| {
    let mut rng = fastrand::Rng::with_seed(seed.into());
    if rng.bool()
        && let Ok(text) = str::from_utf8(&bytes[..length])
        && text.contains('{')
        && let Some(text) = mutator::mutate_structure(text, &mut rng)
        && text.len() <= max_length
    {
        bytes[..text.len()].copy_from_slice(text.as_bytes());
        return text.len();
    }
    libfuzzer_sys::fuzzer_mutate(bytes, length, max_length)
});
