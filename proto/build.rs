//! Compiles every `.proto` file under `sluice/v1`, without `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

const FOLDER: &str = "sluice/v1";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={FOLDER}");
    let entries = fs::read_dir(FOLDER)?.map(|entry| Ok(entry?.path()));
    let mut files = entries.collect::<std::io::Result<Vec<_>>>()?;
    files.retain(|path| path.extension().is_some_and(|end| end == "proto"));
    files.sort();

    let mut compiler = protox::Compiler::new(["."])?;
    compiler.include_imports(true).include_source_info(true);
    compiler.open_files(files)?;
    let descriptors = PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin");
    fs::write(descriptors, compiler.encode_file_descriptor_set())?;

    tonic_prost_build::configure()
        .btree_map(".")
        .skip_debug([".sluice.v1.ReviewRequest"])
        .skip_debug([".sluice.v1.EnvEntry", ".sluice.v1.VolumeFile"])
        .skip_debug([".sluice.v1.PullCredential"])
        .skip_debug([".sluice.v1.PrepareRequest", ".sluice.v1.ManifestPart"])
        .compile_fds(compiler.file_descriptor_set())?;
    Ok(())
}
