//! Compiles the CRI subset with `protox`, so that building needs no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    prost_build::Config::new().compile_fds(protox::compile(["cri.proto"], ["proto"])?)?;
    Ok(())
}
