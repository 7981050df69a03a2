//! The parts of a regular expression that take a backtracking engine.

const LOOK_AROUNDS: [&str; 4] = ["(?=", "(?!", "(?<=", "(?<!"];

/// A pattern that matches whatever `pattern` does, and more: each look-around always succeeds.
pub(super) fn without_look_around(pattern: &str) -> String {
    let mut loose = String::new();
    // How many groups of a look-around are open.
    let mut depth = 0;
    let (mut is_escaped, mut is_in_class) = (false, false);
    for (at, character) in pattern.char_indices() {
        let is_syntax = !is_escaped && !is_in_class;
        let was_inside = depth > 0;
        match character {
            '[' | ']' if !is_escaped => is_in_class = character == '[',
            '(' if is_syntax && was_inside => depth += 1,
            ')' if is_syntax && was_inside => depth -= 1,
            '(' if is_syntax && LOOK_AROUNDS.iter().any(|it| pattern[at..].starts_with(it)) => {
                loose += "(?:)";
                depth = 1;
            }
            _ => {}
        }
        is_escaped = character == '\\' && !is_escaped;
        if !was_inside && depth == 0 {
            loose.push(character);
        }
    }
    loose
}

/// At most how many automata `fancy-regex` makes of `pattern`, and how many places it can have to
/// go back to without reading any text. A pattern that needs no backtracking is one automaton.
pub(super) fn backtracking(pattern: &str) -> (usize, usize) {
    let is_special = |after: &&str| after.starts_with(|it| "123456789kbBGK".contains(it));
    let escapes = pattern.split('\\').skip(1).filter(is_special).count();
    let is_plain_group = |after: &str| after.starts_with([':', 'P']);
    if escapes == 0 && pattern.split("(?").skip(1).all(is_plain_group) && !pattern.contains("++") {
        return (1, 0);
    }
    let count = |after: &str| {
        let digits = after.find(|it: char| !it.is_ascii_digit()).unwrap_or(after.len());
        after[..digits].parse().unwrap_or(1).max(1)
    };
    let repeats = pattern.split("){").skip(1).map(count).fold(1, usize::saturating_mul);
    let automata = 1 + escapes + pattern.matches(['(', '|', '[', '.']).count();
    (automata, repeats.saturating_mul(automata))
}
