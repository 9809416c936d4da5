//! The variables of system calls and of tracepoints, and casts to the kernel's types.
//!
//! The kernel's types are the same at every event. So a chain such as `$skb->dev->name` becomes plain
//! additions and loads here, and needs no binding later.

use super::abstract_value::AbstractValue;
use super::access::expression_of_same_type;
use super::{ProbeContext, Splitter};
use crate::kernel::syscalls::SyscallValue;
use crate::kernel::{Btf, BtfId, BtfTag, BtfType};
use crate::script::builtins::{self, KERNEL_LOADS};
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::event::SyscallField;
use crate::script::format::{self, FormatPiece};
use crate::script::operator::BinaryOperator;
use crate::script::program::{Access, AccessRoot, Node, Operation, ReadForm};
use crate::vars::{Expr, Group};

/// What `@cast` calls the kernel.
const KERNEL: &str = "kernel";

/// The members that `$x$` shows of a structure. Each is a read, of which a probe has few.
const MAX_SHOWN_MEMBERS: usize = 16;

/// A value of the kernel's, or the place where one lies.
#[derive(Clone)]
struct KernelObject {
    types: &'static Btf,
    ty: BtfId,
    /// The value, or with `is_in_memory` its address.
    node: Node,
    is_in_memory: bool,
    /// Of a bit-field: how far above the start of its first byte it lies, and its width.
    bits: Option<(u32, u32)>,
}

impl KernelObject {
    fn error(&self, problem: &str) -> Diagnostic {
        Diagnostic::semantic(
            self.node.span,
            format!("`{}` {problem}", self.types.spell(self.ty)),
        )
    }

    /// A number or a pointer. An array or a structure gives its address.
    fn number(self) -> Result<Node> {
        let (size, signed) = match self.types.resolve(self.ty) {
            BtfType::Integer { size, signed, .. } | BtfType::Enum { size, signed, .. } => {
                (size, signed)
            }
            BtfType::Pointer(_) => (size_of::<u64>() as u32, false),
            _ => return Ok(self.node),
        };
        let (shift, width) = self.bits.unwrap_or((0, 8 * size));
        let Some(load) = KERNEL_LOADS.get(((shift + width).div_ceil(8) as usize).wrapping_sub(1))
        else {
            return Err(self.error("lies in more than 8 bytes"));
        };
        let span = self.node.span;
        let raw = if self.is_in_memory {
            Node::call(load, vec![self.node], span)
        } else {
            self.node
        };
        Ok(if signed || self.bits.is_some() {
            raw.bit_field(shift, width, signed)
        } else {
            raw
        })
    }

    /// What it points to. Anything but a pointer is left as it is.
    fn followed(self) -> Result<KernelObject> {
        let BtfType::Pointer(ty) = self.types.resolve(self.ty) else {
            return Ok(self);
        };
        Ok(KernelObject {
            types: self.types,
            ty,
            node: self.number()?,
            is_in_memory: true,
            bits: None,
        })
    }

    fn member(self, name: &str) -> Result<KernelObject> {
        let record = self.followed()?;
        let members = record.types.visible_members(record.ty);
        let Some(member) = members.iter().find(|member| member.name == name) else {
            return Err(record
                .error(&format!("has no member `{name}`"))
                .suggest(name, members.iter().map(|it| it.name)));
        };
        if !record.is_in_memory {
            return Err(record.error("is passed by value; take it as a number"));
        }
        let offset = Node::constant(member.bit_offset / 8, record.node.span);
        let bits = (member.bits != 0).then_some((member.bit_offset % 8, member.bits));
        Ok(KernelObject {
            ty: member.ty,
            node: record.node.binary(BinaryOperator::Add, offset),
            bits,
            ..record
        })
    }

    fn element(self, index: Node) -> Result<KernelObject> {
        let first = match self.types.resolve(self.ty) {
            BtfType::Array { element, .. } => KernelObject {
                ty: element,
                ..self
            },
            _ => self.followed()?,
        };
        let Some(size) = first.types.size(first.ty).filter(|_| first.is_in_memory) else {
            return Err(first.error("cannot be indexed"));
        };
        let offset = index.binary(
            BinaryOperator::Multiply,
            Node::constant(size, first.node.span),
        );
        Ok(KernelObject {
            node: first.node.binary(BinaryOperator::Add, offset),
            ..first
        })
    }

