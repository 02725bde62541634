//! Spending the budget.
//!
//! Each part has a share of it, and gets what the earlier ones have left of theirs. So no number of
//! hangs takes the benchmark's time. What is left at the end goes to the steps that had no turn.

use std::{io, time::Duration};

use crate::{
    plan::{Part, Plan, Step},
    process::{self, Outcome},
    report::Report,
};

/// No step is started with less.
const LEAST: Duration = Duration::from_millis(500);

/// Runs what fits, and returns the exit status.
pub(crate) fn run(plan: &Plan, mut waiting: Vec<Step>, report: &mut Report) -> io::Result<u8> {
    let budget = plan.arguments.budget;
    let parts = Part::ALL.into_iter().filter(|part| waiting.iter().any(|it| it.part == *part));
    let (parts, start) = (Vec::from_iter(parts), report.elapsed().min(budget));
    let (whole, mut so_far) = (parts.iter().map(|it| it.percent()).sum::<u32>(), 0);
    for part in parts {
        so_far += part.percent();
        let end = start + (budget - start) * so_far / whole;
        run_until(end, Some(part), plan, &mut waiting, report)?;
    }
    run_until(budget, None, plan, &mut waiting, report)?;
    report.finish(&waiting)
}

fn run_until(
    end: Duration,
    part: Option<Part>,
    plan: &Plan,
    waiting: &mut Vec<Step>,
    report: &mut Report,
) -> io::Result<()> {
    while let Some(at) = waiting.iter().position(|it| part.is_none_or(|part| it.part == part)) {
        let left = end.saturating_sub(report.elapsed());
        if left < LEAST {
            break;
        }
        let mut step = waiting.remove(at);
        report.save(Some(&step.name), waiting)?;
        let ended = process::run(&mut step.command, step.limit.min(left));
        if ended.outcome == Outcome::Hung && left < step.limit {
            // It may be only slow. The others of its part get their turn before it has another.
            report.cut_short(&step.name, ended);
            waiting.insert(waiting.partition_point(|it| it.part <= step.part), step);
            break;
        }
        waiting.splice(at..at, plan.found_by(&ended));
        report.add(&step.name, ended);
    }
    Ok(())
}
