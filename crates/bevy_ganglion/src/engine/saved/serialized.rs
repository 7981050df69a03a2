//! A conversation inside someone else's file, through serde.
//!
//! Messages, tools and schemas are JSON of any shape, which a format that does not describe itself
//! cannot read back. So every format gets the same two fields: the version, and the JSON as a string.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use super::messages;
use crate::Conversation;

#[derive(Serialize, Deserialize)]
#[serde(rename = "Conversation")]
struct Serialized {
    version: u32,
    json: String,
}

impl Serialize for Conversation {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (json, version) = messages::encode(self).map_err(ser::Error::custom)?;
        Serialized { version: version as u32, json }.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Conversation {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Serialized { version, json } = Serialized::deserialize(deserializer)?;
        let decoded =
            messages::check_version(version).and_then(|()| messages::decode(json.as_bytes()));
        Ok(Self { is_from_save: true, ..decoded.map_err(de::Error::custom)? })
    }
}
