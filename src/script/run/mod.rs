//! The interpreter: walks a routine's tree for one event.
//!
//! Locals, arguments and keys share one stack of values, so a handler allocates only for the strings that it makes.

mod aggregate;
mod array;
mod globals;

use super::builtins::{Call, World};
use super::diagnostic::{Diagnostic, Span};
use super::event::Event;
use super::format;
use super::operator::Binary;
use super::program::{Global, Node, Op, Routine, Slot};
use super::value::Value;
use array::Array;

/// What nested calls may use of our own stack, whatever `MAXNESTING` allows. The main thread has 8 MiB as a rule.
const MAX_STACK_BYTES: usize = 4 << 20;

/// What one run of a handler may leave to be written, since that is done only once it is through.
const MAX_OUTPUT_BYTES: usize = 256 << 20;
/// What a warning or a command counts as.
const MESSAGE_BYTES: usize = 4 << 10;

/// All that lasts from one event to the next.
pub struct Runtime<'p> {
    declared: &'p [Global],
    scalars: Vec<Value>,
    arrays: Vec<Array>,
    stack: Vec<Value>,
    pub world: World,
}

impl<'p> Runtime<'p> {
    pub fn new(declared: &'p [Global], world: World) -> Runtime<'p> {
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
            world,
        }
    }

    /// Runs one of the routine's roots, for at most `actions` statements.
    #[inline]
    pub fn run(
        &mut self,
        routine: &Routine,
        root: usize,
        event: &Event,
        actions: usize,
    ) -> Result<Value, Diagnostic> {
        self.stack.clear();
        self.world.start_handler();
        let mut run = Run {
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
            Err(Unwind::Error(error)) if !self.world.aborted => Err(error),
            Err(_) => Ok(Value::NOTHING),
        }
    }
}

#[inline(always)]
fn stack_position() -> usize {
    std::ptr::from_ref(&std::hint::black_box(0u8)).addr()
}

enum Unwind {
    Break,
    Continue,
    Next,
    Return(Value),
    /// A `return` without a value.
    Leave,
    Error(Diagnostic),
}

type Flow<T = Value> = Result<T, Unwind>;

#[cold]
fn fail<T>(span: Span, message: impl Into<String>) -> Flow<T> {
    Err(Unwind::Error(Diagnostic::runtime(span, message)))
}

#[cold]
fn past_limit<T>(span: Span, message: String, limit: &str) -> Flow<T> {
    Err(Unwind::Error(Diagnostic::runtime(span, message).help(
        format!("if that is meant, raise it with `-D {limit}=N`"),
    )))
}

#[inline]
fn check_room(world: &World, span: Span) -> Flow<()> {
    if world.out.len() + MESSAGE_BYTES * (world.warnings.len() + world.commands.len())
        <= MAX_OUTPUT_BYTES
    {
        return Ok(());
    }
    let (mebibytes, messages) = (MAX_OUTPUT_BYTES >> 20, MAX_OUTPUT_BYTES / MESSAGE_BYTES);
    fail(
        span,
        format!(
            "one run of a handler may print {mebibytes} MiB, or {messages} warnings; spread it over a timer"
        ),
    )
}

struct Run<'a, 'p> {
    runtime: &'a mut Runtime<'p>,
    routine: &'a Routine,
    event: &'a Event<'a>,
    /// Where the running function's locals start on the stack.
    base: usize,
    depth: usize,
    actions_left: usize,
    /// Our own stack's position when the handler began.
    top: usize,
}

impl Run<'_, '_> {
    /// Leaves are most of a tree, and are spared a call.
    #[inline(always)]
    fn eval(&mut self, node: &Node) -> Flow {
        match &node.op {
            Op::Const(value) => Ok(value.clone()),
            Op::Load(Slot::Local(index)) => Ok(self.runtime.stack[self.base + index].clone()),
            _ => self.eval_any(node),
        }
    }

    #[inline]
    fn long(&mut self, node: &Node) -> Flow<i64> {
        Ok(self.eval(node)?.long())
    }

