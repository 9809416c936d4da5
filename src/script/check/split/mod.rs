//! Splits a handler into what it reads from the target and the rest.
//!
//! A read whose address is known ahead goes into the site's plan: the engine captures it as the
//! thread passes, and the handler runs later, on the copy. Any other read needs the thread to be
//! stopped, which costs microseconds. So this pass works to know addresses. It interprets the
//! handler abstractly, keeping for each local either an expression over the target's state or
//! nothing. Whatever is assigned in a branch or a loop is forgotten around it. Each call gets its
//! own copy of the function, with what is known of that call's arguments, so a read inside a helper
//! is planned like one outside. Recursion, and calls past a budget, share one generic copy that
//! knows nothing.
//!
//! Planning a read that the handler then skips is harmless: a fault is kept as a value, and raised
//! only on use. But `$x` under `if (@defined($x))` must not be an error where there is no `x`, so
//! each read also notes the conditions under which it is reached.
//!
//! In a `.return` probe, `@entry(e)` and the function's own variables move into a second routine,
//! which runs at entry.

mod abstract_value;
mod access;
mod kernel;
mod reads;
mod unused;

use super::budget::{self, Budget};
use crate::kernel::{
    Tracepoint,
    syscalls::{self, SyscallDescription},
};
use crate::matcher::Trigger;
use crate::script::diagnostic::{Diagnostic, Result};
use crate::script::dialect::Dialect;
use crate::script::program::{
    CheckedFunction, Condition, FiresAt, GlobalVariable, HandlerRoutine, Node, Operation,
    RoutineKind, Storage,
};
use crate::script::value::ScriptValue;
use abstract_value::{AbstractValue, Symbolic};
use rustc_hash::{FxHashMap, FxHashSet};

/// How many copies of functions one handler gets, and how deep they go. Without a bound, a few
/// functions that each call the next twice would have exponentially many.
const MAX_COPIES: usize = 256;
const MAX_COPY_DEPTH: usize = 6;
/// A call that lies under this many nodes gets no copy of its own. This pass would recurse through
/// those nodes and then through the copy's, which could overflow our stack.
const MAX_COPY_HEIGHT: usize = 128;
/// How many conditions are kept for one read. Dropping the rest is safe, since the read then only
/// counts as reached more often.
const MAX_CONDITIONS: usize = 64;

/// The two routines of a handler.
#[derive(Default)]
pub struct SplitHandler {
    pub body: HandlerRoutine,
    pub entry: HandlerRoutine,
    /// With `--skip-badvars`: the error for the first variable that was made 0.
    pub skipped: Option<Diagnostic>,
}

/// What a handler is part of.
#[derive(Clone, Copy)]
pub struct WholeScript<'a> {
    pub functions: &'a [CheckedFunction],
    pub globals: &'a [GlobalVariable],
    pub dialect: &'a Dialect,
}

/// Splits the handler `root`, whose first `preamble` statements come from its aliases.
pub fn split(
    root: &CheckedFunction,
    preamble: usize,
    when: &FiresAt,
    WholeScript {
        functions,
        globals,
        dialect,
    }: WholeScript,
    budget: &mut Budget,
) -> Result<SplitHandler> {
    let mut root = root.clone();
    unused::drop_reads(&mut root.body, preamble);
    let mut splitter = Splitter {
        functions,
        globals,
        dialect,
        budget,
        height: 0,
        context: ProbeContext::of(when),
        routines: SplitHandler::default(),
        current: RoutineKind::Body,
        frames: Vec::new(),
        conditions: Vec::new(),
        generic_copies: FxHashMap::default(),
        unvisited: Vec::new(),
    };
    splitter.add_root(root)?;
    while let Some(copy) = splitter.unvisited.pop() {
        splitter.current = copy.routine;
        let mut function = functions[copy.original].clone();
        splitter.walk_function(Some(copy.original), &mut function, Vec::new())?;
        splitter.routine().functions[copy.index] = function;
    }
    Ok(splitter.routines)
}

