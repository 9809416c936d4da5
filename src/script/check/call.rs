//! Checking calls: of functions, built-ins, the `print` family, and the operators that start with `@`.

use super::budget::BYTES_A_NODE;
use super::expression::{Typed, literal_text};
use super::scope::{Body, Usage};
use crate::script::builtins;
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::format::{self, Count, Directive, Piece};
use crate::script::operator::Extractor;
use crate::script::program::{Node, Op, Shape, Unplanned};
use crate::script::syntax::ast::{Expr, ExprKind, Name};
use crate::script::value::{Type, Value};
use std::rc::Rc;

const MAX_LINEAR_BUCKETS: i128 = 4096;

const PRINTERS: [&str; 10] = [
    "print",
    "println",
    "printd",
    "printdln",
    "printf",
    "sprint",
    "sprintln",
    "sprintd",
    "sprintdln",
    "sprintf",
];
const OPERATORS: [&str; 8] = [
    "@cast",
    "@var",
    "@entry",
    "@defined",
    "@choose_defined",
    "@const",
    "@hist_log",
    "@hist_linear",
];

pub fn usage(name: &Name, form: &str) -> Diagnostic {
    Diagnostic::semantic(name.span, format!("wrong arguments for `{}`", name.text))
        .help(format!("write `{form}`"))
}

impl Body<'_, '_> {
    pub fn call(&mut self, name: &Name, arguments: &[Expr], span: Span) -> Result<Typed> {
        if name.text.starts_with('@') {
            return self.operator(name, arguments, span);
        }
        if PRINTERS.contains(&&*name.text) {
            return self.print(name, arguments, span);
        }
        if let Some(index) = self.checker.overloads(self.file, name, arguments.len())? {
            let signature = &self.checker.signatures[index];
            let (parameters, result) = (signature.parameters.clone(), signature.result);
            let operands = arguments
                .iter()
                .zip(parameters)
                .map(|(given, ty)| self.like(given, ty));
            return Ok((
                Node::new(Op::Call(index), operands.collect::<Result<_>>()?, span),
                result,
            ));
        }
        let builtin = builtins::named(&name.text)
            .find(|builtin| builtin.parameters().count() == arguments.len());
        let builtin = builtin.ok_or_else(|| self.unknown_function(name, arguments.len()))?;
        let operands = arguments
            .iter()
            .zip(builtin.parameters())
            .map(|(given, ty)| self.typed(given, ty));
        let operands = operands.collect::<Result<_>>()?;
        self.giving(
            builtin.result(),
            Op::Builtin {
                builtin,
                read: None,
            },
            operands,
            span,
        )
    }

    fn unknown_function(&self, name: &Name, given: usize) -> Diagnostic {
        let functions = &self.checker.declarations.functions;
        let own = functions.get(&*name.text).into_iter().flatten();
        let own = own
            .filter(|(file, function)| !function.private || *file == self.file)
            .map(|(_, function)| {
                let parameters: Vec<_> = function
                    .parameters
                    .iter()
                    .map(|(parameter, _)| &*parameter.text)
                    .collect();
                format!("{}({})", name.text, parameters.join(", "))
            });
        let forms: Vec<_> = own
            .chain(builtins::named(&name.text).map(|builtin| builtin.signature.into()))
            .collect();
        if !forms.is_empty() {
            return Diagnostic::semantic(
                name.span,
                format!("`{}` does not take {given} argument(s)", name.text),
            )
            .help(format!("it is `{}`", forms.join("` or `")));
        }
        let error = Diagnostic::semantic(name.span, format!("unknown function `{}`", name.text));
        if let Some(rest) = name.text.strip_prefix("kernel_") {
            return error.help(format!(
                "the kernel is out of reach; `user_{rest}` reads the traced process"
            ));
        }
        let known = functions
            .keys()
            .copied()
            .chain(builtins::all().map(|builtin| builtin.name()))
            .chain(PRINTERS);
        error
            .help("define it with `function`, or name its library's folder with -I")
            .suggest(&name.text, known)
    }