    fn eval_any(&mut self, node: &Node) -> Flow {
        let (operands, span) = (&node.operands[..], node.span);
        match &node.op {
            Op::Const(value) => Ok(value.clone()),
            Op::Load(slot) => self.with(operands, |run, keys| Ok(run.load(*slot, keys))),
            Op::Store(slot, op) => self.assign(*slot, *op, node),
            Op::Step {
                slot,
                by,
                yields_old,
            } => self.with(operands, |run, keys| {
                let old = run.load(*slot, keys).long();
                run.store(*slot, keys, old.wrapping_add(*by).into(), span)?;
                Ok(if *yields_old {
                    old
                } else {
                    old.wrapping_add(*by)
                }
                .into())
            }),
            Op::Delete(slot) => self.delete(*slot, operands),
            Op::Contains(global) => self.contains(*global, operands),
            Op::Accumulate(global) => {
                self.with(operands, |run, start| run.accumulate(*global, start, span))
            }
            Op::Extract(global, extractor) => self.with(operands, |run, keys| {
                run.extract(*global, keys, *extractor, span)
            }),
            Op::Histogram(global) => {
                self.with(operands, |run, keys| run.histogram(*global, keys, span))
            }
            Op::Bucket(global) => {
                self.with(operands, |run, start| run.bucket(*global, start, span))
            }

            Op::Unary(op) => Ok(op.apply(self.long(&operands[0])?).into()),
            Op::Binary(op) => {
                let (left, right) = (self.eval(&operands[0])?, self.eval(&operands[1])?);
                self.binary(*op, &left, &right, span)
            }
            Op::And => Ok((self.long(&operands[0])? != 0 && self.long(&operands[1])? != 0).into()),
            Op::Or => Ok((self.long(&operands[0])? != 0 || self.long(&operands[1])? != 0).into()),
            Op::Matches { pattern, negated } => {
                let text = self.eval(&operands[0])?;
                Ok((self.runtime.world.try_match(pattern, text) != *negated).into())
            }
            Op::Call(function) => {
                self.with(operands, |run, start| run.call(*function, start, span))
            }
            Op::Builtin { builtin, read } => self.with(operands, |run, start| {
                let Runtime { stack, world, .. } = run.runtime;
                check_room(world, span)?;
                let mut call = Call {
                    arguments: &stack[start..],
                    event: run.event,
                    world,
                    read: *read,
                    span,
                };
                (builtin.run)(&mut call).or_else(|message| fail(span, message))
            }),
            Op::Print { pieces, to_string } => self.with(operands, |run, start| {
                run.print(pieces, *to_string, start, span)
            }),

            Op::Block => self.block(operands),
            Op::If => {
                let mut rest = operands;
                while let [test, then, others @ ..] = rest {
                    if self.long(test)? != 0 {
                        return self.eval(then);
                    }
                    rest = others;
                }
                self.eval(&rest[0])
            }
            Op::Loop => self.repeat(node),
            Op::Foreach(foreach) => self.foreach(foreach, node),
            Op::Try { message } => self.try_catch(*message, node),
            Op::Return => Err(match operands.first() {
                Some(value) => Unwind::Return(self.eval(value)?),
                None => Unwind::Leave,
            }),
            Op::Next => Err(Unwind::Next),
            Op::Break => Err(Unwind::Break),
            Op::Continue => Err(Unwind::Continue),

            Op::Read(index) => self.with(operands, |run, start| {
                run.event
                    .read(*index, &run.runtime.stack[start..])
                    .or_else(|message| fail(span, message))
            }),
            Op::Saved(index) => self.event.saved[*index].clone().map_err(Unwind::Error),
            Op::Syscall(field) => Ok(self.event.syscall_field(*field).into()),
            Op::Wildcard | Op::Unplanned(_) => {
                unreachable!("the checker leaves none of these to be run")
            }
        }
    }

    /// Pushes the values of `operands`, and gives `then` the position of the first on the stack.
    #[inline]
    fn with<T>(
        &mut self,
        operands: &[Node],
        then: impl FnOnce(&mut Self, usize) -> Flow<T>,
    ) -> Flow<T> {
        let start = self.runtime.stack.len();
        let pushed = operands
            .iter()
            .try_for_each(|operand| self.eval(operand).map(|it| self.runtime.stack.push(it)));
        let result = pushed.and_then(|()| then(self, start));
        self.runtime.stack.truncate(start);
        result
    }

