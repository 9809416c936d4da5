//! Values that are known ahead of the event, as expressions over the target's registers and memory.

use crate::script::builtins::Capture;
use crate::script::operator::{Binary, Unary};
use crate::script::program::{Access, Condition, Form, Node, Op, Root};
use crate::script::value::Value;
use crate::vars::{Expr, plan::Arithmetic};
use std::rc::Rc;

/// Past this many operations a value counts as unknown. `x = x + x`, repeated, would double it every time.
const MAX_SIZE: usize = 96;

#[derive(Clone)]
pub struct Symbolic {
    pub expr: Expr,
    /// Where the types and globals that it names are found, if it names any. Empty for the probe's own module.
    pub module: Option<Rc<str>>,
    size: usize,
}

/// What is known of a number before the script runs.
#[derive(Clone, Default)]
pub struct Known {
    pub value: Option<Symbolic>,
    /// An expression of the same type in the target, which lets `->` follow a pointer that was kept in a local.
    pub like: Option<Symbolic>,
    pub truth: Condition,
}

impl Known {
    pub fn constant(number: i64) -> Known {
        Known {
            value: Some(Symbolic::leaf(Expr::Const(number))),
            like: None,
            truth: Condition::Fixed(number != 0),
        }
    }

    pub fn of(value: Option<Symbolic>) -> Known {
        Known {
            value: value.filter(|value| value.size <= MAX_SIZE),
            ..Known::default()
        }
    }

    pub fn truth(truth: Condition) -> Known {
        Known {
            truth,
            ..Known::default()
        }
    }

    fn number(&self) -> Option<i64> {
        if let Expr::Const(number) = self.value.as_ref()?.expr {
            Some(number)
        } else {
            None
        }
    }

    pub fn unary(self, op: Unary) -> Known {
        match (self.number(), op) {
            (Some(number), _) => Known::constant(op.apply(number)),
            (None, Unary::Plus) => self,
            (None, Unary::Not) => Known::truth(not(self.truth)),
            (None, Unary::Negate) => Known::constant(0).binary(Binary::Subtract, self),
            (None, Unary::Complement) => self.binary(Binary::Xor, Known::constant(-1)),
        }
    }

    pub fn binary(self, op: Binary, right: Known) -> Known {
        if let (Some(left), Some(right)) = (self.number(), right.number()) {
            return op
                .apply(left, right)
                .map(Known::constant)
                .unwrap_or_default();
        }
        let op = match op {
            Binary::Add => Arithmetic::Add,
            Binary::Subtract => Arithmetic::Sub,
            Binary::Multiply => Arithmetic::Mul,
            Binary::And => Arithmetic::And,
            Binary::Or => Arithmetic::Or,
            Binary::Xor => Arithmetic::Xor,
            Binary::ShiftLeft => Arithmetic::ShiftLeft,
            Binary::ShiftRight => Arithmetic::ShiftRightSigned,
            Binary::ShiftRightUnsigned => Arithmetic::ShiftRight,
            _ => return Known::default(),
        };
        let both = self.value.zip(right.value);
        Known::of(both.and_then(|(left, right)| {
            left.join(&right, |left, right| Expr::Compute(op, left, right))
        }))
    }
}

pub fn not(condition: Condition) -> Condition {
    match condition {
        Condition::Unknown => Condition::Unknown,
        Condition::Fixed(truth) => Condition::Fixed(!truth),
        _ => Condition::Not(Rc::new(condition)),
    }
}

pub fn and(left: Condition, right: Condition) -> Condition {
    match (left, right) {
        (Condition::Unknown, Condition::Unknown) => Condition::Unknown,
        both => Condition::And(Rc::new(both)),
    }
}

impl Symbolic {
    fn leaf(expr: Expr) -> Symbolic {
        Symbolic {
            expr,
            module: None,
            size: 1,
        }
    }

    fn wrap(self, wrap: impl FnOnce(Box<Expr>) -> Expr) -> Symbolic {
        Symbolic {
            expr: wrap(Box::new(self.expr)),
            module: self.module,
            size: self.size + 1,
        }
    }

    /// One expression can name the types of only one module.
    fn fits(&self, module: &Option<Rc<str>>) -> bool {
        self.module.is_none() || module.is_none() || self.module == *module
    }

    fn join(
        self,
        other: &Symbolic,
        join: impl FnOnce(Box<Expr>, Box<Expr>) -> Expr,
    ) -> Option<Symbolic> {
        self.fits(&other.module).then(|| Symbolic {
            expr: join(Box::new(self.expr), Box::new(other.expr.clone())),
            module: self.module.or_else(|| other.module.clone()),
            size: self.size + other.size + 1,
        })
    }
}

/// Builds the expression of an access. An operand that is not known ahead becomes an input.
pub struct Path<'a> {
    operands: std::iter::Enumerate<std::slice::Iter<'a, Known>>,
    /// Operands are taken as inputs even where they are known, constants aside.
    all_inputs: bool,
    pub has_inputs: bool,
    /// For `Read::like`.
    pub like: Option<Expr>,
}

