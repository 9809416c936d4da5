//! The interpreter: walks a routine's tree for one event.
//!
//! Locals, arguments and keys share one stack of values, so a handler allocates only for the
//! strings that it makes. An operation pushes its operands, works on them where they lie, and pops
//! them. `break`, `return` and errors all leave a node as an `Unwind`, which the enclosing loop,
//! call or `try` takes.

mod aggregate;
mod array;
mod globals;

use super::builtins::{BuiltinCall, BuiltinState};
use super::diagnostic::{Diagnostic, Span};
use super::event::ProbeEvent;
use super::format;
use super::operator::BinaryOperator;
use super::program::{GlobalVariable, HandlerRoutine, Node, Operation, Storage};
use super::value::ScriptValue;
use array::Array;

/// What nested calls may use of our own stack, whatever `MAXNESTING` allows. It is half of the
/// 8 MiB that a main thread usually has.
const MAX_STACK_BYTES: usize = 4 << 20;

/// What one run of a handler may print. It is all kept in memory until the handler has ended.
const MAX_OUTPUT_BYTES: usize = 256 << 20;
/// How much of that a warning or a command counts as.
const MESSAGE_BYTES: usize = 4 << 10;

/// With `MAXACTION` raised, a handler could ignore Ctrl-C for ever. It looks for one each time that
/// it has run so many statements.
const ACTIONS_BETWEEN_INTERRUPT_CHECKS: usize = 1 << 16;

/// All that lasts from one event to the next.
pub struct Runtime<'p> {
    declared: &'p [GlobalVariable],
    /// Each global has an entry in both of these, and uses one.
    scalars: Vec<ScriptValue>,
    arrays: Vec<Array>,
    stack: Vec<ScriptValue>,
    pub state: BuiltinState,
}

impl<'p> Runtime<'p> {
    pub fn new(declared: &'p [GlobalVariable], state: BuiltinState) -> Runtime<'p> {
        Runtime {
            declared,
            scalars: declared
                .iter()
                .map(|global| global.initial.clone())
                .collect(),
            arrays: declared
                .iter()
                .map(|global| Array::new(global.capacity, global.wraps))
                .collect(),
            stack: Vec::new(),
            state,
        }
    }

    /// Runs one of the routine's roots, for at most `actions` statements.
    #[inline]
    pub fn run(
        &mut self,
        routine: &HandlerRoutine,
        root: usize,
        event: &ProbeEvent,
        actions: usize,
    ) -> Result<ScriptValue, Diagnostic> {
        self.stack.clear();
        self.state.start_handler();
        let mut run = HandlerRun {
            runtime: self,
            routine,
            event,
            base: 0,
            depth: 0,
            actions_left: actions,
            top: stack_position(),
        };
        match run.enter(root, 0) {
            Ok(value) | Err(Unwind::Return(value)) => Ok(value),
            Err(Unwind::Error(error)) if !self.state.aborted => Err(error),
            Err(_) => Ok(ScriptValue::NOTHING),
        }
    }
}

/// About where our own stack pointer is.
#[inline(always)]
fn stack_position() -> usize {
    std::ptr::from_ref(&std::hint::black_box(0u8)).addr()
}

/// Why a node was left before its end.
enum Unwind {
    Break,
    Continue,
    Next,
    Return(ScriptValue),
    /// A `return` without a value.
    Leave,
    Error(Diagnostic),
}

type EvalResult<T = ScriptValue> = Result<T, Unwind>;

#[cold]
fn fail<T>(span: Span, message: impl Into<String>) -> EvalResult<T> {
    Err(Unwind::Error(Diagnostic::runtime(span, message)))
}

/// Fails because of a limit that `-D` can raise.
#[cold]
fn past_limit<T>(span: Span, message: String, limit: &str) -> EvalResult<T> {
    let help = format!("if that is meant, raise it with `-D {limit}=N`");
    Err(Unwind::Error(Diagnostic::runtime(span, message).help(help)))
}

/// Fails if the handler has left too much to be written.
#[inline]
fn check_room(state: &BuiltinState, span: Span) -> EvalResult<()> {
    let messages = state.warnings.len() + state.commands.len();
    if state.out.len() + messages * MESSAGE_BYTES <= MAX_OUTPUT_BYTES {
        return Ok(());
    }
    let message = format!(
        "one run of a handler may print {} MiB, or {} warnings; spread it over a timer",
        MAX_OUTPUT_BYTES >> 20,
        MAX_OUTPUT_BYTES / MESSAGE_BYTES
    );
    fail(span, message)
}

/// One run of one routine.
struct HandlerRun<'a, 'p> {
    runtime: &'a mut Runtime<'p>,
    routine: &'a HandlerRoutine,
    event: &'a ProbeEvent<'a>,
    /// Where the running function's locals start on the stack.
    base: usize,
    /// How many of the script's functions are running.
    depth: usize,
    actions_left: usize,
    /// Our own stack's position when the handler began.
    top: usize,
}

impl HandlerRun<'_, '_> {
    /// Constants and locals are most of a tree, so they are evaluated without a call.
    #[inline(always)]
    fn eval(&mut self, node: &Node) -> EvalResult {
        match &node.op {
            Operation::Const(value) => Ok(value.clone()),
            Operation::Load(Storage::Local(index)) => {
                Ok(self.runtime.stack[self.base + index].clone())
            }
            _ => self.eval_any(node),
        }
    }

