//! Specs and selections as bytes: their nodes in depth-first order, each in postcard's format.
//!
//! Nodes are flat, so that nesting from the wire is limited here and not by the stack.

use serde::{Deserialize, Serialize};

use super::{
    Form, TensorSpec, Ties,
    bundle::{Names, add_key},
    plain_codec::{put_plain, take_plain},
};
use crate::{
    Bundle, DType, Error, Index, MemberKey, Result, Select, Settings, Spec, Value,
    tensor::{Shape, table_len},
};

/// The position of [`Index::Pages`] among its variants.
const PAGES_TAG: u32 = 2;

/// Appends `item` to `bytes`.
#[inline]
pub(crate) fn put(bytes: &mut Vec<u8>, item: &impl Serialize) {
    struct Append<'a>(&'a mut Vec<u8>);

    impl postcard::ser_flavors::Flavor for Append<'_> {
        type Output = ();

        #[inline]
        fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
            self.0.push(byte);
            Ok(())
        }

        #[inline]
        fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
            match bytes {
                [byte] => self.0.push(*byte),
                _ => self.0.extend_from_slice(bytes),
            }
            Ok(())
        }

        fn finalize(self) -> postcard::Result<()> {
            Ok(())
        }
    }

    postcard::serialize_with_flavor(item, Append(bytes)).expect("our own types serialise");
}

/// Reads one item from the front of `bytes`.
#[inline]
pub(crate) fn take<'a, T: Deserialize<'a>>(bytes: &mut &'a [u8]) -> Result<T> {
    let (item, rest) = postcard::take_from_bytes(bytes).map_err(Error::protocol)?;
    *bytes = rest;
    Ok(item)
}

#[derive(Serialize, Deserialize)]
enum SpecNode {
    Dead,
    /// Followed by each dimension and, for byte strings, the size in bytes.
    Tensor {
        dtype: u8,
        rank: usize,
    },
    /// Followed by this many pairs of strings, and then each member after its key if it has one.
    Bundle {
        members: usize,
        kind: BundleKind,
        metadata: usize,
    },
    /// Followed by [the value](super::plain_codec).
    Plain,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum BundleKind {
    List,
    /// Each key is a string.
    Map,
    Tuple,
    /// Each key is a [`KeyNode`].
    MapWithIntegers,
}

#[derive(Serialize, Deserialize)]
enum KeyNode<'a> {
    Name(&'a str),
    Integer(i128),
}

#[inline]
pub(crate) fn put_spec(bytes: &mut Vec<u8>, value: &Value) {
    match value {
        Value::Dead => put(bytes, &SpecNode::Dead),
        Value::Plain(plain) => {
            put(bytes, &SpecNode::Plain);
            put_plain(bytes, plain);
        }
        Value::Tensor(tensor) => {
            put(
                bytes,
                &SpecNode::Tensor { dtype: tensor.dtype() as u8, rank: tensor.shape().len() },
            );
            tensor.shape().iter().for_each(|len| put(bytes, len));
            if tensor.dtype() == DType::Bytes {
                put(bytes, &tensor.nbytes());
            }
        }
        Value::Bundle(bundle) => {
            let kind = match bundle.is_map() {
                true if bundle.has_integer_keys() => BundleKind::MapWithIntegers,
                true => BundleKind::Map,
                false if bundle.is_tuple() => BundleKind::Tuple,
                false => BundleKind::List,
            };
            let (members, metadata) = (bundle.members().len(), bundle.metadata().len());
            put(bytes, &SpecNode::Bundle { members, kind, metadata });
            bundle.metadata().iter().for_each(|entry| put(bytes, &entry));
            for (at, member) in bundle.members().iter().enumerate() {
                match bundle.key(at) {
                    Some(MemberKey::Name(name)) if kind == BundleKind::Map => put(bytes, &name),
                    Some(MemberKey::Name(name)) => put(bytes, &KeyNode::Name(name)),
                    Some(MemberKey::Integer(integer)) => put(bytes, &KeyNode::Integer(integer)),
                    None => {}
                }
                put_spec(bytes, member);
            }
        }
    }
}

/// A spec, and after that of a bundle, its ties.
#[inline]
pub(crate) fn put_form(bytes: &mut Vec<u8>, value: &Value, ties: &Ties) {
    put_spec(bytes, value);
    if let Value::Bundle(_) = value {
        put(bytes, &ties.0);
    }
}

#[inline]
pub(crate) fn take_form(bytes: &mut &[u8], settings: &Settings) -> Result<Form> {
    match take_spec(bytes, settings)? {
        spec @ Spec::Bundle(_) => Form::new(spec, take_ties(bytes, settings)?),
        spec => Ok(Form::untied(spec)),
    }
}

fn take_ties(bytes: &mut &[u8], settings: &Settings) -> Result<Ties> {
    let count = take(bytes)?;
    settings.check_members(count)?;
    (0..count).map(|_| take(bytes)).collect::<Result<_>>().map(Ties)
}

#[derive(Serialize, Deserialize)]
enum SelectNode {
    All,
    /// Followed by this many indices.
    Index(usize),
    /// Followed by this many pairs of a name and a selection.
    Members(usize),
}

pub(crate) fn select_to_bytes(select: &Select, settings: &Settings) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    Limits::new(settings).put_select(&mut bytes, select, 0).map(|()| bytes)
}

