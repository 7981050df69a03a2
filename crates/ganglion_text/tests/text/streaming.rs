use ganglion_text::{StopFilter, StreamDecoder, TextModel};
use proptest::prelude::*;

use crate::fixtures::*;

fn stream(model: &TextModel, mut decoder: StreamDecoder, tokens: &[u32]) -> Vec<String> {
    let mut chunks: Vec<_> =
        tokens.iter().map(|&token| decoder.push(model, token).to_owned()).collect();
    chunks.push(decoder.finish().into());
    chunks
}

/// The token for a lone byte in the SentencePiece fixture.
fn byte_token(byte: u8) -> u32 {
    typed(&TOKENIZERS["bases"]["pieces"]["model"]["vocab"][format!("<0x{byte:02X}>")])
}

#[test]
fn a_character_arrives_whole_with_its_last_token() {
    let tokens: Vec<_> = "𐍈".bytes().map(byte_token).collect();
    assert_eq!(stream(&model("llama2"), StreamDecoder::new(), &tokens), ["", "", "", "𐍈", ""]);
}

#[test]
fn a_reply_hides_control_tokens_and_shows_added_ones() {
    let model = model("gpt2");
    let tokens = [model.encode_raw("<s><think>Hi<|im_end|>").unwrap(), vec![u32::MAX]].concat();
    assert_eq!(stream(&model, StreamDecoder::new(), &tokens).concat(), "<think>Hi");
}

#[test]
fn only_a_continuation_keeps_its_leading_space() {
    let model = model("llama2");
    let tokens = model.encode_raw("Hello world").unwrap();
    assert_eq!(stream(&model, StreamDecoder::new(), &tokens).concat(), "Hello world");
    assert_eq!(stream(&model, StreamDecoder::continuing(), &tokens).concat(), " Hello world");
}

#[test]
fn chunks_join_to_the_lossy_decoding_of_any_bytes() {
    let model = model("llama2");
    let bytes = prop::sample::select(&b"a \x80\x9F\xBF\xC3\xE0\xE2\xED\xF0\xF4\xFF"[..]);
    proptest!(|(bytes in prop::collection::vec(bytes, 0..12))| {
        let tokens: Vec<_> = bytes.iter().copied().map(byte_token).collect();
        let text = stream(&model, StreamDecoder::continuing(), &tokens).concat();
        prop_assert_eq!(text, String::from_utf8_lossy(&bytes));
    });
}

#[test]
fn text_is_held_only_while_it_could_be_a_stop() {
    let mut filter = StopFilter::new(["END", ""]);
    let shown = ["a E", "N", "x EN"].map(|chunk| filter.push(chunk).text.to_owned());
    assert_eq!(shown, ["a ", "", "ENx "]);
    assert_eq!(filter.finish(), "EN");
    assert_eq!(filter.finish(), "");
}

/// What `stops` let through of `chunks`, and whether one was found.
fn filter(chunks: &[String], stops: &[String]) -> (String, bool) {
    let (mut filter, mut shown, mut stopped) = (StopFilter::new(stops), String::new(), false);
    for chunk in chunks {
        let filtered = filter.push(chunk);
        shown += filtered.text;
        stopped = filtered.stopped;
    }
    (shown + filter.finish(), stopped)
}

/// The same, by looking at each prefix of the whole text.
fn cut(text: &str, stops: &[String]) -> (String, bool) {
    let mut prefixes = (0..=text.len()).filter_map(|end| text.get(..end));
    let cut =
        prefixes.find_map(|prefix| stops.iter().filter_map(|stop| prefix.strip_suffix(stop)).min());
    (cut.unwrap_or(text).to_owned(), cut.is_some())
}

#[test]
fn a_text_comes_back_from_its_tokens_up_to_the_first_stop() {
    let models = [model("digits"), gguf_model("spm_bare", &serde_json::json!({}))];
    let stops = prop::collection::vec("[ l1é語🦀]{1,3}", 0..3);
    proptest!(|(text in "(Hello|world|[ \nl1é語🦀]){0,16}", stops in stops)| {
        for model in &models {
            let chunks = stream(model, StreamDecoder::new(), &model.encode_raw(&text).unwrap());
            prop_assert_eq!(filter(&chunks, &stops), cut(&text, &stops));
        }
    });
}

proptest! {
    #[test]
    fn text_is_cut_before_the_first_stop_however_it_is_chunked(
        chunks in prop::collection::vec("[abé]{0,4}", 0..8),
        stops in prop::collection::vec("[abé]{1,4}", 0..3),
    ) {
        prop_assert_eq!(filter(&chunks, &stops), cut(&chunks.concat(), &stops));
    }
}
