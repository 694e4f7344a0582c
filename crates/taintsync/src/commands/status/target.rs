//! A declaration named on the command line.

use std::{fmt, str::FromStr};

use taintsync_api::Kind;
use taintsync_core::model::{ObjectRef, Origin};

pub(super) const NOT_FOUND_HINT: &str = "check the namespace, and that the CRDs are installed";

/// `KIND/NAME`, where the kind is in any letter case, singular or plural, and may end in its API group.
#[derive(Clone)]
pub(super) struct Target {
    kind: Kind,
    origin: Option<Origin>,
    name: String,
}

impl Target {
    pub(super) fn matches(&self, id: &ObjectRef) -> bool {
        self.kind == id.kind && self.origin.is_none_or(|origin| origin == id.origin) && *self.name == *id.name
    }
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (label, name) = text.split_once('/').ok_or("write it as KIND/NAME, such as machinepool/gpu")?;
        let label = label.to_lowercase();
        let (word, group) = label.split_once('.').map_or((&*label, None), |(word, group)| (word, Some(group)));
        let kind = Kind::ALL.into_iter().find(|kind| kind.as_str().eq_ignore_ascii_case(word) || kind.plural() == word);
        let kind = kind.ok_or_else(|| format!("the kind is one of {}", Kind::ALL.map(Kind::as_str).join(", ")))?;
        let origin = group
            .map(|group| Origin::from_api_version(&format!("{group}/")).ok_or("that API group has no declarations"));
        Ok(Self { kind, origin: origin.transpose()?, name: name.into() })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.origin.unwrap_or(Origin::Taintsync).qualified_kind(self.kind), self.name)
    }
}