#[inline]
pub(crate) fn take_spec(bytes: &mut &[u8], settings: &Settings) -> Result<Spec> {
    Limits::new(settings).take_spec(bytes, 0)
}

pub(crate) fn take_select(bytes: &mut &[u8], settings: &Settings) -> Result<Select> {
    Limits::new(settings).take_select(bytes, 0)
}

/// The running totals of one spec or selection.
struct Limits<'a> {
    settings: &'a Settings,
    members: usize,
    entries: usize,
    /// Of metadata and plain values.
    bytes: usize,
    pages: usize,
}

impl<'a> Limits<'a> {
    fn new(settings: &'a Settings) -> Self {
        Self { settings, members: 0, entries: 0, bytes: 0, pages: 0 }
    }

    fn enter_bundle(&mut self, members: usize, depth: usize) -> Result<()> {
        self.members = self.members.saturating_add(members);
        self.settings.check_depth(depth + 1).and(self.settings.check_members(self.members))
    }

    fn count_pages(&mut self, index: &Index) -> Result<()> {
        if let Index::Pages(pages) = index {
            self.pages += pages.len();
        }
        self.settings.check_pages(self.pages)
    }

    /// Metadata and plain values are allocated as they are read, whoever may be waiting for them, and
    /// whatever its `out`.
    fn count_bytes(&mut self, len: usize, what: &str) -> Result<()> {
        self.bytes += len;
        self.settings.check_allocation(self.bytes).map_err(|error| error.context(what))
    }

