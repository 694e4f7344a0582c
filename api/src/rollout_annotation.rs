//! Parses the annotation `taintsync.dev/rollout`.

use std::str::FromStr;

use crate::{
    hint,
    v1beta2::{Rollout, RolloutError, Strategy},
    validation,
};

/// Parses the annotation `taintsync.dev/rollout`: a JSON object with the fields of `spec.rollout`, or the short form,
/// which is a strategy, a number of Nodes, or both with a comma between them.
impl FromStr for Rollout {
    type Err = RolloutError;

    fn from_str(text: &str) -> Result<Self, RolloutError> {
        let text = text.trim();
        if text.starts_with('{') { parse_json(text) } else { parse_short_form(text) }.map_err(RolloutError)
    }
}

fn parse_json(text: &str) -> Result<Rollout, String> {
    let object = serde_json::from_str(text).map_err(|error| format!("is not valid JSON: {error}"))?;
    validation::decode_rollout(object).map_err(|errors| validation::summary(&errors))
}

fn parse_short_form(text: &str) -> Result<Rollout, String> {
    let choices = ["Paced", "BudgetsOnly", "Immediate", "a number of Nodes from 1", "a JSON object"];
    let mut rollout = Rollout::default();
    for token in text.split([',', '\n']).map(str::trim).filter(|token| !token.is_empty()) {
        let is_duplicate = match (token, token.parse::<u64>()) {
            ("Paced", _) => rollout.strategy.replace(Strategy::Paced).is_some(),
            ("BudgetsOnly", _) => rollout.strategy.replace(Strategy::BudgetsOnly).is_some(),
            ("Immediate", _) => rollout.strategy.replace(Strategy::Immediate).is_some(),
            (_, Ok(nodes @ 1..)) => rollout.max_evicting_nodes.replace(nodes.try_into().unwrap_or(i32::MAX)).is_some(),
            _ => return Err(hint::suggest_choice(token, &choices)),
        };
        if is_duplicate {
            return Err("give at most one strategy and one number, such as BudgetsOnly,3".into());
        }
    }
    if rollout == Rollout::default() { Err(hint::suggest_choice("", &choices)) } else { Ok(rollout) }
}
