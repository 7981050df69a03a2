use bevy_ganglion::{ErrorKind, prelude::*};
use futures_lite::{StreamExt, future};
use serde_json::json;

use crate::support::{Cache, Expected, character, say};

fn with_template(cache: &Cache, template: Option<&str>) -> Engine {
    cache.with_template(template).build().unwrap()
}

/// The prompt's text, and how many messages it leaves out.
fn prompt(engine: &Engine, conversation: &Conversation) -> (String, usize) {
    let request = Request::conversation(conversation).max_tokens(1);
    let completion = engine.generate(request).unwrap().finish().unwrap();
    (engine.tokenizer().decode(&completion.prompt_tokens), completion.left_out)
}

#[test]
fn the_template_sees_the_messages_variables_and_tools_of_each_conversation() {
    let template = "{{ enable_thinking }} {% for t in tools or [] %}{{ t.name }} {% endfor %}\
                    {% for m in messages %}{{ m.role }}={{ m.content }};{% endfor %}";
    let cache = Cache::new();
    let engine = with_template(&cache, Some(template));
    let plain = Conversation::new([Turn::new("narrator", "Dawn"), Turn::user("Hi")]);
    let mut directed =
        plain.clone().with_variable("enable_thinking", "no").with_tool(json!({"name": "open"}));
    directed.messages_mut()[0] = Turn::new("narrator", "Dusk");
    assert_eq!(prompt(&engine, &directed).0, "no open narrator=Dusk;user=Hi;");
    assert_eq!(prompt(&engine, &plain).0, " narrator=Dawn;user=Hi;");
}

#[test]
fn without_a_template_the_texts_are_run_together() {
    let cache = Cache::new();
    let conversation = Conversation::new([Turn::system("One"), Turn::user("Two")]);
    assert_eq!(prompt(&with_template(&cache, None), &conversation).0, "One\nTwo");
}

#[test]
fn a_long_history_loses_whole_turns_from_its_prompt_and_seldom() {
    let cache = Cache::new();
    let template = "{% for m in messages %}{{ m.role[0] }}{{ m.content }} {% endfor %}";
    let engine = with_template(&cache, Some(template));
    let mut conversation = Conversation::new([Turn::system("S"), Turn::new("developer", "D")]);
    let mut cuts = Vec::new();
    for turn in 0..24 {
        conversation.push(Turn::user(format!("{turn} ######")));
        let (text, left_out) = prompt(&engine, &conversation);
        assert_eq!(left_out % 4, 0);
        assert!(text.starts_with(&format!("sS\n\nD u{} ", left_out / 4)), "{text}");
        assert!(text.ends_with(&format!("u{turn} ###### ")), "{text}");
        cuts.push(left_out);
        let rest = [Turn::assistant("call"), Turn::new("tool", "##"), Turn::assistant("####")];
        conversation.messages_mut().extend(rest);
    }
    assert_eq!(conversation.messages().len(), 2 + 24 * 4);
    assert!(cuts.is_sorted() && cuts[0] == 0 && cuts[23] > 0, "{cuts:?}");
    let moved = |pair: &[usize]| pair[0] != pair[1];
    assert!(!cuts.windows(3).any(|three| three.windows(2).all(moved)), "{cuts:?}");
}

#[test]
fn a_turn_that_cannot_fit_is_refused_and_later_left_out() {
    let cache = Cache::new();
    let engine = cache.builder("tiny-llama.gguf").context(128).build().unwrap();
    for len in [200, 20_000] {
        let mut conversation = character(0);
        conversation.push(Turn::user("#".repeat(len)));
        let kind = engine.reply(&conversation).unwrap_err().kind();
        assert!(matches!(kind, ErrorKind::PromptTooLong { context: 128, .. }));

        conversation.push(Turn::assistant("What?"));
        assert_eq!(say(&engine, &mut conversation, "Hello").left_out, 2);
    }
}

#[test]
fn conversations_keep_their_caches_while_others_talk() {
    let cache = Cache::new();
    let engine = cache.builder("tiny-granite.gguf").build().unwrap();
    let mut cast = [character(0), character(1), character(2)];
    let first =
        [0, 1, 2].map(|i| say(&engine, &mut cast[i], &format!("{i} comes in from the rain")));
    for (conversation, first) in cast.iter_mut().zip(first) {
        let second = say(&engine, conversation, "Again");
        assert!(second.usage.reused_tokens() >= first.prompt_tokens.len());
    }
}

#[test]
fn a_template_that_rewrites_earlier_turns_keeps_the_cache_up_to_the_first_change() {
    let template = "{% for m in messages %}{% if loop.last %}<|im_end|>{% endif %}\
                    {{ m.content }}<|im_start|>{% endfor %}";
    let cache = Cache::new();
    let engine = with_template(&cache, Some(template));
    let mut conversation = character(0);
    let [first, second] = ["Hello", "Again"].map(|line| say(&engine, &mut conversation, line));
    let pairs = first.prompt_tokens.iter().zip(&second.prompt_tokens);
    let shared = pairs.take_while(|(before, now)| before == now).count();
    assert!((1..first.prompt_tokens.len()).contains(&shared));
    assert_eq!(second.usage.reused_tokens(), shared);
}

#[test]
fn conversations_at_once_say_what_they_say_alone_whatever_their_priority() {
    let cache = Cache::new();
    let build = || cache.builder("tiny-granite.gguf").build().unwrap();
    let priorities = [Priority::Low, Priority::High, Priority::Normal];
    let cast = [0, 1, 2].map(|i| {
        let mut conversation = character(i as u64).with_priority(priorities[i]);
        conversation.push(Turn::user(format!("Question {i}")));
        conversation
    });
    let engine = build();
    engine.suspend().unwrap();
    let replies = cast.each_ref().map(|conversation| engine.reply(conversation).unwrap());
    engine.resume().unwrap();
    for (conversation, reply) in cast.iter().zip(replies) {
        let engine = build();
        let alone = engine.reply(conversation).unwrap().finish().unwrap();
        assert_eq!(reply.finish().unwrap().tokens, alone.tokens);
    }
}

#[test]
fn a_stream_is_pending_until_the_engine_wakes_it() {
    let (cache, expected) = (Cache::new(), Expected::of("tiny-llama"));
    let engine = cache.builder("tiny-llama.gguf").build().unwrap();
    engine.suspend().unwrap();
    let mut stream = engine.generate(expected.request()).unwrap().into_stream();
    future::block_on(async {
        assert!(future::poll_once(stream.next()).await.is_none());
        engine.resume().unwrap();
        assert_eq!(stream.next().await.unwrap().unwrap().token(), Some(expected.greedy[0]));
        assert_eq!(stream.finish().await.unwrap().tokens, expected.greedy);
    });
}
