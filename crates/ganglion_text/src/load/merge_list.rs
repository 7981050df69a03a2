//! Reads a list of merges into rows by their left token: one pass sizes the rows, a second fills
//! them.

use std::borrow::Cow;

use serde_json::value::RawValue;

use super::json::{Object, Text};
use crate::TextError;
use crate::tokenizer::{Merge, Merges, Pair, Vocabulary};

/// Which rank a pair has if it is listed twice.
#[derive(Clone, Copy)]
pub(super) enum Repeats {
    FirstWins,
    LastWins,
}

pub(super) fn read(
    object: &Object,
    key: &str,
    vocabulary: &Vocabulary,
    repeats: Repeats,
) -> Result<Merges, TextError> {
    let id = |text: &str| vocabulary.id(text).ok_or_else(|| format!("`{text}` is not a token"));

    // Each entry is first the size of its row, then its end, and once the row is filled its start.
    let mut starts = vec![0u32; vocabulary.ids().len() + 1];
    each_merge(object, key, |left, _| {
        starts[id(left)? as usize] += 1;
        Ok(())
    })?;
    let mut total = 0;
    for entry in &mut starts {
        total += *entry;
        *entry = total;
    }

    let mut pairs = vec![Pair::default(); total as usize];
    let (mut rank, mut joined) = (0, String::new());
    each_merge(object, key, |left, right| {
        joined.clear();
        joined.extend([left, right]);
        let start = &mut starts[id(left)? as usize];
        *start -= 1;
        pairs[*start as usize] =
            Pair { right: id(right)?, merge: Merge { rank, id: id(&joined)? } };
        rank += 1;
        Ok(())
    })?;
    for &[start, end] in starts.array_windows() {
        pairs[start as usize..end as usize].sort_unstable_by_key(|pair| match repeats {
            Repeats::FirstWins => (pair.right, pair.merge.rank),
            Repeats::LastWins => (pair.right, !pair.merge.rank),
        });
    }
    Ok(Merges::Listed { starts, pairs })
}

/// A merge is written `"a b"` or `["a", "b"]`.
fn each_merge(
    object: &Object,
    key: &str,
    mut visit: impl FnMut(&str, &str) -> Result<(), String>,
) -> Result<(), TextError> {
    object.each(key, |merge: &RawValue| {
        let not_a_pair = || format!("{merge} is not a pair of tokens");
        if merge.get().starts_with('[') {
            let [Text(left), Text(right)] =
                serde_json::from_str(merge.get()).map_err(|_| not_a_pair())?;
            return visit(&left, &right);
        }
        let line: Cow<str> = serde_json::from_str::<Text>(merge.get()).map_err(|_| not_a_pair())?.0;
        if line.starts_with("#version") {
            return Ok(());
        }
        let (space, _) = line.match_indices(' ').find(|&(at, _)| at > 0).ok_or_else(not_a_pair)?;
        visit(&line[..space], &line[space + 1..])
    })
}
