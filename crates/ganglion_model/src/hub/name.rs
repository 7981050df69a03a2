//! What a model on the hub is called: `owner/name`, and perhaps `:TAG`.

/// A repository, and which of its GGUF files is meant.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct HubName(String);

impl HubName {
    /// `None` unless `text` has that form, and not that of a file's path.
    pub fn parse(text: &str) -> Option<Self> {
        let (id, tag) = text.split_once(':').map_or((text, None), |(id, tag)| (id, Some(tag)));
        let is_part = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let is_id = id.split_once('/').is_some_and(|(owner, name)| is_part(owner) && is_part(name));
        let is_file =
            [".gguf", ".safetensors", ".pack", ".bin", ".json"].iter().any(|end| id.ends_with(end));
        let name = Self(id.to_owned());
        (is_id && !is_file && tag != Some("")).then(|| tag.map_or(name.clone(), |it| name.with(it)))
    }

    /// The same repository with another tag.
    pub fn with(&self, tag: &str) -> Self {
        Self(format!("{}:{}", self.id(), tag.to_ascii_uppercase()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// `owner/name`.
    pub fn id(&self) -> &str {
        self.0.split_once(':').map_or(&self.0, |(id, _)| id)
    }

    /// In capitals.
    pub fn tag(&self) -> Option<&str> {
        Some(self.0.split_once(':')?.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_and_drives_are_not_names() {
        let parsed = |text| HubName::parse(text).map(|name| name.0);
        assert_eq!(parsed("Owner/big-GGUF:ud-q4_k_xl").unwrap(), "Owner/big-GGUF:UD-Q4_K_XL");
        for path in [r"C:\models\a", "C:/models", "c:a/b", "./a/b:F16", "a/b/c:F16", "a/b.gguf:F16"]
        {
            assert_eq!(parsed(path), None, "{path}");
        }
    }
}
