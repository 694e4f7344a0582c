//! Helpers for error messages.

/// Suggests the entry of `choices` that is closest to `input`, or lists them all.
pub fn suggest_choice(input: &str, choices: &[&str]) -> String {
    let normalize =
        |word: &str| word.chars().take(64).filter(char::is_ascii_alphanumeric).collect::<String>().to_lowercase();
    let input = normalize(input);
    let closest = choices.iter().map(|choice| (strsim::damerau_levenshtein(&input, &normalize(choice)), choice)).min();
    match closest {
        Some((distance, choice)) if distance <= 2 && distance < input.len() => format!("did you mean {choice}?"),
        _ => format!("use one of {}", choices.join(", ")),
    }
}

pub(crate) fn quote_truncated(text: &str) -> String {
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
