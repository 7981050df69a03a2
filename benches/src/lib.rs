//! What the benchmarks of a whole engine share. Figures about the process come from Linux's `/proc`.

use std::{
    env,
    error::Error,
    fs,
    hash::{DefaultHasher, Hasher},
    time::Duration,
};

use bevy_ganglion::{EngineBuilder, prelude::*};

/// A benchmark's outcome.
pub type Outcome<T = ()> = Result<T, Box<dyn Error>>;

/// As much as the command sets aside for its own code and stack.
pub const OWN_MEMORY: Bytes = Bytes::mib(if cfg!(debug_assertions) { 40 } else { 18 });

const SYSTEM: &str = "You are a guide in the river town of Mossford. Travellers ask you about \
                      anything, and you answer each of them patiently and at length.";

const QUESTIONS: [&str; 8] = [
    "How is bread made?",
    "Write a Python function that sorts a list.",
    "Why do the tides rise and fall?",
    "What is 17 times 23, and how would I check it?",
    "Tell me a story about a ferryman.",
    "Wie wird das Wetter im Herbst?",
    "What should I pack for a week in the mountains?",
    "Explain how a bank earns money.",
];

/// The first argument as a pack, in a budget that covers the whole process.
///
/// # Errors
///
/// With `usage`, if there is no argument.
pub fn builder(usage: &str, budget: Bytes) -> Outcome<EngineBuilder> {
    let pack = env::args_os().nth(1).ok_or(format!("usage: {usage}"))?;
    Ok(Engine::builder(pack).memory(budget).host_memory(OWN_MEMORY).no_drafts())
}

/// The argument at `index`, or `default`.
///
/// # Errors
///
/// If it does not parse.
pub fn argument<T>(index: usize, default: T) -> Outcome<T>
where
    T: std::str::FromStr<Err: Error + 'static>,
{
    Ok(env::args().nth(index).map(|text| text.parse()).transpose()?.unwrap_or(default))
}

/// Eight conversations with one system prompt, each waiting for `tokens` on a subject of its own.
pub fn conversations(tokens: usize) -> Vec<Conversation> {
    let ask = |(seed, question)| {
        Conversation::new([Turn::system(SYSTEM), Turn::user(question)])
            .with_sampling(Sampling::default().with_seed(seed))
            .with_max_tokens(tokens)
            .with_ignore_end(true)
    };
    (0..).zip(QUESTIONS).map(ask).collect()
}

/// Mixed prose, of about this many bytes.
pub fn prose(bytes: usize) -> String {
    QUESTIONS.join(" ").chars().chain([' ']).cycle().take(bytes).collect()
}

/// Random numbers that follow from a seed.
pub struct Dice(DefaultHasher);

impl Dice {
    /// Dice that give the same numbers for the same `seed`.
    pub fn new(seed: u64) -> Self {
        let mut hasher = DefaultHasher::new();
        hasher.write_u64(seed);
        Self(hasher)
    }

    /// The next number, which is less than `limit`.
    pub fn below(&mut self, limit: usize) -> usize {
        self.0.write_u8(0);
        (self.0.finish() % limit as u64) as usize
    }
}

/// The median, P99 and greatest of `times`, in milliseconds.
pub fn spread(times: &[Duration]) -> String {
    let mut times = times.to_vec();
    times.sort();
    let [p50, p99, max] = [50, 99, 100].map(|percent| {
        let rank = (times.len() * percent).div_ceil(100).saturating_sub(1);
        times.get(rank).map_or(f64::NAN, |time| time.as_secs_f64() * 1e3)
    });
    format!("P50 {p50:.3} ms, P99 {p99:.3} ms, max {max:.3} ms, of {}", times.len())
}

/// What the process has resident.
///
/// # Errors
///
/// If the system does not say.
pub fn resident() -> Outcome<Bytes> {
    memory("VmRSS:")
}

/// The part of [`resident`] that is not code or another file.
///
/// # Errors
///
/// If the system does not say.
pub fn anonymous() -> Outcome<Bytes> {
    memory("RssAnon:")
}

/// The most that has been [`resident`].
///
/// # Errors
///
/// If the system does not say.
pub fn peak() -> Outcome<Bytes> {
    memory("VmHWM:")
}

/// Starts [`peak`] again from what is resident now.
///
/// # Errors
///
/// If the system refuses.
pub fn reset_peak() -> Outcome {
    Ok(fs::write("/proc/self/clear_refs", "5")?)
}

fn memory(key: &str) -> Outcome<Bytes> {
    Ok(Bytes(field(&fs::read_to_string("/proc/self/status")?, key)? << 10))
}

/// In mebibytes, for printing.
pub fn mib(bytes: Bytes) -> String {
    format!("{:.1} MiB", bytes.0 as f64 / f64::from(1 << 20))
}

/// One thread of the process.
pub struct Thread {
    /// Its name.
    pub name: String,
    /// How long it has run.
    pub cpu: Duration,
    /// How often it has gone to sleep.
    pub sleeps: u64,
}

/// The process's threads.
///
/// # Errors
///
/// If the system does not say.
pub fn threads() -> Outcome<Vec<Thread>> {
    let mut threads = Vec::new();
    for task in fs::read_dir("/proc/self/task")? {
        let task = task?.path();
        let read = |name| fs::read_to_string(task.join(name));
        // A thread may end while the list is read.
        let Ok(status) = read("status") else { continue };
        threads.push(Thread {
            name: read("comm")?.trim().to_owned(),
            cpu: Duration::from_nanos(field(&read("schedstat")?, "")?),
            sleeps: field(&status, "voluntary_ctxt_switches:")?,
        });
    }
    Ok(threads)
}

/// The number that follows `key` at the start of a line.
fn field(text: &str, key: &str) -> Outcome<u64> {
    let value = text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next());
    Ok(value.ok_or(format!("/proc has no {key}"))?.parse()?)
}
