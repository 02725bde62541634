//! Parts of a published value.

use std::str::FromStr;

use super::bundle::{Names, add_key};
use crate::{
    Bundle, Code, DType, Error, Index, MemberKey, Plain, Result, Settings, Value,
    tensor::REPEAT_BUDGET,
};

/// Which part of a published value a fetch takes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Select {
    /// All of it.
    #[default]
    All,
    /// This index expression of a tensor, or of every tensor in a bundle.
    Index(Vec<Index>),
    /// These members of a bundle, in this order. A list's members are named `"0"`, `"1"` and so on,
    /// and so are those with integer keys.
    Members(Vec<(String, Select)>),
}

/// The running totals of one selection.
struct Spent {
    pages: usize,
    string_budget: usize,
}

/// The number that `name` is, as it would be written.
fn position<T: FromStr + ToString>(name: &str) -> Option<T> {
    name.parse().ok().filter(|it: &T| it.to_string() == name)
}

fn no_member(name: &str) -> Error {
    Error::new(Code::NotFound, format!("the bundle has no member {name:?}"))
}

fn member<'a>(bundle: &'a Bundle, name: &'a str) -> Result<(MemberKey<'a>, &'a Value)> {
    let named = match bundle.is_map() {
        true => bundle.get(name),
        false => position(name).and_then(|at: usize| bundle.members().get(at)),
    };
    let key = position(name).map(MemberKey::Integer);
    match (named, key.and_then(|key| Some((key, bundle.get_key(key)?)))) {
        (Some(_), Some(_)) => Err(Error::invalid(format!(
            "the bundle has both {name:?} and {name}, which a selection cannot tell apart"
        ))),
        (Some(member), None) => Ok((MemberKey::Name(name), member)),
        (None, numbered) => numbered.ok_or_else(|| no_member(name)),
    }
}

impl Select {
    /// [`Select::Index`] from an array of indices.
    pub fn index(indices: impl IntoIterator<Item = Index>) -> Self {
        Self::Index(indices.into_iter().collect())
    }

    /// [`Select::Members`] from pairs of a name and the part of that member.
    pub fn members(members: impl IntoIterator<Item = (impl Into<String>, Select)>) -> Self {
        Self::Members(members.into_iter().map(|(name, part)| (name.into(), part)).collect())
    }

    /// The chosen part of `value`, as views of it.
    pub(crate) fn apply(&self, value: &Value, settings: &Settings) -> Result<Value> {
        let part = self.apply_counting(
            value,
            settings,
            &mut Spent { pages: 0, string_budget: REPEAT_BUDGET },
        )?;
        part.check_limits(settings).map(|()| part)
    }

    /// Takes from `budget` the members, pages and strings that applying it to `value` goes through.
    /// `None` if there are more.
    pub(crate) fn spend(&self, value: &Value, budget: &mut usize) -> Option<()> {
        let own = match (self, value) {
            (Self::Index(indices), Value::Tensor(tensor)) => {
                let listed =
                    |it: &Index| if let Index::Pages(pages) = it { pages.len() } else { 0 };
                match tensor.dtype() {
                    DType::Bytes => tensor.count_selected(indices).unwrap_or(0),
                    _ => tensor.page_count() + indices.iter().map(listed).sum::<usize>(),
                }
            }
            (_, Value::Tensor(tensor)) => tensor.page_count(),
            (_, Value::Bundle(bundle)) => bundle.metadata().len(),
            (Self::Members(parts), Value::Plain(_)) => parts.len(),
            (_, Value::Plain(plain)) => plain.heap_bytes() / 64,
            (_, Value::Dead) => 0,
        };
        *budget = budget.checked_sub(own)?.checked_sub(1)?;
        match (self, value) {
            (Self::Members(parts), Value::Bundle(bundle)) => {
                parts.iter().try_for_each(|(name, part)| {
                    member(bundle, name).map_or(Some(()), |(_, member)| part.spend(member, budget))
                })
            }
            (_, Value::Bundle(bundle)) => {
                bundle.members().iter().try_for_each(|member| self.spend(member, budget))
            }
            _ => Some(()),
        }
    }

    fn apply_counting(
        &self,
        value: &Value,
        settings: &Settings,
        spent: &mut Spent,
    ) -> Result<Value> {
        match (self, value) {
            (Self::All, _) | (_, Value::Dead) => Ok(value.clone()),
            (Self::Index(indices), Value::Tensor(tensor)) => {
                let view = match tensor.dtype() {
                    DType::Bytes => {
                        spent.string_budget = spent.string_budget.saturating_add(tensor.nbytes());
                        tensor.select_strings(indices, &mut spent.string_budget)?
                    }
                    _ => tensor.select(indices)?,
                };
                // Counted as we go: one list, applied to every member, multiplies.
                spent.pages += view.page_count();
                settings.check_pages(spent.pages).map(|()| view.into())
            }
            (Self::Index(_), Value::Bundle(bundle)) => {
                let of_member = |_, member: &Value| match member {
                    Value::Plain(_) => Ok(member.clone()),
                    _ => self.apply_counting(member, settings, spent),
                };
                Ok(bundle.try_map(of_member)?.into())
            }
            (Self::Members(parts), Value::Bundle(bundle)) => {
                let (mut names, mut members) = (Names::new(), Vec::new());
                for (name, part) in parts {
                    let (key, member) = member(bundle, name)?;
                    add_key(&mut names, key)?;
                    let chosen = part.apply_counting(member, settings, spent);
                    members
                        .push(chosen.map_err(|error| error.context(format!("member {name:?}")))?);
                }
                let part = Bundle::assemble(bundle.is_map().then_some(names), members);
                Ok(part.into_tuple_if(bundle.is_tuple()).with_metadata(bundle.metadata()).into())
            }
            (Self::Members(parts), Value::Plain(Plain::Numbers { items, is_tuple })) => {
                let item = |(name, part): &(String, Self)| {
                    let item = position(name).and_then(|at| items.get(at));
                    part.apply_counting(
                        &item.ok_or_else(|| no_member(name))?.into(),
                        settings,
                        spent,
                    )
                };
                let items = parts.iter().map(item).collect::<Result<Vec<_>>>()?;
                Ok(Bundle::list(items).into_tuple_if(*is_tuple).into())
            }
            (_, Value::Plain(plain)) => {
                Err(Error::invalid(format!("{plain} is no tensor, and is fetched whole")))
            }
            (Self::Members(_), Value::Tensor(tensor)) => {
                Err(Error::invalid(format!("{tensor:?} has no members to select")))
            }
        }
    }
}