    #[inline]
    fn long(&mut self, node: &Node) -> EvalResult<i64> {
        Ok(self.eval(node)?.long())
    }

    fn eval_any(&mut self, node: &Node) -> EvalResult {
        let operands = &node.operands[..];
        let span = node.span;
        match &node.op {
            Operation::Const(value) => Ok(value.clone()),
            Operation::Load(slot) => self.with(operands, |run, keys| Ok(run.load(*slot, keys))),
            Operation::Store(slot, op) => self.assign(*slot, *op, node),
            Operation::Increment {
                slot,
                by,
                yields_old,
            } => self.with(operands, |run, keys| {
                let old = run.load(*slot, keys).long();
                let new = old.wrapping_add(by.wrapping_mul(run.event.repeats));
                run.store(*slot, keys, new.into(), span)?;
                Ok(ScriptValue::Long(if *yields_old { old } else { new }))
            }),
            Operation::Delete(slot) => self.delete(*slot, operands),
            Operation::Contains(global) => self.contains(*global, operands),
            Operation::Accumulate(global) => {
                self.with(operands, |run, start| run.accumulate(*global, start, span))
            }
            Operation::Extract(global, extractor) => self.with(operands, |run, keys| {
                run.extract(*global, keys, *extractor, span)
            }),
            Operation::Histogram(global) => {
                self.with(operands, |run, keys| run.histogram(*global, keys, span))
            }
            Operation::Bucket(global) => {
                self.with(operands, |run, start| run.bucket(*global, start, span))
            }

            Operation::Unary(op) => Ok(op.apply(self.long(&operands[0])?).into()),
            Operation::Binary(op) => {
                let left = self.eval(&operands[0])?;
                let right = self.eval(&operands[1])?;
                self.binary(*op, &left, &right, span)
            }
            Operation::And => {
                Ok((self.long(&operands[0])? != 0 && self.long(&operands[1])? != 0).into())
            }
            Operation::Or => {
                Ok((self.long(&operands[0])? != 0 || self.long(&operands[1])? != 0).into())
            }
            Operation::Matches { pattern, negated } => {
                let text = self.eval(&operands[0])?;
                Ok((self.runtime.state.try_match(pattern, text) != *negated).into())
            }
            Operation::Call(function) => {
                self.with(operands, |run, start| run.call(*function, start, span))
            }
            Operation::Builtin { builtin, read } => self.with(operands, |run, start| {
                let Runtime { stack, state, .. } = run.runtime;
                check_room(state, span)?;
                let mut call = BuiltinCall {
                    arguments: &stack[start..],
                    event: run.event,
                    state,
                    read: *read,
                    span,
                };
                (builtin.run)(&mut call).or_else(|message| fail(span, message))
            }),
            Operation::Print { pieces, to_string } => self.with(operands, |run, start| {
                run.print(pieces, *to_string, start, span)
            }),

            Operation::Block => self.block(operands),
            Operation::Sequence => self.with(operands, |run, _| {
                Ok(run.runtime.stack.pop().unwrap_or(ScriptValue::NOTHING))
            }),
            Operation::Argument(index) => Ok(self
                .event
                .arguments
                .get(*index)
                .copied()
                .unwrap_or(0)
                .into()),
            Operation::If => {
                let mut rest = operands;
                while let [test, then, others @ ..] = rest {
                    if self.long(test)? != 0 {
                        return self.eval(then);
                    }
                    rest = others;
                }
                self.eval(&rest[0])
            }
            Operation::Loop => self.repeat(node),
            Operation::Foreach(foreach) => self.foreach(foreach, node),
            Operation::Try { message } => self.try_catch(*message, node),
            Operation::Return => Err(match operands.first() {
                Some(value) => Unwind::Return(self.eval(value)?),
                None => Unwind::Leave,
            }),
            Operation::Next => Err(Unwind::Next),
            Operation::Break => Err(Unwind::Break),
            Operation::Continue => Err(Unwind::Continue),

            Operation::Read(index) => self.with(operands, |run, start| {
                run.event
                    .read(*index, &run.runtime.stack[start..])
                    .or_else(|message| fail(span, message))
            }),
            Operation::Saved(index) => self.event.saved[*index].clone().map_err(Unwind::Error),
            Operation::Syscall(field) => Ok(self.event.syscall_field(*field).into()),
            Operation::Wildcard | Operation::Unplanned(_) => {
                unreachable!("the checker leaves none of these to be run")
            }
        }
    }

