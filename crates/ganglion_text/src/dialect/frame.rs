//! The grammar of a whole reply: optional reasoning, then tool calls or an answer.

use super::arguments;
use super::lark::{ANY, GAP, Lark, either, literal};
use crate::calls::CallFormat;
use crate::parser::State;
use crate::reasoning::{CHANNEL, CONSTRAIN, MESSAGE, MESSAGE_END, START};
use crate::{Grammar, GrammarError, ReplyParser, TextModel, ToolChoice};

impl TextModel {
    /// Builds the grammar for the reply that `parser` will read, or returns `None` if the reply is
    /// unconstrained.
    ///
    /// A grammar is needed to force a tool call, to constrain a `strict` tool's calls to its
    /// schema, or to constrain the answer to `own`, the request's grammar. The model may still
    /// reason first.
    ///
    /// # Errors
    ///
    /// If the combined grammar exceeds [`Grammar::MAX_BYTES`].
    pub fn reply_grammar(
        &self,
        parser: &mut ReplyParser,
        choice: &ToolChoice,
        own: Option<&Grammar>,
    ) -> Result<Option<Grammar>, GrammarError> {
        let is_forced = choice.is_forced();
        let is_strict = parser.syntax.tools.iter().any(|tool| tool.is_strict);
        // Once an answer has begun it can still end in calls, but in Harmony only after a new header.
        let is_answering = parser.state == State::Answer;
        let may_call = parser.syntax.format.is_some() && (is_forced || !parser.syntax.is_harmony);
        if is_answering && !may_call || !(is_forced || is_strict || own.is_some()) {
            return Ok(own.cloned());
        }
        parser.needs_opener = is_answering || parser.syntax.format != Some(CallFormat::Llama);

        let mut frame = Frame { lark: Lark::new(self), parser };
        let prose = (!is_forced && own.is_none()).then(|| frame.prose());
        let calls = frame.calls(choice, prose.as_deref());
        let answer = (!is_forced).then(|| frame.answer(prose.as_deref().unwrap_or("@answer")));
        let start = format!("{} {}", frame.thought(), either(calls.into_iter().chain(answer)));
        let source = frame.lark.finish(&start);
        match own.filter(|_| !is_forced) {
            Some(own) => own.within(&source).map(Some),
            None => Grammar::lark(&source).map(Some),
        }
    }
}

struct Frame<'a> {
    lark: Lark<'a>,
    parser: &'a ReplyParser,
}

impl Frame<'_> {
    fn thought(&mut self) -> String {
        let (lark, syntax) = (&mut self.lark, &self.parser.syntax);
        if syntax.is_harmony && self.parser.state != State::Boundary {
            return format!(
                "{} {} \"assistant\"",
                lark.until(ANY, MESSAGE_END),
                lark.marker(START)
            );
        }
        if let State::Thinking(close) = self.parser.state {
            return format!("{} {GAP}", lark.until(ANY, close));
        }
        if !syntax.may_think || self.parser.state == State::Answer {
            return String::new();
        }
        if syntax.is_harmony {
            let [channel, message, start] = [CHANNEL, MESSAGE, START].map(|it| lark.marker(it));
            let text = lark.until(ANY, MESSAGE_END);
            return format!("({channel} \"analysis\" {message} {text} {start} \"assistant\")?");
        }
        let Some(brackets) = syntax.brackets else { return String::new() };
        let lead = if syntax.opens_with_line_break { r#""\n"?"# } else { "" };
        let thought = match lark.token(brackets.open) {
            Some(open) => format!("{lead} {open} {}", lark.until(ANY, brackets.close)),
            // In one lexeme, since the lexer never goes back to a shorter one.
            None => lark.until(&format!("{lead} {} {ANY}", literal(brackets.open)), brackets.close),
        };
        format!("({thought} {GAP})?")
    }

    fn answer(&mut self, answer: &str) -> String {
        if !self.parser.syntax.is_harmony {
            return answer.into();
        }
        let [channel, constrain, message] =
            [CHANNEL, CONSTRAIN, MESSAGE].map(|it| self.lark.marker(it));
        format!("{channel} \"final\" (\" \" {constrain} \"json\")? {message} {answer}")
    }

    /// A terminal for free text that contains no reasoning or tool call marker.
    fn prose(&mut self) -> String {
        let syntax = &self.parser.syntax;
        let openers = syntax.format.map_or(&[][..], CallFormat::openers).iter();
        let inside = openers.map(|opener| format!("{ANY} {} {ANY}", literal(opener)));
        let thought = syntax.brackets.map(|it| format!(r"/\s*/ {} {ANY}", literal(it.open)));
        let bare = (!self.parser.needs_opener).then(|| format!(r"/\s*\[?\s*\x7B/ {ANY}"));
        let others: String =
            inside.chain(thought).chain(bare).map(|it| format!(" & ~({it})")).collect();
        self.lark.terminal(&format!("/(?s:.+)/{others}"))
    }

    /// The calls that `choice` allows, which may follow some `prose`.
    fn calls(&mut self, choice: &ToolChoice, prose: Option<&str>) -> Option<String> {
        let (lark, syntax) = (&mut self.lark, &self.parser.syntax);
        let named = if let ToolChoice::Named(name) = choice { Some(name) } else { None };
        let tools = syntax.tools.iter().filter(|tool| named.is_none_or(|name| *name == tool.name));
        let tools: Vec<_> = tools.collect();
        let format = syntax.format.filter(|_| !tools.is_empty())?;
        let call = arguments::call(lark, format, &tools);
        let Some(&opener) = format.openers().first() else { return Some(call) };

        let more =
            |next: String| if named.is_some() { String::new() } else { format!("({next})*") };
        let (open, close) = (lark.marker(opener), lark.marker(format.closers()[0]));
        let list =
            format!("{GAP} \"[\" {GAP} {call} {} {GAP} \"]\"", more(format!("\",\" {GAP} {call}")));
        let repeated = |block: String| format!("{block} {}", more(format!("{GAP} {open} {block}")));
        let rest = match format {
            CallFormat::Hermes | CallFormat::Xml => repeated(format!("{GAP} {call} {GAP} {close}")),
            CallFormat::Gemma => repeated(format!("{call} {close}")),
            CallFormat::Mistral => repeated(call.clone()),
            CallFormat::Granite | CallFormat::MistralList => list,
            CallFormat::Python | CallFormat::Nemotron => format!("{list} {close}"),
            CallFormat::Glm => repeated(format!("{call} {GAP} {close}")),
            CallFormat::DeepSeek | CallFormat::DeepSeekFenced | CallFormat::Kimi => {
                let [begin, end] =
                    [format.openers(), format.closers()].map(|it| lark.marker(it[1]));
                let block = format!("{begin} {call} {end} {GAP}");
                format!("{GAP} {block} {} {close}", more(block.clone()))
            }
            CallFormat::Llama | CallFormat::Harmony => call.clone(),
        };

        // Any other format's second opener is part of the call.
        let openers = if format == CallFormat::Granite { format.openers() } else { &[opener] };
        let open = either(openers.iter().map(|opener| match prose {
            Some(prose) => lark.until(&format!("{prose}?"), opener),
            None => lark.marker(opener),
        }));
        let is_optional = if self.parser.needs_opener { "" } else { "?" };
        Some(format!("{open}{is_optional} {rest}"))
    }
}
