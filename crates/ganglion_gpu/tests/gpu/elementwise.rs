use ganglion_gpu::kernels::{Activate, Add, Function, Normalize, Rotate, Route, Weigh};
use ganglion_model::Activation;

use crate::{SCALAR, assert_close, gpus, noise, read};

const ROWS: usize = 5;
const LEN: usize = 300;
const ALL: usize = ROWS * LEN;
const FLOATS: f32 = 1e-5;

#[test]
fn on_a_gpu_norms_sums_and_rotations_are_the_scalar_kernels() {
    for mut gpu in gpus() {
        let (values, others, vector, out) = (noise(1, ALL), noise(2, ALL), noise(3, LEN), 3 * ALL);
        gpu.write(0, &[&values[..], &others, &vector].concat());

        let mut expected = values.clone();
        SCALAR.rms_norm_each(&mut expected, LEN, &vector, 0.01);
        let norm = Normalize {
            input: 0,
            len: LEN,
            epsilon: 0.01,
            weights: Some(2 * ALL),
            output: out,
            rounded: Some(0),
        };
        gpu.normalize(ROWS, norm);
        assert_close(&read(&mut gpu, out, ALL), &expected, FLOATS, "norm");
        gpu.normalize_picked(&[4], norm);
        assert_close(&read(&mut gpu, out, LEN), &expected[4 * LEN..], FLOATS, "picked norm");

        let mut expected = [1.0; ROWS];
        SCALAR.gate(
            &mut expected,
            &values.chunks(LEN).map(|row| SCALAR.dot(row, &vector)).collect::<Vec<_>>(),
        );
        gpu.weigh(ROWS, Weigh { input: 0, vector: 2 * ALL, len: LEN, output: out });
        assert_close(&read(&mut gpu, out, ROWS), &expected, FLOATS, "weigh");

        let mut expected: Vec<_> = others[..LEN].iter().map(|it| 0.5 * it).collect();
        values
            .chunks(LEN)
            .zip(&vector)
            .for_each(|(row, weight)| SCALAR.add_scaled(&mut expected, row, 3.0 * weight));
        gpu.add(
            1,
            Add {
                sums: ALL,
                keep: 0.5,
                routes: ROWS,
                weights: Some(2 * ALL),
                scale: 3.0,
                ..Add::of(0, LEN)
            },
        );
        assert_close(&read(&mut gpu, ALL, LEN), &expected, FLOATS, "add");

        let mut expected = values;
        expected
            .chunks_mut(LEN)
            .zip(vector.chunks(50))
            .for_each(|(row, rotation)| SCALAR.rotate(row, 60, &rotation[..40]));
        gpu.rotate(
            ROWS,
            Rotate { values: 0, heads: 5, head_dim: 60, pairs: 20, rotations: 2 * ALL, stride: 50 },
        );
        assert_close(&read(&mut gpu, 0, ALL), &expected, FLOATS, "rotate");
    }
}

#[test]
fn on_a_gpu_each_activation_is_the_scalar_kernels() {
    let Some(mut gpu) = gpus().last() else { return };
    let clamped = Activation::ClampedSilu { slope: 1.7, limit: 3.0 };
    let cases: [(_, fn(&mut [f32], &[f32])); _] = [
        (Function::Gate, |a, b| SCALAR.gate(a, b)),
        (Function::Neuron(Activation::Silu), |a, b| SCALAR.swiglu(a, b)),
        (Function::Neuron(Activation::Gelu), |a, b| SCALAR.geglu(a, b)),
        (Function::Neuron(Activation::Reglu), |a, b| SCALAR.reglu(a, b)),
        (Function::Neuron(Activation::SquaredRelu), |a, b| SCALAR.squared_relu(a, b)),
        (Function::Neuron(clamped), |a, b| SCALAR.clamped_swiglu(a, b, 1.7, 3.0)),
    ];
    for (function, scalar) in cases {
        let mut values: Vec<_> = noise(1, 2 * ALL).into_iter().map(|it| 5.0 * it).collect();
        values[0] = -200.0;
        gpu.write(0, &values);
        gpu.activate(ROWS, Activate { function, values: 0, partners: ALL, len: LEN, rounded: 0 });
        let (expected, partners) = values.split_at_mut(ALL);
        scalar(expected, partners);
        assert_close(&read(&mut gpu, 0, ALL), expected, FLOATS, function);
    }
}

#[test]
fn on_a_gpu_a_router_chooses_the_best_experts_and_the_first_of_equals() {
    for mut gpu in gpus() {
        let mut scores = noise(1, LEN);
        (scores[280], scores[7], scores[99]) = (3.0, 2.0, 2.0);
        let (choices, weights) = (2 * LEN, 3 * LEN);
        let route =
            Route { experts: LEN, chosen: 2, scale: 2.0, choices, weights, ..Route::default() };
        let (all, sigmoid) =
            (scores.iter().map(|it| it.exp()).sum::<f32>(), |it: f32| 1.0 / (1.0 + (-it).exp()));
        let (first, second) = (3.0_f32.exp(), 2.0_f32.exp());
        let mut bias = [0.0; LEN];
        bias[5] = 1.0;
        for (route, experts, expected) in [
            (route, [280, 7], [first / all, second / all]),
            (
                Route { normalizes: true, ..route },
                [280, 7],
                [first, second].map(|it| it / (first + second)),
            ),
            (
                Route { is_sigmoid: true, choice_bias: Some(LEN), ..route },
                [5, 280],
                [scores[5], 3.0].map(sigmoid),
            ),
        ] {
            gpu.write(0, &[&scores[..], &bias].concat());
            gpu.route(1, route);
            assert_eq!(
                read(&mut gpu, choices, 2).into_iter().map(f32::to_bits).collect::<Vec<_>>(),
                experts
            );
            assert_close(&read(&mut gpu, weights, 2), &expected.map(|it| 2.0 * it), FLOATS, route);
        }
    }
}
