//! The handle that records and submits GPU work.

use std::{mem, ops::Range, time::Duration};

use bytemuck::{Pod, cast_slice};
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use ganglion_trace::{Recorder, queue_span};
use wgpu::BufferView;

use crate::{
    BufferId, Channel, Error, Info, Options, Sizes, driver,
    submission::{Access, Command, Reply, Request, Staging, Submission},
};

/// The maximum bytes per copy, so that a submission can be split between copies.
const LONGEST_COPY: usize = 1 << 20;
/// Bounds the memory of a submission's settings and lists.
const MAX_WORDS: usize = 1 << 19;

/// An open GPU. After its first failure it does no more work, and every fallible method returns
/// that error.
pub struct Gpu {
    info: Info,
    link: Link,
    recorder: Recorder,
    pub(crate) recording: Submission,
    idle: Vec<Staging>,
    downloads: [Option<BufferView>; 2],
    buffers: usize,
    submissions: u64,
    busy: Duration,
}

/// The channels to the driver thread.
struct Link {
    requests: Option<Sender<Request>>,
    replies: Receiver<Reply>,
    timeout: Duration,
    failure: Option<Error>,
}

impl Link {
    fn send(&self, request: Request) {
        if let (Some(requests), None) = (&self.requests, &self.failure) {
            _ = requests.send(request);
        }
    }

    fn receive(&mut self) -> Result<Reply, Error> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let failure = match self.replies.recv_timeout(self.timeout) {
            Ok(Reply::Failed(error)) => error,
            Ok(reply) => return Ok(reply),
            Err(RecvTimeoutError::Timeout) => Error::Timeout(self.timeout),
            // wgpu panics if the device is lost while it waits.
            Err(RecvTimeoutError::Disconnected) => Error::Lost,
        };
        Err(self.failure.insert(failure).clone())
    }
}

impl Drop for Link {
    /// Waits for the thread to free the device, unless it is stuck.
    fn drop(&mut self) {
        self.requests = None;
        let is_stuck = matches!(self.failure, Some(Error::Timeout(_)));
        while !is_stuck && self.replies.recv_timeout(self.timeout).is_ok() {}
    }
}

impl Gpu {
    /// Opens a device. It is treated as hung if its driver makes no progress for `timeout`.
    ///
    /// # Errors
    ///
    /// If there is no GPU, or only a software one.
    pub fn open(options: Options, timeout: Duration, recorder: Recorder) -> Result<Self, Error> {
        let (requests, replies) = driver::spawn(options, recorder.clone())?;
        let mut link = Link { requests: Some(requests), replies, timeout, failure: None };
        let Reply::Opened(info) = link.receive()? else { unreachable!("that is the first reply") };
        let (recording, idle, downloads, busy) = Default::default();
        Ok(Self {
            info,
            link,
            recorder,
            recording,
            idle,
            downloads,
            buffers: 0,
            submissions: 0,
            busy,
        })
    }

    /// The GPU's name and limits.
    pub fn info(&self) -> &Info {
        &self.info
    }

    /// The first failure, if one has been noticed yet.
    pub fn failure(&self) -> Option<&Error> {
        self.link.failure.as_ref()
    }

    /// How many times work has been submitted. Each may reach a shared GPU in several pieces.
    pub fn submissions(&self) -> u64 {
        self.submissions
    }

    /// The GPU's observed busy time since the last call.
    pub fn take_busy_time(&mut self) -> Duration {
        mem::take(&mut self.busy)
    }

    /// Frees every buffer, and recreates the shared ones filled with zeros.
    ///
    /// # Errors
    ///
    /// If the GPU has failed, now or earlier.
    pub fn allocate(&mut self, sizes: Sizes) -> Result<(), Error> {
        self.finish()?;
        (self.recording, self.idle, self.buffers) = Default::default();
        self.link.send(Request::Allocate(sizes));
        self.finish()
    }

    /// A new buffer for weights.
    pub fn weights_buffer(&mut self, bytes: usize) -> BufferId {
        self.create(Access::Read, bytes)
    }

    /// A new buffer for a layer's keys and values.
    pub fn cache_buffer(&mut self, bytes: usize) -> BufferId {
        self.create(Access::Write, bytes)
    }

    fn create(&mut self, access: Access, bytes: usize) -> BufferId {
        self.link.send(Request::Create(access, bytes));
        self.buffers += 1;
        BufferId(self.buffers - 1)
    }

    /// Uploads 32-bit `values` to the activation buffer, starting at word `at`.
    pub fn write<T: Pod>(&mut self, at: usize, values: &[T]) {
        self.upload(None, 4 * at, cast_slice(values));
    }

