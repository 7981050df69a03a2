use std::time::Duration;

use ganglion_gpu::{
    Channel, Error, SharedGpu,
    kernels::{Activate, Add, Multiply, Piece, Rows},
    wgpu::Features,
};
use ganglion_kernels::Format;
use ganglion_trace::Recorder;

use crate::{SIZES, assert_close, devices, gpus, noise, open, read};

#[test]
fn on_a_gpu_a_nan_survives_rounding_and_is_an_error() {
    let Some(mut gpu) = gpus().last() else { return };
    let (buffer, mut inputs) = (gpu.weights_buffer(1 << 10), [1.0; 32]);
    inputs[9] = f32::NAN;
    gpu.write_weights(buffer, 0, &[0x11; 1 << 10]);
    gpu.write(0, &inputs);
    gpu.activate(1, Activate { len: 32, ..Activate::default() });
    let product = Multiply { cols: 32, outputs: 16, output: 64, ..Multiply::default() };
    gpu.multiply(
        Rows::dense(1),
        (buffer, Format::Q4_0),
        &[Piece { at: 0, first: 0, len: 16 }],
        product,
    );
    gpu.download(Channel::Results, Some(64..80));
    assert_eq!(
        gpu.receive(Channel::Results, |_| panic!("it was let through")),
        Err(Error::NotFinite)
    );
}

#[test]
fn on_a_gpu_a_refused_call_is_an_error_that_the_app_never_hears_of() {
    // The default handler would panic, and the error would be that the GPU was lost.
    let Some(mut gpu) = gpus().next() else { return };
    gpu.weights_buffer(1 << 40);
    assert!(matches!(gpu.finish(), Err(Error::Failed(cause)) if cause.contains("size")));
}

#[test]
fn a_shared_gpu_gets_a_long_submission_in_pieces_with_the_same_result() {
    let pieces = |frame: Duration| {
        let ((device, queue), recorder) =
            (devices::request(Features::empty())?, Recorder::new(1 << 20));
        let mut gpu = open(SharedGpu::new(device, queue).frame_share(0.5, frame), recorder.clone());
        gpu.measure(1 << 20).and_then(|_| gpu.allocate(SIZES)).unwrap();
        let (len, values) = (1 << 14, noise(1, 1 << 14));
        gpu.write(0, &values);
        gpu.finish().unwrap();
        let count = || {
            let mut trace = Vec::new();
            recorder.write_chrome(&mut trace).unwrap();
            String::from_utf8(trace).unwrap().matches("\"submission\"").count()
        };
        let before = count();
        (0..2).for_each(|_| gpu.add(1, Add { sums: len, ..Add::of(0, len) }));
        assert_close(
            &read(&mut gpu, len, len),
            &values.iter().map(|it| 2.0 * it).collect::<Vec<_>>(),
            1e-6,
            frame,
        );
        Some(count() - before)
    };
    if let Some(whole) = pieces(Duration::from_secs(1)) {
        // With no time at all, each of the 128 workgroups goes alone, and so does the download.
        assert_eq!((whole, pieces(Duration::ZERO)), (1, Some(129)));
    }
}

#[test]
fn a_shared_gpu_works_on_while_its_app_polls_the_device() {
    let Some((device, queue)) = devices::request(Features::empty()) else { return };
    let mut gpu = open(SharedGpu::new(device.clone(), queue), Recorder::off());
    let work = std::thread::spawn(move || {
        gpu.allocate(SIZES).unwrap();
        gpu.write(0, &[1.0_f32; 32]);
        for _ in 0..3000 {
            gpu.add(1, Add { sums: 32, ..Add::of(0, 32) });
            gpu.finish().unwrap();
        }
        read(&mut gpu, 32, 32)
    });
    while !work.is_finished() {
        device.poll(ganglion_gpu::wgpu::PollType::wait_indefinitely()).unwrap();
    }
    assert_eq!(work.join().unwrap(), [3000.0; 32]);
}
