//! `ganglion serve`, through a client that spells out its HTTP. What an answer should say is what
//! `ganglion run` says, and its shape is that of OpenAI's specification.

mod answering;
mod anthropic;
mod embedding;
mod extensions;
mod guarding;
mod histories;
mod limiting;
mod responding;
#[cfg(unix)]
mod stopping;

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    process::Child,
    time::Duration,
};

use serde_json::{Value, json};

use crate::support::Sandbox;

const CHAT: &str = "/v1/chat/completions";
const TEXT: &str = "/v1/completions";
/// Only a test that has failed waits for this long.
const PATIENCE: Duration = Duration::from_secs(60);

/// A server on the tiny Llama, which ends when this is dropped.
struct Server {
    sandbox: Sandbox,
    child: Child,
    address: String,
}

/// An answer whose head has been read.
struct Answer {
    status: u16,
    head: String,
    body: BufReader<TcpStream>,
}

impl Server {
    fn start(options: &str) -> Self {
        Self::start_in(Sandbox::new(), options)
    }

    fn start_in(sandbox: Sandbox, options: &str) -> Self {
        let call = format!("serve llama --port 0 --threads 1 {options}");
        let mut command = sandbox.command(call.trim_end());
        let mut child = command.env_remove("GANGLION_API_KEY").spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
        let mut said = String::new();
        let address = lines.find_map(|line| {
            said += &line;
            Some(line.split_once("http://")?.1.strip_suffix("/v1")?.to_owned())
        });
        Self { sandbox, child, address: address.expect(&said) }
    }

    fn connect(&self, request: &str) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        stream
    }

    /// Sends a request in HTTP/1.0, whose answer has no chunks and ends with the connection.
    fn begin(&self, line: &str, headers: &[&str], body: &str) -> TcpStream {
        let usual = [format!("Host: {}", self.address), format!("Content-Length: {}", body.len())];
        let usual = usual.iter().map(String::as_str);
        let usual = usual.filter(|usual| !headers.iter().any(|own| own.starts_with(&usual[..4])));
        let headers: Vec<_> = usual.chain(headers.iter().copied()).collect();
        self.connect(&format!("{line} HTTP/1.0\r\n{}\r\n\r\n{body}", headers.join("\r\n")))
    }

    fn ask(&self, line: &str, headers: &[&str], body: &str) -> Answer {
        Answer::read(self.begin(line, headers, body))
    }

    fn post(&self, path: &str, body: &Value) -> Answer {
        self.ask(&format!("POST {path}"), &[], &body.to_string())
    }

    fn wait_for_queue(&self, len: usize) {
        let step = Duration::from_millis(20);
        for _ in 0..PATIENCE.div_duration_f32(step) as usize {
            if self.ask("GET /health", &[], "").json()["queued"] == len {
                return;
            }
            std::thread::sleep(step);
        }
        panic!("the queue never had {len} replies");
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

impl Answer {
    fn read(stream: TcpStream) -> Self {
        let (mut body, mut head) = (BufReader::new(stream), String::new());
        while body.read_line(&mut head).unwrap() > 2 {}
        Self { status: head[9..12].parse().unwrap(), head, body }
    }

    fn header(&self, name: &str) -> Option<&str> {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    fn text(mut self) -> String {
        let mut text = String::new();
        self.body.read_to_string(&mut text).unwrap();
        text
    }

    #[track_caller]
    fn json_with(self, expected: u16) -> Value {
        let (status, kind) = (self.status, self.header("content-type").map(str::to_owned));
        let text = self.text();
        assert_eq!((status, kind.as_deref()), (expected, Some("application/json")), "{text}");
        serde_json::from_str(&text).unwrap()
    }

    #[track_caller]
    fn json(self) -> Value {
        self.json_with(200)
    }

    /// The events of a stream that ends properly.
    #[track_caller]
    fn events(self) -> Vec<Value> {
        let is_stream = self.header("content-type").unwrap().starts_with("text/event-stream");
        let text = self.text();
        assert!(is_stream && text.ends_with("\n\ndata: [DONE]\n\n"), "{text}");
        let data = text.split("\n\n").filter_map(|event| event.strip_prefix("data: "));
        let data = data.take_while(|&data| data != "[DONE]");
        data.map(|data| serde_json::from_str(data).unwrap()).collect()
    }

    /// The events of a stream in which each is named for its `type`.
    #[track_caller]
    fn named_events(self) -> Vec<Value> {
        let text = self.text();
        let events = text.split_terminator("\n\n").filter(|it| !it.starts_with(':')).map(|event| {
            let (name, data) =
                event.strip_prefix("event: ").unwrap().split_once("\ndata: ").unwrap();
            let data: Value = serde_json::from_str(data).unwrap();
            assert!(data["type"] == name && event.lines().count() == 2, "{event}");
            data
        });
        events.collect()
    }

    /// Asserts that it is an error in OpenAI's shape that has `words` in its message.
    #[track_caller]
    fn refusal(self, status: u16, words: &str) -> Value {
        let error = self.json_with(status)["error"].take();
        assert!(error.as_object().unwrap().keys().eq(["message", "type", "param", "code"]));
        assert!(error["message"].as_str().unwrap().contains(words), "{error}");
        error
    }
}

/// A chat request for twelve greedy tokens, with other `fields` on top.
fn hello(fields: Value) -> Value {
    let body = json!({
        "model": "any",
        "messages": [{ "role": "user", "content": "Hello" }],
        "temperature": 0,
        "max_tokens": 12,
    });
    with(body, &fields)
}

/// The types of some events, with each run of one type as one.
fn types(events: &[Value]) -> Vec<&str> {
    let mut types: Vec<_> = events.iter().map(|it| it["type"].as_str().unwrap()).collect();
    types.dedup();
    types
}

/// The schema of a tool's arguments that leaves a model no choice.
fn north_door() -> Value {
    json!({
        "type": "object",
        "properties": { "door": { "const": "north" } },
        "required": ["door"],
        "additionalProperties": false,
    })
}

/// What [`telling_server`] makes of a turn that thinks, speaks and calls.
const CALLING_TURN: &str = "<assistant|Hm.|Wait.\n\n<tool_call>\n{\"name\": \"open\", \"arguments\": {\"door\": 1}}\n</tool_call>>";

/// A server that refuses a chat that says "Tell" with the messages that its template was given. That
/// knows no tools, so calls and results are written into the turns.
fn telling_server() -> Server {
    let template = "{% set all %}{% for it in messages %}\
        <{{ it.role }}|{{ it.reasoning_content }}|{{ it.content }}>{% endfor %}{% endset %}\
        {{ raise_exception(all) if 'Tell' in all else all }}";
    let sandbox = Sandbox::new();
    sandbox.write("llama/chat_template.jinja", template);
    Server::start_in(sandbox, "")
}

fn with(mut body: Value, fields: &Value) -> Value {
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

fn content(answer: &Value, index: usize) -> &str {
    answer["choices"][index]["message"]["content"].as_str().unwrap()
}
