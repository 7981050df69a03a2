//! How a vocabulary writes bytes. GPT-2's gives each byte a printable character; SentencePiece's
//! keeps text as it is, but for `▁` in place of a space and `<0x0A>` for a lone byte.

use super::Kind;

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Spelling {
    /// Each character of a merged token stands for a byte.
    pub(crate) byte_level: bool,
    /// The character that stands for a space.
    pub(crate) space: Option<char>,
    /// `<0x0A>` stands for a byte.
    pub(crate) byte_tokens: bool,
    /// The space that opens a text was put there by the tokenizer.
    pub(crate) pads_first_word: bool,
}

impl Spelling {
    pub(crate) fn append(self, text: &str, kind: Kind, bytes: &mut Vec<u8>) {
        let merged = kind == Kind::Merged;
        if kind == Kind::Unused {
            return;
        }
        if merged && self.byte_level && text.chars().all(|c| char_to_byte(c).is_some()) {
            bytes.extend(text.chars().filter_map(char_to_byte));
        } else if let Some(byte) = byte_token(text).filter(|_| merged && self.byte_tokens) {
            bytes.push(byte);
        } else {
            for character in text.chars().map(|c| if Some(c) == self.space { ' ' } else { c }) {
                bytes.extend(character.encode_utf8(&mut [0; 4]).bytes());
            }
        }
    }
}

fn byte_token(text: &str) -> Option<u8> {
    let digits = text.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

/// The bytes that Latin-1 cannot print take the characters from U+0100 on, in order.
pub(crate) fn byte_to_char(byte: u8) -> char {
    let code = u32::from(byte);
    let code = match byte {
        0x00..=0x20 => code + 0x100,
        0x7F..=0xA0 => code - 0x7F + 0x121,
        0xAD => 0x143,
        _ => code,
    };
    char::from_u32(code).unwrap_or_default()
}

fn char_to_byte(character: char) -> Option<u8> {
    let byte = match u32::from(character) {
        code @ (0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF) => code,
        code @ 0x100..=0x120 => code - 0x100,
        code @ 0x121..=0x142 => code - 0x121 + 0x7F,
        0x143 => 0xAD,
        _ => return None,
    };
    Some(byte as u8)
}