    /// Uploads weights to `buffer`, starting at byte `at`. The offset and the length must be
    /// multiples of 4.
    pub fn write_weights(&mut self, buffer: BufferId, at: usize, bytes: &[u8]) {
        self.upload(Some(buffer), at, bytes);
    }

    /// Copies `bytes` into the staging ring. Submits each buffer that fills, and may wait for a
    /// free one.
    fn upload(&mut self, to: Option<BufferId>, mut at: usize, mut bytes: &[u8]) {
        while !bytes.is_empty() && self.take_staging().is_ok() {
            let Submission { commands, staging: Some(staging), .. } = &mut self.recording else {
                return;
            };
            let len = bytes.len().min(staging.view.len() - staging.used).min(LONGEST_COPY);
            let span = to.map(|_| queue_span!(self.recorder, "upload", "weights", bytes = len));
            let from = staging.used..staging.used + len;
            staging.view.slice(from.clone()).copy_from_slice(&bytes[..len]);
            commands.push(Command::Upload { from, to, at });
            (staging.used, at, bytes) = (staging.used + len, at + len, &bytes[len..]);
            drop(span);
            if staging.used == staging.view.len() {
                self.submit();
            }
        }
    }

    fn take_staging(&mut self) -> Result<(), Error> {
        while self.recording.staging.is_none() {
            match self.idle.pop() {
                None => _ = self.take_reply()?,
                staging => self.recording.staging = staging,
            }
        }
        Ok(())
    }

    /// Records a download of these word `ranges` of the activations, concatenated. Collect it with
    /// [`receive`](Self::receive).
    pub fn download(&mut self, to: Channel, ranges: impl IntoIterator<Item = Range<usize>>) {
        let mut at = 0;
        for words in ranges.into_iter().filter(|words| !words.is_empty()) {
            self.recording.commands.push(Command::Download {
                from: 4 * words.start..4 * words.end,
                to,
                at,
            });
            at += 4 * words.len();
        }
    }

    /// Submits, and waits for a `channel`'s download, which must not be empty.
    ///
    /// # Errors
    ///
    /// If the GPU has failed.
    pub fn wait_for(&mut self, channel: Channel) -> Result<(), Error> {
        let is_recorded =
            |it: &Command| matches!(it, Command::Download { to, .. } if *to == channel);
        if self.recording.commands.iter().any(is_recorded) {
            self.submit();
        }
        while self.downloads[channel as usize].is_none() {
            self.take_reply()?;
        }
        Ok(())
    }

    /// [Waits for](Self::wait_for) the download on `channel`, and passes it to `read`.
    ///
    /// # Errors
    ///
    /// If the GPU has failed, or any downloaded value is not finite.
    pub fn receive(&mut self, channel: Channel, read: impl FnOnce(&[f32])) -> Result<(), Error> {
        self.wait_for(channel)?;
        let view = self.downloads[channel as usize].take().expect("it has been waited for");
        let floats: &[f32] = cast_slice(&view);
        if !floats.iter().fold(true, |all, value| all & value.is_finite()) {
            return Err(self.link.failure.get_or_insert(Error::NotFinite).clone());
        }
        read(floats);
        Ok(())
    }

    /// Submits the recorded commands without waiting for them.
    pub fn submit(&mut self) {
        if !self.recording.commands.is_empty() {
            self.submissions += 1;
            self.link.send(Request::Submit(mem::take(&mut self.recording)));
        }
    }

    pub(crate) fn submit_if_full(&mut self) {
        if self.recording.words.len() > MAX_WORDS {
            self.submit();
        }
    }

    /// Submits, and waits until all is done. Downloads that were never received are dropped.
    ///
    /// # Errors
    ///
    /// If the GPU has failed, now or earlier.
    pub fn finish(&mut self) -> Result<(), Error> {
        self.submit();
        self.link.send(Request::Finish);
        while !self.take_reply()? {}
        self.downloads = Default::default();
        Ok(())
    }

    pub(crate) fn request(&self, request: Request) {
        self.link.send(request);
    }

    /// Handles the driver thread's next reply, and returns whether it was `Finished`.
    fn take_reply(&mut self) -> Result<bool, Error> {
        match self.link.receive()? {
            Reply::Staging(staging) => self.idle.push(staging),
            Reply::Downloaded(channel, view) => self.downloads[channel as usize] = Some(view),
            Reply::Worked(time) => self.busy += time,
            reply => return Ok(matches!(reply, Reply::Finished)),
        }
        Ok(false)
    }
}