    /// Pushes the values of `operands`, calls `then` with the position of the first on the stack,
    /// and pops them again.
    #[inline]
    fn with<T>(
        &mut self,
        operands: &[Node],
        then: impl FnOnce(&mut Self, usize) -> EvalResult<T>,
    ) -> EvalResult<T> {
        let start = self.runtime.stack.len();
        let result = match self.push_all(operands) {
            Ok(()) => then(self, start),
            Err(unwind) => Err(unwind),
        };
        self.runtime.stack.truncate(start);
        result
    }

    #[inline]
    fn push_all(&mut self, operands: &[Node]) -> EvalResult<()> {
        for operand in operands {
            let value = self.eval(operand)?;
            self.runtime.stack.push(value);
        }
        Ok(())
    }

    fn assign(&mut self, slot: Storage, op: Option<BinaryOperator>, node: &Node) -> EvalResult {
        self.with(&node.operands[1..], |run, keys| {
            let mut value = run.eval(&node.operands[0])?;
            if op == Some(BinaryOperator::Add) {
                value = value.long().wrapping_mul(run.event.repeats).into();
            }
            if let Some(op) = op {
                value = run.binary(op, &run.load(slot, keys), &value, node.span)?;
            }
            run.store(slot, keys, value.clone(), node.span)?;
            Ok(value)
        })
    }

    #[inline]
    fn binary(
        &mut self,
        op: BinaryOperator,
        left: &ScriptValue,
        right: &ScriptValue,
        span: Span,
    ) -> EvalResult {
        let result = match (left, right) {
            (ScriptValue::Long(left), ScriptValue::Long(right)) => op.apply(*left, *right),
            _ if op == BinaryOperator::Concatenate => {
                return Ok(self
                    .runtime
                    .state
                    .string(&[left.text(), right.text()].concat(), span));
            }
            // Strings are compared as C does it: the result of `strcmp` is compared with 0.
            _ => op.apply(left.cmp(right) as i64, 0),
        };
        match result {
            Some(number) => Ok(number.into()),
            None => fail(span, "division by 0"),
        }
    }

    fn print(
        &mut self,
        pieces: &[format::FormatPiece],
        to_string: bool,
        start: usize,
        span: Span,
    ) -> EvalResult {
        let Runtime { stack, state, .. } = self.runtime;
        if !to_string {
            format::write(pieces, &stack[start..], MAX_OUTPUT_BYTES, &mut state.out);
            check_room(state, span)?;
            return Ok(ScriptValue::NOTHING);
        }
        let mut text = Vec::new();
        format::write(pieces, &stack[start..], state.limits.string_len, &mut text);
        Ok(state.string(&text, span))
    }

