//! Builds the expression that a read computes: for a chain such as `$p->items[i]`, and for a
//! built-in such as `user_string(p)`.

use super::abstract_value::{AbstractValue, Symbolic};
use crate::script::capture::BuiltinCapture;
use crate::script::program::{Access, AccessRoot, Node, Operation, ReadForm};
use crate::script::value::ScriptValue;
use crate::vars::Expr;
use std::rc::Rc;

/// Builds the expression of an access. An operand that is not known ahead becomes an input, which
/// the handler supplies when it runs.
pub struct AccessBuilder<'a> {
    operands: &'a [AbstractValue],
    next_operand: usize,
    /// Operands are taken as inputs even where they are known, unless they are constants.
    all_inputs: bool,
    pub has_inputs: bool,
    /// For `TargetRead::typed_like`.
    pub typed_like: Option<Expr>,
}

impl<'a> AccessBuilder<'a> {
    pub fn new(operands: &'a [AbstractValue], all_inputs: bool) -> AccessBuilder<'a> {
        AccessBuilder {
            operands,
            next_operand: 0,
            all_inputs,
            has_inputs: false,
            typed_like: None,
        }
    }

    /// The next operand, for use in an expression that names types in `module`.
    fn take_operand(&mut self, module: &Option<Rc<str>>) -> Symbolic {
        let index = self.next_operand;
        self.next_operand += 1;
        let operand = &self.operands[index];
        if let Some(value) = &operand.value
            && value.fits(module)
            && (!self.all_inputs || operand.number().is_some())
        {
            return value.clone();
        }
        self.has_inputs = true;
        Symbolic::leaf(Expr::Input(index as u8))
    }

    /// `None` if the root is a pointer of unknown type.
    pub fn build(&mut self, access: &Access) -> Option<Symbolic> {
        let mut chain = self.root(&access.root)?;
        for step in &access.steps {
            chain = match step {
                Some(member) => chain.wrap(|inner| Expr::Member(inner, member.clone())),
                None => {
                    let index = self.take_operand(&chain.module);
                    chain.join(&index, Expr::Index)?
                }
            };
        }
        // A cast alone is the pointer already, with or without its `&`.
        let is_bare_cast =
            access.steps.is_empty() && matches!(access.root, AccessRoot::Cast { .. });
        if access.address_of && !is_bare_cast {
            chain = chain.wrap(Expr::AddressOf);
        }
        Some(chain)
    }

    fn root(&mut self, root: &AccessRoot) -> Option<Symbolic> {
        match root {
            AccessRoot::Variable(name) => Some(Symbolic::leaf(Expr::Variable(name.clone()))),
            AccessRoot::Global { name, file, module } => {
                let global = Expr::Global {
                    name: name.clone(),
                    file: file.clone(),
                };
                Some(Symbolic::leaf(global).in_module(Some(module.clone())))
            }
            AccessRoot::Cast { ty, module } => {
                let module = Some(module.clone());
                let pointer = self.take_operand(&module);
                let cast = pointer.wrap(|value| Expr::Cast {
                    value,
                    ty: ty.clone(),
                });
                Some(cast.in_module(module))
            }
            AccessRoot::Pointer => {
                let typed_like = self.operands.first()?.typed_like.as_ref()?;
                let pointer = self.take_operand(&typed_like.module);
                if pointer.expr == typed_like.expr {
                    return Some(pointer);
                }
                // The name of the type differs from place to place, so binding fills it in.
                self.typed_like = Some(typed_like.expr.clone());
                let module = typed_like.module.clone().or(pointer.module.clone());
                let cast = pointer.wrap(|value| Expr::Cast {
                    value,
                    ty: String::new(),
                });
                Some(cast.in_module(module))
            }
        }
    }
}

/// An expression that has the same type as an access, and no inputs: every index is 0.
pub fn expression_of_same_type(access: &Access, operands: &[AbstractValue]) -> Option<Symbolic> {
    let mut stand_ins = vec![AbstractValue::constant(0); operands.len()];
    if matches!(access.root, AccessRoot::Pointer) {
        let pointer = operands.first()?;
        stand_ins[0] = AbstractValue {
            value: pointer.typed_like.clone(),
            ..pointer.clone()
        };
    }
    let expression = AccessBuilder::new(&stand_ins, false).build(access);
    expression.filter(Symbolic::is_small)
}

/// What a built-in captures, where its arguments are known ahead.
pub struct PlannedCapture {
    pub form: ReadForm,
    pub module: Option<Rc<str>>,
    /// What is known of the built-in's result.
    pub result: AbstractValue,
}

impl PlannedCapture {
    fn with_unknown_result(form: ReadForm, module: Option<Rc<str>>) -> PlannedCapture {
        PlannedCapture {
            form,
            module,
            result: AbstractValue::default(),
        }
    }

    fn number(read: Symbolic) -> PlannedCapture {
        PlannedCapture {
            form: ReadForm::Number(read.expr.clone()),
            module: read.module.clone(),
            result: AbstractValue::of(Some(read)),
        }
    }
}

/// `None` if the capture depends on something that is not known ahead. `nodes` are the arguments
/// of the call, and `arguments` is what is known of them.
pub fn plan_capture(
    capture: BuiltinCapture,
    nodes: &[Node],
    arguments: &[AbstractValue],
) -> Option<PlannedCapture> {
    let argument = |index: usize| arguments.get(index)?.value.clone();
    match capture {
        BuiltinCapture::Number { size, signed } => {
            let load = argument(0)?.wrap(|addr| Expr::Load { addr, size, signed });
            Some(PlannedCapture::number(load))
        }
        BuiltinCapture::Text { bounded } => {
            let address = argument(0)?;
            let mut module = address.module.clone();
            let mut limit = None;
            if bounded
                && let Some(known) = argument(1)
                && known.fits(&module)
            {
                module = module.or(known.module);
                limit = Some(known.expr);
            }
            let form = ReadForm::Text {
                address: address.expr,
                bounded,
                limit,
            };
            Some(PlannedCapture::with_unknown_result(form, module))
        }
        BuiltinCapture::Bytes => {
            let address = argument(0)?;
            let len = argument(1)?;
            if !address.fits(&len.module) {
                return None;
            }
            let form = ReadForm::Bytes {
                address: address.expr,
                len: len.expr,
            };
            Some(PlannedCapture::with_unknown_result(
                form,
                address.module.or(len.module),
            ))
        }
        BuiltinCapture::Register(choose) => {
            let mut constants = Vec::new();
            for (node, known) in nodes.iter().zip(arguments) {
                constants.push(match &node.op {
                    Operation::Const(value) => value.clone(),
                    _ => ScriptValue::Long(known.number()?),
                });
            }
            let part = choose(&constants).ok()?;
            let mut planned = PlannedCapture::number(Symbolic::leaf(Expr::Register(part.reg)));
            // The whole register is captured, and the built-in then narrows it.
            if !part.is_whole() {
                planned.result = AbstractValue::default();
            }
            Some(planned)
        }
    }
}
