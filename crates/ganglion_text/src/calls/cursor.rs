//! A parser cursor over text that may still be incomplete.
//!
//! One parser accepts JSON, Python and Gemma value syntax, because models mix them up.

use serde_json::{Map, Value};

/// Gemma's token for both ends of a string. Nothing between them is escaped.
pub(crate) const GEMMA_QUOTE: &str = "<|\"|>";
/// With the message around it, a value must stay within what `serde_json` will read back.
const MAX_DEPTH: usize = 64;

/// Why parsing did not succeed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fault {
    /// More text is needed to decide.
    Short,
    /// The text does not match, whatever follows.
    Wrong,
}

pub(crate) type Reading<T> = Result<T, Fault>;

/// The text that is still to be read.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Cursor<'a>(pub(crate) &'a str);

impl<'a> Cursor<'a> {
    /// Takes `text` and any white space before it, if that is what comes next.
    pub(crate) fn eat(&mut self, text: &str) -> Reading<bool> {
        let next = self.0.trim_start();
        match next.strip_prefix(text) {
            Some(rest) => self.0 = rest,
            None if text.starts_with(next) => return Err(Fault::Short),
            None => return Ok(false),
        }
        Ok(true)
    }

    pub(crate) fn eat_any(&mut self, texts: &[&str]) -> Reading<bool> {
        for text in texts {
            if self.eat(text)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether one of `texts` comes next.
    pub(crate) fn sees(mut self, texts: &[&str]) -> Reading<bool> {
        self.eat_any(texts)
    }

    pub(crate) fn expect(&mut self, text: &str) -> Reading<()> {
        if self.eat(text)? { Ok(()) } else { Err(Fault::Wrong) }
    }

    /// Consumes text up to and including `end`, and returns the text before `end`.
    pub(crate) fn until(&mut self, end: &str) -> Reading<&'a str> {
        let (before, rest) = self.0.split_once(end).ok_or(Fault::Short)?;
        self.0 = rest;
        Ok(before)
    }

    /// A name, a number or a constant.
    pub(crate) fn word(&mut self) -> Reading<&'a str> {
        let next = self.0.trim_start();
        let ends_word = |it: char| it.is_whitespace() || "()[]{}<>,:=\"'".contains(it);
        let (word, rest) = next.split_at(next.find(ends_word).ok_or(Fault::Short)?);
        self.0 = rest;
        if word.is_empty() { Err(Fault::Wrong) } else { Ok(word) }
    }

    pub(crate) fn value(&mut self) -> Reading<Value> {
        self.nested(0)
    }

    pub(crate) fn object(&mut self) -> Reading<Map<String, Value>> {
        self.expect("{")?;
        self.members(":", "}", 0)
    }

    /// Python's `(key=value, ...)`.
    pub(crate) fn keywords(&mut self) -> Reading<Map<String, Value>> {
        self.expect("(")?;
        self.members("=", ")", 0)
    }

    fn nested(&mut self, depth: usize) -> Reading<Value> {
        if depth > MAX_DEPTH {
            return Err(Fault::Wrong);
        }
        if let Some(text) = self.string()? {
            return Ok(text.into());
        }
        if self.eat("{")? {
            return self.members(":", "}", depth).map(Value::Object);
        }
        for (open, close) in [("[", "]"), ("(", ")")] {
            if self.eat(open)? {
                return self.list(close, |cursor| cursor.nested(depth + 1)).map(Value::Array);
            }
        }
        match self.word()? {
            "true" | "True" => Ok(true.into()),
            "false" | "False" => Ok(false.into()),
            "null" | "None" => Ok(Value::Null),
            number => number.parse().map(Value::Number).map_err(|_| Fault::Wrong),
        }
    }

    fn members(&mut self, sign: &str, close: &str, depth: usize) -> Reading<Map<String, Value>> {
        let member = |cursor: &mut Self| {
            let key = match cursor.string()? {
                Some(key) => key,
                None => cursor.word()?.to_owned(),
            };
            cursor.expect(sign)?;
            Ok((key, cursor.nested(depth + 1)?))
        };
        self.list(close, member).map(Map::from_iter)
    }

    fn list<T>(&mut self, close: &str, item: impl Fn(&mut Self) -> Reading<T>) -> Reading<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(close)? {
            items.push(item(self)?);
            if !self.sees(&[close])? {
                self.expect(",")?;
            }
        }
        Ok(items)
    }

    fn string(&mut self) -> Reading<Option<String>> {
        if self.eat(GEMMA_QUOTE)? {
            return self.until(GEMMA_QUOTE).map(|text| Some(text.to_owned()));
        }
        let quote = match self.eat("\"")? {
            true => '"',
            false if self.eat("'")? => '\'',
            false => return Ok(None),
        };
        let mut text = String::new();
        loop {
            match self.character()? {
                '\\' => self.escape(&mut text)?,
                // LFM2's template does not escape an apostrophe.
                '\'' if quote == '\'' && !self.sees(&[",", ":", ")", "]", "}"])? => {
                    if ends_with_keyword(&text) {
                        return Err(Fault::Wrong);
                    }
                    text.push('\'');
                }
                end if end == quote => return Ok(Some(text)),
                other => text.push(other),
            }
        }
    }

    fn escape(&mut self, text: &mut String) -> Reading<()> {
        let code = match self.character()? {
            'b' => 0x8,
            't' => 0x9,
            'n' => 0xA,
            'f' => 0xC,
            'r' => 0xD,
            'x' => self.hex(2)?,
            'U' => self.hex(8)?,
            'u' => match self.hex(4)? {
                high @ 0xD800..0xDC00 => match self.low_surrogate()? {
                    Some(low) => 0x10000 + ((high - 0xD800) << 10) + low,
                    None => char::REPLACEMENT_CHARACTER.into(),
                },
                0xDC00..0xE000 => char::REPLACEMENT_CHARACTER.into(),
                code => code,
            },
            itself @ ('"' | '\'' | '\\' | '/') => itself.into(),
            // As in Python, which keeps a pattern's `\d`.
            other => {
                text.push('\\');
                other.into()
            }
        };
        text.push(char::from_u32(code).ok_or(Fault::Wrong)?);
        Ok(())
    }

    /// Takes the second half of a surrogate pair, if that comes next, and returns its ten bits.
    fn low_surrogate(&mut self) -> Reading<Option<u32>> {
        let mut ahead = *self;
        if ahead.character()? != '\\' || ahead.character()? != 'u' {
            return Ok(None);
        }
        let low = ahead.hex(4)?.checked_sub(0xDC00).filter(|&low| low < 0x400);
        if low.is_some() {
            *self = ahead;
        }
        Ok(low)
    }

    fn hex(&mut self, digits: usize) -> Reading<u32> {
        (0..digits).try_fold(0, |code, _| {
            Ok(code << 4 | self.character()?.to_digit(16).ok_or(Fault::Wrong)?)
        })
    }

    fn character(&mut self) -> Reading<char> {
        let mut characters = self.0.chars();
        let next = characters.next().ok_or(Fault::Short)?;
        self.0 = characters.as_str();
        Ok(next)
    }
}

/// Whether a string ends as `Oslo, unit=` does. The quote that follows then opens the next argument,
/// and this one was never closed.
fn ends_with_keyword(text: &str) -> bool {
    let key = text.strip_suffix('=').and_then(|text| text.rsplit_once(','));
    key.is_some_and(|(_, key)| key.trim().chars().all(|it| it.is_alphanumeric() || it == '_'))
}
