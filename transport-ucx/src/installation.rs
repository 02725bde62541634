//! The UCX of this host, as the user's settings leave it, and the contexts opened from it.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
};

use parking_lot::Mutex;
use transport_core::{Code, DeviceType, Error, Result};

use crate::{
    confine::Scope,
    restriction,
    settings::{self, Options},
    ucp::{Context, Library, Registrar, Resource, without_attach},
};

/// UCX's transports that cannot carry messages to another process, by how their names start.
const NO_MESSAGES: [&str; 7] = ["self", "cma", "knem", "cuda_", "gdr_", "rocm_", "ze_"];
const REMEDY: &str = "check UCX_TLS and UCX_NET_DEVICES against what `ucx_info -d` lists";

#[derive(Default)]
pub(crate) struct Installation {
    /// Set by the program, over the environment.
    pub(crate) chosen: Options,
    /// Whether it keeps to what is safe without being asked for.
    pub(crate) is_restricted: bool,
    inventory: OnceLock<Result<Inventory>>,
    contexts: Mutex<HashMap<Scope, Arc<Registrar>>>,
}

pub(crate) struct Inventory {
    library: &'static Library,
    resources: Vec<Resource>,
    is_restricted: bool,
    pub(crate) device_types: Vec<DeviceType>,
}

impl Installation {
    pub(crate) fn with(chosen: Options, is_restricted: bool) -> Self {
        Self { chosen, is_restricted, ..Self::default() }
    }

    /// The first call loads UCX and has it look at the devices, which opens no socket.
    pub(crate) fn inventory(&self) -> Result<&Inventory> {
        let inventory = || {
            let is_restricted = self.is_restricted;
            if is_restricted {
                restriction::check_program()?;
            }
            let library = Library::get()?;
            let context = self.open(library, Options::new())?;
            let mut resources = context.resources()?;
            check_usable(&resources)?;
            resources.retain(|it| self.allows(it));
            check_usable(&resources).map_err(|error| self.explain(error))?;
            Ok(Inventory {
                library,
                resources,
                is_restricted,
                device_types: context.device_types()?,
            })
        };
        self.inventory.get_or_init(inventory).as_ref().map_err(Clone::clone)
    }

    /// A context with what the user allows, and of that what `narrowing` leaves.
    fn open(&self, library: &'static Library, narrowing: Options) -> Result<Context> {
        let options = [settings::essentials(), self.chosen.clone(), narrowing].concat();
        let start = || Context::new(library, [&settings::defaults(), &options]);
        if self.is_restricted { without_attach(start) } else { start() }.map_err(unusable)
    }

    fn allows(&self, resource: &Resource) -> bool {
        !self.is_restricted || restriction::allows(resource)
    }

    /// Adds to why UCX cannot reach a peer that it might if it were asked for.
    pub(crate) fn explain(&self, error: Error) -> Error {
        match self.is_restricted {
            true => restriction::refusal(format!("{}; {}", error.message(), restriction::NOTE)),
            false => error,
        }
    }

    /// The context for `scope`, with its registrations. The first call opens it.
    pub(crate) fn registrar(&self, scope: &Scope) -> Result<Arc<Registrar>> {
        let (inventory, mut contexts) = (self.inventory()?, self.contexts.lock());
        if let Some(context) = contexts.get(scope) {
            return Ok(context.clone());
        }
        let open = || {
            let mut found = inventory.resources.clone();
            if found.iter().any(|it| it.transport == "tcp") && !scope.is_among(&found) {
                // The interface may have come up since.
                found = self.open(inventory.library, Options::new())?.resources()?;
            }
            let mut options = scope.options(&found);
            if self.is_restricted {
                options.extend(restriction::options(&found));
            }
            let context = self.open(inventory.library, options)?;
            let resources = context.resources()?;
            if let Some(stray) = resources.iter().find(|it| !scope.allows(it) || !self.allows(it)) {
                let why = format!("UCX cannot be kept from {stray}");
                return Err(Error::new(Code::FailedPrecondition, why));
            }
            check_usable(&resources).map(|()| context)
        };
        let context = open().map_err(|error| self.explain(error.context(scope)))?;
        Ok(contexts.entry(scope.clone()).or_insert(Arc::new(Registrar::new(context))).clone())
    }
}

impl Inventory {
    pub(crate) fn describe(&self) -> String {
        let [major, minor, patch] = self.library.version;
        let memory = match self.device_types.is_empty() {
            true => "device memory is staged",
            false => "takes CUDA memory",
        };
        let found = format!("UCX {major}.{minor}.{patch} with {}; {memory}", list(&self.resources));
        if self.is_restricted { format!("{found}; {}", restriction::NOTE) } else { found }
    }
}

pub(crate) fn list<'a>(resources: impl IntoIterator<Item = &'a Resource>) -> String {
    let mut names = Vec::from_iter(resources.into_iter().map(Resource::to_string));
    names.dedup();
    if names.is_empty() { "nothing".into() } else { names.join(", ") }
}

fn check_usable(resources: &[Resource]) -> Result<()> {
    let lacks_messages =
        |it: &Resource| NO_MESSAGES.iter().any(|name| it.transport.starts_with(name));
    if resources.iter().all(lacks_messages) {
        let why = format!("UCX cannot send messages to a peer with {}", list(resources));
        return Err(unusable(Error::unavailable(why)));
    }
    Ok(())
}

pub(crate) fn unusable(error: Error) -> Error {
    Error::new(Code::FailedPrecondition, error.message()).with_remedy(REMEDY)
}
