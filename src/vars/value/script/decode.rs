//! Reads a script's value from its slot, as `agents/values.c` wrote it.
//!
//! A value is a tag of one byte, and then what the table in docs/trace-format.md says. The bytes come
//! from a trace or from memory that the target can overwrite, so nothing in them is trusted.

use super::syntax::{ScriptLanguage, ValueSyntax, WrittenForm};
use crate::vars::value::capture::chunks;
use crate::vars::value::tree::{Absence, Data, Rest, Value};

const END: u8 = 0;
const OMITTED: u8 = 1;
const LITERAL: u8 = 2;
const BOOL: u8 = 3;
const SIGNED: u8 = 4;
const UNSIGNED: u8 = 5;
const FLOAT: u8 = 6;
const TEXT: u8 = 7;
const BYTES: u8 = 8;
const LIST: u8 = 9;
const TUPLE: u8 = 10;
const SET: u8 = 11;
const ORDERED_MAP: u8 = 12;
const MAP: u8 = 13;
const PAIRS: u8 = 14;
const OBJECT: u8 = 15;

/// What follows the bytes of a string.
const WHOLE: u8 = 0;
const REST_HASHED: u8 = 2;

/// Agents nest half as deep. The bound is for damaged slots.
const MAX_NESTING: u32 = 16;

/// The value in a slot. One that makes no sense is "not captured".
pub fn script_value(language: ScriptLanguage, slot: &[u64]) -> Value {
    let mut bytes = Vec::new();
    if let Some(chunk) = chunks(slot).next() {
        for word in chunk.data {
            bytes.extend_from_slice(&word.to_le_bytes());
        }
        bytes.truncate(chunk.header.data_bytes());
    }
    let mut reader = ValueReader {
        language,
        rest: &bytes,
        nesting: 0,
    };
    let value = reader.value();
    value.unwrap_or_else(|| reader.usual(Data::Absent(Absence::NotCaptured)))
}

struct ValueReader<'b> {
    language: ScriptLanguage,
    rest: &'b [u8],
    nesting: u32,
}

impl<'b> ValueReader<'b> {
    fn usual(&self, data: Data) -> Value {
        let ty = ValueSyntax::usual(self.language).type_id();
        Value { ty, data }
    }

    fn byte(&mut self) -> Option<u8> {
        self.rest.split_off_first().copied()
    }

    fn word(&mut self) -> Option<u64> {
        let (word, rest) = self.rest.split_first_chunk()?;
        self.rest = rest;
        Some(u64::from_le_bytes(*word))
    }

    fn string(&mut self) -> Option<&'b [u8]> {
        let length = u16::from_le_bytes([self.byte()?, self.byte()?]);
        self.rest.split_off(..usize::from(length))
    }

    fn name(&mut self) -> Option<String> {
        Some(String::from_utf8_lossy(self.string()?).into_owned())
    }

    fn value(&mut self) -> Option<Value> {
        if self.nesting == MAX_NESTING {
            return None;
        }
        let tag = self.byte()?;
        self.nesting += 1;
        let data = self.data(tag)?;
        self.nesting -= 1;
        let form = match tag {
            BYTES => WrittenForm::Bytes,
            TUPLE | PAIRS => WrittenForm::Parenthesised,
            SET => WrittenForm::Set,
            _ => WrittenForm::Usual,
        };
        let language = self.language;
        let ty = ValueSyntax { language, form }.type_id();
        Some(Value { ty, data })
    }

    fn data(&mut self, tag: u8) -> Option<Data> {
        Some(match tag {
            OMITTED => Data::Absent(Absence::CutShort),
            LITERAL => Data::Literal(self.name()?),
            BOOL => Data::Bool(self.byte()? != 0),
            SIGNED => Data::Signed((self.word()? as i64).into()),
            UNSIGNED => Data::Unsigned(self.word()?.into()),
            FLOAT => Data::Float(f64::from_bits(self.word()?)),
            TEXT | BYTES => self.text()?,
            LIST | TUPLE => self.list()?,
            SET | ORDERED_MAP | MAP | PAIRS => self.map(tag)?,
            OBJECT => self.object()?,
            _ => return None,
        })
    }

    fn text(&mut self) -> Option<Data> {
        let bytes = self.string()?.to_vec();
        let rest = match self.byte()? {
            WHOLE => None,
            REST_HASHED => Some(Rest::Digest {
                len: self.word()?,
                hash: self.word()?,
            }),
            _ => Some(Rest::Unknown),
        };
        let addr = None;
        Some(Data::Text { addr, bytes, rest })
    }

    /// Passes over the end of a container, if that comes next.
    fn is_at_end(&mut self) -> bool {
        let is_at_end = self.rest.first() == Some(&END);
        if is_at_end {
            self.byte();
        }
        is_at_end
    }

    fn list(&mut self) -> Option<Data> {
        let len = self.word()?;
        let mut items = Vec::new();
        while !self.is_at_end() {
            items.push(self.value()?);
        }
        Some(Data::List { items, len })
    }

    fn map(&mut self, tag: u8) -> Option<Data> {
        let len = self.word()?;
        let mut entries = Vec::new();
        while !self.is_at_end() {
            let key = self.value()?;
            let value = match tag {
                SET => self.usual(Data::Struct {
                    name: None,
                    is_union: false,
                    fields: Vec::new(),
                }),
                _ => self.value()?,
            };
            entries.push((key, value));
        }
        let ordered = tag == ORDERED_MAP;
        if !ordered {
            // The order of a hash table is new in each run, and means nothing.
            entries.sort_by_cached_key(|(key, _)| match &key.data {
                Data::Signed(number) => (false, *number, Vec::new()),
                Data::Text { bytes, .. } => (true, 0, bytes.clone()),
                other => (true, 0, format!("{other:?}").into_bytes()),
            });
        }
        Some(Data::Map {
            entries,
            len,
            ordered,
        })
    }

    fn object(&mut self) -> Option<Data> {
        let name = Some(self.name()?);
        let mut fields = Vec::new();
        while !self.is_at_end() {
            fields.push(match self.byte()? {
                LITERAL => (self.name()?.into(), self.value()?),
                OMITTED => ("".into(), self.usual(Data::Absent(Absence::CutShort))),
                _ => return None,
            });
        }
        let is_union = false;
        Some(Data::Struct {
            name,
            is_union,
            fields,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::vars::capture::{ChunkKind, Header, words_of};
    use proptest::prelude::*;

    fn shown(bytes: &[u8]) -> String {
        let header = Header::new(ChunkKind::Value, 1, bytes.len() as u16, true);
        let slot: Vec<u64> = [header.0].into_iter().chain(words_of(bytes)).collect();
        script_value(ScriptLanguage::Python, &slot).to_string()
    }

    #[test]
    fn a_value_that_is_cut_short_or_nests_without_end_is_not_captured() {
        assert_eq!(shown(&[TEXT, 2, 0, b'a', b'b', WHOLE]), "'ab'");
        assert_eq!(shown(&[TEXT, 9, 0, b'a']), "<not captured>");
        let opening = [LIST, 1, 0, 0, 0, 0, 0, 0, 0];
        assert_eq!(shown(&opening.repeat(900)), "<not captured>");
    }

    proptest! {
        #[test]
        fn no_bytes_bring_control_characters_to_a_terminal(
            bytes in prop::collection::vec(prop_oneof![0..=OBJECT, any::<u8>()], 0..64)
        ) {
            prop_assert!(!shown(&bytes).contains(char::is_control));
        }
    }
}
