//! Files that are replaced in one step.

use std::fs;

use ganglion_flash::Destination;

#[test]
fn a_file_with_the_longest_name_is_replaced_and_nothing_else_is_left() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(format!("a{}", "é".repeat(if cfg!(windows) { 40 } else { 127 })));
    for text in ["old", "new"] {
        Destination::new(&path).unwrap().write(text.as_bytes()).unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), text);
    }
    drop(Destination::new(&path).unwrap().begin().unwrap());
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

#[test]
fn an_open_file_is_replaced_and_its_reader_keeps_the_old_contents() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    fs::write(&path, "old").unwrap();
    let reader = fs::File::open(&path).unwrap();
    Destination::new(&path).unwrap().write(b"new").unwrap();
    assert_eq!(fs::read_to_string(&path).unwrap(), "new");
    assert_eq!(std::io::read_to_string(reader).unwrap(), "old");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

#[cfg(unix)]
#[test]
fn a_link_is_followed_and_what_is_not_a_file_is_not_replaced() {
    use std::os::unix::{fs::symlink, net::UnixListener};

    let folder = tempfile::tempdir().unwrap();
    let [file, link, socket] = ["file", "link", "socket"].map(|name| folder.path().join(name));
    fs::write(&file, "old").and_then(|()| symlink(&file, &link)).unwrap();
    Destination::new(&link).unwrap().write(b"new").unwrap();
    assert!(link.is_symlink() && fs::read(&file).unwrap() == b"new");

    let _listener = UnixListener::bind(&socket).unwrap();
    assert_eq!(Destination::new(&socket).unwrap_err().to_string(), "it is not a regular file");
}

#[cfg(unix)]
#[test]
fn a_private_file_is_its_owners_alone_and_another_is_as_any_new_file() {
    use std::os::unix::fs::PermissionsExt;

    let folder = tempfile::tempdir().unwrap();
    let mode = |file: fs::File| file.metadata().unwrap().permissions().mode() & 0o777;
    let destination = || Destination::new(&folder.path().join("a")).unwrap();
    let usual = fs::File::create(folder.path().join("usual")).unwrap();
    assert_eq!(mode(destination().begin_private().unwrap().0), 0o600);
    assert_eq!(mode(destination().begin().unwrap().0), mode(usual));
}
