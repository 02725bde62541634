//! Estimates of the memory that a value takes beyond its bytes, for the limits to count.

use crate::{Bundle, Plain, Spec, Value};

/// What each tensor or bundle takes, and each dimension past the first few.
#[derive(Clone, Copy)]
pub(crate) struct Prices {
    node: usize,
    dimension: usize,
}

/// As a [`Value`].
pub(crate) const HELD: Prices = Prices { node: 640, dimension: 48 };
/// As a [`Spec`].
pub(crate) const DESCRIBED: Prices = Prices { node: 96, dimension: 16 };

const FREE_DIMENSIONS: usize = 4;
/// Beyond their text: a bundle's tables, a member's name, and an entry of metadata.
const BUNDLE: usize = 192;
const NAME: usize = 64;
const ENTRY: usize = 160;
const FIRST_ENTRY: usize = 512;
/// A plain value, beyond what it points to.
const PLAIN: usize = 96;

fn of_plain(plain: &Plain) -> usize {
    PLAIN + plain.heap_bytes()
}

pub(super) fn of_entry((name, text): (&str, &str)) -> usize {
    ENTRY + name.len() + text.len()
}

impl Prices {
    #[inline]
    fn of_tensor(self, shape: &[usize]) -> usize {
        self.node + self.dimension * shape.len().saturating_sub(FREE_DIMENSIONS)
    }

    fn of_bundle<T>(self, bundle: &Bundle<T>, of_member: impl Fn(&T) -> usize) -> usize {
        let names = bundle.names().map(|name| NAME + name.len());
        let entries = bundle.metadata().iter().map(|(name, text)| of_entry((name, text)));
        let table = if bundle.metadata().is_empty() { 0 } else { FIRST_ENTRY };
        let members = bundle.members().iter().map(of_member);
        self.node + BUNDLE + table + names.chain(entries).chain(members).sum::<usize>()
    }

    #[inline]
    pub(crate) fn of_value(self, value: &Value) -> usize {
        match value {
            Value::Tensor(tensor) => self.of_tensor(tensor.shape()),
            Value::Bundle(bundle) => self.of_bundle(bundle, |member| self.of_value(member)),
            Value::Dead => self.node,
            Value::Plain(plain) => of_plain(plain),
        }
    }

    pub(crate) fn of_spec(self, spec: &Spec) -> usize {
        match spec {
            Spec::Tensor(tensor) => self.of_tensor(tensor.shape()),
            Spec::Bundle(bundle) => self.of_bundle(bundle, |member| self.of_spec(member)),
            Spec::Dead => self.node,
            Spec::Plain(plain) => of_plain(plain),
        }
    }
}
