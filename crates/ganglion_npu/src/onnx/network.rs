//! A block's feed-forward network, in the operators that all three providers have.

use ganglion_model::Activation;
use half::f16;

use super::proto::{Declared, Element, MICROSOFT, Operators};
use crate::{
    Block, Provider,
    block::{Encoding, GROUP},
};

/// One of a block's three matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Matrix {
    Gate,
    Up,
    Down,
}

impl Matrix {
    pub const ALL: [Self; 3] = [Self::Gate, Self::Up, Self::Down];
}

/// Everything that determines a graph's operators, except the batch size.
///
/// Its inputs are the rows, their scales and, if it is streamed, the three matrices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Network {
    pub activation: Activation,
    pub hidden: usize,
    /// With the padding.
    pub neurons: usize,
    /// The type of its activations, and of its weights' scales.
    pub float: Element,
    pub encodings: [Encoding; 3],
    pub streamed: bool,
}

impl Network {
    /// The network of a block whose weights are constants.
    pub fn resident(provider: Provider, block: Block) -> Self {
        let shape = block.shape();
        Self {
            activation: block.activation,
            hidden: block.hidden,
            neurons: shape.neurons().next_multiple_of(GROUP),
            float: if provider == Provider::Cpu { Element::F32 } else { Element::F16 },
            encodings: provider.encodings(shape),
            streamed: false,
        }
    }

    /// The network of a block whose weights are inputs.
    pub fn streamed(provider: Provider, block: Block) -> Self {
        Self { encodings: [Encoding::Halves; 3], streamed: true, ..Self::resident(provider, block) }
    }

    /// A matrix's numbers of inputs and of outputs.
    pub fn sides(&self, matrix: Matrix) -> [usize; 2] {
        match matrix {
            Matrix::Gate | Matrix::Up => [self.hidden, self.neurons],
            Matrix::Down => [self.neurons, self.hidden],
        }
    }

    /// The tensors that hold a matrix: F16 weights, or codes and then scales.
    pub fn tensors(&self, matrix: Matrix) -> Vec<Declared> {
        let [inputs, outputs] = self.sides(matrix);
        let name = |part| format!("{matrix:?}{part}");
        let Some(bits) = self.encodings[matrix as usize].bits() else {
            return vec![Declared::new(name("Weights"), Element::F16, &[inputs, outputs])];
        };
        vec![
            Declared::new(name("Codes"), Element::U8, &[outputs, inputs / GROUP, GROUP * bits / 8]),
            Declared::new(name("Scales"), self.float, &[outputs, inputs / GROUP]),
        ]
    }

    /// The graph for a batch size, or for any, without the values of its weights.
    pub fn operators(&self, rows: Option<usize>) -> Operators {
        let rows = rows.unwrap_or(Declared::ANY);
        // QNN's `MatMulNBits` takes three dimensions.
        let batch = |name: &str, width| Declared::new(name, self.float, &[1, rows, width]);
        let mut writer = Writer { network: self, graph: Operators::default() };
        writer.graph.input(&batch("inputs", self.hidden));
        writer.graph.input(&batch("scales", self.neurons));

        let gate = writer.product("inputs", Matrix::Gate);
        let gate = writer.activate(&gate);
        let mut up = writer.product("inputs", Matrix::Up);
        if self.activation == Activation::DoubleRelu {
            up = writer.apply("Relu", &[&up]);
        }
        // Scales come first, so that small ones keep the product of two large factors within F16.
        let scaled = writer.apply("Mul", &[&gate, "scales"]);
        let neurons = writer.apply("Mul", &[&scaled, &up]);
        let outputs = writer.product(&neurons, Matrix::Down);

        writer.graph.output(&batch(&outputs, self.hidden));
        writer.graph
    }

    /// Whether a graph can be built for this activation.
    pub fn has(activation: Activation) -> bool {
        use Activation::*;
        matches!(activation, Silu | Gelu | Relu | DoubleRelu | FatRelu { .. } | ShiftedRelu { .. })
    }
}