    /// Counts one statement or one iteration against `MAXACTION`.
    #[inline]
    fn count_action(&mut self, span: Span) -> EvalResult<()> {
        if self.actions_left == 0 {
            let limits = self.runtime.state.limits;
            let message = format!(
                "MAXACTION exceeded: a handler may run {} statements, or in begin and end {}",
                limits.actions,
                limits.actions_in_begin_and_end()
            );
            return past_limit(span, message, "MAXACTION");
        }
        if self
            .actions_left
            .is_multiple_of(ACTIONS_BETWEEN_INTERRUPT_CHECKS)
            && self.runtime.state.abort_if_interrupted()
        {
            return fail(span, "the handler was interrupted");
        }
        self.actions_left -= 1;
        Ok(())
    }

    fn block(&mut self, statements: &[Node]) -> EvalResult {
        for statement in statements {
            if !matches!(statement.op, Operation::Block) {
                self.count_action(statement.span)?;
            }
            self.eval_any(statement)?;
        }
        Ok(ScriptValue::NOTHING)
    }

    /// Runs a loop's body once, and says whether the loop goes on.
    fn iterate(&mut self, body: &Node, span: Span) -> EvalResult<bool> {
        self.count_action(span)?;

        match self.eval(body) {
            Ok(_) | Err(Unwind::Continue) => Ok(true),
            Err(Unwind::Break) => Ok(false),
            Err(other) => Err(other),
        }
    }

    fn repeat(&mut self, node: &Node) -> EvalResult {
        let [test, body, step] = &node.operands[..] else {
            unreachable!("a `Loop` has three operands")
        };
        while self.long(test)? != 0 && self.iterate(body, node.span)? {
            self.eval(step)?;
        }
        Ok(ScriptValue::NOTHING)
    }

    fn try_catch(&mut self, message: Option<Storage>, node: &Node) -> EvalResult {
        match self.eval(&node.operands[0]) {
            // Neither `abort()` nor the end of `MAXACTION` can be caught.
            Err(Unwind::Error(error)) if !self.runtime.state.aborted && self.actions_left > 0 => {
                if let Some(slot) = message {
                    self.store(slot, 0, error.message().into(), node.span)?;
                }
                self.eval(&node.operands[1])
            }
            other => other,
        }
    }

    /// Calls a function, and each overload that `next` passes on to. The arguments lie on the stack
    /// from `start`.
    fn call(&mut self, function: usize, start: usize, span: Span) -> EvalResult {
        let limit = self.runtime.state.limits.nesting;
        if self.depth >= limit {
            return past_limit(
                span,
                format!("MAXNESTING exceeded: calls may nest {limit} deep"),
                "MAXNESTING",
            );
        }
        if self.top.abs_diff(stack_position()) > MAX_STACK_BYTES {
            return fail(
                span,
                format!(
                    "MAXNESTING exceeded: {} nested calls have filled the stack",
                    self.depth
                ),
            );
        }
        let callers_base = self.base;
        let arguments = start..self.runtime.stack.len();
        let mut overload = Some(function);
        let mut result = Err(Unwind::Next);
        self.depth += 1;
        while let (Some(function), Err(Unwind::Next)) = (overload, &result) {
            overload = self.routine.functions[function].successor;
            // An overload may change its parameters before it passes on, so it gets copies.
            self.runtime.stack.truncate(arguments.end);
            self.runtime.stack.extend_from_within(arguments.clone());
            result = self.enter(function, arguments.end);
        }
        self.base = callers_base;
        self.depth -= 1;
        match result {
            Err(Unwind::Return(value)) => Ok(value),
            Err(Unwind::Next) => fail(
                span,
                "all functions exhausted: `next` in a function passes on to its next overload",
            ),
            other => other,
        }
    }

    /// Runs a function whose arguments lie on the stack from `base`.
    #[inline]
    fn enter(&mut self, function: usize, base: usize) -> EvalResult {
        let function = &self.routine.functions[function];
        let stack = &mut self.runtime.stack;
        stack.extend_from_slice(&function.locals[stack.len() - base..]);
        self.base = base;
        match self.eval_any(&function.body) {
            Ok(_) | Err(Unwind::Leave) => Ok(function.fallthrough.clone()),
            other => other,
        }
    }
}
