//! Rendezvous keys.

use std::{fmt, str::FromStr, sync::Arc};

use crate::{DeviceId, DeviceName, Error, Result, ToWorkerName, WorkerName};

/// One end of an edge: a worker and, optionally, one of its devices.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    /// The worker.
    pub worker: WorkerName,
    /// The device. Without one, the value's or the destination's own place decides.
    pub device: Option<DeviceId>,
}

impl From<WorkerName> for Endpoint {
    fn from(worker: WorkerName) -> Self {
        Self { worker, device: None }
    }
}

impl FromStr for Endpoint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name: DeviceName = text.parse()?;
        match name.worker() {
            Some(worker) if name.device_type.is_some() == name.ordinal.is_some() => {
                Ok(Self { worker, device: name.device() })
            }
            _ => Err(Error::invalid(format!(
                "{text:?} is partial: write /job:J/replica:R/task:T, then /device:T:N or nothing"
            ))),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", self.worker)?;
        self.device.iter().try_for_each(|device| write!(f, "/device:{device}"))
    }
}

/// What a send and a receive must agree on, within a step. Cheap to clone.
///
/// Keys match by their fields, however they were spelled. The text form is TensorFlow's,
/// `src;incarnation;dst;name;frame:iteration`, with zero for "any incarnation". That form cannot
/// hold a name that is empty or contains `;`, although a `Key` can.
///
/// ```
/// use transport_core::Key;
///
/// let key: Key = "/job:a/replica:0/task:0/cpu:0;1ed2;/job:b/replica:0/task:1/gpu:0;x;0:7".parse()?;
/// assert_eq!((key.name(), key.iteration(), key.incarnation()), ("x", 7, Some(7890)));
/// assert_eq!(key.dst().worker.to_string(), "b:1");
/// # Ok::<(), transport_core::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key(Arc<Fields>);

#[derive(Clone, PartialEq, Eq, Hash)]
struct Fields {
    src: Endpoint,
    dst: Endpoint,
    incarnation: Option<u64>,
    frame: u64,
    iteration: i64,
    /// The name, then one line with the devices, frame and iteration (empty if all are unset).
    /// This is what crosses the wire and is matched; the link says who the workers are.
    edge: Box<str>,
    name_len: usize,
}

impl Key {
    /// The key from `src` to `dst` under `name`, at frame 0 and iteration 0.
    pub fn new(src: impl Into<Endpoint>, dst: impl Into<Endpoint>, name: &str) -> Self {
        Self::assemble(src.into(), dst.into(), name, (0, 0), None)
    }

    /// The key between two workers that names no device.
    ///
    /// # Errors
    /// `InvalidArgument` if either is not a worker name.
    pub fn between(src: impl ToWorkerName, dst: impl ToWorkerName, name: &str) -> Result<Self> {
        Ok(Self::new(src.to_worker_name()?, dst.to_worker_name()?, name))
    }

    fn assemble(
        src: Endpoint,
        dst: Endpoint,
        name: &str,
        (frame, iteration): (u64, i64),
        incarnation: Option<u64>,
    ) -> Self {
        let edge = match (&src.device, &dst.device, frame, iteration) {
            (None, None, 0, 0) => [name, "\n"].concat(),
            (from, to, ..) => {
                let [from, to] = [from, to].map(|end| end.as_ref().map(DeviceId::to_string));
                let (from, to) = (from.unwrap_or_default(), to.unwrap_or_default());
                format!("{name}\n{from};{to};{frame}:{iteration}")
            }
        };
        let (edge, name_len) = (edge.into(), name.len());
        Self(Arc::new(Fields { src, dst, incarnation, frame, iteration, edge, name_len }))
    }

