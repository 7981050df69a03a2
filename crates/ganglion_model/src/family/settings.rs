//! A model's settings, from `config.json` or GGUF metadata. A [`Key`] has a spelling for each.

use std::{collections::HashMap, sync::Arc};

use serde_json::{Map, Value};

use crate::{Error, Result, validate::Check};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Dialect {
    Transformers,
    Gguf,
}

/// A setting's name in `config.json`, and in GGUF after the architecture's prefix. A dialect that
/// lacks the setting has the empty string.
#[derive(Clone, Copy)]
pub(super) struct Key(pub &'static str, pub &'static str);

impl Key {
    pub fn spelled(self, dialect: Dialect) -> &'static str {
        match dialect {
            Dialect::Transformers => self.0,
            Dialect::Gguf => self.1,
        }
    }
}

/// The settings for which `null` is a value, and does not stand for the default.
const NULLABLE: [&str; 4] =
    ["q_lora_rank", "sliding_window", "num_key_value_heads", "block_ffn_dim_multiplier"];

#[derive(Clone)]
pub(crate) struct Settings {
    pub file: String,
    pub dialect: Dialect,
    pub values: Map<String, Value>,
    /// The tensors' names and shapes, once they are known, since they say some things that no setting
    /// does. Those of single experts are left out.
    tensors: Option<Arc<HashMap<String, Vec<u64>>>>,
}

impl Settings {
    pub fn new(file: &str, dialect: Dialect, values: Map<String, Value>) -> Self {
        Self { file: file.to_owned(), dialect, values, tensors: None }
    }

    /// The settings of an object among these.
    pub(super) fn within(&self, values: Map<String, Value>) -> Self {
        Self::new(&self.file, self.dialect, values)
    }

    /// Gives the keys that are absent their values in the object `defaults`.
    pub(super) fn with_defaults(mut self, defaults: Value) -> Self {
        for (name, default) in defaults.as_object().into_iter().flatten() {
            let value = self.values.entry(name).or_insert_with(|| default.clone());
            if value.is_null() && !NULLABLE.contains(&&**name) {
                value.clone_from(default);
            }
        }
        self
    }

    /// Gives the second of each two names the value of the first, if that has one.
    pub(super) fn renamed(mut self, names: &[(&str, &str)]) -> Self {
        for &(own, usual) in names {
            if let Some(value) = self.values.get(own).filter(|value| !value.is_null()) {
                self.values.insert(usual.to_owned(), value.clone());
            }
        }
        self
    }

    /// A copy that lacks `keys`.
    pub(super) fn without(&self, keys: &[Key]) -> Self {
        let mut settings = self.clone();
        keys.iter().for_each(|&key| settings.set(key, Value::Null));
        settings
    }

    pub(super) fn set(&mut self, key: Key, value: Value) {
        self.values.insert(key.spelled(self.dialect).to_owned(), value);
    }

