//! Compiles the API with protox, so that building needs no `protoc`, and chooses the linker's options.

use std::{env, error::Error, fs, path::PathBuf, process::Command};

use protox::{
    file::{ChainFileResolver, DescriptorSetFileResolver, GoogleFileResolver, IncludeFileResolver},
    prost_reflect::{prost::Message, prost_types::FileDescriptorSet},
};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=proto");
    if loader_reads_packed_relocations() {
        // This takes 2 MB off the binary.
        println!("cargo:rustc-link-arg-bins=-Wl,-z,pack-relative-relocs");
    }

    let mut files = ChainFileResolver::new();
    files.add(IncludeFileResolver::new("proto".into()));
    files.add(GoogleFileResolver::new());
    files.add(DescriptorSetFileResolver::new(google_rpc()?));

    let mut compiler = protox::Compiler::with_file_resolver(files);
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

/// The descriptors of the package `google.rpc`. tonic-types has them under bare file names, so they get the paths that
/// everyone imports them by.
fn google_rpc() -> Result<FileDescriptorSet, Box<dyn Error>> {
    let mut descriptors = FileDescriptorSet::decode(tonic_types::pb::FILE_DESCRIPTOR_SET)?;
    descriptors.file.retain(|file| file.package() == "google.rpc");
    for file in &mut descriptors.file {
        file.name = Some(format!("google/rpc/{}", file.name()));
    }
    Ok(descriptors)
}

/// Whether the binary is for this host, and this host has glibc 2.36 or later.
fn loader_reads_packed_relocations() -> bool {
    let Ok(answer) = Command::new("getconf").arg("GNU_LIBC_VERSION").output() else { return false };
    let version = String::from_utf8_lossy(&answer.stdout);
    let minor = version.strip_prefix("glibc 2.").and_then(|rest| rest.trim().split('.').next()?.parse::<u32>().ok());
    env::var("HOST") == env::var("TARGET") && minor >= Some(36)
}
