use std::fmt::{Display, Write};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Newlines {
    Keep,
    Escape,
}

/// Escapes control and bidirectional formatting characters as JSON does.
pub(super) fn escape(text: &str, newlines: Newlines) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        let is_control =
            character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if is_control && !(newlines == Newlines::Keep && character == '\n') {
            let _ = write!(escaped, "\\u{:04x}", u32::from(character));
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// "1 Node", "2 Nodes".
pub(crate) fn format_count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// "a, b, c and 7 more".
pub(crate) fn format_list(items: impl ExactSizeIterator<Item = impl Display>, max_items: usize) -> String {
    let rest = items.len().saturating_sub(max_items);
    let shown = items.take(max_items).map(|item| item.to_string()).collect::<Vec<_>>().join(", ");
    if rest == 0 { shown } else { format!("{shown} and {rest} more") }
}
