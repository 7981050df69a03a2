//! The device profile's file format, which uses the units of a data sheet.

use std::time::Duration;

use ganglion_flash::FlashModel;
use ron::{extensions::Extensions, ser::PrettyConfig};
use serde::{Deserialize, Deserializer, Serialize, de::Error};

use super::{
    ComputeRates, DenseRates, DepthRate, DeviceProfile, Origin,
    rates::{mb_per_s, read_kib},
};
use crate::document::{self, Fault, figures};

const MANUAL: &str = "docs/planning.md";

/// The one key that every version has.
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
    #[serde(default, skip_serializing_if = "Option::is_none")]
    compute: Option<ComputeRates>,
    #[serde(default, skip_serializing_if = "Vec::is_empty", deserialize_with = "document::list")]
    dense: Vec<DenseRates>,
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
    #[serde(default, skip_serializing_if = "Vec::is_empty", deserialize_with = "document::list")]
    by_depth: Vec<DepthRate>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Row {
    #[serde(deserialize_with = "read_kib")]
    read_kib: f64,
    #[serde(deserialize_with = "mb_per_s")]
    mb_per_s: f64,
}

pub(super) fn parse(bytes: &[u8]) -> Result<DeviceProfile, Fault> {
    let text = document::decode(bytes)?;
    // The version is looked at first, since another one may have other keys.
    let (Versioned { version }, ours) = (document::parse(&text, MANUAL)?, DeviceProfile::VERSION);
    if !(1..=ours).contains(&version) {
        return Err(Fault::new(format_args!(
            "it has format version {version}, and this release reads 1 to {ours}. Update Ganglion"
        )));
    }
    let Profile { name, origin, flash, memory_gb_per_s, compute, dense, .. } =
        document::parse(&text, MANUAL)?;
    let model = model(flash.latency_us, &flash.bandwidth).map_err(Fault::new)?;
    let plain = DeviceProfile::new(name, origin, model, (memory_gb_per_s * 1e9).round());
    Ok(DeviceProfile { by_depth: flash.by_depth, compute, dense, ..plain })
}

pub(super) fn print(profile: &DeviceProfile) -> String {
    let row = |&(bytes, rate): &(u64, u64)| Row {
        read_kib: bytes as f64 / 1024.0,
        mb_per_s: rate as f64 / 1e6,
    };
    let is_plain =
        profile.by_depth.is_empty() && profile.compute.is_none() && profile.dense.is_empty();
    let has_formats = profile.compute.as_ref().is_some_and(|it| !it.formats.is_empty());
    let profile = Profile {
        // Write the oldest version that can hold the profile, so that older releases can read it.
        version: if is_plain { 1 } else { 2 + u32::from(has_formats) },
        name: profile.name.clone(),
        origin: profile.origin.clone(),
        flash: Flash {
            queues: 1,
            latency_us: profile.flash.latency().as_nanos() as f64 / 1e3,
            bandwidth: profile.flash.table().iter().map(row).collect(),
            by_depth: profile.by_depth.clone(),
        },
        memory_gb_per_s: profile.memory_bandwidth / 1e9,
        compute: profile.compute.clone(),
        dense: profile.dense.clone(),
    };
    let style = PrettyConfig::new().depth_limit(3).new_line("\n");
    let options = ron::Options::default().with_default_extension(Extensions::IMPLICIT_SOME);
    let text = options.to_string_pretty(&profile, style);
    format!("DeviceProfile{}\n", text.expect("strings and numbers can always be written"))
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
    let rows = document::list(input)?;
    model(0.0, &rows).map(|_| rows).map_err(Error::custom)
}

figures! {
    latency_us: f64 = 0.0..=1e6;
    memory_gb_per_s: f64 = 0.01..=1e4;
}
