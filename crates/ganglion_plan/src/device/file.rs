//! A profile as it is written, in the units of a data sheet.
//!
//! Each figure is checked as it is parsed, since only then does the parser know its line.

use std::{ops::RangeInclusive, time::Duration};

use ganglion_flash::FlashModel;
use ron::{error::SpannedError, ser::PrettyConfig};
use serde::{Deserialize, Deserializer, Serialize, de::Error};

use super::{DeviceProfile, Origin, ProfileError};

/// What every version has.
#[derive(Deserialize)]
#[serde(rename = "DeviceProfile")]
struct Versioned {
    version: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(rename = "DeviceProfile", deny_unknown_fields)]
struct Profile {
    version: u32,
    name: String,
    origin: Origin,
    flash: Flash,
    #[serde(deserialize_with = "memory_gb_per_s")]
    memory_gb_per_s: f64,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Flash {
    #[serde(deserialize_with = "queues")]
    queues: u32,
    #[serde(deserialize_with = "latency_us")]
    latency_us: f64,
    #[serde(deserialize_with = "bandwidth")]
    bandwidth: Vec<Row>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Row {
    #[serde(deserialize_with = "read_kib")]
    read_kib: f64,
    #[serde(deserialize_with = "mb_per_s")]
    mb_per_s: f64,
}

pub(super) fn parse(text: &str) -> Result<DeviceProfile, ProfileError> {
    // The version is looked at first, since another one may have other keys.
    let (Versioned { version }, ours) = (from_str(text)?, DeviceProfile::VERSION);
    if version != ours {
        return Err(ProfileError::new(format_args!(
            "it is of version {version}, and this release reads {ours}. Update Ganglion"
        )));
    }
    let Profile { name, origin, flash, memory_gb_per_s, .. } = from_str(text)?;
    let flash = model(flash.latency_us, &flash.bandwidth).map_err(ProfileError::new)?;
    Ok(DeviceProfile::new(name, origin, flash, (memory_gb_per_s * 1e9).round()))
}

pub(super) fn print(profile: &DeviceProfile) -> String {
    let row = |&(bytes, rate): &(u64, u64)| Row {
        read_kib: bytes as f64 / 1024.0,
        mb_per_s: rate as f64 / 1e6,
    };
    let profile = Profile {
        version: DeviceProfile::VERSION,
        name: profile.name.clone(),
        origin: profile.origin.clone(),
        flash: Flash {
            queues: 1,
            latency_us: profile.flash.latency().as_nanos() as f64 / 1e3,
            bandwidth: profile.flash.table().iter().map(row).collect(),
        },
        memory_gb_per_s: profile.memory_bandwidth / 1e9,
    };
    let style = PrettyConfig::new().depth_limit(3).new_line("\n");
    let text = ron::ser::to_string_pretty(&profile, style);
    format!("DeviceProfile{}\n", text.expect("strings and numbers can always be written"))
}

fn from_str<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T, ProfileError> {
    ron::from_str(text).map_err(|SpannedError { code, span }| ProfileError {
        line: Some(span.end.line),
        ..ProfileError::new(format_args!("{code}. See docs/devices.md for the format"))
    })
}

fn model(latency_us: f64, rows: &[Row]) -> Result<FlashModel, ganglion_flash::InvalidModel> {
    let whole = |value: f64| value.round() as u64;
    let table = rows.iter().map(|row| (whole(row.read_kib * 1024.0), whole(row.mb_per_s * 1e6)));
    FlashModel::new(Duration::from_nanos(whole(latency_us * 1e3)), table)
}

fn queues<'de, D: Deserializer<'de>>(input: D) -> Result<u32, D::Error> {
    match u32::deserialize(input)? {
        1 => Ok(1),
        queues => Err(Error::custom(format_args!("`queues` is {queues}, and can only be 1"))),
    }
}

fn bandwidth<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Row>, D::Error> {
    let rows = Vec::deserialize(input)?;
    model(0.0, &rows).map(|_| rows).map_err(Error::custom)
}

fn latency_us<'de, D: Deserializer<'de>>(input: D) -> Result<f64, D::Error> {
    figure(input, "latency_us", 0.0..=1e6)
}

fn read_kib<'de, D: Deserializer<'de>>(input: D) -> Result<f64, D::Error> {
    figure(input, "read_kib", 0.5..=1_048_576.0)
}

fn mb_per_s<'de, D: Deserializer<'de>>(input: D) -> Result<f64, D::Error> {
    figure(input, "mb_per_s", 0.1..=1e6)
}

fn memory_gb_per_s<'de, D: Deserializer<'de>>(input: D) -> Result<f64, D::Error> {
    figure(input, "memory_gb_per_s", 0.01..=1e4)
}

/// A number in a range that is wide enough for any hardware, and catches one in the wrong unit.
fn figure<'de, D: Deserializer<'de>>(
    input: D,
    key: &str,
    range: RangeInclusive<f64>,
) -> Result<f64, D::Error> {
    let value = f64::deserialize(input)?;
    if !range.contains(&value) {
        let (least, most) = range.into_inner();
        let problem = format_args!("`{key}` is {value}, and must be from {least} to {most}");
        return Err(Error::custom(problem));
    }
    Ok(value)
}
