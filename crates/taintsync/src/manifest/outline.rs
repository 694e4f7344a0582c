//! Maps field paths to line numbers.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, SeqAccess, Visitor},
};
use serde_saphyr::Spanned;

/// A value's children as (path segment, line, children), sorted by segment. A segment is `.spec` or `[0]`.
#[derive(Default)]
pub(super) struct Outline(Vec<(String, u64, Outline)>);

/// Returns the line of the field at `path`, or of its nearest existing ancestor.
pub(super) fn find_line(root: &Spanned<Outline>, mut path: &str) -> u64 {
    let (mut line, mut outline) = (root.referenced.line(), &root.value);
    while let Some((segment, segment_line, child)) = outline.find_child(path) {
        (line, outline, path) = (*segment_line, child, &path[segment.len()..]);
    }
    line
}

impl Outline {
    /// Keys may contain dots, so the longest matching segment wins.
    fn find_child(&self, path: &str) -> Option<&(String, u64, Self)> {
        let mut ends = std::iter::once(path.len()).chain(path.rmatch_indices(['.', '[']).map(|(end, _)| end));
        let index =
            ends.find_map(|end| self.0.binary_search_by(|(segment, ..)| segment.as_str().cmp(&path[..end])).ok());
        self.0.get(index?)
    }

    fn sorted(mut self) -> Self {
        self.0.sort_unstable_by(|one, other| one.0.cmp(&other.0));
        self.0.shrink_to_fit();
        self
    }
}

impl<'de> Deserialize<'de> for Outline {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

macro_rules! visit_scalars {
    ($($visit:ident($($type:ty)?)),*) => {
        $(fn $visit<E>(self $(, _: $type)?) -> Result<Self, E> { Ok(self) })*
    };
}

impl<'de> Visitor<'de> for Outline {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    visit_scalars!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));
    visit_scalars!(visit_unit(), visit_none());

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(item) = items.next_element::<Spanned<Self>>()? {
            self.0.push((format!("[{}]", self.0.len()), item.referenced.line(), item.value));
        }
        Ok(self.sorted())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Self, A::Error> {
        while let Some((name, child)) = fields.next_entry::<Spanned<String>, Self>()? {
            self.0.push((format!(".{}", name.value), name.referenced.line(), child));
        }
        Ok(self.sorted())
    }
}
