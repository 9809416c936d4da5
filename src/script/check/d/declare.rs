//! Declarations of types, variables, inlines and translators.

use super::checker::{ClauseScope, DChecker, DVariable, Translator, VariableHome};
use super::nodes::DValue;
use super::probe::ProbeArguments;
use super::types::{CMember, CType, CTypeId, MAX_TYPE_DEPTH, MemberList, RecordBody};
use crate::kernel::BtfTag;
use crate::script::builtins;
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::front::ast::Identifier;
use crate::script::front::d::ast::{
    BaseType, DDeclaration, DExpr, Declarator, Derivation, InlineDefinition, StorageClass,
    TranslatorDefinition, TypeName, VariableScope,
};
use crate::script::program::GlobalVariable;
use crate::script::value::ScriptValue;
use std::rc::Rc;

/// The size of one type, and of all of a program's structures and arrays together.
const MAX_OBJECT_BYTES: u64 = 256 << 20;

/// A value is copied whole each time that it is read, and an associative array holds many.
const MAX_VALUE_BYTES: u64 = 1 << 20;

/// The entries of one associative array or thread-local variable. They take a few GiB.
const MAX_ENTRIES: usize = 16 << 20;

/// The type that a declarator gives, and for an associative array the types of its keys.
type Declared = (CTypeId, Option<Rc<[CTypeId]>>);

fn refuse<T>(span: Span, message: impl Into<String>) -> Result<T> {
    Err(Diagnostic::semantic(span, message))
}

