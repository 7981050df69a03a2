//! The driver thread. It makes every call to wgpu, so that a hung GPU driver blocks no other
//! thread.

use std::{
    collections::VecDeque,
    thread,
    time::{Duration, Instant},
};

use crossbeam_channel::{Receiver, Sender, TryRecvError, unbounded};
use futures_lite::future::block_on;
use ganglion_trace::{Recorder, Timestamp};
use wgpu::{
    Buffer, BufferAsyncError, BufferUsages, ErrorFilter, MapMode, PollType, SubmissionIndex,
};

use crate::{
    Channel, Error, Options, Rates, Sizes,
    device::Connection,
    encoder::{Buffers, Encoder, create_buffer},
    pipelines::Pipelines,
    submission::{Command, RING_LEN, Reply, Request, Staging, Submission},
};

const POLL_INTERVAL: Duration = Duration::from_micros(100);

/// Starts the thread. It exits at its first failure, or when the request channel closes.
pub(crate) fn spawn(
    options: Options,
    recorder: Recorder,
) -> Result<(Sender<Request>, Receiver<Reply>), Error> {
    let ((requests, inbox), (outbox, replies)) = (unbounded(), unbounded());
    let serve = move || {
        let opened = Connection::open(options, recorder);
        if let Err(error) = opened.and_then(|connection| serve(&connection, &inbox, &outbox)) {
            _ = outbox.send(Reply::Failed(error));
        }
    };
    let spawned = thread::Builder::new().name("ganglion gpu".into()).spawn(serve);
    spawned.map(|_| (requests, replies)).map_err(|cause| Error::Failed(cause.to_string()))
}

fn serve(
    connection: &Connection,
    requests: &Receiver<Request>,
    replies: &Sender<Reply>,
) -> Result<(), Error> {
    let pipelines = catch_errors(connection, || Ok(Pipelines::new(&connection.device)))?;
    let (buffers, rates, in_flight) = Default::default();
    let busy_since = (connection.recorder.now(), Instant::now());
    let mut driver =
        Driver { connection, replies, pipelines, buffers, rates, in_flight, busy_since };
    driver.reply(Reply::Opened(connection.info.clone()));
    loop {
        // The next submission is encoded while the last one runs.
        let request = match driver.in_flight.is_empty() {
            true => requests.recv().map_err(TryRecvError::from),
            false => requests.try_recv(),
        };
        match request {
            Ok(request) => catch_errors(connection, || driver.handle(request))?,
            Err(TryRecvError::Empty) => catch_errors(connection, || driver.complete_oldest())?,
            Err(TryRecvError::Disconnected) => return Ok(()),
        }
    }
}

/// Runs `calls` inside wgpu error scopes. Scopes are per thread, so an app that shares the device
/// never sees these errors.
fn catch_errors<T>(
    connection: &Connection,
    calls: impl FnOnce() -> Result<T, Error>,
) -> Result<T, Error> {
    let scopes = [ErrorFilter::Validation, ErrorFilter::Internal, ErrorFilter::OutOfMemory]
        .map(|filter| connection.device.push_error_scope(filter));
    let outcome = calls();
    // A failed allocation makes later calls invalid, so out-of-memory is reported first.
    let errors: Vec<_> =
        scopes.into_iter().rev().filter_map(|scope| block_on(scope.pop())).collect();
    errors.into_iter().next().map_or(outcome, |error| Err(error.into()))
}

struct Driver<'a> {
    connection: &'a Connection,
    replies: &'a Sender<Reply>,
    pipelines: Pipelines,
    buffers: Option<Buffers>,
    rates: Option<Rates>,
    in_flight: VecDeque<InFlight>,
    /// When the oldest submission in flight could start, in the trace and on the clock.
    busy_since: (Timestamp, Instant),
}

struct InFlight {
    index: SubmissionIndex,
    /// Closes once it is done.
    done: Receiver<()>,
    /// The buffers that are mapped once it is done.
    mappings: Vec<Mapping>,
}

struct Mapping {
    buffer: Buffer,
    /// A download's channel and size. Otherwise it is a buffer of the ring.
    download: Option<(Channel, u64)>,
    /// A channel, because wgpu may run the callback on one of the app's threads.
    outcome: Receiver<Result<(), BufferAsyncError>>,
}

