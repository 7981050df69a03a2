use crate::support::Sandbox;

/// For each reply, how many of its prompt's tokens were reused, and how many there were.
fn prompts(stderr: &str) -> Vec<(usize, usize)> {
    let counts = |line: &str| {
        let (before, after) = line.split_once(" of the prompt's ")?;
        Some((before.rsplit(' ').next()?.parse().ok()?, after.split(' ').next()?.parse().ok()?))
    };
    stderr.lines().filter_map(counts).collect()
}

#[test]
fn the_first_reply_is_that_of_run_and_the_next_reuses_its_prompt() {
    let (sandbox, options) = (Sandbox::new(), "llama -n 6 --temp 0 --system Be_brief.");
    let chat = sandbox.pipe("Hello\r\n\nAgain\n", &format!("chat {options}")).succeeded();
    let run = sandbox.run(&format!("run {options} -p Hello")).succeeded();
    assert!(chat.stdout.starts_with(&run.stdout), "{chat:?}");
    let [(0, first), (reused, _)] = prompts(&chat.stderr)[..] else { panic!("{chat:?}") };
    assert!(reused >= first);
}

#[test]
fn a_full_context_drops_the_oldest_turns_and_keeps_the_system_prompt() {
    // No token holds more than one of these signs.
    let options = format!("chat llama -n 4 --seed 1 --ctx 128 --system {}", "#".repeat(40));
    let chat = Sandbox::new().pipe(&"Hello\n".repeat(6), &options).succeeded();
    assert!(chat.stderr.contains("the context is full"), "{chat:?}");
    let prompts = prompts(&chat.stderr);
    assert_eq!(prompts.len(), 6);
    assert!(prompts[1..].iter().all(|&(reused, len)| reused > 40 && len <= 124), "{chat:?}");
}

#[test]
fn a_line_that_is_too_long_is_refused_and_the_conversation_goes_on() {
    let input = format!("{}\nHello\n", "#".repeat(100));
    let chat = Sandbox::new().pipe(&input, "chat llama -n 2 --ctx 64").succeeded();
    assert!(chat.stderr.contains("the context holds 64"), "{chat:?}");
    assert_eq!(prompts(&chat.stderr).len(), 1);
}

#[test]
fn lines_in_quotes_are_one_turn() {
    let (sandbox, options) = (Sandbox::new(), "llama -n 6 --temp 0");
    sandbox.write("prompt", "/bye\n\n  two");
    let chat = sandbox
        .pipe("\"\"\"\r\n/bye\r\n\r\n  two\"\"\"\r\n", &format!("chat {options}"))
        .succeeded();
    let run = sandbox.json(&format!("run {options} --prompt-file prompt"));
    assert_eq!(prompts(&chat.stderr), [(0, crate::support::len(&run["prompt_tokens"]))]);
}

#[test]
fn commands_change_the_conversation_and_are_not_said() {
    let sandbox = Sandbox::new();
    let lengths = |input: &str| {
        let chat = sandbox.pipe(input, "chat llama -n 4 --temp 0").succeeded();
        (prompts(&chat.stderr).into_iter().map(|(_, len)| len).collect::<Vec<_>>(), chat.stderr)
    };
    let [first, second] = lengths("/system Be brief.\nHello\nAgain\n").0[..] else { panic!() };
    assert!(lengths("Hello\n").0[0] < first && first < second);
    let input = "/system Be long.\n/system Be brief.\nHello\n/retry\n/save my chat\n/clear\nHello\n/bye\nHello\n";
    assert_eq!(lengths(input).0, [first; 3]);
    assert_eq!(lengths("/load \"my chat\"\nAgain\n").0, [second]);

    sandbox.write("notes", "Mine");
    let (said, stderr) =
        lengths("/help\n/retry\n/moon\n/load nowhere\n/save notes\n/etc/hosts is what?\n");
    for words in ["/save FILE", "no turn", "/moon is not a command", "nowhere", "left as it is"] {
        assert!(stderr.contains(words), "{stderr}");
    }
    assert_eq!((said.len(), std::fs::read(sandbox.path("notes")).unwrap()), (1, b"Mine".into()));
}
