//! Parts of a published value.

use indexmap::IndexSet;

use super::bundle::add_name;
use crate::{Bundle, Code, DType, Error, Index, Result, Settings, Value, tensor::REPEAT_BUDGET};

/// Which part of a published value a fetch takes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Select {
    /// All of it.
    #[default]
    All,
    /// This index expression of a tensor, or of every tensor in a bundle.
    Index(Vec<Index>),
    /// These members of a bundle, in this order. A list's members are named `"0"`, `"1"` and so on.
    Members(Vec<(String, Select)>),
}

/// The running totals of one selection.
struct Spent {
    pages: usize,
    string_budget: usize,
}

fn member<'a>(bundle: &'a Bundle, name: &str) -> Option<&'a Value> {
    if bundle.is_map() {
        return bundle.get(name);
    }
    let at: usize = name.parse().ok()?;
    bundle.members().get(at).filter(|_| at.to_string() == name)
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
            (_, Value::Dead) => 0,
        };
        *budget = budget.checked_sub(own)?.checked_sub(1)?;
        match (self, value) {
            (Self::Members(parts), Value::Bundle(bundle)) => {
                parts.iter().try_for_each(|(name, part)| {
                    member(bundle, name).map_or(Some(()), |member| part.spend(member, budget))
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
                Ok(bundle.try_map(|_, member| self.apply_counting(member, settings, spent))?.into())
            }
            (Self::Members(parts), Value::Bundle(bundle)) => {
                let (mut names, mut members) = (IndexSet::new(), Vec::new());
                for (name, part) in parts {
                    let member = member(bundle, name).ok_or_else(|| {
                        Error::new(Code::NotFound, format!("the bundle has no member {name:?}"))
                    })?;
                    add_name(&mut names, name.as_str().into())?;
                    let chosen = part.apply_counting(member, settings, spent);
                    members
                        .push(chosen.map_err(|error| error.context(format!("member {name:?}")))?);
                }
                let part = Bundle::assemble(bundle.is_map().then_some(names), members);
                Ok(part.with_metadata(bundle.metadata()).into())
            }
            (Self::Members(_), Value::Tensor(tensor)) => {
                Err(Error::invalid(format!("{tensor:?} has no members to select")))
            }
        }
    }
}
