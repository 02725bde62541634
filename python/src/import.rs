//! Tensors, lists, dicts and `None`, as the engine's values.
//!
//! A bundle is read twice: first its outline, against the limits, and only then its tensors.

use std::fmt::Debug;

use pyo3::{
    prelude::*,
    types::{PyDict, PyList, PyMapping, PyString, PyTuple},
};
use tensorlane::{Bundle, Code, Error, Value};

use crate::{
    arguments::CudaStream,
    destinations::Destinations,
    error::{Fault, Result, in_argument, invalid, type_name},
    foreign::{self, Borrowed, Role},
    imported,
    limits::Limits,
    tensor::PyTensor,
};

/// Views of the memory of `object`, which they keep alive.
#[inline]
pub(crate) fn source(
    object: &Bound<'_, PyAny>,
    limits: &Limits,
    stream: Option<CudaStream>,
) -> Result<Value> {
    Import { limits, stream, destinations: None }.value(object)
}

/// Like [`source`], for writing. The owners of the memory are added to `destinations`.
#[inline]
pub(crate) fn out(
    object: &Bound<'_, PyAny>,
    limits: &Limits,
    stream: Option<CudaStream>,
    destinations: &mut Destinations,
) -> Result<Value> {
    Import { limits, stream, destinations: Some(destinations) }.value(object)
}

type Text<'py> = Bound<'py, PyString>;

enum Node<'py> {
    Leaf(Bound<'py, PyAny>),
    Bundle(Box<Outline<'py>>),
}

struct Outline<'py> {
    names: Option<Vec<Text<'py>>>,
    members: Vec<Node<'py>>,
    metadata: Vec<(Text<'py>, Text<'py>)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Leaf,
    List,
    Map,
}

impl Form {
    #[inline]
    fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
            Self::List
        } else if object.is_instance_of::<PyDict>() {
            Self::Map
        } else if object.is_none() || foreign::is_array(object)? {
            Self::Leaf
        } else {
            object.cast::<PyMapping>().map_or(Self::Leaf, |_| Self::Map)
        })
    }
}

/// Reads outlines. A list that is a member many times counts each time.
struct Reader<'a> {
    limits: &'a Limits,
    members: usize,
    entries: usize,
    text: usize,
}

impl Reader<'_> {
    fn node<'py>(&mut self, object: Bound<'py, PyAny>, depth: usize) -> Result<Node<'py>> {
        match Form::of(&object)? {
            Form::Leaf => Ok(Node::Leaf(object)),
            form => Ok(Node::Bundle(Box::new(self.outline(&object, form, depth)?))),
        }
    }

    fn outline<'py>(
        &mut self,
        object: &Bound<'py, PyAny>,
        form: Form,
        depth: usize,
    ) -> Result<Outline<'py>> {
        let limits = self.limits;
        limits.depth.check(depth + 1)?;
        let metadata = self.metadata(object)?;
        let items = if form == Form::Map { object.call_method0("items")? } else { object.clone() };
        let (mut names, mut objects) = ((form == Form::Map).then(Vec::new), Vec::new());
        limits.members.for_each(&mut self.members, &items, |item| {
            let Some(names) = &mut names else {
                objects.push(item);
                return Ok(());
            };
            let (name, member): (Bound<'_, PyAny>, _) = item.extract()?;
            let Ok(name) = name.cast::<PyString>() else {
                return invalid(format!("a member's name must be a str, not {}", type_name(&name)));
            };
            limits.text.add(&mut self.text, limits.name.text(name)?.len())?;
            names.push(name.clone());
            objects.push(member);
            Ok(())
        })?;
        let node = |(at, it)| self.node(it, depth + 1).map_err(|it| within(it, &names, at));
        let members = objects.into_iter().enumerate().map(node).collect::<Result<_>>()?;
        Ok(Outline { names, members, metadata })
    }

    /// The metadata of a container, which is refused if it means anything more.
    fn metadata<'py>(&mut self, object: &Bound<'py, PyAny>) -> Result<Vec<(Text<'py>, Text<'py>)>> {
        let (py, limits, mut entries) = (object.py(), self.limits, Vec::new());
        if object.is_exact_instance_of::<PyList>()
            || object.is_exact_instance_of::<PyDict>()
            || object.is_exact_instance_of::<PyTuple>()
        {
            return Ok(entries);
        }
        foreign::refuse_by(imported!(py, "_meaning", "of_container")?, object)?;
        let invalid = |cause| in_argument(py, "metadata", cause);
        let items = imported!(py, "_values", "metadata_of")?.call1((object,)).map_err(invalid)?;
        limits.entries.for_each(&mut self.entries, &items, |entry| {
            let (name, text): (Text<'_>, Text<'_>) = entry.extract().map_err(invalid)?;
            for part in [&name, &text] {
                limits.text.add(&mut self.text, limits.text.text(part)?.len())?;
            }
            entries.push((name, text));
            Ok(())
        })?;
        Ok(entries)
    }
}