/// What a handler has to read from.
#[derive(Clone, Copy)]
enum ProbeContext {
    /// No place that is known ahead, and perhaps no thread.
    Nowhere,
    Syscall {
        returned: bool,
        /// It is not `process.syscall`.
        is_named: bool,
        /// Which call, if it is only one.
        call: Option<&'static SyscallDescription>,
    },
    Tracepoint(&'static Tracepoint),
    Place {
        returns: bool,
    },
}

impl ProbeContext {
    fn of(when: &FiresAt) -> ProbeContext {
        let found = match when {
            FiresAt::Process(found) => found,
            FiresAt::Tracepoint(tracepoint) => return ProbeContext::Tracepoint(tracepoint),
            FiresAt::Syscalls(set) => {
                let call = match set.numbers[..] {
                    [number] => syscalls::numbered(number.into()),
                    _ => None,
                };
                return ProbeContext::Syscall {
                    returned: set.returns,
                    is_named: true,
                    call,
                };
            }
            _ => return ProbeContext::Nowhere,
        };
        let any_syscall = |returned| ProbeContext::Syscall {
            returned,
            is_named: false,
            call: None,
        };
        match found.point.trigger {
            Trigger::Code(_) => ProbeContext::Place {
                returns: found.entry_point().is_some(),
            },
            Trigger::Syscall => any_syscall(false),
            Trigger::SyscallReturn => any_syscall(true),
            _ => ProbeContext::Nowhere,
        }
    }
}

struct Splitter<'a> {
    functions: &'a [CheckedFunction],
    globals: &'a [GlobalVariable],
    dialect: &'a Dialect,
    budget: &'a mut Budget,
    /// How many nodes are being walked at once, through all calls.
    height: usize,
    context: ProbeContext,
    routines: SplitHandler,
    /// The routine that is being built.
    current: RoutineKind,
    frames: Vec<AbstractFrame>,
    /// What must hold for control to reach the node that is being walked.
    conditions: Vec<Condition>,
    /// By routine and original function, the index of the copy that knows nothing of its arguments.
    generic_copies: FxHashMap<(RoutineKind, usize), usize>,
    /// Those of them that are still to be walked.
    unvisited: Vec<GenericCopy>,
}

struct GenericCopy {
    routine: RoutineKind,
    /// Its index among the script's functions.
    original: usize,
    /// Its index among the routine's.
    index: usize,
}

/// A function that is being walked.
struct AbstractFrame {
    /// Its index among the script's functions, or `None` for a root.
    original: Option<usize>,
    locals: Vec<AbstractValue>,
    /// The value of each `return` so far.
    returned: Vec<AbstractValue>,
    /// The locals that have been given pointers of two types.
    ambiguous: FxHashSet<usize>,
}

