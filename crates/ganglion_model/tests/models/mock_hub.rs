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
use serde_json::{Value, json};
use sha1::Sha1;
use sha2::{Digest, Sha256};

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
    /// A status, lines of headers that each end in CRLF, and a body.
    Refusal(u16, &'static str, &'static str),
    Redirect(String),
    IgnoreRange,
    /// Closes the connection after this much of the body.
    Cut(usize),
    /// Falls silent after this much of the body.
    Stall(usize),
    /// Changes a bit in this byte of the file.
    Flip(usize),
    /// Says that the file is this long.
    Claim(u64),
    WithoutHashes,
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

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn sha256(bytes: &[u8]) -> String {
    hex(&Sha256::digest(bytes))
}

fn git_id(bytes: &[u8]) -> String {
    hex(&Sha1::digest([format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat()))
}

fn is_in_lfs(path: &str) -> bool {
    path.ends_with(".gguf") || path.ends_with(".safetensors")
}

/// The files under `within`, which is empty or ends in a slash, as `HfApi.model_info` reads them.
fn siblings(folder: &Path, within: &str, with_hashes: bool) -> Vec<Value> {
    let describe = |name| {
        let path = format!("{within}{name}");
        vec![match fs::read(folder.join(&path)) {
            Err(_) => return siblings(folder, &format!("{path}/"), with_hashes),
            Ok(_) if !with_hashes => json!({"rfilename": path}),
            Ok(bytes) if is_in_lfs(&path) => {
                let lfs = json!({"sha256": sha256(&bytes), "size": bytes.len(), "pointerSize": 9});
                json!({"rfilename": path, "blobId": git_id(b"a pointer"), "lfs": lfs})
            }
            Ok(bytes) => json!({"rfilename": path, "blobId": git_id(&bytes)}),
        }]
    };
    files_in(&folder.join(within)).into_iter().flat_map(describe).collect()
}

fn content(folder: &Path, path: &str, with_hashes: bool) -> Option<Vec<u8>> {
    if path.starts_with(&format!("/api/models/{ID}/revision/")) {
        let files = siblings(folder, "", with_hashes && path.ends_with("?blobs=true"));
        return Some(json!({"sha": COMMIT, "siblings": files}).to_string().into_bytes());
    }
    let file =
        path.trim_start_matches("/moved").strip_prefix(&format!("/{ID}/resolve/{COMMIT}/"))?;
    fs::read(folder.join(file.replace("%20", " "))).ok()
}

fn respond(mut stream: TcpStream, folder: &Path, request: &Request, reply: Reply) {
    let with_hashes = !matches!(reply, Reply::WithoutHashes);
    let content = content(folder, &request.path, with_hashes);
    let (status, header, body) = match (&reply, content, request.range) {
        (Reply::Status(status), ..) => (*status, String::new(), Vec::new()),
        (&Reply::Refusal(status, headers, body), ..) => (status, headers.into(), body.into()),
        (Reply::Redirect(to), ..) => (302, format!("Location: {to}\r\n"), Vec::new()),
        (_, None, _) => (404, String::new(), Vec::new()),
        (Reply::IgnoreRange, Some(all), _) | (_, Some(all), None) => (200, String::new(), all),
        (_, Some(mut all), Some((first, last))) => {
            let len = if let Reply::Claim(len) = reply { len } else { all.len() as u64 };
            let mut header = format!("Content-Range: bytes {first}-{last}/{len}\r\n");
            if with_hashes && last == 0 && is_in_lfs(&request.path) {
                header += &format!("X-Linked-Etag: \"{}\"\r\n", sha256(&all));
            }
            if let Reply::Flip(at) = reply {
                all[at] ^= 1;
            }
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
