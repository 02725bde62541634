//! Running each workload over each transport.

mod multiprocess;
mod scale;
mod sizes;
mod standard;
mod wan;

use transport_core::{Result, monitor::Escaped};

use crate::{
    Context, Model, Workload,
    adapters::Tensorlane,
    control::Control,
    external::External,
    plan::{IP_TRANSPORTS, Plan},
    table::{Label, Table},
};

/// One side's state while it works through the plan.
pub(crate) struct Run<'a> {
    pub(crate) control: &'a Control,
    pub(crate) plan: &'a Plan,
    pub(crate) context: &'a Context<'a>,
    pub(crate) model: Option<Model>,
    pub(crate) external: Vec<External>,
    pub(crate) table: Table<'a>,
    pub(crate) transports: Vec<String>,
}

impl Run<'_> {
    pub(crate) fn workload(&mut self, workload: Workload) -> Result<()> {
        let seconds = self.plan.seconds;
        match workload {
            Workload::Pingpong => self.pingpong("pingpong"),
            Workload::Idle => self.idle(),
            Workload::Stream => self.stream(),
            Workload::Weights => self.weights(),
            Workload::Kvcache => self.kvcache(),
            Workload::Memory => self.memory(),
            Workload::Mapped => self.mapped(),
            Workload::Sizes => self.sizes(),
            Workload::Pages => self.pages(),
            Workload::Keys => {
                let figures = [("keys_time", "x"), ("keys_memory", "x")];
                self.on_this_host(figures, self.plain_labels(), |it| it.keys())
            }
            Workload::Members => {
                let figures = [("members_time", "x"), ("members_memory", "x")];
                self.on_this_host(figures, self.plain_labels(), |it| it.members())
            }
            Workload::Mesh => {
                let figures = [("mesh_threads", "more"), ("mesh_peer", "KiB")];
                self.on_this_host(figures, self.labels(), |it| it.mesh())
            }
            Workload::Readers => {
                let figures = [("readers_share", "%"), ("readers_memory", "MiB")];
                self.on_this_host(figures, self.labels(), |it| it.readers(seconds))
            }
            Workload::Mixed => self.mixed(),
            Workload::Busy => self.busy(),
            Workload::Far => {
                let mut labels = self.plain_labels();
                labels.retain(|label| IP_TRANSPORTS.contains(&label.transport.as_str()));
                self.on_this_host([("far_share", "%")], labels, |it| it.wan(seconds))
            }
        }
    }

    fn plain_labels(&self) -> Vec<Label> {
        self.transports.iter().map(|it| Label::new(it)).collect()
    }

    /// Each transport, shm also without cross-memory attach, and rdma also pulling.
    fn labels(&self) -> Vec<Label> {
        let variants = |name: &String| {
            let other =
                [("shm", "no attach"), ("rdma", "pull")].into_iter().find(|it| it.0 == name);
            let other = other
                .map(|(_, variant)| Label { variant: Some(variant.into()), ..Label::new(name) });
            [Some(Label::new(name)), other].into_iter().flatten()
        };
        self.transports.iter().flat_map(variants).collect()
    }

    /// `None` for a transport that was not asked for by name, and does not work between the two.
    fn connect(&mut self, label: &Label) -> Result<Option<Tensorlane>> {
        if !self.transports.contains(&label.transport) {
            return Ok(None);
        }
        match Tensorlane::connect(self.control, self.context, label, self.plan.encrypt)? {
            Err(why) if self.plan.transports.is_none() => {
                eprintln!("skipping {}: {}", label.transport, Escaped(why.message()));
                self.transports.retain(|name| *name != label.transport);
                Ok(None)
            }
            connected => connected.map(Some),
        }
    }

    /// Measures each transport alone, on workers that have done nothing else.
    /// `names` has the name and the unit of each figure.
    fn measure_each<const N: usize>(
        &mut self,
        names: [(&str, &str); N],
        labels: Vec<Label>,
        mut measure: impl FnMut(&Label, &mut Tensorlane) -> Result<[f64; N]>,
    ) -> Result<()> {
        let mut rows = Vec::new();
        for label in labels {
            if let Some(mut workers) = self.connect(&label)? {
                rows.push((label.clone(), measure(&label, &mut workers)?));
                self.control.barrier()?;
            }
        }
        names.into_iter().enumerate().try_for_each(|(at, (name, unit))| {
            let figures = rows.iter().map(|(label, figures)| (label.clone(), figures[at]));
            self.table.print(name, unit, &Vec::from_iter(figures))
        })
    }
}
