//! Drafting from the sequence itself: text that has begun to repeat tends to go on repeating.

/// A match of this many tokens is as good as any longer one.
pub(super) const SURE_MATCH: usize = 6;
/// How far back to look, so that a step's cost does not grow with the context.
const HORIZON: usize = 8192;

/// The token that followed the longest, and then the latest, earlier match for the end of
/// `tokens`, and the length of that match.
pub(super) fn continuation(tokens: &[u32]) -> Option<(u32, usize)> {
    let tokens = &tokens[tokens.len().saturating_sub(HORIZON)..];
    let matched = |end: usize| {
        tokens[..end]
            .iter()
            .rev()
            .zip(tokens.iter().rev())
            .take(SURE_MATCH)
            .take_while(|(a, b)| a == b)
            .count()
    };
    let (len, end) = (1..tokens.len()).map(|end| (matched(end), end)).max()?;
    (len > 0).then(|| (tokens[end], len))
}

#[cfg(test)]
mod tests {
    use super::continuation;

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        assert_eq!(continuation(&[1, 2, 3, 9, 2, 4, 1, 2]), Some((3, 2)));
        assert_eq!(continuation(&[2, 3, 2, 4, 2]), Some((4, 1)));
        assert_eq!(continuation(&[1, 2, 3]), None);
    }
}
