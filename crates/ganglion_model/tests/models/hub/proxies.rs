//! Downloads through proxies, which are on the loopback interface too.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
};

use super::{MODEL, assert_downloads, source};
use crate::{
    fixtures::*,
    mock_hub::{MockHub, Reply},
};

/// Leads to one mock hub, whatever address it is asked for.
struct MockProxy {
    url: Option<String>,
    tunnels: Arc<AtomicUsize>,
}

impl MockProxy {
    fn start(scheme: &str, hub: &MockHub) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = Some(format!("{scheme}://{}", listener.local_addr().unwrap()));
        let handshake = if scheme == "http" { accept_connect } else { accept_socks5 };
        let (hub, tunnels) = (hub.url.replace("http://", ""), Arc::<AtomicUsize>::default());
        let counted = tunnels.clone();
        thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                handshake(&mut client);
                counted.fetch_add(1, Ordering::Relaxed);
                let server = TcpStream::connect(&hub).unwrap();
                relay(&client, &server);
                relay(&server, &client);
            }
        });
        Self { url, tunnels }
    }

    fn tunnels(&self) -> usize {
        self.tunnels.load(Ordering::Relaxed)
    }
}

fn relay(from: &TcpStream, to: &TcpStream) {
    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
    thread::spawn(move || io::copy(&mut from, &mut to).and_then(|_| to.shutdown(Shutdown::Write)));
}

fn take(client: &mut TcpStream, len: u8) -> Vec<u8> {
    let mut bytes = vec![0; len.into()];
    client.read_exact(&mut bytes).unwrap();
    bytes
}

fn accept_connect(client: &mut TcpStream) {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.extend(take(client, 1));
    }
    assert!(head.starts_with(b"CONNECT 127.0.0.1:"));
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
}

/// RFC 1928, without authentication, for an IPv4 address.
fn accept_socks5(client: &mut TcpStream) {
    let methods = take(client, 2)[1];
    assert!(take(client, methods).contains(&0));
    client.write_all(&[5, 0]).unwrap();
    assert_eq!(take(client, 10)[..8], [5, 1, 0, 1, 127, 0, 0, 1]);
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).unwrap();
}

fn hub() -> MockHub {
    MockHub::start(asset(MODEL), |_, _| Reply::Properly)
}

#[test]
fn every_request_goes_through_a_socks_proxy() {
    for scheme in ["socks5", "socks5h"] {
        let hub = hub();
        let (socks, mut settings) = (MockProxy::start(scheme, &hub), hub.settings());
        settings.all_proxy = socks.url.clone();
        assert_downloads(settings);
        assert_eq!(socks.tunnels(), hub.requests().len());
    }
}

#[test]
fn a_scheme_s_own_proxy_wins_over_a_socks_one_for_all() {
    let hub = hub();
    let [http, socks] = ["http", "socks5"].map(|scheme| MockProxy::start(scheme, &hub));
    let mut settings = hub.settings();
    (settings.http_proxy, settings.all_proxy) = (http.url.clone(), socks.url.clone());
    assert_downloads(settings);
    assert_eq!((http.tunnels(), socks.tunnels()), (hub.requests().len(), 0));
}

#[test]
fn a_redirect_from_an_excepted_host_goes_through_the_proxy() {
    let storage = hub();
    let elsewhere = storage.url.clone();
    let hub = MockHub::start(asset(MODEL), move |request, _| {
        Reply::Redirect(format!("{elsewhere}{}", request.path))
    });
    let (socks, mut settings) = (MockProxy::start("socks5", &storage), hub.settings());
    (settings.all_proxy, settings.no_proxy) =
        (socks.url.clone(), Some(hub.url.replace("http://", "")));
    assert_downloads(settings);
    assert_eq!([socks.tunnels(), storage.requests().len()], [hub.requests().len(); 2]);
}

#[test]
fn a_proxy_that_cannot_be_understood_is_named_and_not_passed_over() {
    let hub = hub();
    let mut settings = hub.settings();
    settings.all_proxy = Some(hub.url.replace("http://", "gopher://me:secret@"));
    let message = source(settings).manifest(None).unwrap_err().to_string();
    assert!(message.contains("all_proxy is not") && !message.contains("secret"), "{message}");
    assert_eq!(hub.requests().len(), 0);
}
