//! Tensors, plain values, lists, dicts and `None`, as the engine's values.
//!
//! A bundle is read twice: first its outline, against the limits, and only then its tensors.

use std::fmt::Debug;

use pyo3::{
    prelude::*,
    types::{PyDict, PyInt, PyList, PyMapping, PyString, PyTuple},
};
use tensorlane::{Bundle, Code, Cuda, Error, MemberKey, Plain, Value};

use crate::{
    arguments::CudaStream,
    destinations::Destinations,
    error::{Fault, Result, in_argument, invalid, type_name},
    foreign::{self, Borrowed, Role},
    imported,
    limits::Limits,
    plain,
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
    Plain(Plain),
    Bundle(Box<Outline<'py>>),
}

enum Key<'py> {
    Name(Text<'py>),
    Integer(i128),
}

impl Key<'_> {
    fn get(&self) -> MemberKey<'_> {
        match self {
            // The reader has seen that it is valid text, and Python keeps that.
            Self::Name(name) => MemberKey::Name(name.to_str().unwrap_or_default()),
            Self::Integer(integer) => MemberKey::Integer(*integer),
        }
    }
}

struct Outline<'py> {
    names: Option<Vec<Key<'py>>>,
    is_tuple: bool,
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
    plain: plain::Reader,
}

impl Reader<'_> {
    fn node<'py>(&mut self, object: Bound<'py, PyAny>, depth: usize) -> Result<Node<'py>> {
        if let Some(plain) = self.plain.scalar(&object)? {
            return Ok(Node::Plain(plain));
        }
        match Form::of(&object)? {
            Form::Leaf => Ok(Node::Leaf(object)),
            form => self.container(&object, form, depth),
        }
    }

    fn container<'py>(
        &mut self,
        object: &Bound<'py, PyAny>,
        form: Form,
        depth: usize,
    ) -> Result<Node<'py>> {
        Ok(match self.plain.numbers(object)? {
            Some(numbers) => Node::Plain(numbers),
            None => Node::Bundle(Box::new(self.outline(object, form, depth)?)),
        })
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
            names.push(if let Ok(name) = name.cast::<PyString>() {
                limits.text.add(&mut self.text, limits.name.text(name)?.len())?;
                Key::Name(name.clone())
            } else if name.is_exact_instance_of::<PyInt>() {
                Key::Integer(
                    name.extract()
                        .map_err(|it| in_argument(name.py(), "a key past 128 bits", it))?,
                )
            } else {
                return invalid(format!("a key must be a str or an int, not {}", type_name(&name)));
            });
            objects.push(member);
            Ok(())
        })?;
        let node = |(at, it)| self.node(it, depth + 1).map_err(|it| within(it, &names, at));
        let members = objects.into_iter().enumerate().map(node).collect::<Result<_>>()?;
        Ok(Outline { names, is_tuple: object.is_instance_of::<PyTuple>(), members, metadata })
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
fn within(fault: Fault, names: &Option<Vec<Key<'_>>>, at: usize) -> Fault {
    let name = names.as_ref().map(|names| names[at].get());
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
            Form::Leaf => match plain::Reader::default().scalar(object)? {
                Some(plain) => Ok(plain.into()),
                None => self.leaf(object),
            },
            form => {
                let (limits, plain) = (self.limits, plain::Reader::default());
                let mut reader = Reader { limits, members: 0, entries: 0, text: 0, plain };
                self.node(&reader.container(object, form, 0)?)
            }
        }
    }

    fn node(&mut self, node: &Node<'_>) -> Result<Value> {
        match node {
            Node::Leaf(object) => self.leaf(object),
            Node::Plain(plain) => Ok(plain.clone().into()),
            Node::Bundle(outline) => self.bundle(outline),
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
        if tensor.device().is_host() && Cuda::is_pinned(tensor.address()) {
            return Ok(tensor.with_stream(self.stream_for_pinned(object.py())?.0).into());
        }
        Ok(tensor.into())
    }

    /// A copy to or from pinned memory may still be queued there when the call that made it returns.
    #[cold]
    fn stream_for_pinned(&self, py: Python<'_>) -> Result<CudaStream> {
        if let Some(given) = self.stream {
            return Ok(given);
        }
        let ordinal = imported!(py, "_frameworks", "current_device")?.call0()?;
        let current = imported!(py, "_frameworks", "current_stream")?.call1((ordinal,))?;
        Ok(CudaStream::new(current.extract()?))
    }

    fn bundle(
        &mut self,
        Outline { names, is_tuple, members, metadata }: &Outline<'_>,
    ) -> Result<Value> {
        let member = |(at, node)| self.node(node).map_err(|fault| within(fault, names, at));
        let members = members.iter().enumerate().map(member).collect::<Result<Vec<_>>>()?;
        let bundle = match names {
            Some(names) => Bundle::keyed(names.iter().map(Key::get).zip(members))?,
            None if *is_tuple => Bundle::tuple(members),
            None => Bundle::list(members),
        };
        // The reader has seen that each is valid text, so nothing is lost.
        let entries = metadata.iter().map(|it| (it.0.to_string_lossy(), it.1.to_string_lossy()));
        Ok(bundle.with_metadata(entries).into())
    }
}

#[cold]
fn not_a_value(object: &Bound<'_, PyAny>) -> Error {
    Error::invalid(format!("{} is not a value", type_name(object)))
        .with_remedy("give an array with DLPack or the buffer protocol, a number, a string, a list, a tuple, a dict or None")
}
