//! The methods of Python's strings that `minijinja` lacks, or gives fewer arguments.

use minijinja::{Error, ErrorKind, State, Value};
use minijinja_contrib::pycompat::unknown_method_callback;

use super::arguments::{bind, typed};
use super::measuring::{items, paid};
use super::memory::{ITEM_BYTES, reserve};
use super::printing::to_str;

const LINE_ENDS: [char; 10] =
    ['\n', '\r', '\x0B', '\x0C', '\x1C', '\x1D', '\x1E', '\u{85}', '\u{2028}', '\u{2029}'];

pub(super) fn call(
    state: &mut State,
    text: &str,
    name: &str,
    args: &[Value],
) -> Result<Value, Error> {
    state.consume_fuel(text.len() as u64 / 64)?;
    reserve(state, text.len())?;
    Ok(match name {
        "strip" | "lstrip" | "rstrip" => {
            let [set] = &bind(args, ["chars"])?;
            let set: Option<&str> = typed(set)?;
            state.consume_fuel(text.len() as u64 * set.map_or(0, str::len) as u64 / 1024)?;
            strip(text, name, set).into()
        }
        "removeprefix" | "removesuffix" => {
            let [affix] = &bind(args, ["affix"])?;
            let affix: &str = typed(affix)?;
            let rest = if name == "removeprefix" {
                text.strip_prefix(affix)
            } else {
                text.strip_suffix(affix)
            };
            rest.unwrap_or(text).into()
        }
        "split" | "rsplit" => {
            let [separator, most] = &bind(args, ["sep", "maxsplit"])?;
            let most = typed::<Option<i64>>(most)?.and_then(|most| most.try_into().ok());
            // More parts than there is fuel for will fail, and so need not be found.
            let fuel = state.fuel_levels().and_then(|(_, left)| left.try_into().ok());
            let most = most.into_iter().chain(fuel).min().unwrap_or(usize::MAX);
            let separator: Option<&str> = typed(separator)?;
            let cuts = separator
                .map_or_else(|| text.matches(is_space).count(), |it| text.matches(it).count());
            reserve(state, cuts.min(most).saturating_mul(ITEM_BYTES))?;
            paid(state, split(text, separator, most, name == "rsplit").into_iter())?.into()
        }
        "partition" | "rpartition" => {
            let [separator] = &bind(args, ["sep"])?;
            let separator: &str = typed(separator)?;
            let (found, absent) = match name {
                "partition" => (text.split_once(separator), (text, "", "")),
                _ => (text.rsplit_once(separator), ("", "", text)),
            };
            found.map_or(absent, |(before, after)| (before, separator, after)).into()
        }
        "splitlines" => paid(state, lines(text, bind(args, ["keepends"])?[0].is_true()))?.into(),
        "find" | "rfind" | "index" | "rindex" => {
            let [wanted, start, end] = &bind(args, ["sub", "start", "end"])?;
            let (start, part) = slice(text, typed(start)?, typed(end)?);
            let wanted: &str = typed(wanted)?;
            match if name.starts_with('r') { part.rfind(wanted) } else { part.find(wanted) } {
                Some(at) => (start + part[..at].chars().count()).into(),
                None if name.ends_with("find") => (-1).into(),
                None => return Err(not_found()),
            }
        }
        "count" | "startswith" | "endswith" if args.len() > 1 => {
            let [wanted, start, end] = bind(args, ["sub", "start", "end"])?;
            let part = slice(text, typed(&start)?, typed(&end)?).1;
            unknown_method_callback(state, &part.into(), name, &[wanted])?
        }
        "ljust" | "rjust" | "center" | "zfill" => {
            let [width, fill] = &bind(args, ["width", "fillchar"])?;
            let width = typed::<i64>(width)?.max(0) as usize;
            state.consume_fuel(width as u64 / 16)?;
            let fill: Option<char> = typed(fill)?;
            reserve(state, width.saturating_mul(fill.map_or(1, char::len_utf8)))?;
            pad(text, name, width, fill).into()
        }
        "join" => {
            let parts = items(state, &bind(args, ["iterable"])?[0])?;
            let bytes: usize = parts.iter().filter_map(Value::as_str).map(str::len).sum();
            state.consume_fuel(bytes as u64 / 64)?;
            reserve(state, parts.len().saturating_mul(text.len()).saturating_add(bytes))?;
            unknown_method_callback(state, &text.into(), name, &[parts.into()])?
        }
        "format" => {
            let bytes = formatted_bytes(state, text, args)?;
            state.consume_fuel(bytes / 64)?;
            reserve(state, bytes.try_into().unwrap_or(usize::MAX))?;
            unknown_method_callback(state, &text.into(), name, args)?
        }
        "replace" => {
            let part = |index: usize| args.get(index).and_then(Value::as_str).unwrap_or_default();
            let added = text.matches(part(0)).count().saturating_mul(part(1).len());
            reserve(state, added.saturating_add(text.len()))?;
            unknown_method_callback(state, &text.into(), name, args)?
        }
        "title" => title(text).into(),
        _ => unknown_method_callback(state, &text.into(), name, args)?,
    })
}

