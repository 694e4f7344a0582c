//! Fuzzes the parsers that we wrote, with mutations of valid input. `crates/fuzz` goes further, guided by coverage.

use taintsync_api::{
    FeatureGates, Kind, Propagation,
    conversion::{V1BETA1, convert_json},
    names::API_VERSION,
    text,
    v1beta2::Rollout,
    validation,
};
use taintsync_core::{
    Mode, decode,
    model::{Origin, Provenance, taint_id_list},
};

use crate::harness::*;

const PIECES: [&str; 29] = [
    ",",
    ":",
    "=",
    " ",
    "\n",
    "\r",
    "\t",
    "/",
    "@",
    "*",
    "0",
    "-",
    "Immediate",
    "\"",
    "{",
    "}",
    "[",
    "]",
    "null",
    "7",
    "é",
    "\u{a0}",
    "\0",
    "NoExecute",
    "true",
    "\"spec\":",
    "\"taints\":",
    "\"status\":",
    "\"template\":",
];

fn fuzz(seeds: &[&str], check: impl Fn(&str)) {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..super::size(10_000, 200_000) {
        let mut input = seeds[random.usize(..seeds.len())].to_owned();
        for _ in 0..random.usize(1..4) {
            let start = input.floor_char_boundary(random.usize(..=input.len()));
            let end = input.floor_char_boundary(start + random.usize(..8) * random.usize(..2));
            let piece = if random.bool() {
                PIECES[random.usize(..PIECES.len())].into()
            } else {
                input[start..end].repeat(random.usize(..3))
            };
            input.replace_range(start..end, &piece);
        }
        assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| check(&input))).is_ok(), "on {input:?}");
    }
}

#[test]
fn valid_taint_text_survives_a_round_trip() {
    fuzz(&["team=ml:NoSchedule, example.com/edge:NoExecute,", "a=:PreferNoSchedule"], |input| {
        let Ok(taints) = text::parse(input, Propagation::Always) else { return };
        if validation::taints(&taints, "", false).is_empty() {
            let written = taints.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
            assert_eq!(text::parse(&written, Propagation::Always), Ok(taints));
        }
    });
}

#[test]
fn the_managed_taints_annotation_parses_only_its_own_entries_and_formats_idempotently() {
    fuzz(&["a:NoSchedule,example.com/b:NoExecute", ""], |input| {
        assert!(taint_id_list::parse(input).all(|slot| input.contains(&slot.to_string())));
        let repaired = taint_id_list::format(taint_id_list::parse(input));
        assert_eq!(taint_id_list::format(taint_id_list::parse(&repaired)), repaired);
    });
}

#[test]
fn declared_by_is_rejected_or_survives_a_round_trip() {
    const MANAGED_TAINTS: &str = "a:NoSchedule,example.com/b:NoExecute";
    let meaning = |provenance: &Provenance<'_>| {
        let declarers = provenance.entries.iter();
        let mut declarers: Vec<_> = declarers
            .map(|each| {
                [each.name.to_string(), each.uid_chain.to_string(), taint_id_list::format(each.taint_ids.clone())]
            })
            .collect();
        declarers.sort();
        (
            declarers,
            provenance.is_joining,
            [&provenance.overwritable_taints, &provenance.overriding_taints]
                .map(|slots| taint_id_list::format(slots.clone())),
        )
    };
    let seeds = [
        "v1 Machine/a@1a2b3c4d.5e6f7a8b=a:NoSchedule MachinePool/p@1a2b3c4d.9c0d1e2f=*",
        "v1 unknown@gone joining unsure=a:NoSchedule,c:NoExecute winners=a:NoSchedule",
    ];
    fuzz(&seeds, |input| {
        let Some(read) = Provenance::parse(input, MANAGED_TAINTS) else { return };
        let written = read.format(MANAGED_TAINTS);
        assert_eq!(meaning(&Provenance::parse(&written, MANAGED_TAINTS).unwrap()), meaning(&read));
    });
}

#[test]
fn a_rollout_annotation_is_rejected_or_every_token_is_used() {
    fuzz(&["BudgetsOnly,3", " 12 ,\nPaced", "Immediate", "2147483647"], |input| {
        let Ok(rollout) = input.parse::<Rollout>() else { return };
        if input.trim_start().starts_with('{') {
            return;
        }
        let words: Vec<_> = input.split([',', '\n']).map(str::trim).filter(|word| !word.is_empty()).collect();
        let (numbers, names): (Vec<&str>, Vec<&str>) = words.iter().partition(|word| word.parse::<u64>().is_ok());
        let numbers = numbers.iter().map(|number| number.parse().unwrap_or(i32::MAX));
        assert_eq!(names, Vec::from_iter(rollout.strategy.map(|strategy| format!("{strategy:?}"))));
        assert_eq!(numbers.collect::<Vec<_>>(), Vec::from_iter(rollout.max_evicting_nodes));
        assert!(!words.is_empty() && rollout.max_evicting_nodes != Some(0));
    });
}

#[test]
fn a_json_rollout_annotation_is_accepted_only_if_it_is_valid_in_a_spec() {
    let seeds = [
        r#"{"strategy":"Paced","maxEvictingNodes":2,"capacityCheck":"Disabled","cordon":true}"#,
        r#"{"podRules":[{"ownerKind":"Job.batch","labelSelector":{"matchLabels":{"a":"b"}},"action":"Skip"}]}"#,
    ];
    fuzz(&seeds, |input| {
        let Ok(object @ Value::Object(_)) = input.parse::<Value>() else { return };
        let checked = validation::spec(Kind::Machine, json!({"rollout": object}), false);
        assert_eq!(input.parse::<Rollout>().ok(), checked.errors.is_empty().then_some(checked.spec.rollout));
    });
}

#[test]
fn a_conversion_annotation_fails_or_survives_a_round_trip_and_is_read_without_a_panic() {
    let lists = json!({"taints": declared(&["a=1:NoSchedule"]), "absentTaints": [{"key": "b"}]});
    let seeds = [
        json!({"spec": lists, "status": lists}).to_string(),
        json!({"spec": {"template": {"spec": lists}, "rollout": {"maxEvictingNodes": 2}}}).to_string(),
    ];
    fuzz(&[&seeds[0], &seeds[1]], |input| {
        for kind in [Kind::Machine, Kind::MachinePool] {
            let mut old =
                object(V1BETA1, kind.as_str(), "a").with(annotated("cluster.x-k8s.io/conversion-data", input));
            decode::decode_declaration(
                Mode::Instead,
                Origin::ClusterApi,
                kind,
                &serde_json::from_str(&old.to_string()).unwrap(),
            );
            if convert_json(&mut old, API_VERSION).is_ok() {
                let new = old.clone();
                validation::spec(kind, new["spec"].clone(), false);
                convert_json(&mut old, V1BETA1).unwrap();
                convert_json(&mut old, API_VERSION).unwrap();
                assert_eq!(old, new);
            }
        }
    });
}

#[test]
fn the_gate_is_off_only_if_the_text_says_so() {
    fuzz(&["MachineTaintPropagation=true", "MachineTaintPropagation=true,MachineTaintPropagation=false"], |input| {
        if let Ok(FeatureGates { machine_taint_propagation: false }) = input.parse() {
            assert!(input.rsplit('=').next().unwrap().trim_start().starts_with(['f', 'F', '0']));
        }
    });
}
