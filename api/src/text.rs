//! The text form of taints: `key=value:Effect` or `key:Effect`, separated by commas.

use std::fmt;

use k8s_openapi::api::core::v1::Taint;

use crate::{
    hint,
    taint::{Effect, MachineTaint, Propagation},
};

/// Why a taint could not be read.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TextError {
    /// There is no `:Effect`.
    #[error("{0:?} has no effect; write it as key=value:NoSchedule or key:NoSchedule")]
    NoEffect(String),
    /// What follows the colon is not an effect.
    #[error("{taint:?} has an unknown effect; {hint}")]
    UnknownEffect {
        /// The text of the taint.
        taint: String,
        /// How to fix it.
        hint: String,
    },
}

/// Reads a list. Spaces, line breaks and a trailing comma are fine. Keys and values are left to
/// [`validation`](crate::validation).
///
/// ```
/// # use taintsync_api::{Propagation, text};
/// let taints = text::parse("team=ml:NoSchedule, edge:NoExecute,", Propagation::Always)?;
/// assert_eq!(taints[1].to_string(), "edge:NoExecute");
/// # Ok::<(), text::TextError>(())
/// ```
pub fn parse(list: &str, propagation: Propagation) -> Result<Vec<MachineTaint>, TextError> {
    let entries = list.split([',', '\n']).map(str::trim).filter(|entry| !entry.is_empty());
    entries.map(|entry| parse_one(entry, propagation)).collect()
}

/// Reads one taint.
pub fn parse_one(entry: &str, propagation: Propagation) -> Result<MachineTaint, TextError> {
    let (pair, effect) = entry.rsplit_once(':').ok_or_else(|| TextError::NoEffect(entry.into()))?;
    let effect = parse_effect(effect.trim(), entry)?;
    let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
    let value = Some(value.trim()).filter(|value| !value.is_empty()).map(String::from);
    Ok(MachineTaint { key: key.trim().into(), value, effect, propagation })
}

/// Reads an effect. An error names `taint` as the one that has it.
fn parse_effect(effect: &str, taint: &str) -> Result<Effect, TextError> {
    Effect::named(effect).ok_or_else(|| TextError::UnknownEffect {
        taint: taint.into(),
        hint: hint::suggest_choice(effect, &Effect::ALL.map(Effect::as_str)),
    })
}

/// Writes a taint as kubectl does.
#[doc(hidden)]
pub fn write(f: &mut fmt::Formatter<'_>, key: &str, value: Option<&str>, effect: Effect) -> fmt::Result {
    match value {
        Some(value) => write!(f, "{key}={value}:{effect}"),
        None => write!(f, "{key}:{effect}"),
    }
}

impl fmt::Display for MachineTaint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write(f, &self.key, self.value.as_deref(), self.effect)
    }
}

/// Gives an [`Always`](Propagation::Always) taint. It fails only for an unknown effect.
impl TryFrom<Taint> for MachineTaint {
    type Error = TextError;

    fn try_from(taint: Taint) -> Result<Self, TextError> {
        let effect = parse_effect(&taint.effect, &taint.key)?;
        Ok(Self { value: taint.value.filter(|value| !value.is_empty()), ..Self::always(taint.key, effect) })
    }
}

/// Gives an [`Always`](Propagation::Always) taint. It fails only for an unknown effect.
impl TryFrom<&Taint> for MachineTaint {
    type Error = TextError;

    fn try_from(taint: &Taint) -> Result<Self, TextError> {
        taint.clone().try_into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_and_format(list: &str) -> Result<String, String> {
        let taints = parse(list, Propagation::Always).map_err(|error| error.to_string())?;
        Ok(taints.iter().map(ToString::to_string).collect::<Vec<_>>().join("|"))
    }

    #[test]
    fn whitespace_and_trailing_commas_are_ignored() {
        for list in ["team=ml:NoSchedule, edge:NoExecute,", " team = ml : NoSchedule\r\nedge=:NoExecute\n"] {
            assert_eq!(parse_and_format(list).unwrap(), "team=ml:NoSchedule|edge:NoExecute");
        }
    }

    #[test]
    fn errors_suggest_a_fix() {
        assert!(parse_and_format("team=ml").unwrap_err().contains("\"team=ml\" has no effect"));
        assert!(parse_and_format("a:NO_SCHEDULE").unwrap_err().ends_with("did you mean NoSchedule?"));
        let error = parse_and_format("a:Drain").unwrap_err();
        assert!(error.ends_with("use one of NoSchedule, PreferNoSchedule, NoExecute"));
    }
}