pub(super) fn not_found() -> Error {
    Error::new(ErrorKind::InvalidOperation, "index: not found")
}

/// The most that the fields of `format` can take: each its width, its precision and the longest argument.
fn formatted_bytes(state: &State, format: &str, args: &[Value]) -> Result<u64, Error> {
    let longest = args.iter().try_fold(0, |longest, argument| {
        to_str(state, argument).map(|text| text.as_str().map_or(0, str::len).max(longest))
    })?;
    let fields = format.split('{').skip(1).map(|rest| {
        // A brace can be a field's fill, but then an alignment follows it.
        let closes = |&(at, _): &(usize, _)| !rest[at + 1..].starts_with(['<', '>', '^', '=']);
        let field = &rest[..rest.match_indices('}').find(closes).map_or(rest.len(), |(at, _)| at)];
        let numbers = field.split(|it: char| !it.is_ascii_digit()).filter_map(|it| it.parse().ok());
        numbers.fold(longest as u64, u64::saturating_add)
    });
    Ok(fields.fold(0, u64::saturating_add))
}

fn strip<'a>(text: &'a str, method: &str, set: Option<&str>) -> &'a str {
    let strips = |character| set.map_or(is_space(character), |set| set.contains(character));
    match method {
        "lstrip" => text.trim_start_matches(strips),
        "rstrip" => text.trim_end_matches(strips),
        _ => text.trim_matches(strips),
    }
}

/// Python counts the four information separators as white space.
fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1C'..='\x1F').contains(&character)
}

/// Cuts `most` times at most. Without a separator it cuts at runs of white space.
fn split<'a>(text: &'a str, separator: Option<&str>, most: usize, backwards: bool) -> Vec<&'a str> {
    let mut parts: Vec<_> = match separator {
        Some(separator) if backwards => text.rsplitn(most.saturating_add(1), separator).collect(),
        Some(separator) => text.splitn(most.saturating_add(1), separator).collect(),
        None => {
            let (mut parts, mut rest) = (Vec::new(), text);
            loop {
                rest = strip(rest, if backwards { "rstrip" } else { "lstrip" }, None);
                let cut = match backwards {
                    true => rest.rsplit_once(is_space).map(|(rest, word)| (word, rest)),
                    false => rest.split_once(is_space),
                };
                let Some((word, after)) = cut.filter(|_| parts.len() < most) else { break };
                parts.push(word);
                rest = after;
            }
            parts.extend(Some(rest).filter(|rest| !rest.is_empty()));
            parts
        }
    };
    if backwards {
        parts.reverse();
    }
    parts
}

pub(super) fn lines(mut rest: &str, keeps_ends: bool) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let len = rest.find(LINE_ENDS).unwrap_or(rest.len());
        let end = match &rest[len..] {
            end if end.starts_with("\r\n") => 2,
            end => end.chars().next().map_or(0, char::len_utf8),
        };
        let line;
        (line, rest) = rest.split_at(len + end);
        (!line.is_empty()).then(|| if keeps_ends { line } else { &line[..len] })
    })
}

/// `text[start:end]`, and the number of characters before it.
fn slice(text: &str, start: Option<i64>, end: Option<i64>) -> (usize, &str) {
    let len = text.chars().count() as i64;
    let index = |at: i64| (if at < 0 { at + len } else { at }).clamp(0, len) as usize;
    let offset = |index| text.char_indices().nth(index).map_or(text.len(), |(at, _)| at);
    let (start, end) = (index(start.unwrap_or(0)), index(end.unwrap_or(len)));
    (start, &text[offset(start)..offset(end.max(start))])
}

fn pad(text: &str, method: &str, width: usize, fill: Option<char>) -> String {
    let missing = width.saturating_sub(text.chars().count());
    let fill = |count| fill.unwrap_or(' ').to_string().repeat(count);
    let before = match method {
        "ljust" => 0,
        "center" => missing / 2 + (missing & width & 1),
        "rjust" => missing,
        _ => {
            let (sign, digits) = text.split_at(text.starts_with(['+', '-']).into());
            return format!("{sign}{}{digits}", "0".repeat(missing));
        }
    };
    fill(before) + text + &fill(missing - before)
}

/// Unlike Jinja's filter of that name, it starts a word after anything that has no case.
fn title(text: &str) -> String {
    let (mut titled, mut in_word) = (String::new(), false);
    for character in text.chars() {
        match in_word {
            true => titled.extend(character.to_lowercase()),
            false => titled.extend(character.to_uppercase()),
        }
        in_word = character.is_lowercase() || character.is_uppercase();
    }
    titled
}
