//! Targets for the annotation parsers and the feature gate flag.

use serde_json::json;
use taintsync_api::{
    FeatureGates, Kind, Propagation,
    conversion::{V1BETA1, convert_json},
    names::{self, API_VERSION, cluster_api::CONVERSION_DATA},
    text,
    v1beta2::Rollout,
    validation,
};
use taintsync_core::{
    Mode, decode,
    model::{Origin, Provenance, TaintId, taint_id_list},
};

/// An accepted taint list round-trips, and so do its IDs in the managed-taints annotation.
pub(crate) fn check_taints(input: &str) {
    let parsed = decode::decode_annotations(&[(names::TAINTS_ANNOTATION.into(), input.into())].into(), false);
    if !parsed.errors.is_empty() {
        return;
    }
    let taints = parsed.taints.unwrap();
    let formatted = taints.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
    assert_eq!(text::parse(&formatted, Propagation::Always).as_ref(), Ok(&taints));
    let listed = taint_id_list::format(taints.iter().map(TaintId::from));
    assert_eq!(taint_id_list::parse(&listed).count(), taints.len());
    assert!(taints.iter().all(|taint| taint_id_list::parse(&listed).any(|taint_id| taint_id == taint.into())));
}

/// The parser yields only IDs that `input` contains, and formatting is idempotent.
pub(crate) fn check_managed_taints(input: &str) {
    assert!(taint_id_list::parse(input).all(|taint_id| input.contains(&taint_id.to_string())));
    let normalized = taint_id_list::format(taint_id_list::parse(input));
    assert_eq!(taint_id_list::format(taint_id_list::parse(&normalized)), normalized);
}

/// The first line is the managed-taints annotation. The rest is `declared-by`, which round-trips unless it is damaged.
pub(crate) fn check_declared_by(input: &str) {
    let Some((listed, text)) = input.split_once('\n') else { return };
    let Some(parsed) = Provenance::parse(text, listed) else { return };
    let normalized = taint_id_list::format(taint_id_list::parse(listed));
    let formatted = parsed.format(&normalized);
    let reparsed = Provenance::parse(&formatted, &normalized).expect("a formatted `declared-by` must parse");
    assert_eq!(normalize_provenance(&reparsed), normalize_provenance(&parsed));
}

/// Returns the content of a `Provenance`, independent of the order and repetition of its taint IDs.
fn normalize_provenance(
    Provenance { entries, is_joining, overwritable_taints, overriding_taints }: &Provenance<'_>,
) -> (Vec<[String; 3]>, bool, [String; 2]) {
    let mut entries: Vec<_> = entries
        .iter()
        .map(|each| [each.name.to_string(), each.uid_chain.to_string(), taint_id_list::format(each.taint_ids.clone())])
        .collect();
    entries.sort();
    (
        entries,
        *is_joining,
        [overwritable_taints, overriding_taints].map(|taint_ids| taint_id_list::format(taint_ids.clone())),
    )
}

/// An accepted rollout is valid in a spec, and round-trips as JSON. The short form yields only a strategy that `input`
/// contains, and round-trips too.
pub(crate) fn check_rollout(input: &str) {
    let Ok(rollout) = input.parse::<Rollout>() else { return };
    assert_eq!(validation::spec(Kind::Machine, json!({"rollout": rollout}), false).errors, []);
    assert_eq!(json!(rollout).to_string().parse().as_ref(), Ok(&rollout));
    if input.trim_start().starts_with('{') {
        return;
    }
    let strategy = rollout.strategy.map_or_default(|strategy| format!("{strategy:?}"));
    assert!(input.contains(&strategy));
    let node_limit = rollout.max_evicting_nodes.map_or_default(|node_limit| node_limit.to_string());
    assert_eq!(format!("{strategy},{node_limit}").parse(), Ok(rollout));
}

/// The conversion annotation is rejected, or it round-trips.
pub(crate) fn check_conversion(input: &str) {
    for kind in Kind::ALL {
        let metadata = json!({"name": "a", "annotations": {CONVERSION_DATA: input}});
        let mut object = json!({"apiVersion": "cluster.x-k8s.io/v1beta1", "kind": kind.as_str(), "metadata": metadata});
        decode::decode_declaration(
            Mode::Instead,
            Origin::ClusterApi,
            kind,
            &serde_json::from_str(&object.to_string()).unwrap(),
        );
        object["apiVersion"] = V1BETA1.into();
        if convert_json(&mut object, API_VERSION).is_ok() {
            let new = object.clone();
            validation::spec(kind, new["spec"].clone(), false);
            convert_json(&mut object, V1BETA1).unwrap();
            convert_json(&mut object, API_VERSION).unwrap();
            assert_eq!(object, new);
        }
    }
}

/// The gate is disabled only if `input` sets it to a false value.
pub(crate) fn check_gates(input: &str) {
    if let Ok(FeatureGates { machine_taint_propagation: false }) = input.parse() {
        assert!(input.rsplit('=').next().unwrap().trim_start().starts_with(['f', 'F', '0']));
    }
}
