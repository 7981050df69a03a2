//! The command on a pseudo-terminal.

use std::{
    fs::File,
    io::{Read, Write},
    process::Child,
};

use rustix::{
    fs::{Mode, OFlags},
    pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt},
};

use crate::support::Sandbox;

struct Terminal {
    master: File,
    child: Child,
    shown: Vec<u8>,
}

impl Terminal {
    fn start(sandbox: &Sandbox, arguments: &str) -> Self {
        Self::start_with_output(sandbox, arguments, None)
    }

    fn start_with_output(sandbox: &Sandbox, arguments: &str, output: Option<File>) -> Self {
        let master =
            openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        grantpt(&master).and_then(|()| unlockpt(&master)).unwrap();
        let (name, flags) =
            (ptsname(&master, []).unwrap(), OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC);
        let end = || rustix::fs::open(&name, flags, Mode::empty()).unwrap();
        let mut command = sandbox.command(arguments);
        let output = output.map_or_else(end, Into::into);
        let child = command.env("TERM", "xterm").stdin(end()).stdout(output).stderr(end()).spawn();
        Self { master: master.into(), child: child.unwrap(), shown: Vec::new() }
    }

    /// Reads until `text` has been shown or the command has ended, and returns all so far.
    fn read_until(&mut self, text: &str) -> String {
        let mut buffer = [0; 4096];
        while !String::from_utf8_lossy(&self.shown).contains(text)
            && let Ok(len @ 1..) = self.master.read(&mut buffer)
        {
            self.shown.extend(&buffer[..len]);
        }
        String::from_utf8_lossy(&self.shown).into_owned()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

#[test]
fn every_line_of_a_paste_is_a_turn() {
    let sandbox = Sandbox::new();
    let mut terminal = Terminal::start(&sandbox, "chat llama -n 1 --ctx 256");
    terminal.read_until("> ");
    // The last line is refused, which tells that the others have had their replies.
    let paste = format!("One\rTwo\rThree\r{}\r", "#".repeat(300));
    terminal.master.write_all(paste.as_bytes()).unwrap();
    let shown = terminal.read_until("the context holds 256");
    assert_eq!(shown.matches("of the prompt's").count(), 3, "{shown}");
}

#[test]
fn a_models_control_characters_are_spelt_out_on_a_terminal_and_kept_in_a_pipe() {
    let sandbox = Sandbox::new();
    sandbox.write("title.lark", r"start: /\x1b\]0;x\x07\u{9b}2J/");
    let run = "run llama -p Hi --grammar title.lark";
    assert_eq!(sandbox.run(run).succeeded().stdout, "\x1b]0;x\x07\u{9b}2J\n");
    let shown = Terminal::start(&sandbox, run).read_until("seed");
    assert!(shown.contains(r"\u001b]0;x\u0007\u009b2J"), "{shown:?}");

    sandbox.edit("llama/config.json", "\"llama\"", r#""\u001b[2J""#);
    let shown = Terminal::start(&sandbox, "inspect llama").read_until("not supported");
    assert!(shown.contains(r"`\u001b[2J`"), "{shown:?}");
}

#[test]
fn a_chat_that_is_redirected_to_a_file_keeps_the_typing_out_of_it() {
    let sandbox = Sandbox::new();
    let (chat, path) = ("chat granite.gguf -n 4 --temp 0", sandbox.path("replies.txt"));
    let mut terminal = Terminal::start_with_output(&sandbox, chat, File::create(&path).ok());
    terminal.master.write_all(b"Typed words\n/bye\n").unwrap();
    assert!(terminal.child.wait().unwrap().success());
    let replies = std::fs::read_to_string(path).unwrap();
    assert!(!replies.is_empty() && !replies.contains("Typed words"), "{replies}");
}
