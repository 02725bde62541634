//! Lists and ordered maps of values.

use std::{collections::BTreeMap, fmt, sync::Arc};

use indexmap::{Equivalent, IndexSet};

use crate::{Error, Result, Value};

/// A list or an ordered map of values, with string metadata. It moves in one exchange, and is
/// cheap to clone.
#[derive(Clone, PartialEq, Eq)]
pub struct Bundle<T = Value> {
    outline: Arc<Outline>,
    members: Arc<[T]>,
}

#[derive(Clone, Default, Eq)]
struct Outline {
    names: Option<Names>,
    is_tuple: bool,
    metadata: BTreeMap<String, String>,
}

/// What a member of a map goes by. The name `"1"` and the integer 1 are different keys.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum MemberKey<'a> {
    /// A name.
    Name(&'a str),
    /// An integer.
    Integer(i128),
}

impl fmt::Debug for MemberKey<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Integer(integer) => integer.fmt(f),
        }
    }
}

/// A key as it is kept, with an integer in decimal. It hashes as the pair that looks it up.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Name {
    text: Box<str>,
    is_integer: bool,
}

pub(super) type Names = IndexSet<Name>;

impl Name {
    fn key(&self) -> MemberKey<'_> {
        let integer = self.is_integer.then(|| self.text.parse().ok()).flatten();
        integer.map_or(MemberKey::Name(&self.text), MemberKey::Integer)
    }
}

impl Equivalent<Name> for (&str, bool) {
    fn equivalent(&self, name: &Name) -> bool {
        *self == (&*name.text, name.is_integer)
    }
}

impl PartialEq for Outline {
    /// Sets are equal in any order, but members go by their places.
    fn eq(&self, other: &Self) -> bool {
        let [ours, theirs] = [self, other].map(|it| it.names.as_ref().map(IndexSet::as_slice));
        ours == theirs && self.is_tuple == other.is_tuple && self.metadata == other.metadata
    }
}

impl Bundle {
    /// A list.
    pub fn list(members: impl IntoIterator<Item = impl Into<Value>>) -> Self {
        Self::assemble(None, members.into_iter().map(Into::into).collect())
    }

    /// A list that Python takes as a tuple.
    pub fn tuple(members: impl IntoIterator<Item = impl Into<Value>>) -> Self {
        Self::list(members).into_tuple_if(true)
    }

    /// A map whose keys may be integers, in this order.
    ///
    /// # Errors
    /// `InvalidArgument` if a key repeats.
    pub fn keyed<'a>(
        members: impl IntoIterator<Item = (MemberKey<'a>, impl Into<Value>)>,
    ) -> Result<Self> {
        let (mut names, mut values) = (Names::new(), Vec::new());
        for (key, value) in members {
            add_key(&mut names, key)?;
            values.push(value.into());
        }
        Ok(Self::assemble(Some(names), values))
    }

    /// A map that keeps this order.
    ///
    /// # Errors
    /// `InvalidArgument` if a name repeats.
    pub fn map(
        members: impl IntoIterator<Item = (impl Into<String>, impl Into<Value>)>,
    ) -> Result<Self> {
        let (mut names, mut values) = (IndexSet::new(), Vec::new());
        for (name, value) in members {
            add_name(&mut names, Name { text: name.into().into(), is_integer: false })?;
            values.push(value.into());
        }
        Ok(Self::assemble(Some(names), values))
    }
}

pub(super) fn add_key(names: &mut Names, key: MemberKey<'_>) -> Result<()> {
    let (text, is_integer) = match key {
        MemberKey::Name(name) => (name.into(), false),
        MemberKey::Integer(integer) => (integer.to_string().into(), true),
    };
    add_name(names, Name { text, is_integer })
}

fn add_name(names: &mut Names, name: Name) -> Result<()> {
    match names.insert_full(name) {
        (_, true) => Ok(()),
        (at, false) => {
            Err(Error::invalid(format!("the member name {:?} repeats", names[at].key())))
        }
    }
}

