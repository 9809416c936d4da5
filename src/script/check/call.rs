//! Checking calls: of functions, built-ins, the `print` family, and the operators that start
//! with `@`.

use super::body::{BodyChecker, Usage};
use super::budget::BYTES_PER_NODE;
use super::expression::{Typed, literal_text};
use crate::script::builtins;
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::format::{self, Count, Directive, FormatPiece};
use crate::script::front::ast::{Expression, ExpressionKind, Identifier};
use crate::script::operator::Extractor;
use crate::script::program::{HistogramShape, Node, Operation, Unplanned};
use crate::script::value::ScriptType;
use std::rc::Rc;

/// Each entry of an array of aggregates has all the buckets.
const MAX_LINEAR_BUCKETS: i128 = 4096;

/// These take any number of values, and so are in no table of built-ins.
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
/// Suggested, with the extractors, in place of an unknown operator.
pub const OPERATORS: [&str; 8] = [
    "@cast",
    "@var",
    "@entry",
    "@defined",
    "@choose_defined",
    "@const",
    "@hist_log",
    "@hist_linear",
];

/// The error for a call that does not have this form.
pub fn usage(name: &Identifier, form: &str) -> Diagnostic {
    Diagnostic::semantic(name.span, format!("wrong arguments for `{}`", name.text))
        .help(format!("write `{form}`"))
}

impl BodyChecker<'_, '_> {
    pub fn call(
        &mut self,
        name: &Identifier,
        arguments: &[Expression],
        span: Span,
    ) -> Result<Typed> {
        if name.text.starts_with('@') {
            return self.operator(name, arguments, span);
        }
        if PRINTERS.contains(&&*name.text) {
            return self.print(name, arguments, span);
        }
        let mut operands = Vec::new();
        if let Some(index) = self
            .checker
            .use_function(self.file, name, arguments.len())?
        {
            let signature = self.checker.signatures[index].clone();
            for (argument, ty) in arguments.iter().zip(signature.parameters) {
                operands.push(self.value_like(argument, ty)?);
            }
            return Ok((
                Node::new(Operation::Call(index), operands, span),
                signature.result,
            ));
        }
        let mut entries = builtins::named(&name.text);
        let Some(builtin) = entries.find(|entry| entry.parameters().count() == arguments.len())
        else {
            return Err(self.unknown_function(name, arguments.len()));
        };
        for (argument, ty) in arguments.iter().zip(builtin.parameters()) {
            operands.push(self.value_of_type(argument, ty)?);
        }
        let op = Operation::Builtin {
            builtin,
            read: None,
        };
        self.node_of_type(builtin.result(), op, operands, span)
    }

    /// The error for a call with `given` arguments that no function takes.
    fn unknown_function(&self, name: &Identifier, given: usize) -> Diagnostic {
        let declarations = &self.checker.declarations;
        let mut forms = Vec::new();
        for function in declarations.functions_named(&name.text) {
            if function.is_visible_from(self.file) {
                let parameters = function.item.parameters.iter();
                let names: Vec<&str> = parameters.map(|parameter| &*parameter.name.text).collect();
                forms.push(format!("{}({})", name.text, names.join(", ")));
            }
        }
        for builtin in builtins::named(&name.text) {
            forms.push(builtin.signature.into());
        }
        if !forms.is_empty() {
            return Diagnostic::semantic(
                name.span,
                format!("`{}` does not take {given} argument(s)", name.text),
            )
            .help(format!("it is `{}`", forms.join("` or `")));
        }
        let error = Diagnostic::semantic(name.span, format!("unknown function `{}`", name.text));
        let known = declarations
            .function_names()
            .chain(builtins::all().map(|builtin| builtin.name()))
            .chain(PRINTERS);
        error
            .help("define it with `function`, or name its library's folder with -I")
            .suggest(&name.text, known)
    }

