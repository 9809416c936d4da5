//! Walks a type over a snapshot and gives the value. Whatever was not fetched is cut short.

use super::display::write_code_point;
use super::float::FloatFormat;
use super::snapshot::Snapshot;
use super::tree::{Absence, Data, Field, Rest, Value};
use super::types::{
    Collection, MAX_LISTED_BITS, MAX_LISTED_BYTES, Member, Type, TypeId, TypeKind, Types,
    UNKNOWN_LEN, Variant, size_mask,
};
use crate::dwarf::{ArrayExtent, BitField, Term};

/// The types in a damaged trace can loop or fan out. Real values stay well within both bounds, as their plans do.
const MAX_DEPTH: u32 = 64;
const MAX_VALUES: usize = 20_000;
/// Text counts towards `MAX_VALUES` at this rate.
const BYTES_PER_VALUE: usize = 64;
/// Items that take no memory are never cut short by the capture.
const MAX_EMPTY_ITEMS: u64 = 16;
/// No container is larger than the address space; one that claims so is garbage.
const MAX_CONTAINER_BYTES: u64 = 1 << 47;

type Decoded = Result<Data, Absence>;

/// One dimension of an array, as it was at a hit.
#[derive(Clone, Copy)]
struct RowSize {
    len: u64,
    stride: u64,
}

pub struct ValueDecoder<'a> {
    types: &'a Types,
    memory: &'a Snapshot<'a>,
    depth: u32,
    values: usize,
}