impl Splitter<'_> {
    fn routine(&mut self) -> &mut HandlerRoutine {
        match self.current {
            RoutineKind::Body => &mut self.routines.body,
            RoutineKind::Entry => &mut self.routines.entry,
        }
    }

    fn frame(&mut self) -> &mut AbstractFrame {
        self.frames.last_mut().expect("a node is in a function")
    }

    /// Adds a function to the routine, and gives its index there.
    fn add_function(&mut self, function: CheckedFunction) -> usize {
        let functions = &mut self.routine().functions;
        functions.push(function);
        functions.len() - 1
    }

    fn add_root(&mut self, mut function: CheckedFunction) -> Result<AbstractValue> {
        let result = self.walk_function(None, &mut function, Vec::new())?;
        let index = self.add_function(function);
        self.routine().roots.push(index);
        Ok(result)
    }

    /// Walks a copy of a function, given what is known of its arguments, and says what is known of
    /// its result.
    fn walk_function(
        &mut self,
        original: Option<usize>,
        copy: &mut CheckedFunction,
        arguments: Vec<AbstractValue>,
    ) -> Result<AbstractValue> {
        let mut locals = arguments;
        locals.resize(copy.locals.len(), AbstractValue::default());
        self.frames.push(AbstractFrame {
            original,
            locals,
            returned: Vec::new(),
            ambiguous: FxHashSet::default(),
        });
        self.walk(&mut copy.body)?;
        let mut returned = self.frames.pop().expect("it was pushed above").returned;
        if let Some(successor) = copy.successor {
            copy.successor = Some(self.generic_copy(successor));
        }
        let has_one_result =
            returned.len() == 1 && always_leaves(&copy.body) && copy.successor.is_none();
        if has_one_result {
            return Ok(returned.remove(0));
        }
        Ok(self.one_of(returned))
    }

    /// What is known of a value that is one of these: at most its type.
    fn one_of(&self, values: Vec<AbstractValue>) -> AbstractValue {
        let mut types = values.into_iter().filter_map(|value| value.typed_like);
        let first = types.next();
        AbstractValue::only_typed(
            first.filter(|first| !types.any(|other| self.conflict(first, &other))),
        )
    }

    /// In SystemTap, what is given pointers of two types has no type.
    fn conflict(&self, one: &Symbolic, other: &Symbolic) -> bool {
        self.dialect.is_stap && one.is_cast_to_other_type_than(other)
    }

    /// Notes that a local is given a value, and says what is then known of it.
    fn store_local(&mut self, index: usize, new: AbstractValue) -> AbstractValue {
        let old_type = self.frame().locals[index].typed_like.take();
        if let (Some(old), Some(new)) = (&old_type, &new.typed_like)
            && self.conflict(old, new)
        {
            self.frame().ambiguous.insert(index);
        }
        let frame = self.frame();
        // The condition is dropped, since through locals one could be built up without bound.
        frame.locals[index] = AbstractValue {
            typed_like: new
                .typed_like
                .or(old_type)
                .filter(|_| !frame.ambiguous.contains(&index)),
            ..AbstractValue::of(new.value)
        };
        frame.locals[index].clone()
    }

    /// The index of the routine's copy of a function that knows nothing of its arguments.
    fn generic_copy(&mut self, original: usize) -> usize {
        let routine = self.current;
        if let Some(&index) = self.generic_copies.get(&(routine, original)) {
            return index;
        }
        let index = self.add_function(self.functions[original].clone());
        self.generic_copies.insert((routine, original), index);
        self.unvisited.push(GenericCopy {
            routine,
            original,
            index,
        });
        index
    }

    /// Gives the index of the copy that a call is to run, and what is known of its result.
    fn call(
        &mut self,
        original: usize,
        mut arguments: Vec<AbstractValue>,
    ) -> Result<(usize, AbstractValue)> {
        let recurses = self
            .frames
            .iter()
            .any(|frame| frame.original == Some(original));
        let is_deep = self.frames.len() > MAX_COPY_DEPTH || self.height > MAX_COPY_HEIGHT;
        if recurses || is_deep || self.routine().functions.len() > MAX_COPIES {
            return Ok((self.generic_copy(original), AbstractValue::default()));
        }
        for argument in &mut arguments {
            // A compound condition could double in size at each call.
            if matches!(argument.truth, Condition::Not(_) | Condition::And(_)) {
                argument.truth = Condition::Unknown;
            }
        }
        let mut copy = self.functions[original].clone();
        let result = self.walk_function(Some(original), &mut copy, arguments)?;
        Ok((self.add_function(copy), result))
    }

    /// Replaces the reads under a node, and says what is known of its value.
    fn walk(&mut self, node: &mut Node) -> Result<AbstractValue> {
        let may_read = matches!(node.op, Operation::Unplanned(_) | Operation::Builtin { .. });
        self.budget
            .spend(if may_read { budget::READ } else { 1 }, node.span)?;
        self.height += 1;
        let known = self.walk_operation(node);
        self.height -= 1;
        known
    }

    fn walk_operation(&mut self, node: &mut Node) -> Result<AbstractValue> {
        let operands = &mut node.operands[..];
        match &node.op {
            Operation::Block => {
                let outer_conditions = self.conditions.len();
                self.walk_all(operands)?;
                self.conditions.truncate(outer_conditions);
            }
            Operation::If => return self.branch(operands),
            Operation::And | Operation::Or => {
                return self.short_circuit(matches!(node.op, Operation::And), operands);
            }
            Operation::Loop | Operation::Foreach(_) | Operation::Try { .. } => {
                self.routine().shares_state |= matches!(node.op, Operation::Foreach(_));
                self.forget(node);
                for operand in &mut node.operands {
                    self.walk_if(operand, Condition::Unknown)?;
                }
            }
            Operation::Unplanned(what) => return self.unplanned(&what.clone(), node),
            _ => {
                let operands = self.walk_all(operands)?;
                return self.apply(node, operands);
            }
        }
        Ok(AbstractValue::default())
    }

    fn walk_all(&mut self, nodes: &mut [Node]) -> Result<Vec<AbstractValue>> {
        let mut known = Vec::with_capacity(nodes.len());
        for node in nodes {
            known.push(self.walk(node)?);
        }
        Ok(known)
    }

    fn assume(&mut self, condition: Condition) {
        if !matches!(condition, Condition::Unknown) && self.conditions.len() < MAX_CONDITIONS {
            self.conditions.push(condition);
        }
    }

    /// Walks a node that runs only if `condition` holds, and perhaps only in part.
    fn walk_if(&mut self, node: &mut Node, condition: Condition) -> Result<AbstractValue> {
        let outer_conditions = self.conditions.len();
        self.assume(condition);
        let known = self.walk(node)?;
        self.conditions.truncate(outer_conditions);
        self.forget(node);
        Ok(known)
    }

    /// Forgets the values of the locals that `node` assigns, but not their types.
    fn forget(&mut self, node: &Node) {
        let mut assigned: Vec<Storage> = Vec::new();
        node.each(&mut |node| match &node.op {
            Operation::Store(slot, _)
            | Operation::Increment { slot, .. }
            | Operation::Delete(slot)
            | Operation::Try {
                message: Some(slot),
            } => assigned.push(*slot),
            Operation::Foreach(foreach) => {
                assigned.extend(&foreach.keys);
                assigned.extend(foreach.value);
            }
            _ => {}
        });
        for variable in assigned {
            if let Storage::Local(index) = variable {
                let local = &mut self.frame().locals[index];
                *local = AbstractValue::only_typed(local.typed_like.take());
            }
        }
    }

    /// Walks a chain of `if`s, or a `?:`.
    fn branch(&mut self, operands: &mut [Node]) -> Result<AbstractValue> {
        let (arms, [otherwise]) = operands.as_chunks_mut() else {
            unreachable!("an `If` ends with its `else`")
        };
        let outer_conditions = self.conditions.len();
        let mut first_test = None;
        let mut results = Vec::new();
        for [test, then] in &mut *arms {
            let holds = self.walk(test)?.truth;
            results.push(self.walk_if(then, holds.clone())?);
            self.assume(holds.clone().negated());
            first_test.get_or_insert(holds);
        }
        results.push(self.walk_if(otherwise, Condition::Unknown)?);
        self.conditions.truncate(outer_conditions);
        // Only the first test is certain to have run.
        for [test, _] in &arms[1..] {
            self.forget(test);
        }
        // After `if (test) next`, the test is false to the end of the enclosing block.
        let first_test = first_test.unwrap_or_default();
        let [_, first_branch] = &arms[0];
        if always_leaves(first_branch) {
            self.assume(first_test.negated());
        } else if arms.len() == 1 && always_leaves(otherwise) {
            self.assume(first_test);
        }
        Ok(self.one_of(results))
    }

    fn short_circuit(&mut self, is_and: bool, operands: &mut [Node]) -> Result<AbstractValue> {
        // `a || b` is `!(!a && !b)`.
        let flip = |condition: Condition| {
            if is_and {
                condition
            } else {
                condition.negated()
            }
        };
        let left = flip(self.walk(&mut operands[0])?.truth);
        let right = flip(self.walk_if(&mut operands[1], left.clone())?.truth);
        Ok(AbstractValue::truth(flip(left.and(right))))
    }

    /// What is known of an operation that runs all its operands first, given what is known of them.
    fn apply(
        &mut self,
        node: &mut Node,
        mut operands: Vec<AbstractValue>,
    ) -> Result<AbstractValue> {
        let mut last = || operands.pop().unwrap_or_default();
        Ok(match node.op {
            Operation::Const(ScriptValue::Long(number)) => AbstractValue::constant(number),
            Operation::Load(Storage::Local(index)) => self.frame().locals[index].clone(),
            Operation::Load(Storage::Global(index)) if !self.globals[index].is_written => {
                match self.globals[index].initial {
                    ScriptValue::Long(number) => AbstractValue::constant(number),
                    ScriptValue::Text(_) => AbstractValue::default(),
                }
            }
            Operation::Store(Storage::Local(index), op) => {
                let new = match op {
                    Some(op) => self.frame().locals[index].clone().binary(op, last()),
                    None => last(),
                };
                self.store_local(index, new)
            }
            Operation::Increment {
                slot: Storage::Local(_),
                ..
            }
            | Operation::Delete(Storage::Local(_)) => {
                self.forget(node);
                AbstractValue::default()
            }
            Operation::Sequence => last(),
            Operation::Unary(op) => last().unary(op),
            Operation::Binary(op) => {
                let right = last();
                last().binary(op, right)
            }
            Operation::Return => {
                let value = last();
                self.frame().returned.push(value);
                AbstractValue::default()
            }
            Operation::Call(original) => {
                let (copy, result) = self.call(original, operands)?;
                node.op = Operation::Call(copy);
                result
            }
            Operation::Builtin { builtin, .. } => self.builtin(builtin, node, &operands),
            Operation::Load(_)
            | Operation::Store(..)
            | Operation::Increment { .. }
            | Operation::Delete(_)
            | Operation::Contains(_)
            | Operation::Extract(..) => {
                self.routine().shares_state = true;
                AbstractValue::default()
            }
            _ => AbstractValue::default(),
        })
    }
}

/// Whether control never passes from the statement to the one after it.
fn always_leaves(statement: &Node) -> bool {
    match statement.op {
        Operation::Next | Operation::Return => true,
        Operation::Block => statement.operands.last().is_some_and(always_leaves),
        _ => false,
    }
}
