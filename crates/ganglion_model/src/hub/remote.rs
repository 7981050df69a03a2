//! The files of one commit.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex, PoisonError},
};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use super::{
    Repository,
    client::{self, Client, Failure},
    download::RemoteFile,
    is_hex,
    saved::Saved,
    tally::Hash,
    verified::HubFile,
};
use crate::{
    Error, Result,
    source::blob::{Blob, Folder, LocalFile},
};

const MAX_LISTING_BYTES: u64 = 8 << 20;

/// What is escaped in one segment of a URL, such as a revision, and in a path of several.
const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
const PATH: &AsciiSet = &SEGMENT.remove(b'/');

pub(super) struct Revision {
    client: Client,
    id: String,
    commit: String,
    files: BTreeMap<String, Option<Hash>>,
    saved: Option<Saved>,
    /// A file is opened once, so that all reads of it are checked against its hash together.
    opened: Mutex<HashMap<String, Arc<dyn Blob>>>,
}

#[derive(Deserialize)]
struct Listing {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Sibling {
    rfilename: String,
    blob_id: Option<String>,
    lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
struct LargeFile {
    sha256: Option<String>,
}

impl Sibling {
    fn hash(&self) -> Option<Hash> {
        match &self.lfs {
            // Its blob is only the pointer to it.
            Some(file) => Hash::large_file(file.sha256.as_ref()?),
            None => Hash::git_blob(self.blob_id.as_ref()?),
        }
    }
}

impl Revision {
    /// Asks the hub which commit `revision` is, and which files it has.
    pub fn list(
        repository: &Repository,
        saved: Option<Saved>,
        revision: &str,
        retries: u32,
    ) -> Result<Self> {
        let (client, id) = (Client::new(&repository.settings), repository.asked.id());
        let (name, revision) =
            (repository.asked.untagged(), utf8_percent_encode(revision, SEGMENT));
        let url = client.url(&format!("api/models/{id}/revision/{revision}?blobs=true"));
        let bytes = client.retry(name, retries, None, || {
            let body = client.get(name, &url, None)?.into_body().into_with_config();
            body.limit(MAX_LISTING_BYTES)
                .read_to_vec()
                .map_err(|cause| Failure::Transient(cause.to_string()))
        })?;
        let listing =
            serde_json::from_slice::<Listing>(&bytes).ok().filter(|listing| is_hex(&listing.sha));
        let Listing { sha, siblings } = listing.ok_or_else(|| {
            let advice = "Check HF_ENDPOINT, and whether the network wants you to sign in";
            client::failed(name, "the hub's reply is not a list of files", advice)
        })?;
        // A file's name may be shown to the user, so it must not contain control characters.
        let siblings = siblings.iter().filter(|it| !it.rfilename.contains(char::is_control));
        let files = siblings.map(|it| (it.rfilename.clone(), it.hash())).collect();
        Ok(Self { client, id: id.to_owned(), commit: sha, files, saved, opened: Mutex::default() })
    }

    /// `huggingface_hub`'s copy of `file`, from this commit or from another that has the same.
    fn on_disk(&self, file: &str) -> Option<Arc<dyn Blob>> {
        let saved = self.saved.as_ref()?;
        saved.snapshot(&self.commit).and_then(|it| it.folder.open(file).ok()).or_else(|| {
            let path = saved.blob(&self.files.get(file)?.as_ref()?.digits);
            Some(Arc::new(LocalFile::open(&path).ok()?))
        })
    }

    fn on_hub(&self, file: &str) -> Result<Arc<dyn Blob>> {
        let name = format!("{}/{file}", self.id);
        let Some(hash) = self.files.get(file) else {
            return Err(Error::missing(name, "The model needs it: use another repository"));
        };
        let path = utf8_percent_encode(file, PATH);
        let url = self.client.url(&format!("{}/resolve/{}/{path}", self.id, self.commit));
        let remote = RemoteFile::open(self.client.clone(), name, url)?;
        Ok(Arc::new(HubFile::new(remote, hash.clone())))
    }
}

impl Folder for Revision {
    fn name(&self) -> &str {
        &self.id
    }

    fn contains(&self, file: &str) -> bool {
        self.files.contains_key(file)
    }

    fn list(&self) -> Vec<String> {
        self.files.keys().cloned().collect()
    }

    fn open(&self, file: &str) -> Result<Arc<dyn Blob>> {
        let mut opened = self.opened.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(blob) = opened.get(file) {
            return Ok(blob.clone());
        }
        let blob = self.on_disk(file).map_or_else(|| self.on_hub(file), Ok)?;
        opened.insert(file.to_owned(), blob.clone());
        Ok(blob)
    }
}