impl<'a> ValueDecoder<'a> {
    pub fn new(types: &'a Types, memory: &'a Snapshot<'a>) -> ValueDecoder<'a> {
        ValueDecoder {
            types,
            memory,
            depth: 0,
            values: 0,
        }
    }

    pub fn value(&mut self, id: TypeId, addr: u64) -> Value {
        self.nested(id, |decoder| decoder.data(id, addr))
    }

    /// Decodes a value that lies within another, unless a bound has been reached.
    fn nested(&mut self, ty: TypeId, decode: impl FnOnce(&mut Self) -> Decoded) -> Value {
        if self.depth == MAX_DEPTH || self.values >= MAX_VALUES {
            return Value {
                ty,
                data: Data::Absent(Absence::CutShort),
            };
        }
        self.values += 1;
        self.depth += 1;
        let data = decode(self).unwrap_or_else(Data::Absent);
        self.depth -= 1;
        self.values += own_bytes(&data) / BYTES_PER_VALUE;
        Value { ty, data }
    }

    fn data(&mut self, id: TypeId, addr: u64) -> Decoded {
        let ty = self.types.get(id);
        let word = |at: u64| {
            self.memory
                .number(addr.wrapping_add(at), 8)
                .map(|word| word as u64)
        };
        match &ty.kind {
            TypeKind::Signed
            | TypeKind::Unsigned
            | TypeKind::Bool
            | TypeKind::Char
            | TypeKind::Rune
            | TypeKind::Enum { .. } => self.integer(ty, addr, 0, ty.size.min(16) as u32 * 8),
            TypeKind::Float(format) => self.float(*format, addr),
            TypeKind::Complex(format) => self.complex(id, *format, addr),
            TypeKind::Address => Ok(Data::Pointer {
                addr: word(0)?,
                target: None,
            }),
            TypeKind::Function => Ok(self.function(word(0)?)),
            TypeKind::CString => Ok(self.c_string(id, word(0)?)),
            TypeKind::Pointer { to, at, skip } => Ok(self.pointer(*to, word(*at)?, *skip)),
            TypeKind::Chars { open: true, .. } => self.open_chars(addr, ty.size),
            TypeKind::Chars {
                open: false,
                binary,
            } => self.chars(addr, ty.size, *binary),
            TypeKind::Array { len: None, .. } => Ok(list(Vec::new(), UNKNOWN_LEN)),
            TypeKind::Array { of, len: Some(len) } => {
                self.list(*of, addr, *len, self.types.get(*of).size)
            }
            TypeKind::Run { of, terminated } => Ok(self.run(*of, addr, *terminated)),
            TypeKind::Sequence { of, extent } => self.sequence(id, *of, extent, addr),
            TypeKind::Bits { of, data, len } => self.bits(
                *of,
                self.memory.word(data, addr)?,
                self.memory.word(len, addr)?,
            ),
            TypeKind::Collection(collection) => self.collection(collection, addr),
            TypeKind::Struct {
                members,
                is_union,
                cut,
            } => {
                if let Err(absence @ Absence::Unreadable { .. }) = self.memory.check_readable(addr)
                    && !members.is_empty()
                {
                    return Err(absence);
                }
                let mut fields = self.fields(members, addr);
                if *cut {
                    fields.push(left_out(id));
                }
                Ok(Data::Struct {
                    name: None,
                    is_union: *is_union,
                    fields,
                })
            }
            TypeKind::Variants { tag, variants } => {
                self.variant(variants, self.memory.word(tag, addr)?, addr)
            }
            TypeKind::Wrapper { of, at } => Ok(self.value(*of, addr.wrapping_add(*at)).data),
            TypeKind::Opaque => Ok(Data::Struct {
                name: None,
                is_union: false,
                fields: vec![left_out(id)],
            }),
        }
    }

    fn integer(&self, ty: &Type, addr: u64, skip: u8, width: u32) -> Decoded {
        let bits = self.memory.bits(addr, skip, width)?;
        let spare = 128 - width.clamp(1, 128);
        let extended = (bits as i128) << spare >> spare;
        Ok(match &ty.kind {
            TypeKind::Signed => Data::Signed(extended),
            TypeKind::Bool if bits <= 1 => Data::Bool(bits == 1),
            TypeKind::Char if width == 8 => Data::Char(bits as u32),
            // These would be taken for bytes.
            TypeKind::Rune if (0x80..=0xff).contains(&bits) => {
                let mut text = String::from("'");
                write_code_point(&mut text, bits as u32).map_err(|_| Absence::CutShort)?;
                Data::Literal(text + "'")
            }
            TypeKind::Rune => Data::Char(bits as u32),
            TypeKind::Enum {
                signed,
                flags,
                names,
            } => {
                let number = if *signed { extended } else { bits as i128 };
                let stored = number as u64 & size_mask(ty.size);
                let name = match names.iter().find(|(_, known)| *known == stored) {
                    Some((name, _)) => Some(name.clone()),
                    None if *flags => flag_names(names, stored),
                    None => None,
                };
                Data::Enum { number, name }
            }
            _ => Data::Unsigned(bits),
        })
    }

    fn float(&self, format: FloatFormat, addr: u64) -> Decoded {
        let bits = self.memory.bits(addr, 0, format.bits())?;
        match format {
            FloatFormat::SINGLE => {
                // Through its text, so that 0.1f is shown as 0.1 and not as the double nearest to it.
                let text = format!("{:e}", f32::from_bits(bits as u32));
                text.parse()
                    .map(Data::Float)
                    .map_err(|_| Absence::NotCaptured)
            }
            FloatFormat::DOUBLE => Ok(Data::Float(f64::from_bits(bits as u64))),
            FloatFormat::HALF | FloatFormat::EXTENDED | FloatFormat::QUAD => {
                Ok(Data::Literal(format.text(bits)))
            }
            _ => Err(Absence::NotCaptured),
        }
    }

    fn complex(&self, ty: TypeId, format: FloatFormat, addr: u64) -> Decoded {
        let part = |addr| {
            Ok(Value {
                ty,
                data: self.float(format, addr)?,
            }
            .to_string())
        };
        let real = part(addr)?;
        let imaginary = part(addr.wrapping_add(self.types.size(ty) / 2))?;
        let sign = if imaginary.starts_with('-') { "" } else { "+" };
        Ok(Data::Literal(format!("{real}{sign}{imaginary}i")))
    }

    fn function(&self, addr: u64) -> Data {
        let symbol = self
            .memory
            .captured
            .symbol(addr)
            .filter(|&(_, offset)| offset == 0);
        Data::Function {
            addr,
            name: symbol.map(|(name, _)| name.to_owned()),
        }
    }

    fn c_string(&self, ty: TypeId, addr: u64) -> Data {
        match self.memory.c_string(addr) {
            Ok((bytes, rest)) => Data::Text {
                addr: Some(addr),
                bytes,
                rest,
            },
            Err(absence) => unfollowed(ty, addr, absence),
        }
    }

    fn pointer(&mut self, to: TypeId, addr: u64, skip: u64) -> Data {
        let target = addr.wrapping_add(skip);
        // Rust points at things of no size with small numbers.
        let is_empty = matches!(
            self.types.get(to),
            Type {
                size: 0,
                kind: TypeKind::Struct { .. },
                ..
            }
        );
        match self.memory.check_readable(target) {
            Err(absence) if addr == 0 || !is_empty => unfollowed(to, addr, absence),
            _ => Data::Pointer {
                addr,
                target: Some(Box::new(self.value(to, target))),
            },
        }
    }

    fn open_chars(&self, addr: u64, size: u64) -> Decoded {
        let (mut bytes, mut rest) = self.memory.c_string(addr)?;
        if size > 0 && bytes.len() as u64 >= size {
            bytes.truncate(size as usize);
            rest = None;
        } else if size > 0 && matches!(rest, Some(Rest::Digest { len, .. }) if len > size) {
            rest = Some(Rest::Unknown);
        }
        Ok(Data::Text {
            addr: None,
            bytes,
            rest,
        })
    }

    fn chars(&self, addr: u64, size: u64, binary: bool) -> Decoded {
        let mut bytes = self.memory.bytes(addr, size)?;
        let mut rest = if (bytes.len() as u64) < size {
            Some(Rest::Unknown)
        } else {
            None
        };
        match memchr::memchr(0, &bytes) {
            Some(end) if !binary || looks_like_text(&bytes[..end]) => {
                bytes.truncate(end);
                rest = None;
            }
            _ if rest.is_none() => {
                while bytes.last() == Some(&0) {
                    bytes.pop();
                }
            }
            _ => {}
        }
        Ok(Data::Text {
            addr: None,
            bytes,
            rest,
        })
    }

    fn list(&mut self, of: TypeId, addr: u64, len: u64, stride: u64) -> Decoded {
        self.row(addr, len, stride, |decoder, addr| decoder.value(of, addr))
    }

    fn row(
        &mut self,
        addr: u64,
        len: u64,
        stride: u64,
        item: impl Fn(&mut Self, u64) -> Value,
    ) -> Decoded {
        let shown = if stride == 0 {
            len.min(MAX_EMPTY_ITEMS)
        } else {
            len
        };
        let mut items = Vec::new();
        for index in 0..shown {
            let value = item(self, addr.wrapping_add(index.wrapping_mul(stride)));
            match value.data {
                Data::Absent(absence @ Absence::Unreadable { .. }) if index == 0 => {
                    return Err(absence);
                }
                _ if is_cut(&value) => break,
                _ => items.push(value),
            }
        }
        Ok(list(items, len))
    }

    fn run(&mut self, of: TypeId, addr: u64, terminated: bool) -> Data {
        if !terminated {
            return list(vec![self.value(of, addr)], UNKNOWN_LEN);
        }
        let mut items = Vec::new();
        loop {
            let at = addr.wrapping_add(items.len() as u64 * 8);
            match self.memory.number(at, 8) {
                Ok(0) => {
                    return Data::List {
                        len: items.len() as u64,
                        items,
                    };
                }
                Ok(_) if self.values < MAX_VALUES && self.depth < MAX_DEPTH => {
                    items.push(self.value(of, at))
                }
                _ => return list(items, UNKNOWN_LEN),
            }
        }
    }

    fn sequence(
        &mut self,
        id: TypeId,
        of: Option<TypeId>,
        extent: &ArrayExtent,
        object: u64,
    ) -> Decoded {
        if let Some(present) = &extent.present
            && self.memory.word(present, object)? == 0
        {
            return Ok(Data::Literal("<not allocated>".into()));
        }
        let data = self.memory.word(&extent.data, object)?;
        let mut sizes = Vec::new();
        for dimension in &extent.dimensions {
            let len = self.memory.word(&dimension.len, object)?;
            let stride = self.memory.word(&dimension.stride, object)?;
            if len.saturating_mul((stride as i64).unsigned_abs()) >= MAX_CONTAINER_BYTES {
                return Err(Absence::Unreadable { addr: data });
            }
            sizes.push(RowSize { len, stride });
        }
        match (of, &sizes[..]) {
            (None, &[RowSize { len, .. }]) => self.text(data, len),
            (Some(of), &[RowSize { len, stride: 1 }])
                if self.types.is_byte(of) && len > MAX_LISTED_BYTES =>
            {
                self.text(data, len)
            }
            (Some(of), _) => self.rows(id, of, data, &sizes),
            (None, _) => Err(Absence::CutShort),
        }
    }

    /// `id` is the type of the array, and `of` that of its items.
    fn rows(&mut self, id: TypeId, of: TypeId, addr: u64, sizes: &[RowSize]) -> Decoded {
        let (&RowSize { len, stride }, inner) = sizes.split_first().ok_or(Absence::CutShort)?;
        if inner.is_empty() {
            return self.list(of, addr, len, stride);
        }
        self.row(addr, len, stride, |decoder, addr| {
            decoder.nested(id, |row| row.rows(id, of, addr, inner))
        })
    }

    fn bits(&self, ty: TypeId, addr: u64, len: u64) -> Decoded {
        let bytes = self
            .memory
            .bytes(addr, len.min(MAX_LISTED_BITS).div_ceil(8))?;
        let bits = bytes
            .into_iter()
            .flat_map(|byte| (0..8).map(move |bit| byte >> bit & 1 == 1));
        Ok(list(
            bits.take(len as usize)
                .map(|bit| Value {
                    ty,
                    data: Data::Bool(bit),
                })
                .collect(),
            len,
        ))
    }

    fn text(&self, addr: u64, len: u64) -> Decoded {
        let bytes = self.memory.bytes(addr, len)?;
        let rest = if (bytes.len() as u64) < len {
            Some(self.memory.digest(addr, len))
        } else {
            None
        };
        Ok(Data::Text {
            addr: None,
            bytes,
            rest,
        })
    }

    fn collection(&mut self, collection: &Collection, owner: u64) -> Decoded {
        let &Collection {
            key,
            value,
            ordered,
            ..
        } = collection;
        let mut addresses: Vec<u64> = self.memory.items(owner).collect();
        // A container that was reached along two paths was walked twice.
        let per_item = if value.is_some() { 2 } else { 1 };
        let mut later_items = (per_item..addresses.len()).step_by(per_item);
        if let Some(second_walk) = later_items.find(|&index| addresses[index] == addresses[0]) {
            addresses.truncate(second_walk);
        }
        let len = self.collection_len(collection, owner, &addresses)?;
        let items = addresses.chunks_exact(per_item).take(len as usize);
        if value.is_none() && ordered {
            return Ok(list(
                items.map(|item| self.value(key, item[0])).collect(),
                len,
            ));
        }
        let mut entries = Vec::new();
        for item in items {
            let decoded_key = self.value(key, item[0]);
            let decoded_value = match value {
                Some(ty) => self.value(ty, item[1]),
                None => Value {
                    ty: key,
                    data: Data::Struct {
                        name: None,
                        is_union: false,
                        fields: Vec::new(),
                    },
                },
            };
            entries.push((decoded_key, decoded_value));
        }
        if !ordered {
            // The order in a hash table changes from run to run, and means nothing.
            entries.sort_by_cached_key(|(key, _)| (sort_number(key), key.to_string()));
        }
        Ok(Data::Map {
            entries,
            len,
            ordered,
        })
    }

    /// `addresses` are those of the items that the plan found.
    fn collection_len(
        &self,
        collection: &Collection,
        owner: u64,
        addresses: &[u64],
    ) -> Result<u64, Absence> {
        if collection.len == Term::Const(UNKNOWN_LEN) {
            self.memory.check_readable(owner)?;
            let end = addresses.iter().position(|&addr| addr == 0);
            return Ok(end.map_or(UNKNOWN_LEN, |count| count as u64));
        }
        match self.memory.word(&collection.len, owner)? {
            MAX_CONTAINER_BYTES.. => Err(Absence::Unreadable { addr: owner }),
            len => Ok(len),
        }
    }

    fn variant(&mut self, variants: &[Variant], tag: u64, addr: u64) -> Decoded {
        let with = |tag| variants.iter().find(|variant| variant.tag == tag);
        let Some(Variant { name, members, .. }) = with(Some(tag)).or_else(|| with(None)) else {
            return Ok(Data::Literal(format!("<invalid tag {tag}>")));
        };
        let mut fields = self.fields(members, addr);
        if name.is_none()
            && let Some((_, only)) = fields.pop_if(|(name, _)| name.is_empty())
        {
            return Ok(only.data);
        }
        Ok(Data::Struct {
            name: name.clone(),
            is_union: name.is_none(),
            fields,
        })
    }

    fn fields(&mut self, members: &[Member], addr: u64) -> Vec<Field> {
        let mut fields = Vec::with_capacity(members.len().min(MAX_VALUES));
        for Member { name, ty, at, bits } in members {
            if self.values >= MAX_VALUES {
                fields.push(left_out(*ty));
                break;
            }
            let addr = addr.wrapping_add(*at);
            let value = self.nested(*ty, |decoder| match *bits {
                Some(BitField { skip, width }) => {
                    decoder.integer(decoder.types.get(*ty), addr, skip, width.into())
                }
                None => decoder.data(*ty, addr),
            });
            fields.push((name.clone(), value));
        }
        fields
    }
}

fn list(items: Vec<Value>, len: u64) -> Data {
    Data::List { items, len }
}

/// The field that stands for all those that are not shown.
fn left_out(ty: TypeId) -> Field {
    (
        "".into(),
        Value {
            ty,
            data: Data::Absent(Absence::CutShort),
        },
    )
}

/// A pointer whose target was not fetched. If it is not null but could not be read, that is shown.
fn unfollowed(ty: TypeId, addr: u64, why: Absence) -> Data {
    if addr == 0 || !matches!(why, Absence::Unreadable { .. }) {
        return Data::Pointer { addr, target: None };
    }
    let target = Value {
        ty,
        data: Data::Absent(why),
    };
    Data::Pointer {
        addr,
        target: Some(Box::new(target)),
    }
}

/// The bytes of text that a value holds, apart from those of the values within it.
fn own_bytes(data: &Data) -> usize {
    match data {
        Data::Text { bytes, .. } => bytes.len(),
        Data::Enum {
            name: Some(name), ..
        }
        | Data::Function {
            name: Some(name), ..
        } => name.len(),
        Data::Struct { name, fields, .. } => {
            let in_fields: usize = fields.iter().map(|(name, _)| name.len()).sum();
            in_fields + name.as_ref().map_or(0, String::len)
        }
        _ => 0,
    }
}

/// Whether nothing at all of the value was fetched.
fn is_cut(value: &Value) -> bool {
    match &value.data {
        Data::Absent(absence) => *absence == Absence::CutShort,
        Data::Struct {
            name: None, fields, ..
        } => !fields.is_empty() && fields.iter().all(|(_, field)| is_cut(field)),
        Data::List { items, len } => items.is_empty() && *len > 0,
        _ => false,
    }
}

fn sort_number(key: &Value) -> i128 {
    match key.data {
        Data::Signed(number) | Data::Enum { number, .. } => number,
        Data::Unsigned(number) => number as i128,
        _ => 0,
    }
}

fn looks_like_text(bytes: &[u8]) -> bool {
    !bytes.is_empty()
        && str::from_utf8(bytes)
            .is_ok_and(|text| text.chars().all(|c| !c.is_control() || c.is_whitespace()))
}

/// `READ|WRITE|0x100`, or `None` if no flag is set.
fn flag_names(names: &[(String, u64)], mut bits: u64) -> Option<String> {
    let mut set = Vec::new();
    for (name, flag) in names {
        if flag.is_power_of_two() && bits & flag != 0 {
            set.push(name.as_str());
            bits &= !flag;
        }
    }
    if set.is_empty() {
        return None;
    }
    let named = set.join("|");
    Some(if bits == 0 {
        named
    } else {
        format!("{named}|{bits:#x}")
    })
}