impl<T> Bundle<T> {
    pub(super) fn assemble(names: Option<Names>, members: Vec<T>) -> Self {
        Self { outline: Arc::new(Outline { names, ..Outline::default() }), members: members.into() }
    }

    pub(super) fn into_tuple_if(mut self, is_tuple: bool) -> Self {
        Arc::make_mut(&mut self.outline).is_tuple = is_tuple;
        self
    }

    /// This bundle with these entries added to its metadata.
    pub fn with_metadata(
        mut self,
        entries: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Self {
        let entries = entries.into_iter().map(|(name, text)| (name.into(), text.into()));
        Arc::make_mut(&mut self.outline).metadata.extend(entries);
        self
    }

    /// The metadata.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.outline.metadata
    }

    /// The members, in order.
    pub fn members(&self) -> &[T] {
        &self.members
    }

    /// Whether the members have names.
    pub fn is_map(&self) -> bool {
        self.outline.names.is_some()
    }

    /// Whether it is a list that Python takes as a tuple.
    pub fn is_tuple(&self) -> bool {
        self.outline.is_tuple
    }

    /// The members' keys, in order; none for a list.
    pub fn keys(&self) -> impl Iterator<Item = MemberKey<'_>> {
        self.outline.names.iter().flatten().map(Name::key)
    }

    /// The members' names, in order, with an integer key in decimal; none for a list.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.outline.names.iter().flatten().map(|name| &*name.text)
    }

    /// The member of a map with this name.
    pub fn get(&self, name: &str) -> Option<&T> {
        self.find(name, false)
    }

    /// The members in order, so that the bundle no longer shares their tensors.
    pub fn into_members(self) -> Vec<T>
    where
        T: Clone,
    {
        self.members.to_vec()
    }

    /// The member of a map with this key.
    pub fn get_key(&self, key: MemberKey<'_>) -> Option<&T> {
        match key {
            MemberKey::Name(name) => self.find(name, false),
            MemberKey::Integer(integer) => self.find(&integer.to_string(), true),
        }
    }

    fn find(&self, text: &str, is_integer: bool) -> Option<&T> {
        self.outline.names.as_ref()?.get_index_of(&(text, is_integer)).map(|at| &self.members[at])
    }

    pub(super) fn key(&self, at: usize) -> Option<MemberKey<'_>> {
        self.outline.names.as_ref().map(|names| names[at].key())
    }

    pub(super) fn has_integer_keys(&self) -> bool {
        self.outline.names.iter().flatten().any(|name| name.is_integer)
    }

    /// The member of `other` that has the key, or else the place, of this one's member `at`.
    pub(super) fn counterpart<'a, U>(&self, at: usize, other: &'a Bundle<U>) -> Option<&'a U> {
        self.key(at).map_or(other.members.get(at), |key| other.get_key(key))
    }

    /// A bundle with the same names and metadata. An error gains the member that it came from.
    pub(crate) fn try_map<U>(
        &self,
        mut convert: impl FnMut(usize, &T) -> Result<U>,
    ) -> Result<Bundle<U>> {
        let members = self.members.iter().enumerate().map(|(at, member)| {
            convert(at, member).map_err(|error| match self.key(at) {
                Some(key) => error.context(format_args!("member {key:?}")),
                None => error.context(format_args!("member {at}")),
            })
        });
        Ok(Bundle { outline: self.outline.clone(), members: members.collect::<Result<_>>()? })
    }

    pub(super) fn convert<U>(&self, convert: impl FnMut(&T) -> U) -> Bundle<U> {
        Bundle {
            outline: self.outline.clone(),
            members: self.members.iter().map(convert).collect(),
        }
    }
}

impl<T: fmt::Debug> fmt::Debug for Bundle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_map() {
            f.debug_map().entries(self.keys().zip(self.members())).finish()
        } else {
            f.debug_list().entries(self.members()).finish()
        }
    }
}
