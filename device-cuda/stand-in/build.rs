//! Compiles the library.

fn main() {
    println!("cargo::rerun-if-changed=build\ncargo::rerun-if-changed=driver");
    println!("cargo::rerun-if-changed=../kernel/gather.cu");
    let out = std::env::var_os("OUT_DIR").expect("cargo sets it");
    let status = std::process::Command::new("./build").arg(out).status();
    assert!(status.expect("the script runs").success(), "the stand-in does not compile");
}
