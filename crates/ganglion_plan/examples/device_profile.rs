//! Checks a device profile, or measures this machine's storage and prints a profile of it.
//!
//! ```text
//! cargo run --release --example device_profile -- plans/oneplus-12.ron
//! cargo run --release --example device_profile -- model.pack "My laptop" 40 > laptop.ron
//! ```

#![expect(clippy::print_stdout, clippy::print_stderr, reason = "it is a program")]

use std::{env, error::Error, fs::File, process::ExitCode, time::Duration};

use ganglion_plan::DeviceProfile;

const USAGE: &str = "usage: device_profile (PROFILE.ron | LARGE_FILE NAME MEMORY_GB_PER_S)";

fn main() -> ExitCode {
    match profile(&env::args().skip(1).collect::<Vec<_>>()) {
        Ok(profile) => print!("{}", profile.to_ron()),
        Err(error) => {
            eprintln!("{error}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}

fn profile(arguments: &[String]) -> Result<DeviceProfile, Box<dyn Error>> {
    match arguments {
        [path] => Ok(DeviceProfile::load(path)?),
        [path, name, memory] => {
            let memory: f64 = memory.parse().map_err(|_| USAGE)?;
            let command =
                format!("cargo run --release --example device_profile -- {path} {name:?} {memory}");
            let each = Duration::from_secs(2);
            let measured = File::open(path)
                .and_then(|file| DeviceProfile::measure(&file, name, command, memory * 1e9, each));
            Ok(measured.map_err(|cause| format!("{path}: {cause}"))?)
        }
        _ => Err(USAGE.into()),
    }
}
