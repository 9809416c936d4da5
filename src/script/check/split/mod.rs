//! Splits a handler into what it reads from the target and the rest.
//!
//! A read whose address is known ahead goes into the site's plan: the engine captures it as the thread passes, and
//! the handler runs later, on the copy. Any other read needs the thread to wait, which costs microseconds. So this
//! pass works to know addresses. It interprets the handler abstractly, keeping for each local either an expression
//! over the target's state or nothing. Whatever is assigned in a branch or a loop is forgotten around it. Each call
//! gets its own copy of the function, with what is known of that call's arguments, so a read inside a helper is
//! planned like one outside. Recursion, and calls past a budget, share one copy that knows nothing.
//!
//! Planning a read that the handler then skips is harmless: a fault is kept as a value, and raised only on use.
//! But `$x` under `if (@defined($x))` must not be an error where there is no `x`, so each read also notes the
//! conditions under which it is reached.
//!
//! In a `.return` probe, `@entry(e)` and the function's own variables move into a second routine that runs at entry.

mod known;
mod reads;
mod unused;

use super::budget::{self, Budget};
use crate::matcher::Trigger;
use crate::script::diagnostic::Result;
use crate::script::program::{Condition, Function, Global, Node, Op, Routine, Slot, When};
use crate::script::value::Value;
use known::{Known, and, not};
use rustc_hash::FxHashMap;

/// Copies of functions that one handler gets, and how deep they go.
const MAX_COPIES: usize = 256;
const MAX_COPY_DEPTH: usize = 6;
/// A call that lies under this many nodes gets no copy, whose own height would come on top of theirs on our stack.
const MAX_COPY_HEIGHT: usize = 128;
/// Conditions that are kept for one read. With fewer, it only counts as reached more often.
const MAX_CONDITIONS: usize = 64;

/// The body and the entry routine of a handler. The first `preamble` statements of `root` come from its aliases.
pub fn split(
    root: &Function,
    preamble: usize,
    when: &When,
    functions: &[Function],
    globals: &[Global],
    budget: &mut Budget,
) -> Result<[Routine; 2]> {
    let mut root = root.clone();
    unused::drop_reads(&mut root.body, preamble);
    let mut splitter = Splitter {
        functions,
        globals,
        budget,
        height: 0,
        setting: Setting::of(when),
        routines: Default::default(),
        at_entry: false,
        frames: Vec::new(),
        reached: Vec::new(),
        shared: FxHashMap::default(),
        pending: Vec::new(),
    };
    splitter.root(root)?;
    while let Some((at_entry, original, copy)) = splitter.pending.pop() {
        splitter.at_entry = at_entry;
        let mut function = functions[original].clone();
        splitter.function(Some(original), &mut function, Vec::new())?;
        splitter.routine().functions[copy] = function;
    }
    Ok(splitter.routines)
}

/// What a handler has to read from.
#[derive(Clone, Copy, PartialEq)]
enum Setting {
    /// No place that is known ahead, and perhaps no thread.
    Nowhere,
    Syscall {
        returned: bool,
    },
    Place {
        returns: bool,
    },
}

impl Setting {
    fn of(when: &When) -> Setting {
        let When::Process(found) = when else {
            return Setting::Nowhere;
        };
        match found.point.trigger {
            Trigger::Code(_) => Setting::Place {
                returns: found.entry_point().is_some(),
            },
            Trigger::Syscall => Setting::Syscall { returned: false },
            Trigger::SyscallReturn => Setting::Syscall { returned: true },
            _ => Setting::Nowhere,
        }
    }
}

struct Splitter<'a> {
    functions: &'a [Function],
    globals: &'a [Global],
    budget: &'a mut Budget,
    /// The nodes that are being gone over, through all calls.
    height: usize,
    setting: Setting,
    /// The body, and the entry routine.
    routines: [Routine; 2],
    at_entry: bool,
    frames: Vec<Frame>,
    reached: Vec<Condition>,
    /// For each routine, the copies of functions that know nothing of their arguments.
    shared: FxHashMap<(bool, usize), usize>,
    /// Those still to be gone over: in which routine, of which function, and under which index.
    pending: Vec<(bool, usize, usize)>,
}

struct Frame {
    original: Option<usize>,
    locals: Vec<Known>,
    returned: Vec<Known>,
}