    fn count_entry<'b>(&mut self, entry: (&'b str, &'b str)) -> Result<(&'b str, &'b str)> {
        self.count_bytes(super::footprint::of_entry(entry), "metadata").map(|()| entry)
    }

    fn take_name<'b>(&self, bytes: &mut &'b [u8]) -> Result<&'b str> {
        take(bytes).and_then(|name| self.settings.check_name(name).map(|()| name))
    }

    #[inline]
    fn take_spec(&mut self, bytes: &mut &[u8], depth: usize) -> Result<Spec> {
        match take(bytes)? {
            SpecNode::Dead => Ok(Spec::Dead),
            SpecNode::Plain => {
                take_plain(bytes, |len| self.count_bytes(len, "plain values")).map(Spec::Plain)
            }
            SpecNode::Tensor { dtype, rank } => {
                self.settings.check_rank(rank)?;
                let dtype = DType::from_code(dtype)
                    .ok_or_else(|| Error::invalid(format!("dtype number {dtype} is unknown")))?;
                let mut shape = Shape::new();
                for _ in 0..rank {
                    shape.push(take(bytes)?);
                }
                let nbytes = match dtype {
                    DType::Bytes => take(bytes)?,
                    _ => dtype.size_of(&shape)?,
                };
                if dtype == DType::Bytes && nbytes < table_len(&shape)? {
                    return Err(Error::protocol("a tensor of strings is smaller than its table"));
                }
                Ok(Spec::Tensor(TensorSpec { dtype, shape, nbytes }))
            }
            SpecNode::Bundle { members, kind, metadata } => {
                self.entries = self.entries.saturating_add(metadata);
                self.settings
                    .check_members(self.entries)
                    .map_err(|error| error.context("metadata"))?;
                let metadata = (0..metadata)
                    .map(|_| take::<(&str, &str)>(bytes).and_then(|it| self.count_entry(it)))
                    .collect::<Result<Vec<_>>>()?;
                let bundle = self.take_members(bytes, members, kind, depth)?;
                Ok(Spec::Bundle(bundle.with_metadata(metadata)))
            }
        }
    }

    fn take_members(
        &mut self,
        bytes: &mut &[u8],
        members: usize,
        kind: BundleKind,
        depth: usize,
    ) -> Result<Bundle<Spec>> {
        self.enter_bundle(members, depth)?;
        let is_map = matches!(kind, BundleKind::Map | BundleKind::MapWithIntegers);
        let (mut names, mut specs) = (is_map.then(Names::new), Vec::new());
        for _ in 0..members {
            if let Some(names) = &mut names {
                add_key(names, self.take_key(bytes, kind)?)?;
            }
            specs.push(self.take_spec(bytes, depth + 1)?);
        }
        Ok(Bundle::assemble(names, specs).into_tuple_if(kind == BundleKind::Tuple))
    }

    fn take_key<'b>(&self, bytes: &mut &'b [u8], kind: BundleKind) -> Result<MemberKey<'b>> {
        match if kind == BundleKind::Map { KeyNode::Name(take(bytes)?) } else { take(bytes)? } {
            KeyNode::Name(name) => self.settings.check_name(name).map(|()| MemberKey::Name(name)),
            KeyNode::Integer(integer) => Ok(MemberKey::Integer(integer)),
        }
    }

    fn put_select(&mut self, bytes: &mut Vec<u8>, select: &Select, depth: usize) -> Result<()> {
        match select {
            Select::All => put(bytes, &SelectNode::All),
            Select::Index(indices) => {
                put(bytes, &SelectNode::Index(indices.len()));
                for index in indices {
                    self.count_pages(index)?;
                    put(bytes, index);
                }
            }
            Select::Members(parts) => {
                self.enter_bundle(parts.len(), depth)?;
                put(bytes, &SelectNode::Members(parts.len()));
                for (name, part) in parts {
                    put(bytes, name);
                    self.put_select(bytes, part, depth + 1)?;
                }
            }
        }
        Ok(())
    }

    fn take_select(&mut self, bytes: &mut &[u8], depth: usize) -> Result<Select> {
        match take(bytes)? {
            SelectNode::All => Ok(Select::All),
            SelectNode::Index(count) => {
                // One more than the rank, for an ellipsis.
                self.settings.check_rank(count.saturating_sub(1))?;
                let index = |_| {
                    // A list's length follows its tag. Check it before anything is allocated.
                    if let Ok((PAGES_TAG, len)) = take::<(u32, usize)>(&mut &**bytes) {
                        self.settings.check_pages(self.pages.saturating_add(len))?;
                    }
                    take(bytes).and_then(|index| self.count_pages(&index).map(|()| index))
                };
                (0..count).map(index).collect::<Result<_>>().map(Select::Index)
            }
            SelectNode::Members(count) => {
                self.enter_bundle(count, depth)?;
                let part = |_| {
                    Ok((self.take_name(bytes)?.to_owned(), self.take_select(bytes, depth + 1)?))
                };
                (0..count).map(part).collect::<Result<_>>().map(Select::Members)
            }
        }
    }
}
