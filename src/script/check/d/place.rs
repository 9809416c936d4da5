//! Expressions that name a place which holds a value: reading them, and writing to them.

use super::checker::{DChecker, DVariable, VariableHome};
use super::nodes::{DValue, call_shared};
use super::types::{CMember, CType, CTypeId};
use crate::script::builtins::{KERNEL_LOADS, d::support};
use crate::script::check::budget;
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::front::ast::Identifier;
use crate::script::front::d::ast::{DExpr, DExprKind, VariableScope};
use crate::script::operator::BinaryOperator;
use crate::script::program::{Node, Operation, Storage};

#[derive(Clone)]
pub enum DPlace {
    /// One of the interpreter's variables. With `is_clause_local` it may have a copy in a local.
    Variable {
        global: usize,
        keys: Vec<Node>,
        is_clause_local: bool,
    },
    /// In the kernel's memory or the program's own, at this address.
    Memory(Node),
    /// Within a structure or an array that is not in memory, at this offset.
    Part { whole: Box<Located>, offset: Node },
    /// Nowhere: it is only a value.
    Value(DValue),
}

#[derive(Clone)]
pub struct Located {
    pub place: DPlace,
    pub ty: CTypeId,
    /// Of a bit-field: how far above the start of its first byte it lies, and its width.
    pub bits: Option<(u32, u32)>,
    pub span: Span,
}

impl Located {
    fn at(place: DPlace, ty: CTypeId, span: Span) -> Located {
        Located {
            place,
            ty,
            bits: None,
            span,
        }
    }

    /// What lies `offset` bytes into this.
    fn part(self, offset: Node, ty: CTypeId, span: Span) -> Located {
        let place = match self.place {
            DPlace::Memory(address) => DPlace::Memory(address.binary(BinaryOperator::Add, offset)),
            DPlace::Part {
                whole,
                offset: outer,
            } => DPlace::Part {
                whole,
                offset: outer.binary(BinaryOperator::Add, offset),
            },
            DPlace::Variable { .. } | DPlace::Value(_) => DPlace::Part {
                whole: Box::new(self),
                offset,
            },
        };
        Located::at(place, ty, span)
    }
}