    /// The key that has this [edge](Self::edge), if any has.
    pub(crate) fn from_edge(src: WorkerName, dst: WorkerName, edge: &str) -> Option<Self> {
        let (name, rest) = edge.rsplit_once('\n')?;
        if rest.is_empty() {
            return Some(Self::new(src, dst, name));
        }
        let &[from, to, position] = Vec::from_iter(rest.split(';')).as_slice() else { return None };
        let end = |worker, device: &str| Endpoint { worker, device: device.parse().ok() };
        let (frame, iteration) = position.split_once(':')?;
        let position = (frame.parse().ok()?, iteration.parse().ok()?);
        Some(Self::assemble(end(src, from), end(dst, to), name, position, None))
            .filter(|key| key.edge() == edge)
    }

    /// This key at another frame and iteration.
    pub fn at(&self, frame: u64, iteration: i64) -> Self {
        let (src, dst) = (self.src().clone(), self.dst().clone());
        Self::assemble(src, dst, self.name(), (frame, iteration), self.incarnation())
    }

    /// This key, valid only for one [incarnation](crate::Worker::incarnation) of its source.
    pub fn with_incarnation(mut self, incarnation: u64) -> Self {
        Arc::make_mut(&mut self.0).incarnation = Some(incarnation).filter(|&id| id != 0);
        self
    }

    /// Where the value comes from.
    pub fn src(&self) -> &Endpoint {
        &self.0.src
    }

    /// Where the value goes.
    pub fn dst(&self) -> &Endpoint {
        &self.0.dst
    }

    /// The edge's name.
    pub fn name(&self) -> &str {
        &self.0.edge[..self.0.name_len]
    }

    /// The frame.
    pub fn frame(&self) -> u64 {
        self.0.frame
    }

    /// The iteration within the frame.
    pub fn iteration(&self) -> i64 {
        self.0.iteration
    }

    /// The incarnation that the source must have, if any.
    pub fn incarnation(&self) -> Option<u64> {
        self.0.incarnation
    }

    pub(crate) fn edge(&self) -> &str {
        &self.0.edge
    }
}

/// The name in an [edge](Key::edge), and the line with its devices, frame and iteration.
pub(crate) fn split(edge: &str) -> (&str, &str) {
    edge.rsplit_once('\n').unwrap_or((edge, ""))
}

/// The name in an [edge](Key::edge).
pub(crate) fn name_of(edge: &str) -> &str {
    split(edge).0
}

/// An [edge](Key::edge) in a step, as errors and listings show it.
pub(crate) fn label(edge: &str, step: u64) -> String {
    let (name, rest) = split(edge);
    let mut label = match name.char_indices().nth(200) {
        Some((cut, _)) => format!("{:?}...", &name[..cut]),
        None => format!("{name:?}"),
    };
    if !rest.is_empty() {
        label += &format!(" [{rest}]");
    }
    if step != 0 {
        label += &format!(" in step {step}");
    }
    label
}

impl FromStr for Key {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let context = || format!("{text:?} is not a key");
        let malformed = |why: &str| Error::invalid(why).context(context());
        let fields: Vec<_> = text.split(';').collect();
        let &[src, incarnation, dst, name, position] = fields.as_slice() else {
            return Err(malformed("it takes five fields, src;incarnation;dst;name;frame:iter"));
        };
        let endpoint = |text: &str| text.parse().map_err(|error: Error| error.context(context()));
        let (src, dst) = (endpoint(src)?, endpoint(dst)?);
        let incarnation = u64::from_str_radix(incarnation, 16)
            .ok()
            .filter(|_| !incarnation.starts_with('+'))
            .ok_or_else(|| malformed("the incarnation must be hex digits that fit in 64 bits"))?;
        if name.is_empty() {
            return Err(malformed("the name is empty"));
        }
        let position = position
            .split_once(':')
            .filter(|_| !position.contains('+'))
            .and_then(|(frame, iteration)| Some((frame.parse().ok()?, iteration.parse().ok()?)))
            .ok_or_else(|| malformed("the last field must be two numbers, frame:iter"))?;
        Ok(Self::assemble(src, dst, name, position, None).with_incarnation(incarnation))
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Fields { src, dst, frame, iteration, .. } = &*self.0;
        let incarnation = self.incarnation().unwrap_or(0);
        write!(f, "{src};{incarnation:016x};{dst};{};{frame}:{iteration}", self.name())
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
