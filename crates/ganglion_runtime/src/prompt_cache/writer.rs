//! The thread that writes entries, so that no reply waits for flash.

use std::{
    collections::VecDeque,
    convert::Infallible,
    io,
    thread::{self, JoinHandle},
};

use crossbeam_channel::{Receiver, Sender, TryRecvError, unbounded};
use ganglion_flash::{Destination, Uncached};

use super::{
    WriteReason,
    entry::{self, Scope},
    folder::{Folder, Found},
};
use crate::{Notices, SavedKv, kv::KvCache, saved_kv::Layout};

pub struct Job {
    pub scope: Scope,
    pub tokens: Vec<u32>,
    pub prompt: usize,
    pub kv: KvCache,
    /// The entry is written only if it has at least this many tokens that no existing entry has.
    pub least_new: usize,
}

/// Dropping the writer waits for all queued writes.
pub struct Writer {
    jobs: Option<Sender<(Job, Sender<Infallible>)>>,
    unfinished: VecDeque<Unfinished>,
    thread: Option<JoinHandle<()>>,
}

struct Unfinished {
    /// Its entry's key, if it is no longer to be found in memory.
    key: Option<String>,
    /// Closes once the job has been dropped.
    done: Receiver<Infallible>,
}

impl Writer {
    pub fn spawn(folder: Folder, layout: Layout, notices: Notices) -> io::Result<Self> {
        let (jobs, inbox) = unbounded::<(Job, _)>();
        let thread = thread::Builder::new().name("ganglion prompts".into()).spawn(move || {
            let mut has_failed = false;
            for (job, done) in inbox {
                if let Err(cause) = write(job, &folder, &layout)
                    && !std::mem::replace(&mut has_failed, true)
                {
                    let folder = folder.path().display();
                    notices.say(format!(
                        "cannot keep a prompt in {folder} ({cause}), so it will be computed again"
                    ));
                }
                drop(done);
            }
        })?;
        Ok(Self { jobs: Some(jobs), unfinished: VecDeque::new(), thread: Some(thread) })
    }

    pub fn send(&mut self, job: Job, occasion: WriteReason) {
        self.unfinished.retain(|it| it.done.try_recv() == Err(TryRecvError::Empty));
        let (own, done) = unbounded();
        let key = (occasion == WriteReason::Leaving).then(|| job.scope.key(&job.tokens));
        self.unfinished.push_back(Unfinished { key, done });
        if let Some(jobs) = &self.jobs {
            _ = jobs.send((job, own));
        }
    }

    /// Waits for the oldest job that was not known to be over. Returns whether there was one.
    pub fn finish_oldest(&mut self) -> bool {
        self.unfinished.pop_front().map(|it| it.done.recv()).is_some()
    }

    /// Waits for the entries with this `key` whose sequences have left memory.
    pub fn finish_leaving(&self, key: &str) {
        let leaving = self.unfinished.iter().filter(|it| it.key.as_deref() == Some(key));
        leaving.for_each(|it| _ = it.done.recv());
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.jobs = None;
        _ = self.thread.take().map(JoinHandle::join);
    }
}

fn write(job: Job, folder: &Folder, layout: &Layout) -> io::Result<()> {
    let Job { scope, tokens, prompt, kv, least_new } = job;
    let mut outdated = Vec::new();
    for Found { path, entry } in folder.find(&scope, &tokens) {
        if entry.reach(entry.shared) + least_new > tokens.len() {
            return Ok(());
        }
        // An earlier turn of the same conversation, or another reply to the same prompt.
        if prompt > 0 && (1..=entry.shared).contains(&entry.prompt) {
            outdated.push(path);
        }
    }
    let (saved, path) =
        (SavedKv::new(&tokens, &kv, layout.clone()), folder.path_for(&scope, &tokens));
    if !folder.make_room(entry::size(&scope, &saved), &outdated) {
        return Err(io::Error::other("it is larger than the prompt cache's cap"));
    }
    folder.create()?;
    let (file, partial) = Destination::new(&path)?.begin_private()?;
    let mut file = Uncached::new(file);
    entry::write(&mut file, &scope, prompt, &saved)?;
    partial.commit(file)?;
    outdated.iter().filter(|&old| *old != path).for_each(|old| folder.remove(old));
    // Another process may have written meanwhile.
    folder.make_room(0, &[]);
    Ok(())
}