    fn operator(
        &mut self,
        name: &Identifier,
        arguments: &[Expression],
        span: Span,
    ) -> Result<Typed> {
        if let Some(extractor) = Extractor::named(&name.text) {
            // SystemTap's second argument trades range for precision, and we lack neither.
            let (([aggregate], _) | ([aggregate, _], Extractor::Variance)) = (arguments, extractor)
            else {
                return Err(usage(name, &format!("{}(aggregate)", name.text)));
            };
            let (global, keys) = self.aggregate(aggregate, Usage::Read)?;
            return self.node_of_type(
                ScriptType::Long,
                Operation::Extract(global, extractor),
                keys,
                span,
            );
        }
        let unplanned = |what| Operation::Unplanned(Rc::new(what));
        match (&*name.text, arguments) {
            ("@hist_log" | "@hist_linear", _) => {
                let (global, keys) = self.histogram(name, arguments)?;
                self.node_of_type(ScriptType::Text, Operation::Histogram(global), keys, span)
            }
            ("@defined", [what]) => {
                let operands = vec![self.value(what)?.0];
                self.node_of_type(
                    ScriptType::Long,
                    unplanned(Unplanned::Defined),
                    operands,
                    span,
                )
            }
            ("@entry", [what]) => {
                let (what, ty) = self.value(what)?;
                Ok((Node::new(unplanned(Unplanned::Entry), vec![what], span), ty))
            }
            ("@const", [what]) => {
                let constant = String::from_utf8_lossy(literal_text(what, "a constant's name")?);
                let Some(limit) = self.checker.limits.get(&constant) else {
                    let message = "`@const` knows only the limits of -D, since no C is compiled";
                    return Err(Diagnostic::semantic(what.span, message));
                };
                self.node_of_type(
                    ScriptType::Long,
                    Operation::Const(limit.into()),
                    Vec::new(),
                    span,
                )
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

    /// `@hist_log(..)` or `@hist_linear(..)`. Gives the aggregate's global and its keys.
    pub fn histogram(
        &mut self,
        name: &Identifier,
        arguments: &[Expression],
    ) -> Result<(usize, Vec<Node>)> {
        let (aggregate, shape) = match (&*name.text, arguments) {
            ("@hist_log", [aggregate]) => (aggregate, HistogramShape::Log),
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
    pub fn bucket(
        &mut self,
        histogram: &Expression,
        index: &[Expression],
        span: Span,
    ) -> Result<Typed> {
        let (ExpressionKind::Call(name, arguments), [index]) = (&histogram.kind, index) else {
            return Err(Diagnostic::semantic(
                span,
                "a histogram has one key, the number of the bucket",
            ));
        };
        let (global, mut operands) = self.histogram(name, arguments)?;
        operands.insert(0, self.value_of_type(index, ScriptType::Long)?);
        self.node_of_type(ScriptType::Long, Operation::Bucket(global), operands, span)
    }

    fn print(&mut self, name: &Identifier, arguments: &[Expression], span: Span) -> Result<Typed> {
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
                    .spend(values.len() * delimiter.len() / BYTES_PER_NODE, span)?;
                self.plain(delimiter, values)?
            }
            ("printd" | "printdln", []) => {
                return Err(usage(name, &format!("{}(\", \", values...)", name.text)));
            }
            _ => self.plain(b"", arguments)?,
        };
        if name.text.ends_with("ln") {
            pieces.push(FormatPiece::Literal(b"\n".into()));
        }
        let ty = if to_string {
            ScriptType::Text
        } else {
            ScriptType::Void
        };
        let op = Operation::Print {
            pieces: pieces.into(),
            to_string,
        };
        self.node_of_type(ty, op, operands, span)
    }

    /// The pieces and the operands that print each value as it is, with `between` between them.
    fn plain(
        &mut self,
        between: &[u8],
        values: &[Expression],
    ) -> Result<(Vec<FormatPiece>, Vec<Node>)> {
        let mut pieces = Vec::new();
        let mut operands = Vec::new();
        for value in values {
            if !pieces.is_empty() && !between.is_empty() {
                pieces.push(FormatPiece::Literal(between.into()));
            }
            pieces.push(FormatPiece::Plain);
            let (operand, _) = self.value(value)?;
            operands.push(operand);
        }
        Ok((pieces, operands))
    }

    /// The pieces and the operands of a `printf`.
    fn formatted(
        &mut self,
        format: &Expression,
        values: &[Expression],
    ) -> Result<(Vec<FormatPiece>, Vec<Node>)> {
        let text = literal_text(format, "a format")
            .map_err(|error| error.help("`print(s)` prints any string"))?;
        self.checker.budget.spend(text.len(), format.span)?;
        let mut pieces = format::parse(text).map_err(|why| {
            Diagnostic::semantic(format.span, why)
                .help("there are %d %i %u %o %x %X %p %c %s %b %m %M, and %% for a `%`")
        })?;
        let mut values = values.iter();
        let mut operands = Vec::new();
        for piece in &mut pieces {
            let FormatPiece::Directive(directive) = piece else {
                continue;
            };
            for ty in directive.value_types() {
                let Some(value) = values.next() else {
                    let message = "this format takes more values than it is given";
                    return Err(Diagnostic::semantic(format.span, message)
                        .help("give one value for each `%` and each `*`"));
                };
                operands.push(self.value_of_type(value, ty)?);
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

/// For `%m` and `%M`: replaces the address that ends `operands`, and any length before it, with a
/// call that reads the bytes that are there.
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
        Operation::Builtin {
            builtin: &builtins::MEMORY,
            read: None,
        },
        vec![address, len],
        span,
    ));
}

/// The shape of `@hist_linear`, from its arguments after the aggregate.
fn linear(name: &Identifier, bounds: &[Expression]) -> Result<HistogramShape> {
    let numbers: Vec<Option<i64>> = bounds.iter().map(Expression::literal_number).collect();
    let [Some(low), Some(high), Some(step)] = numbers[..] else {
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
    Ok(HistogramShape::Linear { low, high, step })
}