    pub fn list_tensors<'a>(&mut self, tensors: impl Iterator<Item = (&'a str, &'a [u64])>) {
        let tensors = tensors.filter(|(name, _)| !name.contains(".experts."));
        let owned = tensors.map(|(name, dims)| (name.to_owned(), dims.to_vec()));
        self.tensors = Some(Arc::new(owned.collect()));
    }

    /// Whether the tensors have been [listed](Self::list_tensors).
    pub(super) fn knows_tensors(&self) -> bool {
        self.tensors.is_some()
    }

    /// The shape of the tensor of this name, if it is known to be there.
    pub(super) fn tensor(&self, name: &str) -> Option<&[u64]> {
        self.tensors.as_ref()?.get(name).map(Vec::as_slice)
    }

    /// Whether they are those of a GGUF file that has no tensor of this name.
    pub(super) fn omits(&self, tensor: &str) -> bool {
        self.dialect == Dialect::Gguf && self.tensor(tensor).is_none()
    }

    /// A list of large integers that must be there, under a `name` that is not a [`Key`]'s.
    pub(super) fn constants(&self, name: &str) -> Result<Vec<u64>> {
        let list = self.values.get(name).and_then(Value::as_array);
        list.and_then(|list| list.iter().map(Value::as_u64).collect()).ok_or_else(|| {
            Error::damaged(&self.file, format!("it lacks the list of integers `{name}`"))
        })
    }

    /// The value, unless it is absent or `null`.
    pub(super) fn get(&self, key: Key) -> Option<&Value> {
        let name = key.spelled(self.dialect);
        self.values.get(name).filter(|value| !name.is_empty() && !value.is_null())
    }

    fn typed<'a, T>(
        &'a self,
        key: Key,
        kind: &str,
        cast: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let name = key.spelled(self.dialect);
        let wrong = |value| Error::damaged(&self.file, format!("`{name}` is {value}, not {kind}"));
        self.get(key).map(|value| cast(value).ok_or_else(|| wrong(value))).transpose()
    }

    pub(super) fn size(&self, key: Key) -> Result<Option<usize>> {
        self.typed(key, "a size", as_size)
    }

    pub(super) fn sizes(&self, key: Key) -> Result<Option<Vec<usize>>> {
        self.typed(key, "a list of sizes", |list| list.as_array()?.iter().map(as_size).collect())
    }

    /// A size for one `layer`, which GGUF may list for each.
    pub(super) fn size_in(&self, layer: usize, key: Key) -> Result<Option<usize>> {
        self.typed(key, "a size", |value| match (value, self.dialect) {
            (Value::Array(each), Dialect::Gguf) => as_size(each.get(layer)?),
            _ => as_size(value),
        })
    }

    /// For each of `count` layers, whether it is of `kind` and not of full attention: as a list of
    /// names or of flags says, or the period of full attention, or failing those as is `usual`.
    pub(super) fn layers_of_kind(
        &self,
        key: Key,
        kind: &str,
        count: usize,
        usual: impl Fn(usize) -> bool,
    ) -> Result<Vec<bool>> {
        let is_of_kind = |value: &Value, layer: usize| match value.get(layer).unwrap_or(value) {
            Value::Bool(flag) => Some(*flag),
            Value::String(name) => match layer_type(name) {
                "full_attention" => Some(false),
                name => (name == kind).then_some(true),
            },
            Value::Number(flag) if value.is_array() => Some(flag.as_u64()? != 0),
            period => Some(!(layer + 1).is_multiple_of(as_size(period)?)),
        };
        let expected = format!("`{kind}` or `full_attention` for each of {count} layers");
        let stated = self.typed(key, &expected, |value| {
            (0..count).map(|layer| is_of_kind(value, layer)).collect()
        })?;
        Ok(stated.unwrap_or_else(|| (0..count).map(usual).collect()))
    }

    /// How many of the layers that GGUF counts are multi-token prediction layers.
    pub fn mtp_layers(&self) -> Result<usize> {
        Ok(self.size(Key("", "nextn_predict_layers"))?.unwrap_or(0))
    }

    /// How many layers a checkpoint may have past its count, for multi-token prediction.
    pub fn drafting_layers(&self) -> Result<usize> {
        let names = ["num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"];
        names
            .into_iter()
            .try_fold(0, |most, name| Ok(most.max(self.size(Key(name, ""))?.unwrap_or(0))))
    }

    /// A size that GGUF must state, and for which `transformers` has a `default`.
    pub(super) fn size_or(&self, key: Key, default: usize) -> Result<usize> {
        let default = (self.dialect == Dialect::Transformers).then_some(default);
        self.size(key)?.or(default).ok_or_else(|| self.lacks(key))
    }

    pub(super) fn number(&self, key: Key) -> Result<Option<f64>> {
        self.typed(key, "a number", Value::as_f64)
    }

    /// A factor, of which GGUF writes zero for none.
    pub(super) fn factor(&self, key: Key) -> Result<Option<f64>> {
        Ok(self.number(key)?.filter(|&value| value != 0.0 || self.dialect != Dialect::Gguf))
    }

    pub(super) fn flag(&self, key: Key) -> Result<Option<bool>> {
        self.typed(key, "true or false", Value::as_bool)
    }

    pub(super) fn text(&self, key: Key) -> Result<Option<&str>> {
        self.typed(key, "a string", Value::as_str)
    }

    pub(super) fn object(&self, key: Key) -> Result<Option<&Map<String, Value>>> {
        self.typed(key, "an object", Value::as_object)
    }

    /// Whether the embedding table is also the output matrix. GGUF says so by lacking the latter.
    pub fn ties_embedding(&self) -> Result<Option<bool>> {
        self.flag(Key("tie_word_embeddings", ""))
    }

    /// Whether attention has biases. GGUF says so by having them.
    pub fn has_attention_bias(&self) -> Result<Option<bool>> {
        let stated = self.flag(Key("attention_bias", ""))?;
        Ok(stated.or((self.dialect == Dialect::Transformers).then_some(false)))
    }

    /// Refuses a setting that is present, unless its value `is_neutral`.
    pub(super) fn only(&self, key: Key, is_neutral: impl Fn(&Value) -> bool) -> Result<()> {
        self.get(key).filter(|value| !is_neutral(value)).map_or(Ok(()), |value| {
            let name = key.spelled(self.dialect);
            Err(self.unsupported(format!("`{name}` is {value}, which is not supported")))
        })
    }

    /// Refuses any of `keys` that is set to other than zero or false.
    pub(super) fn refuse(&self, keys: &[Key]) -> Result<()> {
        let is_off = |value: &Value| value == false || value.as_f64() == Some(0.0);
        keys.iter().try_for_each(|&key| self.only(key, is_off))
    }

    pub(super) fn check(&self, check: Check) -> Result<()> {
        check.map_err(|problem| self.unsupported(problem))
    }

    pub(super) fn lacks(&self, key: Key) -> Error {
        Error::damaged(&self.file, format!("`{}` is not set", key.spelled(self.dialect)))
    }

    pub(super) fn unsupported(&self, problem: String) -> Error {
        Error::unsupported(&self.file, problem, "Choose another model")
    }
}

/// The usual name of a kind of layer that has several.
pub(super) fn layer_type(name: &str) -> &str {
    match name {
        "attention" | "indexed_attention" => "full_attention",
        "mamba" => "linear_attention",
        other => other,
    }
}

fn as_size(value: &Value) -> Option<usize> {
    let whole = |number: &f64| number.fract() == 0.0 && (0.0..4e9).contains(number);
    value.as_f64().filter(whole).map(|size| size as usize)
}
