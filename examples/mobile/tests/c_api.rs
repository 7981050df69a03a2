//! The C header and the library, as a C program uses them on this machine.

#![cfg(unix)]

use std::{env, fs, io::ErrorKind, path::Path, process::Command};

use bevy_ganglion::prelude::*;

/// Compiles `host.c` against the library, which Cargo leaves beside this test.
fn compile(program: &Path) -> std::io::Result<()> {
    let test = env::current_exe()?;
    let library = test.with_file_name(format!("libganglion_mobile{}", env::consts::DLL_SUFFIX));
    let mut compiler = Command::new("cc");
    compiler.current_dir(env!("CARGO_MANIFEST_DIR"));
    compiler
        .args(["-Wall", "-Werror", "-Iinclude", "tests/host.c", "-o"])
        .args([program, &library]);
    assert!(compiler.status()?.success());
    Ok(())
}

#[test]
fn a_c_program_talks_from_inside_an_archive_and_remembers_across_runs() {
    let folder = tempfile::tempdir().unwrap();
    let [host, pack, archive, save] =
        ["host", "model.pack", "app.apk", "saved.chat"].map(|name| folder.path().join(name));
    match compile(&host) {
        Err(cause) if cause.kind() == ErrorKind::NotFound && env::var_os("CI").is_none() => {
            return eprintln!("skipped: there is no C compiler");
        }
        compiled => compiled.unwrap(),
    }
    let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../../assets/tiny-granite.gguf");
    let len = Engine::builder(model).cache_folder(folder.path()).write_pack(&pack).unwrap().0;
    fs::write(&archive, [&b"PK.."[..], &fs::read(&pack).unwrap(), b"more"].concat()).unwrap();
    let run = |file: &Path, offset: &str, text: &str| {
        let mut command = Command::new(&host);
        command.arg(file).args([offset, &len.to_string()]).arg(&save).arg(text).output().unwrap()
    };

    let engine = Engine::builder(&pack).build().unwrap();
    let mut expected = Conversation::new([Turn::system("Be brief.")]).with_max_tokens(128);
    for text in ["Hello", "Grüß dich"] {
        expected.push(Turn::user(text));
        let reply = engine.reply(&expected).unwrap().finish().unwrap().text;
        expected.push(Turn::assistant(&reply));
        let output = run(&archive, "4", text);
        assert!(output.status.success(), "{output:?}");
        assert_eq!(String::from_utf8(output.stdout).unwrap(), reply);
    }
    assert_eq!(Conversation::read(&save).unwrap().messages(), expected.messages());

    let misplaced = run(&archive, "0", "Hello");
    assert_eq!((misplaced.status.code(), misplaced.stderr.is_empty()), (Some(1), false));
    assert_eq!(run(Path::new("missing.apk"), "4", "Hello").status.code(), Some(3));
}