impl Splitter<'_> {
    fn routine(&mut self) -> &mut Routine {
        &mut self.routines[usize::from(self.at_entry)]
    }

    fn frame(&mut self) -> &mut Frame {
        self.frames.last_mut().expect("a node is in a function")
    }

    fn add(&mut self, function: Function) -> usize {
        let functions = &mut self.routine().functions;
        functions.push(function);
        functions.len() - 1
    }

    fn root(&mut self, mut function: Function) -> Result<Known> {
        let result = self.function(None, &mut function, Vec::new())?;
        let index = self.add(function);
        self.routine().roots.push(index);
        Ok(result)
    }

    /// Goes over a copy of a function, given what is known of its arguments.
    fn function(
        &mut self,
        original: Option<usize>,
        copy: &mut Function,
        mut locals: Vec<Known>,
    ) -> Result<Known> {
        locals.resize(copy.locals.len(), Known::default());
        self.frames.push(Frame {
            original,
            locals,
            returned: Vec::new(),
        });
        self.walk(&mut copy.body)?;
        let mut returned = self
            .frames
            .pop()
            .map(|frame| frame.returned)
            .unwrap_or_default();
        let is_certain = returned.len() == 1 && leaves(&copy.body) && copy.successor.is_none();
        copy.successor = copy.successor.map(|successor| self.shared_copy(successor));
        let like = returned.iter().find_map(|known| known.like.clone());
        Ok(Known {
            like,
            ..returned.pop().filter(|_| is_certain).unwrap_or_default()
        })
    }

    fn shared_copy(&mut self, original: usize) -> usize {
        if let Some(&copy) = self.shared.get(&(self.at_entry, original)) {
            return copy;
        }
        let copy = self.add(self.functions[original].clone());
        self.shared.insert((self.at_entry, original), copy);
        self.pending.push((self.at_entry, original, copy));
        copy
    }

    fn call(&mut self, original: usize, mut arguments: Vec<Known>) -> Result<(usize, Known)> {
        let recurses = self
            .frames
            .iter()
            .any(|frame| frame.original == Some(original));
        let is_deep = self.frames.len() > MAX_COPY_DEPTH || self.height > MAX_COPY_HEIGHT;
        if recurses || is_deep || self.routine().functions.len() > MAX_COPIES {
            return Ok((self.shared_copy(original), Known::default()));
        }
        // A compound condition could be multiplied at each call.
        for argument in arguments
            .iter_mut()
            .filter(|it| matches!(it.truth, Condition::Not(_) | Condition::And(_)))
        {
            argument.truth = Condition::Unknown;
        }
        let mut copy = self.functions[original].clone();
        let result = self.function(Some(original), &mut copy, arguments)?;
        Ok((self.add(copy), result))
    }

    fn walk(&mut self, node: &mut Node) -> Result<Known> {
        let may_read = matches!(node.op, Op::Unplanned(_) | Op::Builtin { .. });
        self.budget
            .spend(if may_read { budget::READ } else { 1 }, node.span)?;
        self.height += 1;
        let known = self.walk_operation(node);
        self.height -= 1;
        known
    }

    fn walk_operation(&mut self, node: &mut Node) -> Result<Known> {
        let operands = &mut node.operands[..];
        match &node.op {
            Op::Block => {
                let conditions = self.reached.len();
                self.walk_all(operands)?;
                self.reached.truncate(conditions);
            }
            Op::If => return self.branch(operands),
            Op::And | Op::Or => return self.short_circuit(matches!(node.op, Op::And), operands),
            Op::Loop | Op::Foreach(_) | Op::Try { .. } => {
                self.routine().shares_state |= matches!(node.op, Op::Foreach(_));
                self.forget(node);
                for operand in &mut node.operands {
                    self.maybe(operand, Condition::Unknown)?;
                }
            }
            Op::Unplanned(what) => return self.unplanned(&what.clone(), node),
            _ => {
                let operands = self.walk_all(operands)?;
                return self.apply(node, operands);
            }
        }
        Ok(Known::default())
    }

    fn walk_all(&mut self, nodes: &mut [Node]) -> Result<Vec<Known>> {
        let mut known = Vec::with_capacity(nodes.len());
        for node in nodes {
            known.push(self.walk(node)?);
        }
        Ok(known)
    }

    fn assume(&mut self, condition: Condition) {
        if !matches!(condition, Condition::Unknown) && self.reached.len() < MAX_CONDITIONS {
            self.reached.push(condition);
        }
    }

    /// Goes over a node that runs only if `condition` holds, and perhaps only in part.
    fn maybe(&mut self, node: &mut Node, condition: Condition) -> Result<Known> {
        let conditions = self.reached.len();
        self.assume(condition);
        let known = self.walk(node)?;
        self.reached.truncate(conditions);
        self.forget(node);
        Ok(known)
    }

    /// Forgets the values of the locals that `node` assigns, but not their types.
    fn forget(&mut self, node: &Node) {
        let locals = &mut self.frame().locals;
        let mut forget = |slot: &Slot| {
            if let Slot::Local(index) = *slot {
                locals[index] = Known {
                    like: locals[index].like.take(),
                    ..Known::default()
                };
            }
        };
        node.each(&mut |node| match &node.op {
            Op::Store(slot, _)
            | Op::Step { slot, .. }
            | Op::Delete(slot)
            | Op::Try {
                message: Some(slot),
            } => forget(slot),
            Op::Foreach(foreach) => foreach
                .keys
                .iter()
                .chain(&foreach.value)
                .for_each(&mut forget),
            _ => {}
        });
    }

    fn branch(&mut self, operands: &mut [Node]) -> Result<Known> {
        let (arms, [otherwise]) = operands.as_chunks_mut() else {
            unreachable!("an `If` ends with its `else`")
        };
        let (conditions, mut first, mut like) = (self.reached.len(), None, None);
        for [test, then] in &mut *arms {
            let holds = self.walk(test)?.truth;
            like = like.or(self.maybe(then, holds.clone())?.like);
            self.assume(not(holds.clone()));
            first.get_or_insert(holds);
        }
        like = like.or(self.maybe(otherwise, Condition::Unknown)?.like);
        self.reached.truncate(conditions);
        arms[1..].iter().for_each(|[test, _]| self.forget(test));
        // These last to the end of the enclosing block.
        let first = first.unwrap_or_default();
        if leaves(&arms[0][1]) {
            self.assume(not(first));
        } else if arms.len() == 1 && leaves(otherwise) {
            self.assume(first);
        }
        Ok(Known {
            like,
            ..Known::default()
        })
    }

    fn short_circuit(&mut self, is_and: bool, operands: &mut [Node]) -> Result<Known> {
        // `a || b` is `!(!a && !b)`.
        let flip = |condition| if is_and { condition } else { not(condition) };
        let left = flip(self.walk(&mut operands[0])?.truth);
        let right = flip(self.maybe(&mut operands[1], left.clone())?.truth);
        Ok(Known::truth(flip(and(left, right))))
    }

    /// An operation that runs all its operands first.
    fn apply(&mut self, node: &mut Node, mut operands: Vec<Known>) -> Result<Known> {
        let mut last = || operands.pop().unwrap_or_default();
        Ok(match node.op {
            Op::Const(Value::Long(number)) => Known::constant(number),
            Op::Load(Slot::Local(index)) => self.frame().locals[index].clone(),
            Op::Load(Slot::Global(index)) if !self.globals[index].is_written => {
                match self.globals[index].initial {
                    Value::Long(number) => Known::constant(number),
                    Value::Text(_) => Known::default(),
                }
            }
            Op::Store(Slot::Local(index), op) => {
                let local = &mut self.frame().locals[index];
                let new = if let Some(op) = op {
                    local.clone().binary(op, last())
                } else {
                    last()
                };
                // A condition that is kept in locals could be built up without bound.
                *local = Known {
                    like: new.like.or(local.like.take()),
                    ..Known::of(new.value)
                };
                local.clone()
            }
            Op::Step {
                slot: Slot::Local(_),
                ..
            }
            | Op::Delete(Slot::Local(_)) => {
                self.forget(node);
                Known::default()
            }
            Op::Unary(op) => last().unary(op),
            Op::Binary(op) => {
                let right = last();
                last().binary(op, right)
            }
            Op::Return => {
                let value = last();
                self.frame().returned.push(value);
                Known::default()
            }
            Op::Call(original) => {
                let (copy, result) = self.call(original, operands)?;
                node.op = Op::Call(copy);
                result
            }
            Op::Builtin { builtin, .. } => self.builtin(builtin, node, &operands),
            Op::Load(_)
            | Op::Store(..)
            | Op::Step { .. }
            | Op::Delete(_)
            | Op::Contains(_)
            | Op::Extract(..) => {
                self.routine().shares_state = true;
                Known::default()
            }
            _ => Known::default(),
        })
    }
}

/// Whether control never passes from the statement to the one after it.
fn leaves(statement: &Node) -> bool {
    match statement.op {
        Op::Next | Op::Return => true,
        Op::Block => statement.operands.last().is_some_and(leaves),
        _ => false,
    }
}
