//! The files of one commit.

use std::{fmt::Write, sync::Arc};

use serde::Deserialize;

use super::{
    Repository,
    client::{self, Client, Failure},
    download::RemoteFile,
    is_commit,
};
use crate::{
    Error, Result,
    source::blob::{Blob, Folder, LocalFolder},
};

const MAX_LISTING_BYTES: u64 = 8 << 20;

pub(super) struct Revision {
    client: Client,
    id: String,
    commit: String,
    files: Vec<String>,
    /// Those of the files that are on disk already.
    snapshot: Option<LocalFolder>,
}

#[derive(Deserialize)]
struct Listing {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

impl Revision {
    /// Asks the hub which commit `revision` is, and which files it has.
    pub fn list(repository: &Repository, revision: &str, retries: u32) -> Result<Self> {
        let (client, id) = (Client::new(&repository.settings), &repository.id);
        let url = client.url(&format!("api/models/{id}/revision/{revision}"));
        let bytes = client.retry(id, retries, None, || {
            let body = client.get(id, &url, None)?.into_body().into_with_config();
            body.limit(MAX_LISTING_BYTES)
                .read_to_vec()
                .map_err(|cause| Failure::Passing(cause.to_string()))
        })?;
        let listing = serde_json::from_slice::<Listing>(&bytes)
            .ok()
            .filter(|listing| is_commit(&listing.sha));
        let Listing { sha, siblings } = listing.ok_or_else(|| {
            let advice = "Check HF_ENDPOINT, and whether the network wants you to sign in";
            client::failed(id, "the answer is not a list of its files", advice)
        })?;
        let files = siblings.into_iter().map(|sibling| sibling.rfilename).collect();
        Ok(Self { client, id: id.clone(), snapshot: repository.snapshot(&sha), commit: sha, files })
    }
}

impl Folder for Revision {
    fn name(&self) -> &str {
        &self.id
    }

    fn contains(&self, file: &str) -> bool {
        self.files.iter().any(|listed| listed == file)
    }

    fn list(&self) -> Vec<String> {
        self.files.clone()
    }

    fn open(&self, file: &str) -> Result<Arc<dyn Blob>> {
        if let Some(Ok(blob)) = self.snapshot.as_ref().map(|snapshot| snapshot.open(file)) {
            return Ok(blob);
        }
        let name = format!("{}/{file}", self.id);
        if !self.contains(file) {
            return Err(Error::missing(name, "The model needs it: choose another upload"));
        }
        let url = self.client.url(&format!("{}/resolve/{}/{}", self.id, self.commit, escape(file)));
        Ok(Arc::new(RemoteFile::open(self.client.clone(), name, url)?))
    }
}

fn escape(path: &str) -> String {
    let mut escaped = String::new();
    for byte in path.bytes() {
        if byte.is_ascii_alphanumeric() || b"-_.~/".contains(&byte) {
            escaped.push(byte.into());
        } else {
            _ = write!(escaped, "%{byte:02X}");
        }
    }
    escaped
}
