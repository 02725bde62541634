//! Running the command in tests.

use std::{
    fs,
    io::{BufRead, BufReader, Read},
    path::PathBuf,
    process::{Child, ChildStdout, Command, Output, Stdio},
};

use safetensors::{Dtype, tensor::TensorView};

pub fn tensorlane(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tensorlane"));
    command
        .args(arguments)
        .env_remove("TENSORLANE_SECRET")
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

pub fn run(command: &mut Command) -> Output {
    command.output().unwrap()
}

#[track_caller]
pub fn assert_fails(output: &Output, status: i32, causes: &[&str]) {
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(status) && causes.iter().all(|it| stderr.contains(it)),
        "{output:?}"
    );
}

#[track_caller]
pub fn json_lines(output: &Output) -> Vec<serde_json::Value> {
    assert!(output.status.success(), "{output:?}");
    output.stdout.lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect()
}

/// A safetensors file with metadata, awkward names and shapes, and one tensor of `len` bytes.
pub fn model(len: usize) -> Vec<u8> {
    let bytes: Vec<_> =
        (0..len.max(8) as u32).map(|at| (at.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
    let view = |dtype, shape: &[usize], len| {
        TensorView::new(dtype, shape.to_vec(), &bytes[..len]).unwrap()
    };
    let tensors = [
        ("weight", view(Dtype::U8, &[len], len)),
        ("../scalar", view(Dtype::F64, &[], 8)),
        ("/empty", view(Dtype::BF16, &[3, 0], 0)),
        ("fp8", view(Dtype::F8_E4M3, &[2, 2], 4)),
        ("packed é", view(Dtype::F4, &[4], 2)),
    ];
    safetensors::serialize(tensors, Some([("format".to_owned(), "pt".to_owned())].into())).unwrap()
}

/// A folder with an input file, and the path of an output.
pub struct Scratch {
    folder: tempfile::TempDir,
    pub input: PathBuf,
    pub output: PathBuf,
}

impl Scratch {
    pub fn new(contents: &[u8]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (input, output) =
            (folder.path().join("in.safetensors"), folder.path().join("out.safetensors"));
        fs::write(&input, contents).unwrap();
        Self { folder, input, output }
    }

    pub fn recv(&self) -> Command {
        tensorlane(&["recv", "-o", self.output.to_str().unwrap()])
    }

    pub fn send(&self, to: &Listener) -> Command {
        tensorlane(&["send", self.input.to_str().unwrap(), "--to", &to.address])
    }

    pub fn files(&self) -> usize {
        fs::read_dir(&self.folder).unwrap().count()
    }

    #[track_caller]
    pub fn assert_copied(&self) {
        assert!(fs::read(&self.input).unwrap() == fs::read(&self.output).unwrap());
        assert_eq!(self.files(), 2);
    }
}

/// A command that has said where it listens. It is killed on drop.
pub struct Listener {
    pub address: String,
    process: Child,
    stdout: BufReader<ChildStdout>,
}

impl Listener {
    #[track_caller]
    pub fn start(command: &mut Command) -> Self {
        let (mut process, mut line) = (command.spawn().unwrap(), String::new());
        let mut stdout = BufReader::new(process.stdout.take().unwrap());
        stdout.read_line(&mut line).unwrap();
        let address = line.trim_end().strip_prefix("listening on ").map(str::to_owned);
        let listener = Self { address: address.unwrap_or_default(), process, stdout };
        assert!(!listener.address.is_empty(), "{:?}", listener.finish());
        listener
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    pub fn kill(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }

    pub fn finish(mut self) -> Output {
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        self.stdout.read_to_end(&mut stdout).unwrap();
        self.process.stderr.take().unwrap().read_to_end(&mut stderr).unwrap();
        Output { status: self.process.wait().unwrap(), stdout, stderr }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.kill();
    }
}
