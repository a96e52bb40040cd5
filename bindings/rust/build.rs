//! Links libzq.a: the one in ZQ_LIB_DIR, or else one that Go compiles from this checkout.
use std::{env, fs, path::Path, process::Command};

fn main() {
    println!("cargo::rerun-if-env-changed=ZQ_LIB_DIR");
    let folder = env::var("ZQ_LIB_DIR").unwrap_or_else(|_| compile());
    println!("cargo::rustc-link-search=native={folder}");
    println!("cargo::rustc-link-lib=static=zq");
    if env::var("CARGO_CFG_TARGET_OS").as_deref() == Ok("macos") {
        println!("cargo::rustc-link-lib=framework=CoreFoundation");
        println!("cargo::rustc-link-lib=framework=Security");
        println!("cargo::rustc-link-lib=resolv");
    }
}

fn compile() -> String {
    let checkout = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    for entry in fs::read_dir(&checkout).unwrap().flatten() {
        let name = entry.file_name();
        if name != "bindings" && !name.to_string_lossy().starts_with('.') {
            println!("cargo::rerun-if-changed={}", entry.path().display());
        }
    }
    let folder = env::var("OUT_DIR").unwrap();
    let status = Command::new("go")
        .args(["build", "-trimpath", "-buildmode=c-archive", "-o"])
        .args([&format!("{folder}/libzq.a"), "./cmd/libzq"])
        .current_dir(checkout)
        .env("CGO_ENABLED", "1")
        .status()
        .expect("go does not start, and it compiles libzq: install Go 1.26, or set ZQ_LIB_DIR");
    assert!(status.success(), "go could not compile libzq");
    folder
}
