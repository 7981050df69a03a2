//! Interprets the Hub's error responses: the reason, and how long to wait before retrying.

use std::{
    io::Read,
    time::{Duration, SystemTime},
};

use serde_json::Value;
use ureq::{
    Body,
    http::{HeaderMap, Response},
};

use super::client::{Failure, failed, header};

const MAX_BODY_BYTES: u64 = 16 << 10;

/// The failure that `response`, which is neither a file nor a redirect, amounts to.
pub(super) fn interpret(name: &str, mut response: Response<Body>) -> Failure {
    let status = response.status();
    let problem = match message(&mut response) {
        Some(message) => format!("the hub answered {status} (\"{message}\")"),
        None => format!("the hub answered {status}"),
    };
    let advice = match (status.as_u16(), header(response.headers(), "x-error-code")) {
        (408 | 429 | 500.., _) => {
            return match asked_wait(response.headers(), SystemTime::now()) {
                Some(wait) => Failure::RetryAfter(problem, wait),
                None => Failure::Transient(problem),
            };
        }
        (_, Some("GatedRepo")) => {
            "Ask for access on the model's page, and set HF_TOKEN to a token of that account"
        }
        (_, Some("RevisionNotFound")) => "After the @, write one of its branches, tags or commits",
        (401 | 403 | 404, _) => {
            "Check the name, which is not a path on this machine either. \
             For a private or gated model, set HF_TOKEN"
        }
        _ => "Check HF_ENDPOINT",
    };
    Failure::Permanent(failed(name, problem, advice))
}

/// The hub's own explanation, from a header or from a body of JSON.
fn message(response: &mut Response<Body>) -> Option<String> {
    if let Some(text) = response.headers().get("x-error-message") {
        return Some(String::from_utf8_lossy(text.as_bytes()).into_owned());
    }
    let body = response.body_mut().as_reader().take(MAX_BODY_BYTES);
    Some(serde_json::from_reader::<_, Value>(body).ok()?["error"].as_str()?.to_owned())
}

/// The longest wait that `Retry-After` or `RateLimit` asks for.
fn asked_wait(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let date = |text| httpdate::parse_http_date(text).ok();
    let retry_after = header(headers, "retry-after").and_then(|text| {
        // The server's clock is the one that its date is meant by.
        let now = header(headers, "date").and_then(date).unwrap_or(now);
        seconds(text).or_else(|| Some(date(text)?.duration_since(now).unwrap_or_default()))
    });
    let lists = headers.get_all("ratelimit").iter().filter_map(|list| list.to_str().ok());
    lists.flat_map(|list| list.split(',')).filter_map(time_to_reset).chain(retry_after).max()
}

/// The wait for a quota such as `"api";r=0;t=55`, if none of it remains. The hub sends its quotas
/// with every answer, whatever that is about.
fn time_to_reset(quota: &str) -> Option<Duration> {
    let parameter = |key| {
        let mut parameters = quota.split(';').filter_map(|it| it.split_once('='));
        parameters.find(|(name, _)| name.trim() == key).map(|(_, value)| value.trim())
    };
    seconds(parameter("t")?).filter(|_| parameter("r") == Some("0"))
}

fn seconds(text: &str) -> Option<Duration> {
    text.parse().ok().map(Duration::from_secs)
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use super::*;

    #[test]
    fn the_wait_is_the_longest_that_a_header_asks_for() {
        // RFC 9110's example of a date, which is 784,111,777 s after the epoch.
        let (date, now) = ("Sun, 06 Nov 1994 08:49:37 GMT", Duration::from_secs(784_111_700));
        let cases: [(&[_], _); 8] = [
            (&[("retry-after", "120")], Some(120)),
            (&[("retry-after", date)], Some(77)),
            (&[("retry-after", date), ("date", "Sun, 06 Nov 1994 08:49:07 GMT")], Some(30)),
            (&[("retry-after", "Sat, 05 Nov 1994 08:49:37 GMT")], Some(0)),
            (&[("retry-after", "soon")], None),
            (&[("ratelimit", r#""api";r=0;t=55"#), ("retry-after", "3")], Some(55)),
            (&[("ratelimit", r#""api";r=499;t=55"#)], None),
            (&[("ratelimit", r#""day";r=9;t=900, "minute"; t=41; r=0"#)], Some(41)),
        ];
        for (headers, expected) in cases {
            let parse =
                |&(name, value): &(&str, &str)| (name.parse().unwrap(), value.parse().unwrap());
            let wait = asked_wait(&headers.iter().map(parse).collect(), UNIX_EPOCH + now);
            assert_eq!(wait.map(|wait| wait.as_secs()), expected, "{headers:?}");
        }
    }
}
