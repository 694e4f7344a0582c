//! A structure-aware mutator. A byte-level mutation nearly always gives a syntax error, which never reaches our code.

use fastrand::Rng;
use serde_json::{Value, json};

/// Returns `text` with one value replaced, if it is YAML or has a line of JSON.
pub(crate) fn mutate_structure(text: &str, rng: &mut Rng) -> Option<String> {
    let json_lines = text.lines().filter_map(|line| Some((line, line.parse().ok().filter(Value::is_object)?)));
    if let Some((line, mut value)) = rng.choice(json_lines.collect::<Vec<_>>()) {
        replace_random_value(&mut value, rng)?;
        return Some(text.replacen(line, &value.to_string(), 1));
    }
    let mut documents: Vec<Value> = serde_saphyr::from_multiple(text).ok()?;
    replace_random_value(rng.choice(&mut documents)?, rng)?;
    Some(documents.iter().map(Value::to_string).collect::<Vec<_>>().join("\n---\n"))
}

fn replace_random_value(root: &mut Value, rng: &mut Rng) -> Option<()> {
    let mut pointers = Vec::new();
    collect_pointers(root, "", &mut pointers);
    let other = root.pointer(rng.choice(&pointers)?)?.clone();
    let value = root.pointer_mut(rng.choice(&pointers)?)?;
    *value = match (rng.u8(..8), value.take()) {
        (0, _) => other,
        (1, old) => json!([old, other]),
        (2, Value::Array(items)) => [items.clone(), items].concat().into(),
        (2..6, Value::String(text)) => mutate_string(text).into(),
        (2..6, Value::Object(mut fields)) if !fields.is_empty() => {
            let name = rng.choice(fields.keys().collect::<Vec<_>>())?.clone();
            let field = fields.remove(&name)?;
            fields.extend(rng.bool().then(|| (mutate_string(name), field)));
            fields.into()
        }
        _ => rng.choice([json!(null), json!(true), json!(-1), json!(u64::MAX), json!(""), json!([]), json!({})])?,
    };
    Some(())
}

fn mutate_string(text: String) -> String {
    let (length, mut bytes) = (text.len(), text.into_bytes());
    let max_length = length + 64;
    bytes.resize(max_length, 0);
    let length = libfuzzer_sys::fuzzer_mutate(&mut bytes, length, max_length);
    String::from_utf8_lossy(&bytes[..length]).into()
}

fn collect_pointers(value: &Value, pointer: &str, pointers: &mut Vec<String>) {
    let fields = value.as_object().into_iter().flatten();
    let fields = fields.map(|(name, field)| (name.replace('~', "~0").replace('/', "~1"), field));
    let items = value.as_array().into_iter().flatten().enumerate().map(|(index, item)| (index.to_string(), item));
    for (segment, child) in fields.chain(items) {
        let pointer = format!("{pointer}/{segment}");
        collect_pointers(child, &pointer, pointers);
        pointers.push(pointer);
    }
}