    fn assign(&mut self, slot: Slot, op: Option<Binary>, node: &Node) -> Flow {
        self.with(&node.operands[1..], |run, keys| {
            let mut value = run.eval(&node.operands[0])?;
            if let Some(op) = op {
                value = run.binary(op, &run.load(slot, keys), &value, node.span)?;
            }
            run.store(slot, keys, value.clone(), node.span)
                .map(|()| value)
        })
    }

    #[inline]
    fn binary(&mut self, op: Binary, left: &Value, right: &Value, span: Span) -> Flow {
        let result = match (left, right) {
            (Value::Long(left), Value::Long(right)) => op.apply(*left, *right),
            _ if op == Binary::Concatenate => {
                return Ok(self
                    .runtime
                    .world
                    .string(&[left.text(), right.text()].concat(), span));
            }
            _ => op.apply(left.cmp(right) as i64, 0),
        };
        result.map_or_else(|| fail(span, "division by 0"), |number| Ok(number.into()))
    }

    fn print(
        &mut self,
        pieces: &[format::Piece],
        to_string: bool,
        start: usize,
        span: Span,
    ) -> Flow {
        let Runtime { stack, world, .. } = self.runtime;
        if !to_string {
            format::write(pieces, &stack[start..], MAX_OUTPUT_BYTES, &mut world.out);
            return check_room(world, span).map(|()| Value::NOTHING);
        }
        let mut text = Vec::new();
        format::write(pieces, &stack[start..], world.limits.string_len, &mut text);
        Ok(world.string(&text, span))
    }

    #[inline]
    fn act(&mut self, span: Span) -> Flow<()> {
        if self.actions_left == 0 {
            let limit = self.runtime.world.limits.actions;
            let message = format!(
                "MAXACTION exceeded: a handler may run {limit} statements, or in begin and end {}",
                limit * 10
            );
            return past_limit(span, message, "MAXACTION");
        }
        // With the limit raised, a handler could otherwise hold out against Ctrl-C.
        if self.actions_left.is_multiple_of(1 << 16) && self.runtime.world.must_give_up() {
            return fail(span, "the handler was interrupted");
        }
        self.actions_left -= 1;
        Ok(())
    }

    fn block(&mut self, statements: &[Node]) -> Flow {
        for statement in statements {
            if !matches!(statement.op, Op::Block) {
                self.act(statement.span)?;
            }
            self.eval_any(statement)?;
        }
        Ok(Value::NOTHING)
    }

    /// Runs a loop's body once, and says whether the loop goes on.
    fn turn(&mut self, body: &Node, span: Span) -> Flow<bool> {
        self.act(span)?;

        match self.eval(body) {
            Ok(_) | Err(Unwind::Continue) => Ok(true),
            Err(Unwind::Break) => Ok(false),
            Err(other) => Err(other),
        }
    }

    fn repeat(&mut self, node: &Node) -> Flow {
        let [test, body, step] = &node.operands[..] else {
            unreachable!("a `Loop` has three operands")
        };
        while self.long(test)? != 0 && self.turn(body, node.span)? {
            self.eval(step)?;
        }
        Ok(Value::NOTHING)
    }

    fn try_catch(&mut self, message: Option<Slot>, node: &Node) -> Flow {
        match self.eval(&node.operands[0]) {
            Err(Unwind::Error(error)) if !self.runtime.world.aborted && self.actions_left > 0 => {
                if let Some(slot) = message {
                    self.store(slot, 0, error.message().into(), node.span)?;
                }
                self.eval(&node.operands[1])
            }
            other => other,
        }
    }

    /// The arguments lie on the stack from `start`.
    fn call(&mut self, function: usize, start: usize, span: Span) -> Flow {
        let limit = self.runtime.world.limits.nesting;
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
        let (base, arguments) = (self.base, start..self.runtime.stack.len());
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
        (self.base, self.depth) = (base, self.depth - 1);
        match result {
            Err(Unwind::Return(value)) => Ok(value),
            Err(Unwind::Next) => fail(
                span,
                "all functions exhausted: `next` in a function passes on to its next overload",
            ),
            other => other,
        }
    }

    #[inline]
    fn enter(&mut self, function: usize, base: usize) -> Flow {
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
