use std::{
    borrow::Borrow,
    collections::{BTreeSet, hash_map::Entry},
    hash::Hash,
};

use foldhash::HashMap;

/// A map from a key to an ordered set of values. It stores no empty sets.
#[derive(Clone, Debug)]
pub struct MultiMap<K, V>(HashMap<K, Values<V>>);

/// Most keys have one value, and a `BTreeSet` allocates for eleven.
#[derive(Clone, Debug)]
enum Values<V> {
    One(V),
    Many(BTreeSet<V>),
}

impl<K, V> Default for MultiMap<K, V> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<K: Eq + Hash, V: Ord + Clone> MultiMap<K, V> {
    pub fn insert(&mut self, key: K, value: V) {
        match self.0.entry(key) {
            Entry::Vacant(entry) => drop(entry.insert(Values::One(value))),
            Entry::Occupied(entry) => match entry.into_mut() {
                Values::One(only) if *only == value => {}
                Values::Many(values) => drop(values.insert(value)),
                values @ Values::One(_) => *values = Values::Many(values.iter().cloned().chain([value]).collect()),
            },
        }
    }

    pub fn remove(&mut self, key: &K, value: &V) {
        let was_last = self.0.get_mut(key).is_some_and(|values| match values {
            Values::One(only) => only == value,
            Values::Many(values) => values.remove(value) && values.is_empty(),
        });
        if was_last {
            self.0.remove(key);
        }
    }

    /// The values of `key`, in order.
    pub fn get<'a, Q>(&'a self, key: &Q) -> impl DoubleEndedIterator<Item = &'a V> + use<'a, K, V, Q>
    where
        K: Borrow<Q>,
        Q: Eq + Hash + ?Sized,
    {
        self.0.get(key).into_iter().flat_map(Values::iter)
    }
}

impl<V> Values<V> {
    fn iter(&self) -> impl DoubleEndedIterator<Item = &V> {
        let (one, many) = match self {
            Self::One(value) => (Some(value), None),
            Self::Many(values) => (None, Some(values)),
        };
        one.into_iter().chain(many.into_iter().flatten())
    }
}
