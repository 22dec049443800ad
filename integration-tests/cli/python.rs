//! The client in `examples/python`, generated from `proto/` and run as its README says.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use super::{Background, repository};
use crate::harness::{Output, Scope};

/// The interpreter of a virtualenv that is kept until the requirements change.
fn python() -> PathBuf {
    let requirements = repository("examples/python/requirements.txt");
    let wanted = fs::read_to_string(&requirements).unwrap();
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let cache = cache
        .unwrap_or_else(|| env::home_dir().unwrap().join(".cache"))
        .join("sluice");
    fs::create_dir_all(&cache).unwrap();
    let lock = fs::File::create(cache.join("python.lock")).unwrap();
    lock.lock().unwrap();
    let venv = cache.join("python");
    let (python, installed) = (venv.join("bin/python"), venv.join("requirements.txt"));
    if !python.exists() || fs::read_to_string(&installed).ok() != Some(wanted) {
        Output::of(
            Command::new("python3")
                .args(["-m", "venv", "--clear"])
                .arg(&venv),
        )
        .ok();
        let mut pip = Command::new(&python);
        Output::of(
            pip.args(["-m", "pip", "install", "--quiet", "-r"])
                .arg(&requirements),
        )
        .ok();
        fs::copy(requirements, installed).unwrap();
    }
    python
}

fn generate_stubs(python: &Path, directory: &Path) {
    let protos = fs::read_dir(repository("proto/sluice/v1")).unwrap();
    let protos = protos.map(|entry| Path::new("sluice/v1").join(entry.unwrap().file_name()));
    let outputs = ["python", "pyi", "grpc_python"];
    let mut protoc = Command::new(python);
    protoc
        .current_dir(repository("proto"))
        .args(["-m", "grpc_tools.protoc", "-I."])
        .args(outputs.map(|kind| format!("--{kind}_out={}", directory.display())))
        .args(protos);
    Output::of(&mut protoc).ok();
}

#[tokio::test]
async fn the_example_submits_watches_and_cancels() {
    let (python, stubs) = (python(), tempfile::tempdir().unwrap());
    generate_stubs(&python, stubs.path());
    let t = Scope::shared().await;
    t.node("a").create().await;
    let mut command = t.stack.command(python.to_str().unwrap());
    command
        .arg(repository("examples/python/client.py"))
        .arg(&t.namespace);
    command.env("PYTHONPATH", stubs.path());
    let mut client = Background::start(command);
    assert_eq!(client.exit_code(&t).await, Some(0), "{}", client.printed());

    let rows = t.rows().await;
    let ends = rows
        .iter()
        .map(|job| (job.name.as_str(), job.state.as_str()));
    assert_eq!(
        Vec::from_iter(ends),
        [("hello", "succeeded"), ("unwanted", "cancelled")]
    );
    let mut expected = String::new();
    for job in &rows {
        expected += &format!("{}: submitted as {}\n", job.name, job.id);
        for step in t.transitions(job).await {
            expected += &format!("{}: JOB_STATE_{}\n", job.name, step.to_state.to_uppercase());
        }
    }
    assert_eq!(client.printed(), expected);
}
