//! Through `ganglion serve`, with a streaming connection for each reply.

use std::{
    io::{BufRead, BufReader, Lines, Write},
    net::TcpStream,
    process::{Child, ChildStderr, Stdio},
    thread,
    time::Instant,
};

use ganglion_benches::Outcome;
use serde_json::{Value, json};

use crate::{
    Interface, Setup, Times,
    cases::{Case, Feature},
};

struct Server {
    process: Child,
    /// Kept open, so that the server can go on writing to it.
    log: Lines<BufReader<ChildStderr>>,
    address: String,
}

pub fn start<'a>(setup: &'a Setup) -> Outcome<Box<dyn Interface + 'a>> {
    let mut process =
        setup.command("serve").args(["--port", "0"]).stderr(Stdio::piped()).spawn()?;
    let log = BufReader::new(process.stderr.take().ok_or("the server has no log")?).lines();
    let mut server = Server { process, log, address: String::new() };
    let address = |line: String| Some(line.split_once("http://")?.1.split('/').next()?.to_owned());
    let address = server.log.by_ref().map_while(Result::ok).find_map(address);
    server.address = address.ok_or("the server did not start")?;
    Ok(Box::new(server))
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

impl Interface for Server {
    fn time(&mut self, case: &Case) -> Outcome<Option<Times>> {
        let Some(fields) = fields(case) else { return Ok(None) };
        let (start, address) = (Instant::now(), &self.address);
        let ask = |prompt: &String| {
            let mut body = fields.clone();
            body["messages"] = json!([{"role": "user", "content": prompt}]);
            stream(address, &body.to_string()).map_err(|error| error.to_string())
        };
        let firsts = thread::scope(|scope| {
            let clients: Vec<_> = case.prompts.iter().map(|it| scope.spawn(|| ask(it))).collect();
            let join =
                |client: thread::ScopedJoinHandle<_>| client.join().expect("a client panicked");
            clients.into_iter().map(join).collect::<Result<Vec<_>, _>>()
        })?;
        Ok(firsts.into_iter().min().map(|first| [first - start, start.elapsed()]))
    }
}

/// All of a request but its messages.
fn fields(case: &Case) -> Option<Value> {
    let mut body = json!({
        "stream": true, "seed": 0, "max_tokens": case.tokens, "ignore_eos": true, "reasoning_effort": "none",
    });
    match &case.feature {
        Feature::Plain => {}
        Feature::Schema(schema) => {
            let schema = json!({"name": "records", "schema": schema});
            body["response_format"] = json!({"type": "json_schema", "json_schema": schema});
        }
        Feature::Tools(tools) => body["tools"] = json!(tools),
        Feature::Call(tools) => {
            (body["tools"], body["tool_choice"]) = (json!(tools), json!("required"));
        }
        Feature::Logprobs(top) => {
            (body["logprobs"], body["top_logprobs"]) = (json!(true), json!(top));
        }
        Feature::Saving => return None,
    }
    Some(body)
}

/// Reads a reply to its end, and says when its first text came.
fn stream(address: &str, body: &str) -> Outcome<Instant> {
    let mut connection = TcpStream::connect(address)?;
    let request = format!(
        "POST /v1/chat/completions HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n\
         Content-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );
    connection.write_all(request.as_bytes())?;
    let mut first = None;
    for line in BufReader::new(connection).lines() {
        let line = line?;
        let json = line.strip_prefix("data: ").unwrap_or(&line);
        let event: Value = serde_json::from_str(json).unwrap_or_default();
        if let Some(message) = event["error"]["message"].as_str() {
            return Err(message.into());
        } else if json == "[DONE]" {
            return Ok(first.unwrap_or_else(Instant::now));
        } else if event["choices"][0]["delta"]["content"].as_str().is_some_and(|it| !it.is_empty())
        {
            first.get_or_insert_with(Instant::now);
        }
    }
    Err("the stream was cut short".into())
}
