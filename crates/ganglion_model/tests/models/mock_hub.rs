//! A hub on the loopback interface that serves one folder, as badly as a test wants.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use ganglion_model::HubSettings;
use serde_json::json;

use crate::fixtures::files_in;

pub const ID: &str = "owner/tiny";
pub const COMMIT: &str = "c0ffee";

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub path: String,
    /// The first and the last byte.
    pub range: Option<(usize, usize)>,
    pub authorization: Option<String>,
}

pub enum Reply {
    Properly,
    Status(u16),
    Redirect(String),
    IgnoreRange,
    /// Closes the connection after this much of the body.
    Cut(usize),
    /// Falls silent after this much of the body.
    Stall(usize),
}

pub struct MockHub {
    pub url: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl MockHub {
    /// `behave` is given each request and its number.
    pub fn start(
        folder: impl Into<PathBuf>,
        behave: impl Fn(&Request, usize) -> Reply + Send + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            requests: Arc::default(),
        };
        let (folder, requests) = (folder.into(), hub.requests.clone());
        thread::spawn(move || {
            for (number, stream) in listener.incoming().flatten().enumerate() {
                let request = read_request(&stream);
                requests.lock().unwrap().push(request.clone());
                let (reply, folder) = (behave(&request, number), folder.clone());
                thread::spawn(move || respond(stream, &folder, &request, reply));
            }
        });
        hub
    }

    pub fn settings(&self) -> HubSettings {
        let mut settings = HubSettings::new(&self.url);
        settings.retry_delay = Duration::from_millis(1);
        settings
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }
}

fn read_request(stream: &TcpStream) -> Request {
    let mut request = Request::default();
    for line in
        BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty())
    {
        let (name, value) = line.split_once(' ').unwrap();
        match &*name.to_lowercase() {
            "get" => request.path = value.split(' ').next().unwrap().to_owned(),
            "authorization:" => request.authorization = Some(value.to_owned()),
            "range:" => {
                let (first, last) = value.trim_start_matches("bytes=").split_once('-').unwrap();
                request.range = Some((first.parse().unwrap(), last.parse().unwrap()));
            }
            _ => {}
        }
    }
    request
}

fn content(folder: &Path, path: &str) -> Option<Vec<u8>> {
    if path.starts_with(&format!("/api/models/{ID}/revision/")) {
        let files: Vec<_> =
            files_in(folder).iter().map(|name| json!({"rfilename": name})).collect();
        return Some(json!({"sha": COMMIT, "siblings": files}).to_string().into_bytes());
    }
    let file =
        path.trim_start_matches("/moved").strip_prefix(&format!("/{ID}/resolve/{COMMIT}/"))?;
    fs::read(folder.join(file)).ok()
}

fn respond(mut stream: TcpStream, folder: &Path, request: &Request, reply: Reply) {
    let (status, header, body) = match (&reply, content(folder, &request.path), request.range) {
        (Reply::Status(status), ..) => (*status, String::new(), Vec::new()),
        (Reply::Redirect(to), ..) => (302, format!("Location: {to}\r\n"), Vec::new()),
        (_, None, _) => (404, String::new(), Vec::new()),
        (Reply::IgnoreRange, Some(all), _) | (_, Some(all), None) => (200, String::new(), all),
        (_, Some(all), Some((first, last))) => {
            let header = format!("Content-Range: bytes {first}-{last}/{}\r\n", all.len());
            (206, header, all[first..=last].to_vec())
        }
    };
    let sent = match reply {
        Reply::Cut(len) | Reply::Stall(len) => len.min(body.len()),
        _ => body.len(),
    };
    let head = format!(
        "HTTP/1.1 {status} Mock\r\nConnection: close\r\n{header}Content-Length: {}\r\n\r\n",
        body.len()
    );
    _ = stream.write_all(&[head.as_bytes(), &body[..sent]].concat());
    if matches!(reply, Reply::Stall(_)) {
        thread::sleep(Duration::from_secs(600));
    }
}
