//! Resource quantities: what a Pod requests, and what a Node can allocate.

use std::collections::BTreeMap;

use serde::Deserialize;

/// The resource that limits how many Pods a Node runs. Each Pod requests one.
pub const POD_COUNT: &str = "pods";

/// Quantities by resource name, in thousandths. It has no zero entries.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(from = "BTreeMap<Box<str>, String>")]
pub struct Resources(BTreeMap<Box<str>, i64>);

impl From<BTreeMap<Box<str>, String>> for Resources {
    fn from(quantities: BTreeMap<Box<str>, String>) -> Self {
        let parsed = quantities.into_iter().filter_map(|(name, text)| Some((name, parse_millis(&text)?)));
        Self(parsed.filter(|(_, millis)| *millis > 0).collect())
    }
}

impl Resources {
    pub fn get(&self, name: &str) -> i64 {
        self.0.get(name).copied().unwrap_or(0)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, i64)> {
        self.0.iter().map(|(name, millis)| (&**name, *millis))
    }

    pub fn set(&mut self, name: &str, millis: i64) {
        match self.0.get_mut(name) {
            _ if millis <= 0 => drop(self.0.remove(name)),
            Some(quantity) => *quantity = millis,
            None => drop(self.0.insert(name.into(), millis)),
        }
    }

    /// Replaces each quantity that `other` has with `combine(own, other's)`.
    pub fn merge(&mut self, other: &Self, combine: fn(i64, i64) -> i64) {
        for (name, millis) in other.iter() {
            self.set(name, combine(self.get(name), millis));
        }
    }
}

/// Parses a quantity such as `500m`, `1.5Gi` or `2e3`. The result is rounded up and saturates.
fn parse_millis(text: &str) -> Option<i64> {
    let (number, suffix) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let find_index = |suffixes: &[&str]| suffixes.iter().zip(0..).find(|(each, _)| **each == suffix).map(|(_, i)| i);
    let (factor, exponent): (u128, i32) = match find_index(&["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]) {
        Some(index) => (1024 << (10 * index), 0),
        None => match find_index(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]) {
            Some(index) => (1, 3 * index - 9),
            None => (1, suffix.strip_prefix(['e', 'E'])?.parse().ok()?),
        },
    };
    let exponent = exponent.saturating_add(3).saturating_sub(fraction.len().try_into().ok()?);
    let (value, scale) = (digits.saturating_mul(factor), 10_u128.saturating_pow(exponent.unsigned_abs()));
    let millis = if exponent < 0 { value.div_ceil(scale) } else { value.saturating_mul(scale) };
    Some(millis.try_into().unwrap_or(i64::MAX))
}

#[cfg(test)]
mod tests {
    use super::parse_millis;

    #[test]
    fn quantities_are_parsed_in_thousandths() {
        let cases = [("4", 4000), ("250m", 250), ("0.5", 500), ("100n", 1), ("1.5Ki", 1_536_000), ("2k", 2_000_000)];
        for (text, expected) in cases.into_iter().chain([("12e2", 1_200_000), ("1Gi", 1000 << 30), ("8Ei", i64::MAX)]) {
            assert_eq!(parse_millis(text), Some(expected), "{text}");
        }
        assert_eq!([parse_millis(""), parse_millis("1x"), parse_millis("-1")], [None; 3]);
    }
}