impl DChecker<'_> {
    pub fn locate(&mut self, expr: &DExpr) -> Result<Located> {
        let span = expr.span;
        self.nested(span, |checker| {
            let value = match &expr.kind {
                DExprKind::Name(scope, name) => match checker.variable(*scope, name) {
                    Some(variable) => {
                        return checker.locate_variable(*scope, &variable, None, span);
                    }
                    None => checker.named_value(*scope, name, span)?,
                },
                DExprKind::Index(base, keys) => return checker.locate_element(base, keys, span),
                DExprKind::Member {
                    of,
                    name,
                    through_pointer,
                } => {
                    return checker.locate_member(of, name, *through_pointer, span);
                }
                DExprKind::Unary("*", pointer) => {
                    let pointer = checker.value(pointer)?;
                    return checker.dereference(pointer, span);
                }
                _ => checker.computed_value(expr)?,
            };
            Ok(checker.located_value(value, span))
        })
    }

    fn located_value(&self, value: DValue, span: Span) -> Located {
        let ty = value.ty;
        let place = if self.types.is_array(ty) {
            DPlace::Memory(value.node)
        } else {
            DPlace::Value(value)
        };
        Located::at(place, ty, span)
    }

    /// The variable that a name means, unless a parameter hides it.
    pub fn variable(&self, scope: VariableScope, name: &str) -> Option<DVariable> {
        if scope == VariableScope::Global
            && self
                .clause
                .bindings
                .iter()
                .any(|(bound, _)| **bound == *name)
        {
            return None;
        }
        self.variables.get(&(scope, name.into())).cloned()
    }

    /// `keys` are those of an associative array's element.
    pub fn locate_variable(
        &mut self,
        scope: VariableScope,
        variable: &DVariable,
        keys: Option<Vec<DValue>>,
        span: Span,
    ) -> Result<Located> {
        let mut nodes = Vec::new();
        if scope == VariableScope::Thread {
            nodes.push(call_shared("tid", Vec::new(), span));
        }
        match (&variable.keys, keys) {
            (Some(types), Some(keys)) => {
                nodes.extend(self.keys(keys, types, variable.declared_at, span)?)
            }
            (Some(_), None) => {
                return Err(Diagnostic::semantic(
                    span,
                    "this is an associative array; give its keys",
                ));
            }
            (None, _) => {}
        }
        let place = match variable.home {
            VariableHome::Static(addr) => DPlace::Memory(Node::constant(addr, span)),
            VariableHome::Global(global) => DPlace::Variable {
                global,
                keys: nodes,
                is_clause_local: scope == VariableScope::Clause,
            },
        };
        Ok(Located::at(place, variable.ty, span))
    }

    pub fn key_values(&mut self, keys: &[DExpr]) -> Result<Vec<DValue>> {
        let mut values = Vec::new();
        for key in keys {
            let value = self.value(key)?;
            let value = self.without_array(value)?;
            if self.types.datum_kind(value.ty).is_none() {
                return Err(self.mismatch(&value, "a value that can be a key"));
            }
            values.push(value);
        }
        Ok(values)
    }

    /// The keys of an array or an aggregation whose types were fixed at `first_use`.
    pub fn keys(
        &mut self,
        keys: Vec<DValue>,
        types: &[CTypeId],
        first_use: Span,
        span: Span,
    ) -> Result<Vec<Node>> {
        if keys.len() != types.len() {
            let error = Diagnostic::semantic(span, format!("this has {} key(s)", keys.len()));
            return Err(error.related(first_use, format!("but here it has {}", types.len())));
        }
        let mut nodes = Vec::new();
        for (key, &ty) in keys.into_iter().zip(types) {
            // A key keeps all its bits, so that a wide one is not taken for another.
            let own_width = self
                .types
                .integer(key.ty)
                .filter(|_| self.types.integer(ty).is_some());
            nodes.push(match own_width {
                Some((size, signed)) => key.node.narrowed(size, signed),
                None if self.types.is_array(ty) && self.types.are_same(key.ty, ty) => key.node,
                None => self.convert(key, ty).map_err(|error| {
                    error.related(first_use, "this has fixed the types of the keys")
                })?,
            });
        }
        Ok(nodes)
    }

    fn locate_element(&mut self, base: &DExpr, keys: &[DExpr], span: Span) -> Result<Located> {
        if let DExprKind::Name(scope, name) = &base.kind {
            match self.variable(*scope, name) {
                Some(variable) if variable.keys.is_some() => {
                    let keys = self.key_values(keys)?;
                    return self.locate_variable(*scope, &variable, Some(keys), span);
                }
                None if *scope == VariableScope::Global => {
                    if let Some(value) = self.indexed_name(name, keys, span)? {
                        return Ok(self.located_value(value, span));
                    }
                }
                _ => {}
            }
        }
        let array = self.locate(base)?;
        let [index] = keys else {
            return Err(Diagnostic::semantic(
                span,
                "this is no associative array, and takes one index",
            ));
        };
        let CType::Array { element, len } = *self.types.get(array.ty) else {
            let pointer = self.load(array)?;
            let pointer = self.as_pointer(pointer);
            let index = self.integer(index)?;
            let sum = self.arithmetic("+", pointer, index, span)?;
            return self.dereference(sum, span);
        };
        let mut index = self.integer(index)?.node;
        // The kernel's structures often end in an array that is longer than it says.
        let is_checked = len > 1 || !matches!(array.place, DPlace::Memory(_));
        match index.number() {
            _ if !is_checked => {}
            Some(number) if (0..len as i64).contains(&number) => {}
            Some(number) => {
                let message =
                    format!("the index {number} is outside the array, which has {len} elements");
                return Err(Diagnostic::semantic(span, message));
            }
            None => {
                index = Node::call(
                    &support::CHECK_INDEX,
                    vec![index, Node::constant(len, span)],
                    span,
                )
            }
        }
        let stride = Node::constant(self.size_of(element, span)?, span);
        Ok(array.part(
            index.binary(BinaryOperator::Multiply, stride),
            element,
            span,
        ))
    }

    /// A string as a pointer to its characters. Any other value is left as it is.
    pub fn as_pointer(&mut self, value: DValue) -> DValue {
        if !self.types.is_string(value.ty) {
            return value;
        }
        DValue::new(
            self.address_of_string(value),
            self.types.pointer_to(CTypeId::CHAR),
        )
    }

    fn dereference(&mut self, pointer: DValue, span: Span) -> Result<Located> {
        let mut pointer = self.as_pointer(pointer);
        let Some(ty) = self.types.pointee(pointer.ty) else {
            return Err(self
                .mismatch(&pointer, "a pointer")
                .help("cast it, as in `*(int *)copyin(arg0, 4)`"));
        };
        if self.types.is_void(ty) {
            return Err(self
                .mismatch(&pointer, "a pointer to a type that has a size")
                .help("add a cast"));
        }
        if pointer.translator.is_some() {
            pointer.ty = ty;
            return Ok(Located::at(DPlace::Value(pointer), ty, span));
        }
        Ok(Located::at(DPlace::Memory(pointer.node), ty, span))
    }

    pub fn member_named(&mut self, record: CTypeId, name: &Identifier) -> Result<CMember> {
        let type_name = self.types.spell(record);
        let Some(members) = self.types.members(record) else {
            if self.types.is_record(record) {
                self.size_of(record, name.span)?;
            }
            return Err(Diagnostic::semantic(
                name.span,
                format!("`{type_name}` is no structure or union"),
            ));
        };
        self.budget
            .spend(members.len() / budget::SEARCHED_PER_NODE, name.span)?;
        match members.iter().find(|member| member.name == name.text) {
            Some(member) => Ok(member.clone()),
            None => Err(Diagnostic::semantic(
                name.span,
                format!("`{type_name}` has no member `{}`", name.text),
            )
            .suggest(&name.text, members.iter().map(|member| &*member.name))),
        }
    }

    fn locate_member(
        &mut self,
        of: &DExpr,
        name: &Identifier,
        through_pointer: bool,
        span: Span,
    ) -> Result<Located> {
        let mut record = self.locate(of)?;
        if through_pointer != self.types.pointee(record.ty).is_some()
            && (self.types.is_record(record.ty) || !through_pointer)
        {
            let (found, right) = (
                self.types.spell(record.ty),
                if through_pointer { "." } else { "->" },
            );
            return Err(Diagnostic::semantic(
                span,
                format!("this is `{found}`; write `{right}` before its member"),
            ));
        }
        if through_pointer {
            let pointer = self.load(record)?;
            record = self.dereference(pointer, span)?;
        }
        if let DPlace::Value(
            value @ DValue {
                translator: Some(index),
                ..
            },
        ) = &record.place
        {
            let translator = self.translators[*index].clone();
            let member = self.translate_member(&translator, value.clone(), name)?;
            return Ok(self.located_value(member, span));
        }
        let member = self.member_named(record.ty, name)?;
        let mut located = record.part(Node::constant(member.bit_offset / 8, span), member.ty, span);
        if member.bits != 0 {
            located.bits = Some(((member.bit_offset % 8) as u32, member.bits));
        }
        Ok(located)
    }

    /// The number of bytes that hold it.
    fn size_in_place(&self, located: &Located) -> Result<u64> {
        match located.bits {
            Some((shift, width)) => Ok((shift + width).div_ceil(8).into()),
            None => self.size_of(located.ty, located.span),
        }
    }

    fn load_variable(&self, global: usize, keys: Vec<Node>, span: Span) -> Node {
        let storage = match self.clause.copies.get(&global) {
            Some(&local) => Storage::Local(local),
            None if keys.is_empty() => Storage::Global(global),
            None => Storage::Element(global),
        };
        Node::new(Operation::Load(storage), keys, span)
    }

    /// The bytes of something that is not in memory.
    fn load_bytes(&mut self, located: Located) -> Result<Node> {
        let span = located.span;
        let size = Node::constant(self.size_in_place(&located)?, span);
        let (whole, offset) = match located.place {
            DPlace::Part { whole, offset } => (whole.place, offset),
            whole => (whole, Node::constant(0, span)),
        };
        let whole = match whole {
            DPlace::Variable { global, keys, .. } => self.load_variable(global, keys, span),
            DPlace::Value(value) => value.node,
            _ => unreachable!("a part of a part, or of memory, is joined to it"),
        };
        Ok(Node::call(&support::PART, vec![whole, offset, size], span))
    }

    /// All the bytes that hold a number or a bit-field, with zeros above them.
    fn load_unsigned(&mut self, located: Located) -> Result<Node> {
        let span = located.span;
        let size = self.size_in_place(&located)? as usize;
        let Some(load) = KERNEL_LOADS.get(size.wrapping_sub(1)) else {
            return Err(Diagnostic::semantic(
                span,
                "this lies in more than 8 bytes; dump it with `tracemem`",
            ));
        };
        Ok(match located.place {
            DPlace::Memory(address) => Node::call(load, vec![address], span),
            _ => Node::call(
                &support::NUMBER_OF_BYTES,
                vec![self.load_bytes(located)?],
                span,
            ),
        })
    }

    pub fn load(&mut self, located: Located) -> Result<DValue> {
        let (ty, bits, span) = (located.ty, located.bits, located.span);
        if self.types.is_record(ty) {
            self.must_be_small(ty, span)?;
        }
        let size = Node::constant(self.types.size(ty).unwrap_or(0), span);
        let node = match (self.types.get(ty).clone(), located.place) {
            (_, DPlace::Value(value)) => return Ok(value),
            (CType::Array { .. }, DPlace::Memory(address)) => address,
            (CType::Record(Some(_)), DPlace::Memory(address)) => {
                Node::call(&support::LOAD_BYTES, vec![address, size], span)
            }
            (CType::String, DPlace::Memory(address)) => {
                Node::call(&support::LOAD_STRING, vec![address, size], span)
            }
            (CType::Array { .. }, place) => Node::call(
                &support::ADDRESS_OF_COPY,
                vec![self.load_bytes(Located::at(place, ty, span))?, size],
                span,
            ),
            (CType::Record(Some(_)), place) => self.load_bytes(Located::at(place, ty, span))?,
            (_, DPlace::Variable { global, keys, .. }) => self.load_variable(global, keys, span),
            (CType::String, place) => Node::call(
                &support::STRING_OF_BYTES,
                vec![self.load_bytes(Located::at(place, ty, span))?],
                span,
            ),
            (_, place) => {
                let raw = self.load_unsigned(Located {
                    place,
                    ty,
                    bits,
                    span,
                })?;
                match (self.types.integer(ty), bits) {
                    (Some((_, signed)), Some((shift, width))) => {
                        raw.bit_field(shift, width, signed)
                    }
                    (Some((size, true)), None) => raw.narrowed(size, true),
                    _ => raw,
                }
            }
        };
        Ok(DValue::new(node, ty))
    }

    /// Makes a place one that can be read and then written. What must run first is added to `setup`.
    pub fn locate_once(&mut self, located: &mut Located, setup: &mut Vec<Node>) {
        match &mut located.place {
            DPlace::Variable { keys, .. } => keys
                .iter_mut()
                .for_each(|key| self.evaluate_once(key, setup)),
            DPlace::Memory(address) => self.evaluate_once(address, setup),
            DPlace::Part { whole, offset } => {
                self.locate_once(whole, setup);
                self.evaluate_once(offset, setup);
            }
            DPlace::Value(_) => {}
        }
    }

    /// Stores a value that has the place's type, and gives what the place then holds.
    pub fn store(&mut self, mut located: Located, mut value: Node) -> Result<Node> {
        let span = located.span;
        if let DPlace::Variable {
            global,
            mut keys,
            is_clause_local,
        } = located.place
        {
            self.clause.copies.remove(&global);
            if is_clause_local && self.clause.open_conditions == 0 {
                let local = self.new_local();
                self.clause.copies.insert(global, local);
                value = Node::new(
                    Operation::Store(Storage::Local(local), None),
                    vec![value],
                    span,
                );
            }
            let storage = if keys.is_empty() {
                Storage::Global(global)
            } else {
                Storage::Element(global)
            };
            keys.insert(0, value);
            return Ok(Node::new(Operation::Store(storage, None), keys, span));
        }
        let mut setup = Vec::new();
        self.locate_once(&mut located, &mut setup);
        self.evaluate_once(&mut value, &mut setup);
        let number = |number: u64| Node::constant(number, span);
        let mut written = value.clone();
        if let Some((shift, width)) = located.bits {
            let mask = u64::MAX >> (64 - width) << shift;
            let others = self
                .load_unsigned(located.clone())?
                .binary(BinaryOperator::And, number(!mask));
            let shifted = written.binary(BinaryOperator::ShiftLeft, number(shift.into()));
            written = others.binary(
                BinaryOperator::Or,
                shifted.binary(BinaryOperator::And, number(mask)),
            );
            value = self.load(located.clone())?.node;
        }
        let size = number(self.size_in_place(&located)?);
        setup.push(match located.place {
            DPlace::Memory(address) => {
                Node::call(&support::STORE, vec![address, written, size], span)
            }
            DPlace::Part { whole, offset } => {
                let whole_size = number(self.size_in_place(&whole)?);
                let operands = vec![
                    self.load_bytes((*whole).clone())?,
                    whole_size,
                    offset,
                    written,
                    size,
                ];
                self.store(*whole, Node::call(&support::WITH_PART, operands, span))?
            }
            _ => {
                let error = Diagnostic::semantic(span, "this cannot be changed");
                return Err(error
                    .help("to compare, write `==`; to work on a copy, assign it to a variable"));
            }
        });
        Ok(Node::sequence(setup, value))
    }
}