/// Each method adds operators, and returns the name of their result.
struct Writer<'a> {
    network: &'a Network,
    graph: Operators,
}

impl Writer<'_> {
    fn product(&mut self, rows: &str, matrix: Matrix) -> String {
        let Network { float, encodings, streamed, .. } = *self.network;
        let tensors = self.network.tensors(matrix);
        if let Some(bits) = encodings[matrix as usize].bits() {
            let [inputs, outputs] = self.network.sides(matrix);
            // Level 4 lets the CPU provider round activations to 8 bits, as the engine's kernels do.
            let attributes = [
                ("K", inputs),
                ("N", outputs),
                ("bits", bits),
                ("block_size", GROUP),
                ("accuracy_level", 4),
            ];
            let inputs = [rows, &tensors[0].name, &tensors[1].name];
            return self.graph.node((MICROSOFT, "MatMulNBits"), &inputs, &attributes);
        }
        if streamed {
            self.graph.input(&tensors[0]);
        }
        let mut weights = tensors[0].name.clone();
        if float != Element::F16 {
            weights = self.graph.node(("", "Cast"), &[&weights], &[("to", float as usize)]);
        }
        self.apply("MatMul", &[rows, &weights])
    }

    fn activate(&mut self, gate: &str) -> String {
        match self.network.activation {
            Activation::Silu => {
                let sigmoid = self.apply("Sigmoid", &[gate]);
                self.apply("Mul", &[gate, &sigmoid])
            }
            Activation::Gelu => {
                // The sigmoid of `gelu_exponent`. The input is clipped so that its cube fits in
                // F16; the sigmoid has saturated long before that.
                let [least, most] = [-10.0, 10.0].map(|bound| self.scalar(bound));
                let near = self.apply("Clip", &[gate, &least, &most]);
                let square = self.apply("Mul", &[&near, &near]);
                let curve = self.with_scalar("Mul", &square, 0.071_354_816);
                let slope = self.with_scalar("Add", &curve, 1.595_769);
                let exponent = self.apply("Mul", &[&near, &slope]);
                let sigmoid = self.apply("Sigmoid", &[&exponent]);
                self.apply("Mul", &[gate, &sigmoid])
            }
            Activation::FatRelu { threshold } => {
                let passes = self.step(gate, threshold);
                self.apply("Mul", &[gate, &passes])
            }
            Activation::ShiftedRelu { shift } => {
                let shifted = self.with_scalar("Sub", gate, shift);
                self.apply("Relu", &[&shifted])
            }
            _ => self.apply("Relu", &[gate]),
        }
    }

    /// 1 from `threshold` up, and 0 below it.
    ///
    /// The `CoreML` provider has no comparison operators. Instead, any shortfall of 2⁻³⁰ or more is
    /// amplified and clipped to -1, in two steps because F16 cannot hold 2¹⁶.
    fn step(&mut self, value: &str, threshold: f32) -> String {
        let [least, most] = [-1.0, 0.0].map(|bound| self.scalar(bound));
        let excess = self.with_scalar("Sub", value, threshold);
        let mut shortfall = self.apply("Clip", &[&excess, &least, &most]);
        for _ in 0..2 {
            let stretched = self.with_scalar("Mul", &shortfall, 32768.0);
            shortfall = self.apply("Clip", &[&stretched, &least, &most]);
        }
        self.with_scalar("Add", &shortfall, 1.0)
    }

    fn apply(&mut self, operator: &str, inputs: &[&str]) -> String {
        self.graph.node(("", operator), inputs, &[])
    }

    fn with_scalar(&mut self, operator: &str, left: &str, right: f32) -> String {
        let right = self.scalar(right);
        self.apply(operator, &[left, &right])
    }

    fn scalar(&mut self, value: f32) -> String {
        match self.network.float {
            Element::F16 => self.graph.scalar(Element::F16, &f16::from_f32(value).to_le_bytes()),
            _ => self.graph.scalar(Element::F32, &value.to_le_bytes()),
        }
    }
}
