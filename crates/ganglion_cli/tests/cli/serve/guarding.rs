//! Who may ask.

use super::Server;
use crate::support::Sandbox;

const MODELS: &str = "GET /v1/models";

#[test]
fn a_foreign_host_or_origin_is_refused_with_the_flag_that_would_allow_it() {
    let server = Server::start("");
    assert!(server.address.starts_with("127.0.0.1:"));
    for host in ["localhost:1", "LOCALHOST.", "app.localhost", "[::1]:8080"] {
        server.ask(MODELS, &[&format!("Host: {host}")], "").json();
    }
    for host in
        ["page.example", "localhost.page.example", "0.0.0.0", "page.example@localhost", "*", ""]
    {
        server.ask(MODELS, &[&format!("Host: {host}")], "").refusal(403, "--allow-host");
    }
    for origin in ["https://page.example", "http://localhost:5173", "app://notes", "null", "*"] {
        for line in ["GET /health", "POST /v1/completions", "OPTIONS /v1/completions"] {
            let answer = server.ask(line, &[&format!("Origin: {origin}")], "");
            assert_eq!(answer.header("access-control-allow-origin"), None);
            answer.refusal(403, "--allow-origin");
        }
    }
}

#[test]
fn an_allowed_origin_has_its_preflight_answered_and_still_needs_the_key() {
    let server = Server::start(
        "--allow-origin HTTPS://Page.example:443/ --allow-host Desk.lan:80 --api-key sesame",
    );
    let (origin, allowed) = ("Origin: https://page.example", Some("https://page.example"));
    let asked = "Access-Control-Request-Headers: authorization,x-stainless-os";
    let preflight = server.ask("OPTIONS /v1/chat/completions", &[origin, asked], "");
    assert_eq!((preflight.status, preflight.header("access-control-allow-origin")), (204, allowed));
    assert_eq!(preflight.header("access-control-allow-methods"), Some("GET, POST, DELETE"));
    assert_eq!(
        preflight.header("access-control-allow-headers"),
        Some("authorization,x-stainless-os")
    );

    for key in ["Accept: */*", "Authorization: Bearer sesam", "Authorization: sesame"] {
        let answer = server.ask(MODELS, &[origin, key], "");
        assert_eq!(answer.header("access-control-allow-origin"), allowed);
        assert_eq!(answer.refusal(401, "key")["code"], "invalid_api_key");
    }
    server.ask("POST /v1/completions", &[], "{}").refusal(401, "key");
    server.ask(MODELS, &[origin, "Host: desk.lan:9", "Authorization: bearer sesame"], "").json();
    server.ask("GET /health", &[], "").json();
    server.ask("GET /health", &["Origin: http://page.example"], "").refusal(403, "--allow-origin");
}

#[test]
fn a_wrong_call_or_a_port_in_use_is_found_before_the_model_is_converted() {
    let sandbox = Sandbox::new();
    sandbox.run("serve llama --api-key=").assert_refused(2, &["empty"]);
    sandbox.run("serve llama --allow-origin page.example").assert_refused(2, &["scheme"]);
    sandbox.run("serve llama --host desk").assert_refused(2, &["IP address"]);
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    sandbox.run(&format!("serve llama --port {port}")).assert_refused(1, &["--port"]);
    sandbox.run("serve llama --port 0 --memory 1MiB").assert_refused(1, &["at least"]);
    assert!(!sandbox.has_cache());
}