impl<'a> Path<'a> {
    pub fn new(operands: &'a [Known], all_inputs: bool) -> Path<'a> {
        Path {
            operands: operands.iter().enumerate(),
            all_inputs,
            has_inputs: false,
            like: None,
        }
    }

    /// The next operand, for use in an expression that names types in `module`.
    fn operand(&mut self, module: &Option<Rc<str>>) -> Symbolic {
        let (index, known) = self
            .operands
            .next()
            .expect("an access has an operand for each of its parts");
        let usable =
            |value: &Symbolic| value.fits(module) && (!self.all_inputs || known.number().is_some());
        known.value.clone().filter(usable).unwrap_or_else(|| {
            self.has_inputs = true;
            Symbolic::leaf(Expr::Input(index as u8))
        })
    }

    /// `None` if the root is a pointer of unknown type.
    pub fn follow(&mut self, access: &Access) -> Option<Symbolic> {
        let mut path = self.root(&access.root)?;
        for step in &access.steps {
            path = match step {
                Some(member) => path.wrap(|path| Expr::Member(path, member.clone())),
                None => {
                    let index = self.operand(&path.module);
                    path.join(&index, Expr::Index)?
                }
            };
        }
        // A cast alone is the pointer already, with or without its `&`.
        let is_pointer = access.steps.is_empty() && matches!(access.root, Root::Cast { .. });
        Some(if access.address_of && !is_pointer {
            path.wrap(Expr::AddressOf)
        } else {
            path
        })
    }

    fn root(&mut self, root: &Root) -> Option<Symbolic> {
        match root {
            Root::Variable(name) => Some(Symbolic::leaf(Expr::Variable(name.clone()))),
            Root::Global { name, file, module } => {
                let global = Symbolic::leaf(Expr::Global {
                    name: name.clone(),
                    file: file.clone(),
                });
                Some(Symbolic {
                    module: Some(module.clone()),
                    ..global
                })
            }
            Root::Cast { ty, module } => {
                let module = Some(module.clone());
                let value = self.operand(&module);
                Some(Symbolic {
                    module,
                    ..value.wrap(|value| Expr::Cast {
                        value,
                        ty: ty.clone(),
                    })
                })
            }
            Root::Pointer => {
                let like = self.operands.clone().next()?.1.like.as_ref()?;
                let value = self.operand(&like.module);
                if value.expr == like.expr {
                    return Some(value);
                }
                self.like = Some(like.expr.clone());
                let module = like.module.clone().or(value.module.clone());
                Some(Symbolic {
                    module,
                    ..value.wrap(|value| Expr::Cast {
                        value,
                        ty: String::new(),
                    })
                })
            }
        }
    }
}

/// An expression of the type that an access gives, with no inputs.
pub fn likeness(access: &Access, operands: &[Known]) -> Option<Symbolic> {
    let stand_in = |(index, known): (usize, &Known)| match (&access.root, index) {
        (Root::Pointer, 0) => Known {
            value: known.like.clone(),
            ..known.clone()
        },
        _ => Known::constant(0),
    };
    let operands: Vec<_> = operands.iter().enumerate().map(stand_in).collect();
    Path::new(&operands, false)
        .follow(access)
        .filter(|like| like.size <= MAX_SIZE)
}

/// What a built-in captures, where its arguments are known ahead.
pub struct Planned {
    pub form: Form,
    pub module: Option<Rc<str>>,
    pub result: Known,
}

pub fn plan_capture(capture: Capture, nodes: &[Node], arguments: &[Known]) -> Option<Planned> {
    let value = |index: usize| arguments.get(index)?.value.clone();
    let number = |read: Symbolic, is_result: bool| Planned {
        form: Form::Number(read.expr.clone()),
        module: read.module.clone(),
        result: Known::of(is_result.then_some(read)),
    };
    Some(match capture {
        Capture::Number { size, signed } => number(
            value(0)?.wrap(|addr| Expr::Load { addr, size, signed }),
            true,
        ),
        Capture::Text { bounded } => {
            let address = value(0)?;
            let limit = value(1).filter(|limit| bounded && limit.fits(&address.module));
            let module = address.module.or_else(|| limit.as_ref()?.module.clone());
            let form = Form::Text {
                address: address.expr,
                bounded,
                limit: limit.map(|limit| limit.expr),
            };
            Planned {
                form,
                module,
                result: Known::default(),
            }
        }
        Capture::Bytes => {
            let (address, len) = (value(0)?, value(1)?);
            let module = address
                .fits(&len.module)
                .then(|| address.module.or(len.module))?;
            Planned {
                form: Form::Bytes {
                    address: address.expr,
                    len: len.expr,
                },
                module,
                result: Known::default(),
            }
        }
        Capture::Register(choose) => {
            let constant = |(node, known): (&Node, &Known)| match &node.op {
                Op::Const(value) => Some(value.clone()),
                _ => known.number().map(Value::Long),
            };
            let constants: Vec<_> = nodes
                .iter()
                .zip(arguments)
                .map(constant)
                .collect::<Option<_>>()?;
            let (reg, size) = choose(&constants).ok()?;
            number(Symbolic::leaf(Expr::Register(reg)), size == 8)
        }
    })
}