    /// Adds what `$x$` prints to a format and its values. Only an `is_outermost` structure is opened.
    fn show(self, is_outermost: bool, text: &mut String, values: &mut Vec<Node>) -> Result<()> {
        let types = self.types;
        let span = self.node.span;
        let conversion = match types.resolve(self.ty) {
            BtfType::Pointer(inner) | BtfType::Array { element: inner, .. }
                if matches!(types.resolve(inner), BtfType::Integer { name: "char", .. }) =>
            {
                let quoted = builtins::named("kernel_string_quoted")
                    .next()
                    .expect("the tables have it");
                text.push_str("%s");
                values.push(Node::call(quoted, vec![self.number()?], span));
                return Ok(());
            }
            BtfType::Pointer(inner) if is_outermost && !types.members(inner).is_empty() => {
                return self.followed()?.show(true, text, values);
            }
            BtfType::Record { .. } if is_outermost && self.is_in_memory => {
                let members = types.visible_members(self.ty);
                text.push('{');
                for (index, member) in members.iter().take(MAX_SHOWN_MEMBERS).enumerate() {
                    *text += &format!("{}.{}=", if index == 0 { "" } else { ", " }, member.name);
                    self.clone()
                        .member(member.name)?
                        .show(false, text, values)?;
                }
                text.push_str(if members.len() > MAX_SHOWN_MEMBERS {
                    ", ...}"
                } else {
                    "}"
                });
                return Ok(());
            }
            BtfType::Integer { signed: true, .. } | BtfType::Enum { .. } => "%d",
            BtfType::Integer { size: ..=8, .. } => "%u",
            BtfType::Array { .. } => "[...]",
            BtfType::Pointer(_) => "%p",
            _ if self.is_in_memory => "{...}",
            _ => "%p",
        };
        text.push_str(conversion);
        if conversion.starts_with('%') {
            values.push(self.number()?);
        }
        Ok(())
    }
}

/// A call of `sprintf`. The format is one of ours.
fn formatted(text: &str, values: Vec<Node>, span: Span) -> Node {
    let pieces: Vec<FormatPiece> = format::parse(text.as_bytes()).unwrap_or_default();
    Node::new(
        Operation::Print {
            pieces: pieces.into(),
            to_string: true,
        },
        values,
        span,
    )
}

fn kernel_types(span: Span) -> Result<&'static Btf> {
    Btf::of_this_kernel().map_err(|why| Diagnostic::semantic(span, why))
}

/// `@cast(address, "name")`. The name may have its `struct` or not.
fn cast(address: Node, name: &str) -> Result<KernelObject> {
    let types = kernel_types(address.span)?;
    let (tags, bare): (&[BtfTag], _) = match name.split_once(' ') {
        Some(("struct", bare)) => (&[BtfTag::Struct], bare),
        Some(("union", bare)) => (&[BtfTag::Union], bare),
        Some(("enum", bare)) => (&[BtfTag::Enum], bare),
        _ => (&[BtfTag::Struct, BtfTag::Union, BtfTag::Plain], name),
    };
    let Some(ty) = tags.iter().find_map(|&tag| types.named(tag, bare)) else {
        let error = Diagnostic::semantic(address.span, format!("the kernel has no type `{name}`"));
        return Err(error.help("those of its modules are not known; for a type of a program, name that as the third argument"));
    };
    Ok(KernelObject {
        types,
        ty,
        node: address,
        is_in_memory: true,
        bits: None,
    })
}