impl Driver<'_> {
    fn reply(&self, reply: Reply) {
        _ = self.replies.send(reply);
    }

    fn handle(&mut self, request: Request) -> Result<(), Error> {
        match request {
            Request::Allocate(sizes) => self.allocate(sizes)?,
            Request::Create(access, bytes) => {
                let buffers = self.buffers.as_mut().expect("the shared buffers come first");
                buffers.create(&self.connection.device, &self.pipelines, access, bytes);
            }
            Request::Pace(rates) => self.rates = Some(rates),
            Request::Submit(submission) => self.submit(submission)?,
            Request::Finish => {
                self.complete_all()?;
                self.reply(Reply::Finished);
            }
        }
        Ok(())
    }

    fn allocate(&mut self, sizes: Sizes) -> Result<(), Error> {
        let device = &self.connection.device;
        self.buffers = None;
        _ = device.poll(PollType::Poll);
        if sizes != Sizes::default() {
            self.buffers = Some(Buffers::new(device, sizes));
            let usage = BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC;
            let ring = (0..RING_LEN).map(|_| (create_buffer(device, sizes.staging, usage), None));
            self.launch(device.create_command_encoder(&Default::default()), ring.collect())?;
        }
        Ok(())
    }

    /// Encodes a submission, in as many pieces as keep each short enough.
    fn submit(&mut self, Submission { commands, words, staging }: Submission) -> Result<(), Error> {
        let Connection { device, queue, longest_submission, .. } = self.connection;
        // The rates were measured on the most favourable shapes, so aim for half of the time limit.
        let pace = self.rates.map(|rates| (rates, longest_submission.as_secs_f64() / 2.0));
        let staging = staging.map(|Staging { view, buffer, .. }| {
            drop(view);
            buffer.unmap();
            buffer
        });
        let mut downloads = [None; 2];
        for command in &commands {
            match *command {
                Command::Dispatch(ref dispatch)
                    if self.pipelines.compile(device, dispatch.shader) =>
                {
                    self.reply(Reply::Worked(Duration::ZERO));
                }
                Command::Download { ref from, to, at } => {
                    downloads[to as usize] = Some((to, (at + from.len()) as u64));
                }
                _ => {}
            }
        }
        let buffers = self.buffers.as_mut().expect("the shared buffers come first");
        let mut mappings: Vec<_> = staging.iter().map(|buffer| (buffer.clone(), None)).collect();
        mappings.extend(
            downloads.into_iter().flatten().map(|it| (buffers.reuse_download(it.0), Some(it))),
        );

        let mut encoder = Encoder::new(&commands, &words, staging.as_ref(), pace);
        loop {
            let buffers = self.buffers.as_mut().expect("the shared buffers come first");
            let piece = encoder.next_piece((device, queue), &self.pipelines, buffers);
            if encoder.is_done() {
                return self.launch(piece, mappings);
            }
            self.launch(piece, Vec::new())?;
        }
    }

    fn launch(
        &mut self,
        commands: wgpu::CommandEncoder,
        buffers: Vec<(Buffer, Option<(Channel, u64)>)>,
    ) -> Result<(), Error> {
        let map = |(buffer, download): (Buffer, Option<(Channel, u64)>)| {
            let (mode, len) =
                download.map_or((MapMode::Write, buffer.size()), |(_, len)| (MapMode::Read, len));
            let (report, outcome) = unbounded();
            commands
                .map_buffer_on_submit(&buffer, mode, ..len, move |result| _ = report.send(result));
            Mapping { buffer, download, outcome }
        };
        let mappings = buffers.into_iter().map(map).collect();
        let (running, done) = unbounded();
        commands.on_submitted_work_done(move || drop(running));
        if self.in_flight.is_empty() {
            self.busy_since = (self.connection.recorder.now(), Instant::now());
        }
        // A failed submission still maps its buffers, with stale contents, so check for errors now.
        let index = catch_errors(self.connection, || {
            let (commands, _turn) = (commands.finish(), self.connection.submitting.lock_blocking());
            Ok(self.connection.queue.submit([commands]))
        })?;
        self.in_flight.push_back(InFlight { index, done, mappings });
        // On a shared device, this keeps at most one of our submissions ahead of the app's frame.
        if self.connection.is_shared || self.in_flight.len() > RING_LEN {
            self.complete_oldest()?;
        }
        Ok(())
    }

    fn complete_all(&mut self) -> Result<(), Error> {
        (0..self.in_flight.len()).try_for_each(|_| self.complete_oldest())
    }

    fn complete_oldest(&mut self) -> Result<(), Error> {
        let Some(InFlight { index, done, mappings }) = self.in_flight.pop_front() else {
            return Ok(());
        };
        let Connection { device, recorder, is_shared, .. } = self.connection;
        // Waiting inside wgpu holds a lock that an app needs in order to present. A wait with a time-out
        // would not do, since it can panic if the app polls too.
        while *is_shared && done.try_recv() == Err(TryRecvError::Empty) {
            device.poll(PollType::Poll).map_err(|_| Error::Lost)?;
            _ = done.recv_timeout(POLL_INTERVAL);
        }
        device
            .poll(PollType::Wait { submission_index: Some(index), timeout: None })
            .map_err(|_| Error::Lost)?;
        recorder.queue_span_since(self.busy_since.0, "gpu", "submission", []);
        self.reply(Reply::Worked(self.busy_since.1.elapsed()));
        self.busy_since = (recorder.now(), Instant::now());
        for Mapping { buffer, download, outcome } in mappings {
            outcome.recv().ok().and_then(Result::ok).ok_or(Error::Lost)?;
            let reply = match download {
                Some((channel, len)) => {
                    buffer.get_mapped_range(..len).map(|view| Reply::Downloaded(channel, view))
                }
                None => buffer
                    .get_mapped_range_mut(..)
                    .map(|view| Reply::Staging(Staging { view, buffer, used: 0 })),
            };
            self.reply(reply.map_err(|_| Error::Lost)?);
        }
        Ok(())
    }
}
