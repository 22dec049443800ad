//! Compiles every `.proto` file of both packages, without `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

use protox::Compiler;

fn compile(folders: &[&str], with_comments: bool) -> Result<Compiler, Box<dyn Error>> {
    let mut files = Vec::new();
    for folder in folders {
        println!("cargo::rerun-if-changed={folder}");
        for entry in fs::read_dir(folder)? {
            files.push(entry?.path());
        }
    }
    files.retain(|path| path.extension().is_some_and(|end| end == "proto"));
    files.sort();
    let mut compiler = Compiler::new(["."])?;
    compiler
        .include_imports(true)
        .include_source_info(with_comments);
    compiler.open_files(files)?;
    Ok(compiler)
}

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let public = compile(&["sluice/v1"], true)?;
    fs::write(out.join("public.bin"), public.encode_file_descriptor_set())?;
    let internal = compile(&["sluice/internal"], false)?;
    fs::write(
        out.join("internal.bin"),
        internal.encode_file_descriptor_set(),
    )?;
    let all = compile(&["sluice/v1", "sluice/internal"], true)?;

    let holding_secrets = [
        ".sluice.internal.EnvEntry",
        ".sluice.internal.ManifestPart",
        ".sluice.internal.PrepareRequest",
        ".sluice.internal.PullCredential",
        ".sluice.internal.ReviewRequest",
        ".sluice.internal.VolumeFile",
    ];
    tonic_prost_build::configure()
        .btree_map(".")
        .skip_debug(holding_secrets)
        .compile_fds(all.file_descriptor_set())?;
    Ok(())
}
