//! What a model on the hub is called: `owner/name`, and perhaps `@REVISION` and `:TAG` after that.

/// A repository, which of its commits is meant, and which of its GGUF files.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct HubName(String);

impl HubName {
    /// `None` unless `text` has that form, and not that of a file's path.
    pub fn parse(text: &str) -> Option<Self> {
        let whole = Self(text.to_owned());
        let is_part = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let (owner, name) = whole.id().split_once('/')?;
        let is_file = [".gguf", ".safetensors", ".pack", ".bin", ".json"]
            .iter()
            .any(|end| name.ends_with(end) || whole.untagged().ends_with(end));
        let is_name = is_part(owner)
            && is_part(name)
            && !is_file
            && whole.revision().is_none_or(is_git_ref)
            && whole.tag() != Some("");
        is_name.then(|| whole.tag().map_or(whole.clone(), |tag| whole.with(tag)))
    }

    /// The same repository and revision with another tag.
    pub fn with(&self, tag: &str) -> Self {
        Self(format!("{}:{}", self.untagged(), tag.to_ascii_uppercase()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// `owner/name`, or `owner/name@REVISION`. Git allows no colon in a revision.
    pub fn untagged(&self) -> &str {
        self.0.split_once(':').map_or(&self.0, |(untagged, _)| untagged)
    }

    /// `owner/name`.
    pub fn id(&self) -> &str {
        self.untagged().split_once('@').map_or(self.untagged(), |(id, _)| id)
    }

    /// A branch, a Git tag or a commit.
    pub fn revision(&self) -> Option<&str> {
        Some(self.untagged().split_once('@')?.1)
    }

    /// In capitals.
    pub fn tag(&self) -> Option<&str> {
        Some(self.0.split_once(':')?.1)
    }
}

/// The rules of `git check-ref-format` that keep a revision a plain path under `refs/`.
fn is_git_ref(text: &str) -> bool {
    text.split('/').all(|part| !part.is_empty() && !part.starts_with('.'))
        && !text.contains(|c: char| c.is_control() || " ~^?*[\\".contains(c))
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
        for path in ["a/b@", "a/b@:F16", "a/b@../c", "a/b@/c", "a/b@2/c.gguf", "a@b/c"] {
            assert_eq!(parsed(path), None, "{path}");
        }
    }

    #[test]
    fn a_revision_keeps_its_case_and_ends_at_the_colon() {
        let name = HubName::parse("a/b@refs/pr/Fix:x@y").unwrap();
        assert_eq!(
            (name.id(), name.revision(), name.tag()),
            ("a/b", Some("refs/pr/Fix"), Some("X@Y"))
        );
        assert_eq!(HubName::parse("a/b:x@y").unwrap().revision(), None);
    }
}
