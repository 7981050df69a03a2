//! Which of a repository's GGUF files a tag such as `Q4_K_M` means. Only their names tell.

use crate::{Error, Result, source::gguf::Split};

/// What a repository without a tag gives, in the order in which llama.cpp prefers them.
const DEFAULTS: [&str; 2] = ["Q4_K_M", "Q8_0"];

/// Ends the name of a file in PowerInfer's format. The dense files beside one are for comparison: they
/// lack its predictors, and do not say which activation they need.
const POWERINFER: &str = ".POWERINFER";

/// What a repository of PowerInfer's files gives without a tag. It is their only quantization.
const POWERINFER_DEFAULT: &str = "Q4_0";

/// Marks Unsloth's mixes. A tag may leave it out.
const DYNAMIC: &str = "UD-";

/// What begins the name of a format, before its first digit.
const FORMATS: [&str; 8] = ["Q", "IQ", "TQ", "F", "FP", "BF", "MXFP", "NVFP"];

/// Words that mark a file as an importance matrix or a draft model.
const SIDE_WORDS: [&str; 6] = ["IMATRIX", "MTP", "DRAFT", "EAGLE3", "DFLASH", "DSPARK"];

/// One model in a repository: a single GGUF file, or all the parts of a split one.
#[derive(Clone)]
pub(crate) struct GgufVariant {
    /// Picks it and no other of those listed with it: its format's tag, or else its stem.
    pub tag: String,
    /// Its files, in order.
    pub parts: Vec<String>,
    /// Its path in capitals, without a part's number or the extension.
    pub stem: String,
    format: Option<String>,
}

/// The models among `files`, by name.
pub(super) fn uploads(files: &[String]) -> Vec<GgufVariant> {
    let mut all: Vec<_> =
        files.iter().filter_map(|file| GgufVariant::starting_with(file)).collect();
    // A model that is offered both whole and split is taken whole.
    all.sort_by(|a, b| (&a.stem, a.parts.len()).cmp(&(&b.stem, b.parts.len())));
    all.dedup_by(|later, earlier| later.stem == earlier.stem);
    all.retain(|upload| !upload.is_side_file());
    // Such a word in every name is part of the model's.
    if !all.iter().all(GgufVariant::has_side_word) {
        all.retain(|upload| !upload.has_side_word());
    }
    for index in 0..all.len() {
        let format = all[index].format.clone().filter(|format| matching(&all, format) == [index]);
        all[index].tag = format.unwrap_or_else(|| all[index].stem.clone());
    }
    all
}

/// The one of `uploads`, from the repository `id`, that `tag` means. A tag is in capitals.
pub(super) fn choose(
    id: &str,
    mut uploads: Vec<GgufVariant>,
    tag: Option<&str>,
) -> Result<GgufVariant> {
    let found = match tag {
        Some(tag) => matching(&uploads, tag),
        None => Vec::from_iter(default(&uploads)),
    };
    let choose_from = |indices: &mut dyn Iterator<Item = usize>| {
        let tags: Vec<_> = indices.map(|index| &*uploads[index].tag).collect();
        format!("After the colon, write one of these: {}", tags.join(", "))
    };
    let tag = tag.unwrap_or_default();
    let (problem, advice) = match found[..] {
        [only] => return Ok(uploads.swap_remove(only)),
        [] if uploads.is_empty() => (
            "it has no model in GGUF".to_owned(),
            "Leave the tag out, or choose a repository of GGUF files".to_owned(),
        ),
        [] => (format!("no file has the tag {tag}"), choose_from(&mut (0..uploads.len()))),
        _ => (format!("several files have the tag {tag}"), choose_from(&mut found.into_iter())),
    };
    Err(Error::unsupported(id, problem, advice))
}

/// Like [`choose`], but `uploads` are only some of the repository's files, such as those on disk. Returns
/// `None` if a file that is not listed could be a better match.
pub(super) fn choose_among_some(
    id: &str,
    uploads: &[GgufVariant],
    tag: Option<&str>,
) -> Option<GgufVariant> {
    // Alone on disk, a draft file looks like a model that has such a word in its name.
    let is_model = |upload: &&GgufVariant| {
        let mut side_words = words(&upload.stem).filter(|word| SIDE_WORDS.contains(word));
        let asked = format!("{} {}", id.to_ascii_uppercase(), tag.unwrap_or_default());
        side_words.all(|word| words(&asked).any(|own| own == word))
    };
    let upload = choose(id, uploads.iter().filter(is_model).cloned().collect(), tag).ok()?;
    // Unsloth's `_XL` mixes have no plain twin. For the others, the hub may have one.
    let plain = upload.format.as_deref().and_then(|format| format.strip_prefix(DYNAMIC));
    let is_stand_in = tag.is_some_and(|tag| plain == Some(tag) && !tag.ends_with("_XL"));
    (!is_stand_in).then_some(upload)
}

