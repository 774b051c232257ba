//! Compiles the API with protox, so that building needs no `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=proto");

    let mut compiler = protox::Compiler::new(["proto"])?;
    compiler.include_imports(true).include_source_info(true).open_files([
        "sandboxd/v1/admin.proto",
        "sandboxd/v1/sandbox.proto",
        "sandboxd/v1/tool_calls.proto",
        // Lets a client that has only reflection decode the details of an error.
        "google/rpc/error_details.proto",
    ])?;

    let descriptors = PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin");
    fs::write(descriptors, compiler.encode_file_descriptor_set())?;
    let mut messages = tonic_prost_build::Config::new();
    messages.enable_type_names();
    tonic_prost_build::configure()
        .bytes(".sandboxd")
        .boxed(".sandboxd.v1.CallEvent.event.call")
        .extern_path(".google.rpc", "::tonic_types::pb")
        .compile_fds_with_config(compiler.file_descriptor_set(), messages)?;
    Ok(())
}
