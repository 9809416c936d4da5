//! Conversions between types: those that happen by themselves, casts, and translators.

use super::checker::{DChecker, Translator};
use super::nodes::DValue;
use super::types::{CType, CTypeId, POINTER_BYTES};
use crate::script::builtins::d::support;
use crate::script::check::budget;
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::front::ast::Identifier;
use crate::script::front::d::ast::DExpr;
use crate::script::program::{Node, Operation};
use crate::script::value::ScriptValue;
use std::rc::Rc;

impl DChecker<'_> {
    /// Whether it is the constant 0, which is also a null pointer and a null string.
    pub fn is_null(&self, value: &DValue) -> bool {
        value.node.number() == Some(0) && self.types.integer(value.ty).is_some()
    }

    pub fn is_string_like(&self, value: &DValue) -> bool {
        self.types.is_string(value.ty) || self.types.holds_characters(value.ty)
    }

    /// Converts a value as an assignment or a call does.
    pub fn convert(&mut self, value: DValue, to: CTypeId) -> Result<Node> {
        let is_same = self.types.are_same(value.ty, to);
        if value.translator.is_some() && is_same && self.types.is_record(to) {
            return self.translate_whole(value);
        }
        match self.types.get(to).clone() {
            _ if value.translator.is_some() => {}
            CType::Integer { .. } | CType::Enum { .. } => {
                if let (Some((size, signed)), Some(_)) =
                    (self.types.integer(to), self.types.integer(value.ty))
                {
                    return Ok(value.node.narrowed(size, signed));
                }
            }
            CType::String | CType::Pointer(_) if self.is_null(&value) => return Ok(value.node),
            CType::String if self.is_string_like(&value) => return self.string_of(value),
            CType::Pointer(target) if self.can_point_to(&value, target) => {
                return Ok(self.address_of_string(value));
            }
            CType::Record(_) | CType::Float { .. } | CType::Stack | CType::Symbol if is_same => {
                return Ok(value.node);
            }
            _ => {}
        }
        let error = self.mismatch(&value, &format!("`{}`", self.types.spell(to)));
        Err(match self.types.get(to) {
            _ if value.translator.is_some() => error.help("take a member of what `xlate` gives"),
            CType::String => error.help("`copyinstr(address)` reads a string of the process, and `stringof(pointer)` one of the kernel"),
            _ if self.types.scalar(to).is_some() && self.types.scalar(value.ty).is_some() => error.help("add a cast"),
            _ => error,
        })
    }

    fn can_point_to(&self, value: &DValue, target: CTypeId) -> bool {
        let found = match self.types.pointee(value.ty) {
            Some(found) => found,
            None if self.types.is_string(value.ty) => CTypeId::CHAR,
            None => return false,
        };
        self.types.is_void(target)
            || self.types.is_void(found)
            || self.types.are_same(found, target)
    }

    /// For a string, the address of a copy. Any other value is left as it is.
    pub fn address_of_string(&mut self, value: DValue) -> Node {
        if !self.types.is_string(value.ty) {
            return value.node;
        }
        let span = value.span();
        let size = self.program.options.string_size + 1;
        // The address of a literal stays valid after the clause, as in C.
        if let Operation::Const(ScriptValue::Text(text)) = &value.node.op {
            let memory = &mut self.program.memory;
            let addr = memory.add_static(text.len() + 1);
            memory
                .bytes(addr, text.len())
                .expect("it was just added")
                .copy_from_slice(text);
            return Node::constant(addr, span);
        }
        Node::call(
            &support::ADDRESS_OF_COPY,
            vec![value.node, Node::constant(size, span)],
            span,
        )
    }

    /// `stringof`: the string at an address of the kernel or of the program's own.
    pub fn string_of(&mut self, value: DValue) -> Result<Node> {
        let span = value.span();
        let most = self.program.options.string_size as u64;
        let most = match *self.types.get(value.ty) {
            CType::String | CType::Symbol => return Ok(value.node),
            CType::Array { len: 0, .. } => most,
            CType::Array { .. } => most.min(self.size_of(value.ty, span)?),
            _ if self.types.scalar(value.ty).is_some() && value.translator.is_none() => most,
            _ => return Err(self.mismatch(&value, "a pointer or an address")),
        };
        Ok(Node::call(
            &support::LOAD_STRING,
            vec![value.node, Node::constant(most, span)],
            span,
        ))
    }

    pub fn cast(&mut self, value: DValue, to: CTypeId, span: Span) -> Result<DValue> {
        let is_address = self.types.is_array(value.ty) || self.types.is_string(value.ty);
        let node = match self.types.scalar(to) {
            _ if self.types.are_same(value.ty, to) && self.types.integer(to).is_none() => {
                return Ok(DValue { ty: to, ..value });
            }
            _ if self.types.is_string(to) && self.is_null(&value) => value.node,
            _ if self.types.is_string(to) => self.string_of(value)?,
            _ if self.types.is_void(to) => value.node,
            Some((size, signed))
                if value.translator.is_none()
                    && (is_address || self.types.scalar(value.ty).is_some()) =>
            {
                self.address_of_string(value).narrowed(size, signed)
            }
            _ => {
                let (from, to) = (self.types.spell(value.ty), self.types.spell(to));
                return Err(Diagnostic::semantic(
                    span,
                    format!("`{from}` cannot be cast to `{to}`"),
                ));
            }
        };
        Ok(DValue::new(node, to))
    }

    /// A value that is true unless it is 0.
    pub fn condition(&mut self, expr: &DExpr) -> Result<Node> {
        let value = self.value(expr)?;
        if self.types.scalar(value.ty).is_some() && value.translator.is_none() {
            return Ok(value.node);
        }
        let error = self.mismatch(&value, "an integer or a pointer");
        Err(if self.types.is_string(value.ty) {
            error.help("compare it with `NULL` or `\"\"`")
        } else {
            error
        })
    }

    pub fn integer(&mut self, expr: &DExpr) -> Result<DValue> {
        let value = self.value(expr)?;
        match self.types.integer(value.ty) {
            Some(_) => Ok(value),
            None => Err(self.mismatch(&value, "an integer")),
        }
    }

    /// `what` is how the error calls it.
    pub fn constant(&mut self, expr: &DExpr, what: &str) -> Result<i64> {
        let number = self.integer(expr)?.node.number();
        number.ok_or_else(|| Diagnostic::semantic(expr.span, format!("{what} must be a constant")))
    }

    /// An array as a value of its own, where it is a key or is printed: a string or its bytes.
    pub fn without_array(&mut self, value: DValue) -> Result<DValue> {
        let (ty, span) = (value.ty, value.span());
        if value.translator.is_some() {
            return Ok(DValue::new(self.convert(value, ty)?, ty));
        }
        if !self.types.is_array(ty) {
            return Ok(value);
        }
        if self.types.holds_characters(ty) {
            return Ok(DValue::new(self.string_of(value)?, CTypeId::STRING));
        }
        let size = Node::constant(self.size_of(ty, span)?, span);
        Ok(DValue::new(
            Node::call(&support::LOAD_BYTES, vec![value.node, size], span),
            ty,
        ))
    }

    /// The index of a translator to `output` that takes `input`. With `exactly`, its parameter must
    /// have that very type.
    pub fn find_translator(
        &mut self,
        output: CTypeId,
        input: CTypeId,
        exactly: bool,
        span: Span,
    ) -> Result<Option<usize>> {
        self.budget
            .spend(self.translators.len() / budget::SEARCHED_PER_NODE, span)?;
        for index in 0..self.translators.len() {
            let Translator {
                definition,
                output: gives,
            } = self.translators[index].clone();
            if !self.types.are_same(gives, output) {
                continue;
            }
            let takes = self.type_named(&definition.input)?;
            let are_integers =
                self.types.integer(takes).is_some() && self.types.integer(input).is_some();
            if self.types.are_same(takes, input) || are_integers && !exactly {
                return Ok(Some(index));
            }
        }
        Ok(None)
    }

    /// `xlate <to> (input)`, where `to` is a structure or a pointer to one.
    pub fn translate(&mut self, input: DValue, to: CTypeId, span: Span) -> Result<DValue> {
        let output = self.types.pointee(to).unwrap_or(to);
        let found = match self.find_translator(output, input.ty, true, span)? {
            Some(index) => Some(index),
            None => self.find_translator(output, input.ty, false, span)?,
        };
        if found.is_none() || input.translator.is_some() {
            let (from, to) = (self.types.spell(input.ty), self.types.spell(output));
            return Err(Diagnostic::semantic(
                span,
                format!("no translator turns `{from}` into `{to}`"),
            ));
        }
        Ok(DValue {
            node: input.node,
            ty: to,
            translator: found,
        })
    }

    /// Checks `body` with these names standing for these values, and no others in sight.
    pub fn with_bindings(
        &mut self,
        mut bindings: Vec<(Rc<str>, DValue)>,
        body: &DExpr,
    ) -> Result<DValue> {
        let mut setup = Vec::new();
        for (_, value) in &mut bindings {
            self.evaluate_once(&mut value.node, &mut setup);
        }
        let outer = std::mem::replace(&mut self.clause.bindings, bindings);
        let value = self.value(body);
        self.clause.bindings = outer;
        let value = value?;
        Ok(DValue {
            node: Node::sequence(setup, value.node),
            ..value
        })
    }

    /// One member of a translator's output. Only the node of `input` counts.
    pub fn translate_member(
        &mut self,
        translator: &Translator,
        input: DValue,
        name: &Identifier,
    ) -> Result<DValue> {
        let member = self.member_named(translator.output, name)?;
        let definition = &translator.definition;
        let Some((_, expr)) = definition
            .members
            .iter()
            .find(|(known, _)| known.text == name.text)
        else {
            return Err(Diagnostic::semantic(
                name.span,
                format!("this translator does not give `{}`", name.text),
            ));
        };
        let parameter = definition
            .input
            .declarator
            .name
            .as_ref()
            .map_or("".into(), |it| it.text.clone());
        let input = DValue::new(input.node, self.type_named(&definition.input)?);
        let value = self.with_bindings(vec![(parameter, input)], expr)?;
        let ty = if self.types.holds_characters(member.ty) && self.types.is_array(member.ty) {
            CTypeId::STRING
        } else {
            member.ty
        };
        Ok(DValue::new(self.convert(value, ty)?, ty))
    }

    /// The bytes of a translator's whole output. The members that it does not give are 0.
    fn translate_whole(&mut self, mut value: DValue) -> Result<Node> {
        let span = value.span();
        let translator =
            self.translators[value.translator.expect("the caller has seen to it")].clone();
        let whole_size = self.size_of(translator.output, span)?;
        let mut setup = Vec::new();
        self.evaluate_once(&mut value.node, &mut setup);
        let number = |number: u64| Node::constant(number, span);
        let mut whole = Node::call(
            &support::PART,
            vec![number(0), number(0), number(whole_size)],
            span,
        );
        for (name, _) in &translator.definition.members {
            let member = self.member_named(translator.output, name)?;
            if member.bits != 0 {
                return Err(Diagnostic::semantic(
                    span,
                    "a structure with bit-fields is translated only member by member",
                ));
            }
            let part = self
                .translate_member(&translator, value.clone(), name)?
                .node;
            let size = self.types.size(member.ty).unwrap_or(POINTER_BYTES.into());
            let operands = vec![
                whole,
                number(whole_size),
                number(member.bit_offset / 8),
                part,
                number(size),
            ];
            whole = Node::call(&support::WITH_PART, operands, span);
            self.evaluate_once(&mut whole, &mut setup);
        }
        Ok(Node::sequence(setup, whole))
    }
}