/// The index of the upload that a name without a tag means.
fn default(uploads: &[GgufVariant]) -> Option<usize> {
    let ranked = |tags: &'static [&str]| {
        tags.iter().flat_map(|tag| matching(uploads, tag)).chain(0..uploads.len())
    };
    let sparse = ranked(&[POWERINFER_DEFAULT]).find(|&index| uploads[index].is_powerinfer());
    sparse.or_else(|| ranked(&DEFAULTS).next())
}

/// The indices of the uploads that fit `tag` best.
fn matching(uploads: &[GgufVariant], tag: &str) -> Vec<usize> {
    let name = Split::of(&tag.to_ascii_lowercase()).map(|split| split.stem.to_ascii_uppercase());
    let name = name.as_deref().or(tag.strip_suffix(".GGUF")).unwrap_or(tag);
    let fits: [&dyn Fn(&GgufVariant) -> bool; 4] = [
        &|it| it.stem == name,
        &|it| it.format.as_deref() == Some(tag),
        &|it| it.format.as_deref().and_then(|format| format.strip_prefix(DYNAMIC)) == Some(tag),
        &|it| it.stem.strip_suffix(name).is_some_and(|start| start.ends_with(['-', '.', '/'])),
    ];
    let indices = |fits: &dyn Fn(&GgufVariant) -> bool| -> Vec<_> {
        (0..uploads.len()).filter(|&index| fits(&uploads[index])).collect()
    };
    let mut found = fits.into_iter().map(indices).find(|it| !it.is_empty()).unwrap_or_default();
    if found.iter().any(|&index| uploads[index].is_powerinfer()) {
        found.retain(|&index| uploads[index].is_powerinfer());
    }
    found
}

impl GgufVariant {
    /// `None` for a later part, and for what is not GGUF.
    fn starting_with(file: &str) -> Option<Self> {
        let (stem, parts) = match Split::of(file) {
            Some(split) => (split.stem, (split.number == 1).then(|| split.names().collect())?),
            None => (file.strip_suffix(".gguf")?, vec![file.to_owned()]),
        };
        let stem = stem.to_ascii_uppercase();
        Some(Self { tag: String::new(), parts, format: format_in(&stem), stem })
    }

    /// Lower for one that a name without a tag prefers.
    pub fn default_rank(&self) -> impl Ord + use<> {
        let rank = DEFAULTS.iter().position(|&format| self.format.as_deref() == Some(format));
        (!self.is_powerinfer(), rank.unwrap_or(DEFAULTS.len()))
    }

    /// Whether it is no model, whatever the other files are called.
    fn is_side_file(&self) -> bool {
        let mut first_words = self.stem.split('/').filter_map(|name| words(name).next());
        self.stem.contains("MMPROJ")
            || (self.has_side_word() && self.format.is_none())
            || first_words.any(|word| SIDE_WORDS.contains(&word))
    }

    fn is_powerinfer(&self) -> bool {
        self.stem.ends_with(POWERINFER)
    }

    fn has_side_word(&self) -> bool {
        words(&self.stem).any(|word| SIDE_WORDS.contains(&word))
    }
}

fn words(name: &str) -> impl Iterator<Item = &str> {
    name.split(|c: char| !c.is_ascii_alphanumeric())
}

