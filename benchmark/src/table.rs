//! Printing results beside their baselines.

use serde::{Deserialize, Serialize};
use serde_json::json;
use transport_core::Result;

use crate::Context;

/// The transport or baseline that a figure belongs to.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Label {
    pub(crate) transport: String,
    pub(crate) variant: Option<String>,
}

impl Label {
    pub(crate) fn new(transport: &str) -> Self {
        Self { transport: transport.to_owned(), variant: None }
    }

    pub(crate) fn text(&self) -> String {
        self.variant
            .as_ref()
            .map_or(self.transport.clone(), |variant| format!("{} ({variant})", self.transport))
    }

    /// The baselines that it is compared with, where a workload has them.
    fn baselines(&self) -> Vec<Self> {
        let names: &[_] = match (self.transport.as_str(), &self.variant) {
            ("socket" | "memcpy" | "quinn" | "ucx_perftest" | "ib_read_bw", _) => &[],
            ("shm", None) => &["socket", "memcpy", "ucx_perftest"],
            ("shm", Some(_)) => &["socket", "tcp"],
            ("quic", _) => &["socket", "quinn"],
            ("tcp", _) => &["socket"],
            ("rdma", _) => &["socket", "tcp", "ib_read_bw"],
            ("ucx", _) => &["socket", "tcp", "ucx_perftest"],
            _ => &["socket", "tcp"],
        };
        let baseline = |&name| match (name, self.transport.as_str()) {
            ("ucx_perftest", "shm") => Self { variant: Some("sm".into()), ..Self::new(name) },
            _ => Self::new(name),
        };
        names.iter().map(baseline).collect()
    }
}

pub(crate) struct Table<'a> {
    context: &'a Context<'a>,
    prints: bool,
    started: bool,
}

impl<'a> Table<'a> {
    pub(crate) fn new(context: &'a Context<'a>, prints: bool) -> Self {
        Self { context, prints, started: false }
    }

    /// Prints one workload. A ratio above 1 always means faster than the baseline.
    pub(crate) fn print(
        &mut self,
        workload: &str,
        unit: &str,
        figures: &[(Label, f64)],
    ) -> Result<()> {
        if !self.prints || figures.is_empty() {
            return Ok(());
        }
        let Context { environment, json, .. } = *self.context;
        if !json {
            let head =
                format!("{:<14} {:<17} {:>14}   speed against", "workload", "transport", "result");
            environment.print_line(&if std::mem::replace(&mut self.started, true) {
                ""
            } else {
                &head
            })?;
        }
        for (label, value) in figures {
            // Ratios of what is close to zero, as idle time and added memory are, mean nothing.
            let timed = ["us", "s", "GB/s"].contains(&unit);
            let ratios = label.baselines().into_iter().filter(|_| timed).filter_map(|wanted| {
                let (Label { transport: name, .. }, baseline) =
                    figures.iter().find(|(label, _)| *label == wanted)?;
                Some((name, if unit == "GB/s" { value / baseline } else { baseline / value }))
            });
            if json {
                let ratios = serde_json::Map::from_iter(
                    ratios.map(|(name, ratio)| (name.to_owned(), json!(ratio))),
                );
                environment.print_line(&json!({
                    "workload": workload, "transport": label.transport, "variant": label.variant,
                    "value": value, "unit": unit, "speed_against": ratios,
                }))?;
            } else {
                let ratios =
                    Vec::from_iter(ratios.map(|(name, ratio)| format!("{name} {ratio:.2}x")))
                        .join(", ");
                let digits = if *value < 1.0 { 3 } else { 2 };
                environment.print_line(
                    &format!(
                        "{workload:<14} {:<17} {value:>9.digits$} {unit:<4}   {ratios}",
                        label.text()
                    )
                    .trim_end(),
                )?;
            }
        }
        Ok(())
    }
}
