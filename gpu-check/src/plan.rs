//! The steps, with the most telling first.

use std::{
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use crate::{Arguments, bench, process::Ended, survey::Survey};

/// The step that loads the wheel, and lists the cases under PyTorch.
const TORCH_SETUP: &str = "torch::setup";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Part {
    Core,
    Torch,
    Bench,
    Variants,
}

impl Part {
    pub(crate) const ALL: [Self; 4] = [Self::Core, Self::Torch, Self::Bench, Self::Variants];

    /// Its share of the budget.
    pub(crate) fn percent(self) -> u32 {
        match self {
            Self::Core => 20,
            Self::Torch => 40,
            Self::Bench => 30,
            Self::Variants => 10,
        }
    }
}

pub(crate) struct Step {
    pub(crate) name: String,
    pub(crate) part: Part,
    pub(crate) command: Command,
    /// After this it has hung.
    pub(crate) limit: Duration,
}

pub(crate) struct Plan<'a> {
    pub(crate) arguments: &'a Arguments,
    pub(crate) scratch: &'a Path,
}

impl Plan<'_> {
    fn step(&self, part: Part, name: String, command: Command, seconds: u64) -> Step {
        let limit = self.arguments.limit.unwrap_or(Duration::from_secs(seconds));
        Step { name, part, command, limit }
    }

    fn wants(&self, name: &str) -> bool {
        let Arguments { only, skip, .. } = self.arguments;
        let chosen =
            |it: &String| name.contains(it) || name == TORCH_SETUP && it.starts_with("torch");
        (only.is_empty() || only.iter().any(chosen)) && !skip.iter().any(|it| name.contains(it))
    }

    pub(crate) fn survey(&self) -> Step {
        self.step(Part::Core, "survey".to_owned(), Survey::command(), 60)
    }

    /// All that are known at the start.
    pub(crate) fn steps(&self, survey: &Survey) -> Vec<Step> {
        let mut cases = Vec::new();
        for setup in survey.setups() {
            let (part, prefix) =
                if setup.is_core { (Part::Core, "core") } else { (Part::Variants, "variants") };
            for (rank, case) in setup.backend.case_names().enumerate() {
                let (name, command) = (
                    format!("{prefix}::{}::{case}", setup.label),
                    survey.case_command(&setup.backend, case),
                );
                cases.push((rank, self.step(part, name, command, 30)));
            }
        }
        // Each setup has its first case before any has its second.
        cases.sort_by_key(|(rank, _)| *rank);
        let mut steps = Vec::from_iter(cases.into_iter().map(|(_, step)| step));
        // The first import of PyTorch reads gigabytes from the disk.
        steps.push(self.step(Part::Torch, TORCH_SETUP.to_owned(), self.python(None), 120));
        for (name, command) in bench::steps() {
            steps.push(self.step(Part::Bench, format!("bench::{name}"), command, 60));
        }
        steps.retain(|it| self.wants(&it.name));
        steps.sort_by_key(|it| it.part);
        steps
    }

    /// Those that a step has told of.
    pub(crate) fn found_by(&self, ended: &Ended) -> Vec<Step> {
        let step =
            |case| self.step(Part::Torch, format!("torch::{case}"), self.python(Some(case)), 45);
        ended.lines("case").map(step).filter(|it| self.wants(&it.name)).collect()
    }

    fn python(&self, case: Option<&str>) -> Command {
        let beside = || std::env::current_exe().expect("the program has a path").with_file_name("");
        let files = self.arguments.files.clone().unwrap_or_else(beside);
        let (script, mut command) =
            (files.join("pytorch/check.py"), Command::new(&self.arguments.python));
        let Some(wheel) = wheel_in(&files).filter(|_| script.exists()) else {
            let mut command = Command::new("sh");
            let say = r#"echo "the wheel or the PyTorch script is not in $0"; exit 77"#;
            command.args(["-c", say]).arg(files);
            return command;
        };
        command.arg(script).args(case).arg(format!("--mib={}", self.arguments.mib));
        command.arg("--wheel").arg(wheel).arg(self.scratch.join("wheel"));
        command.env("PYTHONUNBUFFERED", "1");
        command
    }
}

fn wheel_in(folder: &Path) -> Option<PathBuf> {
    let mut paths = std::fs::read_dir(folder).ok()?.flatten().map(|it| it.path());
    paths.find(|it| it.extension().is_some_and(|it| it == "whl"))
}