impl Splitter<'_> {
    /// The names of the probe's variables, if it is a system call's or a tracepoint's.
    pub fn event_variables(&self) -> Vec<String> {
        match self.context {
            ProbeContext::Tracepoint(tracepoint) => tracepoint
                .arguments
                .iter()
                .map(|(name, _)| name.clone())
                .collect(),
            ProbeContext::Syscall {
                call: Some(call), ..
            } => call
                .parameters
                .iter()
                .map(|it| it.name.to_owned())
                .collect(),
            ProbeContext::Syscall { .. } if self.hides_arguments() => Vec::new(),
            ProbeContext::Syscall { .. } => (1..=6).map(|number| format!("arg{number}")).collect(),
            _ => Vec::new(),
        }
    }

    /// SystemTap's `process.syscall.return` has no `$arg1`.
    fn hides_arguments(&self) -> bool {
        self.dialect.is_stap
            && matches!(
                self.context,
                ProbeContext::Syscall {
                    returned: true,
                    is_named: false,
                    ..
                }
            )
    }

    /// A variable of a system call's probe.
    pub fn syscall_variable(&self, name: &str, span: Span) -> Option<Node> {
        let ProbeContext::Syscall { returned, call, .. } = self.context else {
            return None;
        };
        let field = |field| Node::new(Operation::Syscall(field), Vec::new(), span);
        let parameters = call.map_or(&[][..], |call| &call.parameters);
        if let Some(index) = parameters
            .iter()
            .position(|parameter| parameter.name == name)
        {
            let argument = field(SyscallField::Argument(index));
            return Some(match parameters[index].kind {
                SyscallValue::Int
                | SyscallValue::FolderDescriptor
                | SyscallValue::Signal
                | SyscallValue::OpenFlags => argument.narrowed(4, true),
                SyscallValue::UnsignedInt | SyscallValue::Mode => argument.narrowed(4, false),
                _ => argument,
            });
        }
        match name.as_bytes() {
            b"syscall" => Some(field(SyscallField::Number)),
            b"return" if returned => Some(field(SyscallField::Result)),
            [b'a', b'r', b'g', digit @ b'1'..=b'6'] if !self.hides_arguments() => {
                Some(field(SyscallField::Argument(usize::from(digit - b'1'))))
            }
            _ => None,
        }
    }

    fn tracepoint_variable(&self, name: &str, span: Span) -> Result<KernelObject> {
        let missing =
            || Diagnostic::semantic(span, format!("this probe has no variable `${name}`"));
        let ProbeContext::Tracepoint(tracepoint) = self.context else {
            return Err(missing());
        };
        let arguments = &tracepoint.arguments;
        let numbered = name
            .strip_prefix("arg")
            .and_then(|number| number.parse::<usize>().ok()?.checked_sub(1));
        let index = arguments
            .iter()
            .position(|(known, _)| known == name)
            .or(numbered);
        let Some(index) = index.filter(|&index| index < arguments.len()) else {
            return Err(missing().help(format!(
                "`{}` has ${}",
                tracepoint.name,
                self.event_variables().join(", $")
            )));
        };
        let node = Node::new(Operation::Argument(index), Vec::new(), span);
        Ok(KernelObject {
            types: kernel_types(span)?,
            ty: arguments[index].1,
            node,
            is_in_memory: false,
            bits: None,
        })
    }

    /// `$$parms` and its kin, and `$$name`, if the probe is a system call's or a tracepoint's.
    pub fn whole_of_event(&self, form: &ReadForm, span: Span) -> Result<Option<Node>> {
        let (group, is_pretty) = match (form, self.context) {
            (ReadForm::MarkName, ProbeContext::Tracepoint(tracepoint)) => {
                return Ok(Some(Node::constant(tracepoint.name, span)));
            }
            (
                ReadForm::Group(group, depth),
                ProbeContext::Tracepoint(_) | ProbeContext::Syscall { .. },
            ) => (*group, *depth != crate::vars::Depth::Raw),
            _ => return Ok(None),
        };
        let names = match group {
            Group::Locals => Vec::new(),
            Group::Return => vec!["return".to_owned()],
            _ => self.event_variables(),
        };
        let mut text = String::new();
        let mut values = Vec::new();
        for name in names {
            // SystemTap writes the `$` only for the numbered arguments of `process.syscall`.
            let is_numbered = matches!(self.context, ProbeContext::Syscall { call: None, .. })
                && name != "return";
            text += &format!(
                "{}{}{name}=",
                if text.is_empty() { "" } else { " " },
                if is_numbered { "$" } else { "" }
            );
            let value = match self.syscall_variable(&name, span) {
                Some(value) => value,
                None if is_pretty => {
                    self.tracepoint_variable(&name, span)?
                        .show(false, &mut text, &mut values)?;
                    continue;
                }
                None => self.tracepoint_variable(&name, span)?.number()?,
            };
            text += "%#x";
            values.push(value);
        }
        Ok(Some(formatted(&text, values, span)))
    }

    /// Whether an access is in terms of the kernel's types. `operands` is what is known of its own.
    pub fn is_of_kernel(&self, access: &Access, operands: &[AbstractValue]) -> bool {
        match &access.root {
            AccessRoot::Variable(_) => matches!(self.context, ProbeContext::Tracepoint(_)),
            AccessRoot::Cast { module, .. } if module.is_empty() => {
                matches!(
                    self.context,
                    ProbeContext::Tracepoint(_) | ProbeContext::Syscall { is_named: true, .. }
                )
            }
            AccessRoot::Cast { module, .. } => module.split([':', '<']).any(|name| name == KERNEL),
            AccessRoot::Pointer => operands[0]
                .typed_like
                .as_ref()
                .is_some_and(|it| it.module.as_deref() == Some(KERNEL)),
            AccessRoot::Global { .. } => false,
        }
    }

    /// An object of the type that `expr` has. Only that type is of any use.
    fn object_like(&self, expr: &Expr, span: Span) -> Result<KernelObject> {
        let zero = Node::constant(0, span);
        match expr {
            Expr::Variable(name) => self.tracepoint_variable(name, span),
            Expr::Cast { ty, .. } => cast(zero, ty),
            Expr::Member(inner, name) => self.object_like(inner, span)?.member(name),
            Expr::Index(inner, _) => self.object_like(inner, span)?.element(zero),
            Expr::AddressOf(inner) => self.object_like(inner, span),
            _ => Err(Diagnostic::semantic(
                span,
                "the type that this points to is not known",
            )),
        }
    }

    /// Replaces an access for which `is_of_kernel` holds, and whose operands have been walked.
    pub fn kernel_access(
        &mut self,
        access: &Access,
        node: &mut Node,
        known: &[AbstractValue],
    ) -> Result<AbstractValue> {
        match self.kernel_value(access, node, known) {
            Ok(value) => *node = value,
            Err(_) if self.is_unreachable() => *node = Node::nothing(node.span),
            Err(error) => self.skip_or_fail(node, error)?,
        }
        let typed_like = expression_of_same_type(access, known);
        Ok(AbstractValue::only_typed(
            typed_like.map(|it| it.in_module(Some(KERNEL.into()))),
        ))
    }

    fn kernel_value(
        &self,
        access: &Access,
        node: &mut Node,
        known: &[AbstractValue],
    ) -> Result<Node> {
        let span = node.span;
        let mut operands = std::mem::take(&mut node.operands).into_iter();
        let mut operand = || Node {
            span,
            ..operands
                .next()
                .expect("the checker gave each step its operand")
        };
        let mut object = match (
            &access.root,
            known.first().and_then(|it| it.typed_like.as_ref()),
        ) {
            (AccessRoot::Variable(name), _) => self.tracepoint_variable(name, span)?,
            (AccessRoot::Cast { ty, .. }, _) => cast(operand(), ty)?,
            (_, like) => {
                let like = self
                    .object_like(&like.expect("`is_of_kernel` has seen it").expr, span)?
                    .followed()?;
                KernelObject {
                    node: operand(),
                    is_in_memory: true,
                    bits: None,
                    ..like
                }
            }
        };
        for step in &access.steps {
            object = match step {
                Some(name) => object.member(name)?,
                None => object.element(operand())?,
            };
        }
        let is_bare_cast =
            access.steps.is_empty() && matches!(access.root, AccessRoot::Cast { .. });
        if access.pretty.is_some() {
            let (mut text, mut values) = (String::new(), Vec::new());
            object.show(true, &mut text, &mut values)?;
            return Ok(formatted(&text, values, span));
        }
        match (
            access.address_of || is_bare_cast,
            object.is_in_memory && object.bits.is_none(),
        ) {
            (true, true) => Ok(object.node),
            (true, false) => Err(object.error("has no address here")),
            (false, _) => object.number(),
        }
    }
}