/// The last format that `stem` names. A format's name has underscores, and may follow one.
pub(super) fn format_in(stem: &str) -> Option<String> {
    let begins_format = |text: &str| {
        let rest = FORMATS.iter().filter_map(|start| text.strip_prefix(start));
        rest.into_iter().any(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
    };
    let fields: Vec<_> = stem.split(['-', '.', '/', ' ']).collect();
    fields.iter().enumerate().rev().find_map(|(index, field)| {
        let starts = [0].into_iter().chain(field.match_indices('_').map(|(at, _)| at + 1));
        let format = starts.map(|at| &field[at..]).find(|text| begins_format(text))?;
        let is_dynamic = fields[..index].last() == Some(&"UD");
        Some(format!("{}{format}", if is_dynamic { DYNAMIC } else { "" }))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILES: &str = "
        BF16/Big-7B-BF16-00002-of-00002.gguf BF16/Big-7B-BF16-00001-of-00002.gguf
        Big-7B-IQ4_XS.gguf Big-7B-Q4_K_M.gguf Big-7B-Q4_K_S.gguf Big-7B-Q6_K.gguf
        Big-7B-Q6_K_L.gguf Big-7B-UD-Q4_K_M.gguf Big-7B-UD-Q4_K_XL.gguf Big-7B.q8_0.gguf
        Big-7B-Q5_0-imat.gguf Q2_K/model.gguf big_7b_q4_0-it.gguf README.md
        mmproj-F16.gguf Big-7B.mmproj-Q8_0.gguf imatrix_unsloth.gguf Big-7B-F16.imatrix.gguf
        mtp-Big-7B-Q8_0.gguf MTP/Big-7B-Q4_1.gguf Big-7B-draft-Q4_0.gguf eagle3-Big-F32.gguf";

    fn chosen(files: &str, tag: Option<&str>) -> String {
        let files: Vec<_> = files.split_whitespace().map(str::to_owned).collect();
        let upload = choose("owner/big", uploads(&files), tag);
        upload.map_or_else(|error| error.to_string(), |upload| upload.parts.join(" "))
    }

    #[test]
    fn a_tag_picks_its_own_file_and_no_neighbour() {
        for (tag, file) in [
            ("Q4_K_M", "Big-7B-Q4_K_M.gguf"),
            ("UD-Q4_K_M", "Big-7B-UD-Q4_K_M.gguf"),
            ("Q4_K_XL", "Big-7B-UD-Q4_K_XL.gguf"),
            ("Q6_K", "Big-7B-Q6_K.gguf"),
            ("Q8_0", "Big-7B.q8_0.gguf"),
            ("Q4_0", "big_7b_q4_0-it.gguf"),
            ("Q5_0", "Big-7B-Q5_0-imat.gguf"),
            ("Q2_K", "Q2_K/model.gguf"),
            ("BIG-7B-IQ4_XS.GGUF", "Big-7B-IQ4_XS.gguf"),
            ("BF16", "BF16/Big-7B-BF16-00001-of-00002.gguf BF16/Big-7B-BF16-00002-of-00002.gguf"),
        ] {
            assert_eq!(chosen(FILES, Some(tag)), file);
        }
    }

    #[test]
    fn an_unknown_tag_gets_those_of_the_models_and_of_no_side_file() {
        for tag in ["Q4_K", "Q4_XS", "F16", "F32", "Q4_1", "UD-Q6_K", "MMPROJ-F16.GGUF"] {
            let expected = format!(
                "owner/big: no file has the tag {tag}. After the colon, write one of these: BF16, \
                 IQ4_XS, Q4_K_M, Q4_K_S, Q5_0, Q6_K, Q6_K_L, UD-Q4_K_M, UD-Q4_K_XL, Q8_0, Q4_0, Q2_K"
            );
            assert_eq!(chosen(FILES, Some(tag)), expected);
        }
    }

    #[test]
    fn a_tag_that_two_models_share_asks_for_a_name() {
        let files = "a-1B-Q4_0.gguf a-3B-Q4_0.gguf";
        assert!(chosen(files, Some("Q4_0")).ends_with("one of these: A-1B-Q4_0, A-3B-Q4_0"));
        assert_eq!(chosen(files, Some("A-3B-Q4_0")), "a-3B-Q4_0.gguf");
        assert_eq!(chosen(files, Some("1B-Q4_0")), "a-1B-Q4_0.gguf");
        let twice = "a-q4_0-00001-of-00002.gguf a-q4_0-00002-of-00002.gguf a-q4_0.gguf";
        assert_eq!(chosen(twice, Some("Q4_0")), "a-q4_0.gguf");
    }

    #[test]
    fn a_model_may_have_a_side_file_s_word_in_its_name() {
        let files = "mtp-a-MTP-Q8_0.gguf a-MTP-Q8_0.gguf a-MTP-Q4_0.gguf";
        assert_eq!(chosen(files, Some("Q8_0")), "a-MTP-Q8_0.gguf");
        assert_eq!(chosen("a-imatrix.gguf b-Q4_0-imatrix.gguf", None), "b-Q4_0-imatrix.gguf");
    }

    #[test]
    fn powerinfer_s_file_wins_over_a_dense_one_unless_that_is_named() {
        let files = "b-v0.1.gguf b-v0.1.powerinfer.gguf b-v0.1.Q4_0.gguf b-v0.1.Q8_0.gguf
            b-v0.1.Q4_0.powerinfer.gguf";
        assert_eq!(chosen(files, None), "b-v0.1.Q4_0.powerinfer.gguf");
        assert_eq!(chosen(files, Some("Q4_0")), "b-v0.1.Q4_0.powerinfer.gguf");
        assert_eq!(chosen(files, Some("B-V0.1.Q4_0.GGUF")), "b-v0.1.Q4_0.gguf");
        assert_eq!(chosen("b.gguf b.powerinfer.gguf", None), "b.powerinfer.gguf");
    }

    #[test]
    fn without_a_tag_the_choice_is_llama_cpp_s() {
        assert_eq!(chosen(FILES, None), "Big-7B-Q4_K_M.gguf");
        assert_eq!(chosen("a-F16.gguf a-Q4_0.gguf a-Q8_0.gguf", None), "a-Q8_0.gguf");
        assert_eq!(chosen("mmproj.gguf model.gguf", None), "model.gguf");
    }
}
