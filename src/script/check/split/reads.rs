//! The operations that read the target, and the `Read` that each becomes.

use super::known::{self, Known, Path, Planned};
use super::{Setting, Splitter};
use crate::script::builtins::{Builtin, Needs};
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::program::{
    Access, Condition, Form, Function, Node, Op, Read, Root, Slot, SyscallField, Unplanned,
};
use crate::script::value::{Type, Value};
use crate::vars::Group;
use std::rc::Rc;

impl Splitter<'_> {
    fn at_place(&self) -> bool {
        matches!(self.setting, Setting::Place { .. })
    }

    fn is_dead(&self) -> bool {
        self.reached
            .iter()
            .any(|condition| condition.decide(&|_, _| None) == Some(false))
    }

    fn stop(&mut self, span: Span, why: &'static str) {
        if self.at_place() && !self.is_dead() {
            self.routine().stops.get_or_insert((span, why));
        }
    }

    fn read(&mut self, form: Form, module: Option<Rc<str>>, live: bool, span: Span) -> usize {
        if live {
            self.stop(span, "where this reads is not known until the handler runs");
        }
        let (module, live) = (
            module.filter(|name| !name.is_empty()),
            live || !self.at_place(),
        );
        let read = Read {
            form,
            like: None,
            module,
            live,
            reached: self.reached.clone(),
            span,
        };
        self.routine().reads.push(read);
        self.routine().reads.len() - 1
    }

    pub fn builtin(
        &mut self,
        builtin: &'static Builtin,
        node: &mut Node,
        arguments: &[Known],
    ) -> Known {
        match builtin.needs {
            Needs::Nothing => {}
            Needs::Clock => self.routine().reads_clock = true,
            Needs::Order => self.routine().shares_state = true,
            Needs::Stop(why) => self.stop(node.span, why),
            Needs::Capture(capture) => {
                let planned = known::plan_capture(capture, &node.operands, arguments)
                    .filter(|_| self.at_place());
                let live = planned.is_none();
                let direct = Planned {
                    form: Form::Direct(capture),
                    module: None,
                    result: Known::default(),
                };
                let Planned {
                    form,
                    module,
                    result,
                } = planned.unwrap_or(direct);
                node.op = Op::Builtin {
                    builtin,
                    read: Some(self.read(form, module, live, node.span)),
                };
                return if builtin.result() == Type::Long {
                    result
                } else {
                    Known::default()
                };
            }
        }
        Known::default()
    }

    pub fn unplanned(&mut self, what: &Unplanned, node: &mut Node) -> Result<Known> {
        let at_return = self.setting == Setting::Place { returns: true } && !self.at_entry;
        match what {
            Unplanned::Entry if at_return => {
                *node = node.operands.remove(0);
                self.save_at_entry(node)
            }
            Unplanned::Entry => Err(Diagnostic::semantic(
                node.span,
                "`@entry` works only in a `.return` probe",
            )
            .help("elsewhere, write the expression by itself")),
            _ if at_return && is_gone_by_return(node) => self.save_at_entry(node),
            Unplanned::Defined => self.defined(node),
            Unplanned::Access(access) => self.access(access, node),
            Unplanned::Whole(form) if self.at_place() => {
                node.op = Op::Read(self.read(form.clone(), None, false, node.span));
                Ok(Known::default())
            }
            Unplanned::Whole(_) => self.unavailable(node),
        }
    }

    fn save_at_entry(&mut self, node: &mut Node) -> Result<Known> {
        let mut local = None;
        node.each(&mut |node| {
            local = local.or(node
                .slot()
                .filter(|slot| matches!(slot, Slot::Local(_)))
                .map(|_| node.span))
        });
        if let Some(local) = local {
            return Err(Diagnostic::semantic(
                local,
                "this local does not exist yet when the function is entered",
            )
            .help("`$x` in a `.return` probe is read at entry; take the pointer first: `p = $x`"));
        }
        let saved = Node::new(
            Op::Saved(self.routines[1].roots.len()),
            Vec::new(),
            node.span,
        );
        let body = Node::new(Op::Return, vec![std::mem::replace(node, saved)], node.span);
        self.at_entry = true;
        let known = self.root(Function {
            locals: Vec::new(),
            body,
            fallthrough: Value::NOTHING,
            successor: None,
        })?;
        self.at_entry = false;
        Ok(Known {
            value: None,
            ..known
        })
    }

    /// A variable in a probe that has none. That is an error unless `@defined` guards it.
    fn unavailable(&mut self, node: &mut Node) -> Result<Known> {
        if self.is_dead() {
            *node = Node::nothing(node.span);
            return Ok(Known::default());
        }
        Err(Diagnostic::semantic(node.span, "this probe has no such variable").help(match self.setting {
            Setting::Syscall { .. } => "it has `$syscall`, `$arg1` to `$arg6`, and on return `$return`",
            _ => "the target's variables exist in `.function`, `.statement` and `.mark` probes",
        }))
    }

    fn syscall_field(&self, access: &Access) -> Option<SyscallField> {
        let (Setting::Syscall { returned }, Root::Variable(name)) = (self.setting, &access.root)
        else {
            return None;
        };
        let field = match name.as_bytes() {
            b"syscall" => SyscallField::Number,
            b"return" if returned => SyscallField::Result,
            [b'a', b'r', b'g', digit @ b'1'..=b'6'] => {
                SyscallField::Argument(usize::from(digit - b'1'))
            }
            _ => return None,
        };
        (access.steps.is_empty() && !access.address_of && access.pretty.is_none()).then_some(field)
    }

    fn access(&mut self, access: &Access, node: &mut Node) -> Result<Known> {
        if let Some(field) = self.syscall_field(access) {
            node.op = Op::Syscall(field);
            return Ok(Known::default());
        }
        if matches!(access.root, Root::Variable(_)) && !self.at_place() {
            return self.unavailable(node);
        }
        let operands = self.walk_all(&mut node.operands)?;
        // A plan knows where its own module lies and no other, so another module's global is read on the spot.
        let foreign = matches!(&access.root, Root::Global { module, .. } if !module.is_empty());
        let mut path = Path::new(&operands, foreign || !self.at_place());
        let Some(followed) = path.follow(access) else {
            return Err(Diagnostic::semantic(
                node.operands[0].span,
                "the type that this points to is not known",
            )
            .help("name it: `@cast(pointer, \"struct name\")->member`"));
        };
        let live = path.has_inputs || foreign;
        let form = match access.pretty {
            Some(depth) => Form::Pretty(followed.expr.clone(), depth),
            None => Form::Number(followed.expr.clone()),
        };
        let read = self.read(form, followed.module.clone(), live, node.span);
        let value = (!live && access.pretty.is_none() && path.like.is_none()).then_some(followed);
        self.routine().reads[read].like = path.like;
        node.op = Op::Read(read);
        Ok(Known {
            like: known::likeness(access, &operands),
            ..Known::of(value)
        })
    }

    /// `@defined(e)` asks only whether `e` has a meaning here, so it reads nothing.
    fn defined(&mut self, node: &mut Node) -> Result<Known> {
        let mut asked = node.operands.remove(0);
        self.reached.push(Condition::Fixed(false));
        self.walk(&mut asked)?;
        self.reached.pop();
        self.forget(&asked);
        let read = if let Op::Read(index) = asked.op {
            Some(&self.routine().reads[index])
        } else {
            None
        };
        let Some(Read {
            form: Form::Number(expr) | Form::Pretty(expr, _),
            module,
            like,
            ..
        }) = read
        else {
            // What is unavailable has become an empty block.
            let exists = !matches!(asked.op, Op::Block);
            *node = Node::constant(exists, node.span);
            return Ok(Known::constant(exists.into()));
        };
        let (form, module, like) = (Form::Defined(expr.clone()), module.clone(), like.clone());
        let read = self.read(form, module, false, node.span);
        self.routine().reads[read].like = like;
        node.op = Op::Read(read);
        Ok(Known::truth(Condition::Defined {
            read,
            at_entry: self.at_entry,
        }))
    }
}

/// Whether it names the parameters or locals of a function, which a `.return` probe sees as they were at entry.
fn is_gone_by_return(node: &Node) -> bool {
    let Op::Unplanned(what) = &node.op else {
        return false;
    };
    match &**what {
        Unplanned::Access(access) => {
            matches!(&access.root, Root::Variable(name) if name != "return" && name != "errno")
        }
        Unplanned::Whole(form) => matches!(form, Form::Group(group, _) if *group != Group::Return),
        Unplanned::Defined => is_gone_by_return(&node.operands[0]),
        Unplanned::Entry => false,
    }
}
