//! Declaring a kernel's settings once, for both Rust and WGSL.

/// A setting, as the 32 bits that a shader reads.
pub(crate) trait Word {
    const WGSL: &str = "u32";

    fn word(self) -> u32;
}

impl Word for usize {
    fn word(self) -> u32 {
        self as u32
    }
}

/// `None` is `NONE` in common.wgsl.
impl Word for Option<usize> {
    fn word(self) -> u32 {
        self.map_or(u32::MAX, Word::word)
    }
}

impl Word for bool {
    fn word(self) -> u32 {
        self.into()
    }
}

impl Word for f32 {
    const WGSL: &str = "f32";

    fn word(self) -> u32 {
        self.to_bits()
    }
}

pub(crate) trait Settings {
    /// Each field's name and type in WGSL.
    const FIELDS: &[(&str, &str)];

    fn write(self, words: &mut Vec<u32>);
}

/// Declares a public struct whose fields a shader sees in `job`.
macro_rules! settings {
    ($(#[$doc:meta])+ $name:ident { $($(#[$field_doc:meta])+ $field:ident: $type:ty,)+ }) => {
        $(#[$doc])+
        #[derive(Clone, Copy, Debug, Default)]
        pub struct $name {
            $($(#[$field_doc])+ pub $field: $type,)+
        }

        impl super::Settings for $name {
            const FIELDS: &[(&str, &str)] = &[$((stringify!($field), <$type as super::Word>::WGSL)),+];

            fn write(self, words: &mut Vec<u32>) {
                words.extend([$(super::Word::word(self.$field)),+]);
            }
        }
    };
}
pub(super) use settings;