impl DChecker<'_> {
    pub fn declaration(&mut self, declaration: &DDeclaration) -> Result<()> {
        let DDeclaration {
            class,
            base,
            declarators,
            span,
        } = declaration;
        if declarators.is_empty() && matches!(base, BaseType::Named(_)) {
            return refuse(*span, "this declares nothing; give it a name");
        }
        let base = self.base_type(base)?;
        for declarator in declarators {
            let (ty, keys) = self.derive(base, declarator)?;
            let (Some(name), None) = (&declarator.name, &declarator.bits) else {
                return refuse(
                    declarator.span,
                    "only a member of a structure can be a bit-field",
                );
            };
            match *class {
                StorageClass::Typedef if keys.is_some() => {
                    return refuse(name.span, "an associative array cannot be a typedef");
                }
                StorageClass::Typedef => self.typedef(name, ty)?,
                // These name things of a program's, which D cannot reach by their names.
                StorageClass::Extern => {}
                StorageClass::Variable(_) if matches!(self.types.get(ty), CType::Function) => {}
                StorageClass::Variable(scope) => {
                    _ = self.declare_variable(scope, name, ty, keys)?
                }
            }
        }
        Ok(())
    }

    /// Notes a typedef, an enumerator or an inline. It may hide one of the prelude's.
    fn claim(&mut self, name: &Identifier) -> Result<()> {
        if !self.is_in_prelude && !self.own_names.insert(name.text.clone()) {
            let error =
                Diagnostic::semantic(name.span, format!("`{}` is declared twice", name.text));
            return Err(error.help("rename or remove one"));
        }
        self.enumerators.remove(&name.text);
        self.inlines.remove(&name.text);
        Ok(())
    }

    fn typedef(&mut self, name: &Identifier, ty: CTypeId) -> Result<()> {
        let known = self.types.declared(BtfTag::Plain, &name.text);
        if known.is_some_and(|known| self.types.are_same(known, ty)) {
            return Ok(());
        }
        self.claim(name)?;
        let typedef = self.types.add(&name.text, CType::Typedef(ty));
        self.types.set_name(BtfTag::Plain, &name.text, typedef);
        Ok(())
    }

    pub fn declare_variable(
        &mut self,
        scope: VariableScope,
        name: &Identifier,
        ty: CTypeId,
        keys: Option<Rc<[CTypeId]>>,
    ) -> Result<DVariable> {
        if let Some(known) = self.variables.get(&(scope, name.text.clone())) {
            if self.types.are_same(known.ty, ty) && known.keys == keys {
                return Ok(known.clone());
            }
            let error =
                Diagnostic::semantic(name.span, format!("`{}` is declared twice", name.text));
            return Err(error.related(
                known.declared_at,
                format!("here it is `{}`", self.types.spell(known.ty)),
            ));
        }
        if scope == VariableScope::Global && self.is_read_only_name(&name.text) {
            let error =
                Diagnostic::semantic(name.span, format!("`{}` cannot be changed", name.text));
            return Err(
                error.help("it is built in, an inline or an enumerator; choose another name")
            );
        }
        if scope == VariableScope::Clause && keys.is_some() {
            return refuse(
                name.span,
                "a `this->` variable cannot be an associative array; use `self->`",
            );
        }
        let size = match self.types.get(ty) {
            CType::Stack | CType::Symbol => 0,
            CType::Array { len: 0, .. } => {
                return refuse(name.span, "an array needs a length above 0");
            }
            _ => self.size_of(ty, name.span)?,
        };
        let is_dynamic = scope == VariableScope::Thread || keys.is_some();
        if is_dynamic {
            self.must_be_small(ty, name.span)?;
        }
        let home = if !is_dynamic && (self.types.is_record(ty) || self.types.is_array(ty)) {
            if self.program.memory.static_bytes() as u64 + size > MAX_OBJECT_BYTES {
                return refuse(
                    name.span,
                    format!(
                        "the variables take more than {} MiB",
                        MAX_OBJECT_BYTES >> 20
                    ),
                );
            }
            VariableHome::Static(self.program.memory.add_static(size as usize))
        } else {
            let starts_empty = self.types.is_string(ty) && !is_dynamic;
            self.globals.push(GlobalVariable {
                name: name.text.clone(),
                initial: if starts_empty {
                    "".into()
                } else {
                    ScriptValue::Long(0)
                },
                arity: keys.as_ref().map_or(0, |keys| keys.len())
                    + usize::from(scope == VariableScope::Thread),
                capacity: MAX_ENTRIES,
                wraps: false,
                drops_zeros: true,
                is_aggregate: false,
                histogram: None,
                is_written: true,
                is_reported: false,
            });
            VariableHome::Global(self.globals.len() - 1)
        };
        let variable = DVariable {
            ty,
            keys,
            home,
            declared_at: name.span,
        };
        self.variables
            .insert((scope, name.text.clone()), variable.clone());
        Ok(variable)
    }

    pub fn must_be_small(&self, ty: CTypeId, span: Span) -> Result<()> {
        if self
            .types
            .size(ty)
            .is_some_and(|size| size > MAX_VALUE_BYTES)
        {
            let message = format!(
                "`{}` has more than {} MiB, which is too much to copy",
                self.types.spell(ty),
                MAX_VALUE_BYTES >> 20
            );
            return Err(Diagnostic::semantic(span, message)
                .help("keep it in a global variable, and use its members or its address"));
        }
        Ok(())
    }

    pub fn size_of(&self, ty: CTypeId, span: Span) -> Result<u64> {
        let name = || self.types.spell(ty);
        match self.types.size(ty) {
            Some(size) => Ok(size),
            None if self.types.is_record(ty) => {
                let error = Diagnostic::semantic(span, format!("`{}` is not defined", name()));
                Err(error.help("define it above its first use, or include its header with -C"))
            }
            None => refuse(span, format!("`{}` has no size", name())),
        }
    }

    pub fn type_named(&mut self, name: &TypeName) -> Result<CTypeId> {
        let base = self.base_type(&name.base)?;
        match self.derive(base, &name.declarator)? {
            (ty, None) => Ok(ty),
            _ => refuse(
                name.declarator.span,
                "only a variable can be an associative array",
            ),
        }
    }

    fn base_type(&mut self, base: &BaseType) -> Result<CTypeId> {
        match base {
            BaseType::Named(name) => self.types.named(BtfTag::Plain, &name.text).ok_or_else(|| {
                let error =
                    Diagnostic::semantic(name.span, format!("unknown type `{}`", name.text));
                error.help("declare it with `typedef`, or include its header with -C")
            }),
            BaseType::Record {
                is_union,
                tag,
                members,
            } => {
                let (kind, keyword) = if *is_union {
                    (BtfTag::Union, "union")
                } else {
                    (BtfTag::Struct, "struct")
                };
                let id = self.tagged(kind, keyword, tag.as_ref(), members.is_some())?;
                if let Some(members) = members {
                    let body = self.record_body(*is_union, members)?;
                    self.types.define(id, CType::Record(Some(body)));
                }
                Ok(id)
            }
            BaseType::Enum { tag, values } => {
                let id = self.tagged(BtfTag::Enum, "enum", tag.as_ref(), values.is_some())?;
                if let Some(values) = values {
                    let values = self.enumerators(values)?.into();
                    self.types.define(
                        id,
                        CType::Enum {
                            size: 4,
                            signed: true,
                            values,
                        },
                    );
                }
                Ok(id)
            }
        }
    }

    /// The type that a tag names, or a new one that is only declared. A program's own definition
    /// hides the kernel's.
    fn tagged(
        &mut self,
        kind: BtfTag,
        keyword: &str,
        tag: Option<&Identifier>,
        defines: bool,
    ) -> Result<CTypeId> {
        let Some(tag) = tag else {
            return Ok(self.types.add(keyword, CType::Record(None)));
        };
        let known = match defines {
            true => self.types.declared(kind, &tag.text),
            false => self.types.named(kind, &tag.text),
        };
        match known {
            Some(id) if defines && self.types.size(id).is_some() => refuse(
                tag.span,
                format!("`{keyword} {}` is defined twice", tag.text),
            ),
            Some(id) => Ok(id),
            None => {
                let id = self
                    .types
                    .add(&format!("{keyword} {}", tag.text), CType::Record(None));
                self.types.set_name(kind, &tag.text, id);
                Ok(id)
            }
        }
    }

    fn enumerators(
        &mut self,
        written: &[(Identifier, Option<DExpr>)],
    ) -> Result<Vec<(Rc<str>, i64)>> {
        let mut values: Vec<(Rc<str>, i64)> = Vec::new();
        for (name, value) in written {
            let value = match value {
                Some(value) => self.constant(value, "the value of an enumerator")?,
                None => values.last().map_or(0, |(_, last)| last + 1),
            };
            if i32::try_from(value).is_err() {
                return refuse(
                    name.span,
                    format!("the value of `{}` does not fit in an `int`", name.text),
                );
            }
            self.claim(name)?;
            self.enumerators.insert(name.text.clone(), value);
            values.push((name.text.clone(), value));
        }
        Ok(values)
    }

    /// Lays the members out as the C compiler does.
    fn record_body(&mut self, is_union: bool, declarations: &[DDeclaration]) -> Result<RecordBody> {
        let mut members: Vec<CMember> = Vec::new();
        let mut names = rustc_hash::FxHashSet::default();
        let (mut end, mut alignment) = (0u64, 1);
        for declaration in declarations {
            let base = self.base_type(&declaration.base)?;
            // With no declarator it is a structure or a union whose members count as ours.
            let unnamed = [Declarator {
                name: None,
                derivations: Vec::new(),
                bits: None,
                span: declaration.span,
            }];
            let declarators = if declaration.declarators.is_empty() {
                &unnamed
            } else {
                &declaration.declarators[..]
            };
            for declarator in declarators {
                let span = declarator.span;
                let (ty, None) = self.derive(base, declarator)? else {
                    return refuse(span, "a member cannot be an associative array");
                };
                let type_bits = 8 * self.size_of(ty, span)?;
                let bits = self.bit_field_width(declarator, ty)?;
                let mut bit_offset = if is_union { 0 } else { end };
                // A bit-field follows the last, unless it would then lie in two units of its type.
                if bits == 0 || bit_offset % type_bits + u64::from(bits) > type_bits {
                    bit_offset = bit_offset.next_multiple_of(8 * self.types.alignment(ty));
                }
                end = end.max(
                    bit_offset
                        + if declarator.bits.is_some() {
                            bits.into()
                        } else {
                            type_bits
                        },
                );
                alignment = alignment.max(self.types.alignment(ty));
                if end / 8 > MAX_OBJECT_BYTES || self.types.depth(ty) >= MAX_TYPE_DEPTH {
                    return Err(too_large(span));
                }
                let added = match &declarator.name {
                    Some(name) => vec![CMember {
                        name: name.text.clone(),
                        ty,
                        bit_offset: 0,
                        bits,
                    }],
                    None => self.types.members(ty).unwrap_or_default().to_vec(),
                };
                self.budget.spend(added.len(), span)?;
                for member in added {
                    if !names.insert(member.name.clone()) {
                        return refuse(
                            span,
                            format!("there are two members named `{}`", member.name),
                        );
                    }
                    members.push(CMember {
                        bit_offset: bit_offset + member.bit_offset,
                        ..member
                    });
                }
            }
        }
        let size = end.div_ceil(8).next_multiple_of(alignment);
        Ok(RecordBody {
            size,
            alignment,
            members: MemberList::Known(members.into()),
        })
    }

    /// 0 for what is no bit-field, and for one with no name that only ends a unit.
    fn bit_field_width(&mut self, declarator: &Declarator, ty: CTypeId) -> Result<u32> {
        let Some(width) = &declarator.bits else {
            return Ok(0);
        };
        let Some((size, _)) = self.types.integer(ty) else {
            return refuse(width.span, "only an integer can be a bit-field");
        };
        let most = 8 * i64::from(size);
        match self.constant(width, "the width of a bit-field")? {
            0 if declarator.name.is_none() => Ok(0),
            bits if (1..=most).contains(&bits) => Ok(bits as u32),
            _ => refuse(
                width.span,
                format!("a bit-field of this type has from 1 to {most} bits"),
            ),
        }
    }

    fn derive(&mut self, mut ty: CTypeId, declarator: &Declarator) -> Result<Declared> {
        let span = declarator.span;
        let mut keys = None;
        for derivation in &declarator.derivations {
            if keys.is_some() {
                return refuse(span, "an associative array cannot be part of another type");
            }
            match derivation {
                Derivation::Pointer => ty = self.types.pointer_to(ty),
                Derivation::Array(len) => {
                    let len = match len {
                        Some(len) => self.constant(len, "the length of an array")?,
                        None => 0,
                    };
                    let len = u64::try_from(len)
                        .or_else(|_| refuse(span, "the length of an array cannot be negative"))?;
                    self.size_of(ty, span)?;
                    ty = self.types.add("", CType::Array { element: ty, len });
                }
                Derivation::Associative(types) => {
                    keys = Some(self.parameter_types(types, false)?.into())
                }
                Derivation::Function(parameters) => {
                    self.parameter_types(parameters, true)?;
                    ty = self.types.add("function", CType::Function);
                }
            }
        }
        // Only a type that is declared `extern` could be this large and of any use.
        let is_huge = self.types.is_array(ty)
            && self
                .types
                .size(ty)
                .is_none_or(|size| size > u32::MAX.into());
        if is_huge || self.types.depth(ty) >= MAX_TYPE_DEPTH {
            return Err(too_large(span));
        }
        Ok((ty, keys))
    }

    fn parameter_types(
        &mut self,
        parameters: &[TypeName],
        allows_lone_void: bool,
    ) -> Result<Vec<CTypeId>> {
        let mut types = Vec::new();
        for parameter in parameters {
            let ty = self.type_named(parameter)?;
            let is_lone =
                allows_lone_void && parameters.len() == 1 && parameter.declarator.name.is_none();
            if self.types.is_void(ty) && !is_lone {
                return refuse(
                    parameter.declarator.span,
                    "a parameter or a key cannot be `void`",
                );
            }
            types.push(ty);
        }
        Ok(types)
    }

    /// Checks code that belongs to no clause, and throws the result away. The prelude's is not
    /// checked before it is used, since much of it needs the kernel's types.
    fn try_out(&mut self, check: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        if self.is_in_prelude {
            return Ok(());
        }
        self.clause = ClauseScope {
            arguments: ProbeArguments::FunctionEntry,
            ..ClauseScope::default()
        };
        check(self)
    }

    pub fn declare_inline(&mut self, inline: &Rc<InlineDefinition>) -> Result<()> {
        let name = &inline.name;
        let is_built_in = builtins::d::TABLES
            .iter()
            .flat_map(|(_, table)| *table)
            .any(|it| it.name() == &*name.text);
        if is_built_in
            || self
                .variables
                .contains_key(&(VariableScope::Global, name.text.clone()))
        {
            return refuse(
                name.span,
                format!(
                    "`{}` is the name of a variable or a built-in already",
                    name.text
                ),
            );
        }
        self.claim(name)?;
        self.try_out(|checker| {
            let mut arguments = Vec::new();
            for parameter in &inline.parameters {
                arguments.push(checker.some_value(parameter)?);
            }
            checker
                .expand_inline(inline, arguments, name.span)
                .map(drop)
        })?;
        self.inlines.insert(name.text.clone(), inline.clone());
        Ok(())
    }

    /// A value of a parameter's type that is not a constant.
    fn some_value(&mut self, parameter: &TypeName) -> Result<DValue> {
        use crate::script::program::{Node, Operation, Storage};
        let load = Operation::Load(Storage::Local(self.new_local()));
        Ok(DValue::new(
            Node::new(load, Vec::new(), parameter.declarator.span),
            self.type_named(parameter)?,
        ))
    }

    pub fn declare_translator(&mut self, definition: &Rc<TranslatorDefinition>) -> Result<()> {
        let span = definition.input.declarator.span;
        let output = self.type_named(&definition.output)?;
        if self.types.members(output).is_none() {
            return refuse(
                span,
                "a translator's output must be a structure or a union that is defined",
            );
        }
        let translator = Translator {
            definition: definition.clone(),
            output,
        };
        self.try_out(|checker| {
            let input = checker.some_value(&definition.input)?;
            if checker
                .find_translator(output, input.ty, true, span)?
                .is_some()
            {
                return refuse(
                    span,
                    "there is a translator between these two types already",
                );
            }
            for (name, _) in &definition.members {
                checker.translate_member(&translator, input.clone(), name)?;
            }
            Ok(())
        })?;
        self.translators.push(translator);
        Ok(())
    }
}

fn too_large(span: Span) -> Diagnostic {
    let message = format!(
        "a type may have {} MiB, and nest {MAX_TYPE_DEPTH} deep",
        MAX_OBJECT_BYTES >> 20
    );
    Diagnostic::semantic(span, message)
}
