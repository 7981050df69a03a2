//! The latest responses, kept in memory for later requests to name.

use std::{
    collections::VecDeque,
    net::IpAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use axum::{
    extract::{Extension, Path, State, rejection::PathRejection},
    http::{HeaderMap, StatusCode},
    response::Response,
};
use serde_json::json;

use crate::commands::serve::{
    Server,
    api::{client, sender},
    error::{ApiError, Result},
    routes::json_response,
};

/// Stored responses, within a size limit. The oldest are evicted first.
pub struct Store {
    all: Mutex<VecDeque<Stored>>,
    most_bytes: usize,
}

#[derive(Clone)]
pub struct Stored {
    /// The part of the id that the response and its items share, after the prefix.
    pub key: String,
    pub client: Arc<str>,
    /// The JSON of the input messages. `items` and `response` are also JSON.
    pub history: Arc<str>,
    pub items: Arc<[String]>,
    pub response: Arc<str>,
}

impl Stored {
    pub fn missing(id: &str) -> String {
        format!(
            "`{id}` is not among the responses stored for this client: send the full history instead"
        )
    }

    fn bytes(&self) -> usize {
        4 * size_of::<Self>()
            + self.client.len()
            + self.history.len()
            + self.response.len()
            + self.items.iter().map(String::capacity).sum::<usize>()
    }
}

impl Store {
    pub fn new(most_bytes: usize) -> Self {
        Self { all: Mutex::default(), most_bytes }
    }

    pub fn insert(&self, new: Stored) {
        let Some(room) = self.most_bytes.checked_sub(new.bytes()) else { return };
        let mut all = self.lock();
        let mut used: usize = all.iter().map(Stored::bytes).sum();
        while let Some(oldest) = all.pop_front_if(|_| used > room) {
            used -= oldest.bytes();
        }
        all.push_back(new);
    }

    /// Finds this `client`'s stored response by its `id`, or by the id of one of its items.
    pub fn find(&self, client: &str, id: &str) -> Option<Stored> {
        let key = id.split('_').nth(1)?;
        self.lock().iter().find(|it| it.key == key && *it.client == *client).cloned()
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<Stored>> {
        self.all.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

type Id = Result<Path<String>, PathRejection>;

pub async fn get_response(
    State(server): State<Arc<Server>>,
    (Extension(address), headers, id): (Extension<IpAddr>, HeaderMap, Id),
) -> Result<Response> {
    Ok(json_response(named(&server, &sender(address, &headers), id)?.response.to_string()))
}

pub async fn delete_response(
    State(server): State<Arc<Server>>,
    (Extension(address), headers, id): (Extension<IpAddr>, HeaderMap, Id),
) -> Result<Response> {
    let Stored { key, .. } = named(&server, &sender(address, &headers), id)?;
    server.store.lock().retain(|it| it.key != key);
    let answer = json!({ "id": format!("resp_{key}"), "object": "response", "deleted": true });
    Ok(json_response(answer.to_string()))
}

fn named(server: &Server, sender: &str, id: Id) -> Result<Stored> {
    let id = id.map(|id| id.0).unwrap_or_default();
    let found = server.store.find(&client(sender, ""), &id);
    found.ok_or_else(|| ApiError::new(StatusCode::NOT_FOUND, Stored::missing(&id)))
}