/// Names the member that a fault is about. A limit is about the whole value.
fn within(fault: Fault, names: &Option<Vec<Text<'_>>>, at: usize) -> Fault {
    let name = names.as_ref().map(|names| names[at].to_string_lossy());
    let label: &dyn Debug = name.as_ref().map_or(&at, |name| name);
    match &fault {
        Fault::Engine(error) if error.code() == Code::ResourceExhausted => fault,
        _ => fault.context(format_args!("member {label:?}")),
    }
}

struct Import<'a> {
    limits: &'a Limits,
    stream: Option<CudaStream>,
    /// Only for an `out`.
    destinations: Option<&'a mut Destinations>,
}

impl Import<'_> {
    #[inline]
    fn value(&mut self, object: &Bound<'_, PyAny>) -> Result<Value> {
        match Form::of(object)? {
            Form::Leaf => self.leaf(object),
            form => {
                let mut reader = Reader { limits: self.limits, members: 0, entries: 0, text: 0 };
                self.bundle(&reader.outline(object, form, 0)?)
            }
        }
    }

    #[inline]
    fn leaf(&mut self, object: &Bound<'_, PyAny>) -> Result<Value> {
        let role = if self.destinations.is_some() { Role::Destination } else { Role::Source };
        let Borrowed { tensor, origin } = if let Ok(ours) = object.cast_exact::<PyTensor>() {
            let (py, ours) = (object.py(), ours.get());
            let origin = ours.origin().map(|it| it.clone_ref(py));
            Borrowed { tensor: ours.ordered(py, self.stream)?, origin }
        } else if object.is_none() {
            return Ok(Value::Dead);
        } else {
            foreign::borrow(object, role, self.stream)?.ok_or_else(|| not_a_value(object))?
        };
        self.limits.rank.check(tensor.shape().len())?;
        if let (Some(destinations), Some(origin)) = (&mut self.destinations, origin) {
            destinations.push(origin);
        }
        Ok(tensor.into())
    }

    fn bundle(&mut self, Outline { names, members, metadata }: &Outline<'_>) -> Result<Value> {
        let member = |(at, node): (usize, &Node<'_>)| {
            let value = match node {
                Node::Leaf(object) => self.leaf(object),
                Node::Bundle(outline) => self.bundle(outline),
            };
            value.map_err(|fault| within(fault, names, at))
        };
        let members = members.iter().enumerate().map(member).collect::<Result<Vec<_>>>()?;
        // The reader has seen that each is valid text, so nothing is lost.
        let bundle = match names {
            Some(names) => Bundle::map(names.iter().map(|it| it.to_string_lossy()).zip(members))?,
            None => Bundle::list(members),
        };
        let entries = metadata.iter().map(|it| (it.0.to_string_lossy(), it.1.to_string_lossy()));
        Ok(bundle.with_metadata(entries).into())
    }
}

#[cold]
fn not_a_value(object: &Bound<'_, PyAny>) -> Error {
    Error::invalid(format!("{} is not a value", type_name(object)))
        .with_remedy("give an array with DLPack or the buffer protocol, a list, a dict or None")
}