    fn operator(&mut self, name: &Name, arguments: &[Expr], span: Span) -> Result<Typed> {
        if let Some(extractor) = Extractor::named(&name.text) {
            // SystemTap's second argument trades range for precision, and we lack neither.
            let (([aggregate], _) | ([aggregate, _], Extractor::Variance)) = (arguments, extractor)
            else {
                return Err(usage(name, &format!("{}(aggregate)", name.text)));
            };
            let (global, keys) = self.aggregate(aggregate, Usage::Read)?;
            return self.giving(Type::Long, Op::Extract(global, extractor), keys, span);
        }
        let unplanned = |what| Op::Unplanned(Rc::new(what));
        match (&*name.text, arguments) {
            ("@hist_log" | "@hist_linear", _) => {
                let (global, keys) = self.histogram(name, arguments)?;
                self.giving(Type::Text, Op::Histogram(global), keys, span)
            }
            ("@defined", [what]) => {
                let operands = vec![self.value(what)?.0];
                self.giving(Type::Long, unplanned(Unplanned::Defined), operands, span)
            }
            ("@entry", [what]) => {
                let (what, ty) = self.value(what)?;
                Ok((Node::new(unplanned(Unplanned::Entry), vec![what], span), ty))
            }
            ("@const", [what]) => {
                let limit = self
                    .checker
                    .limits
                    .get(&String::from_utf8_lossy(literal_text(
                        what,
                        "a constant's name",
                    )?));
                let limit = limit.ok_or_else(|| {
                    Diagnostic::semantic(
                        what.span,
                        "`@const` knows only the limits of -D, since no C is compiled",
                    )
                })?;
                self.giving(Type::Long, Op::Const(limit.into()), Vec::new(), span)
            }
            ("@defined" | "@entry" | "@const", _) => {
                Err(usage(name, &format!("{}(expression)", name.text)))
            }
            _ => Err(Diagnostic::semantic(
                name.span,
                format!("unknown operator or macro `{}`", name.text),
            )
            .help("a macro is defined with `@define` before its use, or in a .stpm file under -I")
            .suggest(
                &name.text,
                OPERATORS
                    .into_iter()
                    .chain(Extractor::ALL.map(|(name, _)| name)),
            )),
        }
    }

    pub fn histogram(&mut self, name: &Name, arguments: &[Expr]) -> Result<(usize, Vec<Node>)> {
        let (aggregate, shape) = match (&*name.text, arguments) {
            ("@hist_log", [aggregate]) => (aggregate, Shape::Log),
            ("@hist_log", _) => return Err(usage(name, "@hist_log(aggregate)")),
            ("@hist_linear", [aggregate, bounds @ ..]) => (aggregate, linear(name, bounds)?),
            _ => {
                return Err(Diagnostic::semantic(
                    name.span,
                    "expected an array or a histogram",
                ));
            }
        };
        let (global, keys) = self.aggregate(aggregate, Usage::Read)?;
        let (known, first) = *self.checker.globals[global]
            .histogram
            .get_or_insert((shape, name.span));
        if known != shape {
            return Err(Diagnostic::semantic(
                name.span,
                "an aggregate has only one shape of histogram",
            )
            .related(first, "it has this one")
            .help("add the same numbers to a second aggregate"));
        }
        Ok((global, keys))
    }

    /// `@hist_log(x)[index]`
    pub fn bucket(&mut self, histogram: &Expr, index: &[Expr], span: Span) -> Result<Typed> {
        let (ExprKind::Call(name, arguments), [index]) = (&histogram.kind, index) else {
            return Err(Diagnostic::semantic(
                span,
                "a histogram has one key, the number of the bucket",
            ));
        };
        let (global, mut operands) = self.histogram(name, arguments)?;
        operands.insert(0, self.typed(index, Type::Long)?);
        self.giving(Type::Long, Op::Bucket(global), operands, span)
    }

