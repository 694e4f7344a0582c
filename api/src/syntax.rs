//! The syntax of keys, values and names. The CRD schema uses these patterns and lengths.

use std::sync::LazyLock;

use regex::Regex;

use crate::hint::quote_truncated;

pub(crate) const MAX_NAME_LENGTH: usize = 63;
pub(crate) const MAX_PREFIX_LENGTH: usize = 253;
pub(crate) const MAX_KEY_LENGTH: usize = MAX_PREFIX_LENGTH + 1 + MAX_NAME_LENGTH;

pub(crate) const KEY: &str = r"^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$";
pub(crate) const VALUE: &str = "^[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$";
pub(crate) const NAMESPACE: &str = "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$";
pub(crate) const OBJECT_NAME: &str = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$";
pub(crate) const GROUP_KIND: &str = r"^[A-Za-z]([-A-Za-z0-9]{0,61}[A-Za-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$";

const ENDS_RULE: &str = "with a letter or digit at each end";
const NAME_RULE: &str = "1 to 63 letters, digits, '-', '_' or '.', with a letter or digit at each end";

#[expect(clippy::expect_used, reason = "the patterns are constants")]
static PATTERNS: LazyLock<[Regex; 3]> =
    LazyLock::new(|| [KEY, VALUE, GROUP_KIND].map(|text| Regex::new(text).expect("valid")));

pub(crate) fn validate_qualified_name(key: &str) -> garde::Result {
    if PATTERNS[0].is_match(key) && key.find('/').is_none_or(|prefix| prefix <= MAX_PREFIX_LENGTH) {
        return Ok(());
    }
    let prefix = format!("an optional lower-case DNS name of at most {MAX_PREFIX_LENGTH} characters and '/'");
    Err(garde::Error::new(format!("{} is not a valid key; use {NAME_RULE}, after {prefix}", quote_truncated(key))))
}

#[expect(clippy::trivially_copy_pass_by_ref, reason = "garde passes its context by reference")]
pub(crate) fn validate_value(value: &str, (): &()) -> garde::Result {
    if PATTERNS[1].is_match(value) {
        Ok(())
    } else if value.is_empty() {
        Err(garde::Error::new("must not be empty; omit the field for a taint with no value"))
    } else {
        Err(garde::Error::new(format!("{} is not a valid value; use {NAME_RULE}", quote_truncated(value))))
    }
}

#[expect(clippy::trivially_copy_pass_by_ref, reason = "garde passes its context by reference")]
pub(crate) fn validate_namespace(name: &str, (): &()) -> garde::Result {
    if name.len() <= MAX_NAME_LENGTH && !name.contains('.') && is_dns_name(name) {
        return Ok(());
    }
    let rule = format!("1 to {MAX_NAME_LENGTH} lower-case letters, digits or '-', {ENDS_RULE}");
    Err(garde::Error::new(format!("{} is not a valid namespace; use {rule}", quote_truncated(name))))
}

#[expect(clippy::trivially_copy_pass_by_ref, reason = "garde passes its context by reference")]
pub(crate) fn validate_object_name(name: &str, (): &()) -> garde::Result {
    if is_dns_name(name) {
        return Ok(());
    }
    let rule = format!("1 to {MAX_PREFIX_LENGTH} lower-case letters, digits, '-' or '.', {ENDS_RULE}");
    Err(garde::Error::new(format!("{} is not a valid name; use {rule}", quote_truncated(name))))
}

#[expect(clippy::trivially_copy_pass_by_ref, reason = "garde passes its context by reference")]
pub(crate) fn validate_group_kind(group_kind: &str, (): &()) -> garde::Result {
    if group_kind.len() <= MAX_KEY_LENGTH && PATTERNS[2].is_match(group_kind) {
        return Ok(());
    }
    let rule = format!("Kind.group, such as StatefulSet.apps, in at most {MAX_KEY_LENGTH} characters");
    Err(garde::Error::new(format!("{} is not a valid kind; use {rule}", quote_truncated(group_kind))))
}

/// Checks a label, and says what is wrong with it.
#[doc(hidden)]
pub fn label(key: &str, label_value: &str) -> Result<(), String> {
    let checked_value = if label_value.is_empty() { Ok(()) } else { validate_value(label_value, &()) };
    validate_qualified_name(key).and(checked_value).map_err(|error| error.to_string())
}

/// Whether this can be the name of an object.
#[doc(hidden)]
pub fn is_dns_name(name: &str) -> bool {
    // The prefix of a key is just such a name.
    validate_qualified_name(&format!("{name}/a")).is_ok()
}
