//! The subset of ONNX's protobuf encoding that the graphs need. Field numbers are from
//! `onnx.proto`.
//!
//! Protobuf merges concatenated messages. A [`Model`] therefore starts with its constants, which
//! are written once and in place, and ends with the operators, which are rewritten for each batch
//! size.

use std::ops::Range;

use memmap2::MmapMut;

use super::memory::pages;
use crate::Error;

/// The domain of ONNX Runtime's own operators.
pub const MICROSOFT: &str = "com.microsoft";

/// `TensorProto.DataType`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    F32 = 1,
    U8 = 2,
    F16 = 10,
}

/// A tensor's name and type, without its values.
#[derive(Clone, Debug)]
pub struct Declared {
    pub name: String,
    pub element: Element,
    pub dims: Vec<usize>,
}

impl Declared {
    /// A dimension that is only known when the graph is run.
    pub const ANY: usize = usize::MAX;

    pub fn new(name: impl Into<String>, element: Element, dims: &[usize]) -> Self {
        Self { name: name.into(), element, dims: dims.to_vec() }
    }

    fn bytes(&self) -> usize {
        let each = match self.element {
            Element::F32 => 4,
            Element::F16 => 2,
            Element::U8 => 1,
        };
        each * self.dims.iter().product::<usize>()
    }

    /// A `GraphProto` with one initializer, up to where its values start.
    fn initializer(&self) -> Message {
        let dims = self.dims.iter().fold(Message::default(), |dims, &dim| dims.number(1, dim));
        let tensor = dims.number(2, self.element as usize).bytes(8, &self.name);
        Message::default().unfinished(5, tensor.unfinished(9, [], self.bytes()), self.bytes())
    }

    /// A `ValueInfoProto`.
    fn info(&self) -> Message {
        let dims = self.dims.iter().map(|&dim| match dim {
            Self::ANY => Message::default().bytes(2, "any"),
            _ => Message::default().number(1, dim),
        });
        let shape = dims.fold(Message::default(), |shape, dim| shape.bytes(1, dim));
        let tensor = Message::default().number(1, self.element as usize).bytes(2, shape);
        Message::default().bytes(1, &self.name).bytes(2, Message::default().bytes(1, tensor))
    }
}

/// A `GraphProto`, as it is being written.
#[derive(Default)]
pub struct Operators {
    graph: Vec<u8>,
    values: usize,
}

impl Operators {
    pub fn input(&mut self, tensor: &Declared) {
        self.graph.extend(Message::default().bytes(11, tensor.info()).0);
    }

    pub fn output(&mut self, tensor: &Declared) {
        self.graph.extend(Message::default().bytes(12, tensor.info()).0);
    }

    /// Adds a constant of one element, and returns its name.
    pub fn scalar(&mut self, element: Element, value: &[u8]) -> String {
        let tensor = Declared::new(self.fresh_name(), element, &[]);
        self.graph.extend(tensor.initializer().0.iter().chain(value));
        tensor.name
    }

    /// Adds an operator with integer attributes, and returns the name of its output.
    pub fn node(
        &mut self,
        (domain, operator): (&str, &str),
        inputs: &[&str],
        attributes: &[(&str, usize)],
    ) -> String {
        const INT: usize = 2;
        let output = self.fresh_name();
        let node = inputs.iter().fold(Message::default(), |node, input| node.bytes(1, input));
        let mut node = node.bytes(2, &output).bytes(3, format!("to_{output}")).bytes(4, operator);
        for &(name, value) in attributes {
            node =
                node.bytes(5, Message::default().bytes(1, name).number(3, value).number(20, INT));
        }
        self.graph.extend(Message::default().bytes(1, node.bytes(7, domain)).0);
        output
    }

    fn fresh_name(&mut self) -> String {
        self.values += 1;
        format!("v{}", self.values)
    }
}

/// An encoded `ModelProto`, in its own memory mapping.
pub struct Model {
    bytes: MmapMut,
    /// Where each constant's values are.
    constants: Vec<Range<usize>>,
}

impl Model {
    /// Room for the operators, which take about a kilobyte.
    const TAIL_BYTES: usize = 16 << 10;

    /// A model whose constants are all zeros.
    pub fn new(constants: &[Declared]) -> Result<Self, Error> {
        let head = |tensor: &Declared| {
            Message::default().unfinished(7, tensor.initializer(), tensor.bytes()).0
        };
        let len = constants.iter().map(|tensor| head(tensor).len() + tensor.bytes()).sum::<usize>();
        if len + Self::TAIL_BYTES > i32::MAX as usize {
            return Err(Error::Invalid("a block of more than the 2 GiB that a graph holds".into()));
        }
        let mut bytes = pages(len + Self::TAIL_BYTES)?;
        let mut end = 0;
        let place = |tensor| {
            let head = head(tensor);
            let start = end + head.len();
            bytes[end..start].copy_from_slice(&head);
            end = start + tensor.bytes();
            start..end
        };
        let constants = constants.iter().map(place).collect();
        Ok(Self { bytes, constants })
    }

    /// Each constant's values, to be filled in. They are not aligned.
    pub fn constants(&mut self) -> impl Iterator<Item = &mut [u8]> {
        let (mut rest, mut at) = (&mut self.bytes[..], 0);
        self.constants.iter().map(move |range| {
            let values;
            (values, rest) =
                std::mem::take(&mut rest)[range.start - at..].split_at_mut(range.len());
            at = range.end;
            values
        })
    }

    /// The whole model, with these operators in place of any earlier ones.
    pub fn with(&mut self, operators: Operators) -> &[u8] {
        const IR_VERSION: usize = 8;
        let opset = |domain: &str, version| Message::default().bytes(1, domain).number(2, version);
        let tail = Message::default()
            .number(1, IR_VERSION)
            .bytes(7, Message(operators.graph).bytes(2, "block"))
            .bytes(8, opset("", 17))
            .bytes(8, opset(MICROSOFT, 1));
        let start = self.constants.last().map_or(0, |values| values.end);
        let end = start + tail.0.len();
        self.bytes[start..end].copy_from_slice(&tail.0);
        &self.bytes[..end]
    }
}

/// Encoded fields.
#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    fn number(self, field: usize, value: usize) -> Self {
        self.varint(field << 3).varint(value)
    }

    fn bytes(self, field: usize, value: impl AsRef<[u8]>) -> Self {
        self.unfinished(field, value, 0)
    }

    /// Starts the message's last field. The caller appends the remaining `more` bytes.
    fn unfinished(self, field: usize, start: impl AsRef<[u8]>, more: usize) -> Self {
        let mut message = self.varint(field << 3 | 2).varint(start.as_ref().len() + more);
        message.0.extend(start.as_ref());
        message
    }

    fn varint(mut self, mut value: usize) -> Self {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
        self
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