    fn print(&mut self, name: &Name, arguments: &[Expr], span: Span) -> Result<Typed> {
        let to_string = name.text.starts_with('s');
        let (mut pieces, operands) = match (name.text.trim_start_matches('s'), arguments) {
            ("printf", [format, values @ ..]) => self.formatted(format, values)?,
            ("printf", []) => {
                return Err(usage(
                    name,
                    &format!("{}(\"format\", values...)", name.text),
                ));
            }
            ("printd" | "printdln", [between, values @ ..]) => {
                let delimiter = literal_text(between, "a delimiter")?;
                self.checker
                    .budget
                    .spend(values.len() * delimiter.len() / BYTES_A_NODE, span)?;
                self.plain(delimiter, values)?
            }
            ("printd" | "printdln", []) => {
                return Err(usage(name, &format!("{}(\", \", values...)", name.text)));
            }
            _ => self.plain(b"", arguments)?,
        };
        pieces.extend(
            name.text
                .ends_with("ln")
                .then(|| Piece::Literal(b"\n".into())),
        );
        let ty = if to_string { Type::Text } else { Type::Void };
        self.giving(
            ty,
            Op::Print {
                pieces: pieces.into(),
                to_string,
            },
            operands,
            span,
        )
    }

    fn plain(&mut self, between: &[u8], values: &[Expr]) -> Result<(Vec<Piece>, Vec<Node>)> {
        let (mut pieces, mut operands) = (Vec::new(), Vec::new());
        for value in values {
            pieces.extend(
                (!pieces.is_empty() && !between.is_empty()).then(|| Piece::Literal(between.into())),
            );
            pieces.push(Piece::Plain);
            operands.push(self.value(value)?.0);
        }
        Ok((pieces, operands))
    }

    fn formatted(&mut self, format: &Expr, values: &[Expr]) -> Result<(Vec<Piece>, Vec<Node>)> {
        let text = literal_text(format, "a format")
            .map_err(|error| error.help("`print(s)` prints any string"))?;
        self.checker.budget.spend(text.len(), format.span)?;
        let mut pieces = format::parse(text).map_err(|why| {
            Diagnostic::semantic(format.span, why)
                .help("there are %d %i %u %o %x %X %p %c %s %b %m %M, and %% for a `%`")
        })?;
        let (mut values, mut operands) = (values.iter(), Vec::new());
        for piece in &mut pieces {
            let Piece::Directive(directive) = piece else {
                continue;
            };
            let counts = [directive.width, directive.precision]
                .into_iter()
                .filter(|&it| it == Some(Count::Given));
            for ty in counts.map(|_| Type::Long).chain([directive.takes()]) {
                let value = values.next().ok_or_else(|| {
                    Diagnostic::semantic(
                        format.span,
                        "this format takes more values than it is given",
                    )
                    .help("give one value for each `%` and each `*`")
                })?;
                operands.push(self.typed(value, ty)?);
            }
            if directive.shows_memory() {
                read_memory(directive, &mut operands);
            }
        }
        match values.next() {
            None => Ok((pieces, operands)),
            Some(extra) => Err(Diagnostic::semantic(
                extra.span,
                "the format has no conversion for this value",
            )
            .help("add `%d` for a number or `%s` for a string")),
        }
    }
}

/// Turns the address that ends `operands`, and any length before it, into the bytes that are there.
fn read_memory(directive: &mut Directive, operands: &mut Vec<Node>) {
    let address = operands
        .pop()
        .expect("the directive's value was just added");
    let span = address.span;
    let len = match directive.precision.take().unwrap_or(Count::Fixed(1)) {
        Count::Fixed(len) => Node::constant(len, span),
        Count::Given => operands
            .pop()
            .expect("the precision's value was just added"),
    };
    operands.push(Node::new(
        Op::Builtin {
            builtin: &builtins::MEMORY,
            read: None,
        },
        vec![address, len],
        span,
    ));
}

fn linear(name: &Name, bounds: &[Expr]) -> Result<Shape> {
    let number = |bound: &Expr| {
        if let ExprKind::Literal(Value::Long(number)) = bound.kind {
            Some(number)
        } else {
            None
        }
    };
    let [Some(low), Some(high), Some(step)] = bounds.iter().map(number).collect::<Vec<_>>()[..]
    else {
        return Err(usage(name, "@hist_linear(aggregate, LOW, HIGH, STEP)"));
    };
    if step <= 0
        || high < low
        || (i128::from(high) - i128::from(low)) / i128::from(step) > MAX_LINEAR_BUCKETS
    {
        let message = format!(
            "a linear histogram rises from low to high in at most {MAX_LINEAR_BUCKETS} steps"
        );
        return Err(
            Diagnostic::semantic(name.span, message).help("widen the step, or use `@hist_log`")
        );
    }
    Ok(Shape::Linear { low, high, step })
}
