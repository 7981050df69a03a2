//! Zero-copy JSON reading. An object is parsed only into its keys and the raw text of their values,
//! and long lists are visited without being stored, so that loading does not fragment the heap.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;

use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use crate::TextError;

/// A JSON object, in which null is the same as absent.
#[derive(Default)]
pub(super) struct Object<'a> {
    pub(super) file: &'static str,
    fields: BTreeMap<String, &'a RawValue>,
}

/// A string that is borrowed unless it has escapes.
#[derive(serde::Deserialize)]
pub(super) struct Text<'a>(#[serde(borrow)] pub(super) Cow<'a, str>);

impl<'a> Object<'a> {
    pub(super) fn parse(file: &'static str, text: &'a str) -> Result<Self, TextError> {
        let cause = |error: serde_json::Error| match text.trim_start() {
            "" => "it is empty".into(),
            start if start.starts_with("version https://git-lfs") => {
                "it is a Git LFS pointer".into()
            }
            start if start.starts_with('<') => "it is an HTML page".into(),
            _ if error.is_eof() => "it is cut short".into(),
            _ => error.to_string(),
        };
        let mut fields: BTreeMap<String, &RawValue> =
            serde_json::from_str(text).map_err(|error| TextError::malformed(file, cause(error)))?;
        fields.retain(|_, value| value.get() != "null");
        Ok(Self { file, fields })
    }

    /// The keys, each with its value as written.
    pub(super) fn fields(&self) -> impl Iterator<Item = (&str, &'a str)> {
        self.fields.iter().map(|(key, value)| (key.as_str(), value.get()))
    }

    pub(super) fn get<T: Deserialize<'a>>(&self, key: &str) -> Result<Option<T>, TextError> {
        let value = self.fields.get(key).map(|value| serde_json::from_str(value.get()));
        value.transpose().map_err(|error| self.blame(key, &error))
    }

    pub(super) fn require<T: Deserialize<'a>>(&self, key: &str) -> Result<T, TextError> {
        self.get(key)?.ok_or_else(|| self.missing(key))
    }

    pub(super) fn flag(&self, key: &str) -> Result<bool, TextError> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    /// The object under `key`, which is empty if there is none.
    pub(super) fn child(&self, key: &str) -> Result<Self, TextError> {
        Self::parse(self.file, self.fields.get(key).map_or("{}", |value| value.get()))
    }

    /// Visits each element of the list under `key`.
    pub(super) fn each<T: Deserialize<'a>>(
        &self,
        key: &str,
        visit: impl FnMut(T) -> Result<(), String>,
    ) -> Result<(), TextError> {
        self.reader(key)?
            .deserialize_seq(Elements(visit, PhantomData))
            .map_err(|e| self.blame(key, &e))
    }

    /// Visits each token and id of the map under `key`.
    pub(super) fn each_token(
        &self,
        key: &str,
        visit: impl FnMut(&str, u32) -> Result<(), String>,
    ) -> Result<(), TextError> {
        self.reader(key)?.deserialize_map(Entries(visit)).map_err(|error| self.blame(key, &error))
    }

    fn reader(
        &self,
        key: &str,
    ) -> Result<serde_json::Deserializer<serde_json::de::StrRead<'a>>, TextError> {
        let value = self.fields.get(key).ok_or_else(|| self.missing(key))?;
        Ok(serde_json::Deserializer::from_str(value.get()))
    }

    fn missing(&self, key: &str) -> TextError {
        TextError::malformed(self.file, format!("`{key}` is missing"))
    }

    fn blame(&self, key: &str, error: &serde_json::Error) -> TextError {
        // The position counts from the start of the value, and would mislead.
        let message = error.to_string();
        let message = message.rsplit_once(" at line ").map_or(&*message, |(message, _)| message);
        match message
            .strip_prefix("unknown variant ")
            .and_then(|rest| rest.split_once(", expected "))
        {
            Some((name, known)) => {
                TextError::unsupported(self.file, format!("{name} in its {key}"), known)
            }
            None => TextError::malformed(self.file, format!("in `{key}`, {message}")),
        }
    }
}

struct Elements<T, F>(F, PhantomData<T>);

impl<'a, T: Deserialize<'a>, F: FnMut(T) -> Result<(), String>> Visitor<'a> for Elements<T, F> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'a>>(mut self, mut list: A) -> Result<(), A::Error> {
        while let Some(element) = list.next_element()? {
            self.0(element).map_err(Error::custom)?;
        }
        Ok(())
    }
}

struct Entries<F>(F);

impl<'a, F: FnMut(&str, u32) -> Result<(), String>> Visitor<'a> for Entries<F> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a map from tokens to ids")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<(), A::Error> {
        while let Some((Text(text), id)) = map.next_entry()? {
            self.0(&text, id).map_err(Error::custom)?;
        }
        Ok(())
    }
}
