//! The operations that read the target, and the `TargetRead` that each becomes.

use super::abstract_value::AbstractValue;
use super::access::{AccessBuilder, expression_of_same_type, plan_capture};
use super::{ProbeContext, Splitter};
use crate::script::builtins::{Builtin, BuiltinNeeds};
use crate::script::capture::BuiltinCapture;
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::format::FormatPiece;
use crate::script::program::{
    Access, AccessRoot, CheckedFunction, Condition, Node, Operation, ReadForm, RoutineKind,
    StopReason, Storage, TargetRead, Unplanned,
};
use crate::script::value::{ScriptType, ScriptValue};
use crate::vars::Group;
use std::rc::Rc;

impl Splitter<'_> {
    fn is_at_place(&self) -> bool {
        matches!(self.context, ProbeContext::Place { .. })
    }

    /// Whether control never comes here, at any place.
    pub fn is_unreachable(&self) -> bool {
        let mut conditions = self.conditions.iter();
        conditions.any(|condition| condition.decide(&|_, _| None) == Some(false))
    }

    /// Notes that the thread must be stopped at the handler's sites.
    fn require_stop(&mut self, span: Span, why: &'static str) {
        if self.is_at_place() && !self.is_unreachable() {
            self.routine().stops.get_or_insert(StopReason { span, why });
        }
    }

    /// Adds a read to the routine, and gives its index. It is `live` if it depends on the script's
    /// state.
    fn add_read(
        &mut self,
        form: ReadForm,
        module: Option<Rc<str>>,
        live: bool,
        span: Span,
    ) -> usize {
        if live {
            self.require_stop(span, "where this reads is not known until the handler runs");
        }
        let read = TargetRead {
            form,
            typed_like: None,
            module: module.filter(|name| !name.is_empty()),
            // Without a site there is no plan that could capture it.
            live: live || !self.is_at_place(),
            conditions: self.conditions.clone(),
            span,
        };
        let reads = &mut self.routine().reads;
        reads.push(read);
        reads.len() - 1
    }

    /// Notes what a call of a built-in needs, and says what is known of its result.
    pub fn builtin(
        &mut self,
        builtin: &'static Builtin,
        node: &mut Node,
        arguments: &[AbstractValue],
    ) -> AbstractValue {
        match builtin.needs {
            BuiltinNeeds::Nothing
            | BuiltinNeeds::NoEffect
            | BuiltinNeeds::Credentials
            | BuiltinNeeds::CommandLine
            | BuiltinNeeds::Kernel(_) => {}
            BuiltinNeeds::SameAsFirstArgument => return arguments[0].clone(),
            BuiltinNeeds::Processor => self.require_stop(
                node.span,
                "the processor is known only of a thread that waits",
            ),
            BuiltinNeeds::Clock => self.routine().reads_clock = true,
            BuiltinNeeds::Order => self.routine().shares_state = true,
            BuiltinNeeds::Stop(why) => self.require_stop(node.span, why),
            BuiltinNeeds::Capture(capture) => {
                let (read, result) = self.add_capture(capture, node, arguments);
                node.op = Operation::Builtin {
                    builtin,
                    read: Some(read),
                };
                if builtin.result() == ScriptType::Long {
                    return result;
                }
            }
        }
        AbstractValue::default()
    }

    /// Adds the read of a built-in. Gives its index, and what is known of its value.
    fn add_capture(
        &mut self,
        capture: BuiltinCapture,
        call: &Node,
        arguments: &[AbstractValue],
    ) -> (usize, AbstractValue) {
        if self.is_at_place()
            && let Some(planned) = plan_capture(capture, &call.operands, arguments)
        {
            let read = self.add_read(planned.form, planned.module, false, call.span);
            return (read, planned.result);
        }
        let read = self.add_read(ReadForm::Direct(capture), None, true, call.span);
        (read, AbstractValue::default())
    }

    /// Replaces a use of the target's variables, and says what is known of its value.
    pub fn unplanned(&mut self, what: &Unplanned, node: &mut Node) -> Result<AbstractValue> {
        let is_in_body = self.current == RoutineKind::Body;
        let is_at_return =
            is_in_body && matches!(self.context, ProbeContext::Place { returns: true });
        let is_after_syscall = is_in_body
            && matches!(
                self.context,
                ProbeContext::Syscall {
                    returned: true,
                    is_named: true,
                    ..
                }
            );
        match what {
            Unplanned::Entry if is_at_return || is_after_syscall => {
                *node = node.operands.remove(0);
                self.save_at_entry(node)
            }
            Unplanned::Entry => {
                let message = "`@entry` works only in a `.return` probe";
                Err(Diagnostic::semantic(node.span, message)
                    .help("elsewhere, write the expression by itself"))
            }
            _ if is_at_return && names_parameter_or_local(node) => self.save_at_entry(node),
            Unplanned::Defined => self.defined(node),
            Unplanned::Access(access) => self.access(access, node),
            Unplanned::Whole(form) if self.is_at_place() => {
                node.op = Operation::Read(self.add_read(form.clone(), None, false, node.span));
                Ok(AbstractValue::default())
            }
            Unplanned::Whole(form) => match self.whole_of_event(form, node.span) {
                Ok(Some(text)) => {
                    *node = text;
                    Ok(AbstractValue::default())
                }
                _ => self.unavailable(node),
            },
        }
    }

    /// Moves an expression into the entry routine, and leaves in its place the value saved there.
    fn save_at_entry(&mut self, node: &mut Node) -> Result<AbstractValue> {
        if let Some(local) = first_local(node) {
            let message = "this local does not exist yet when the function is entered";
            return Err(Diagnostic::semantic(local, message).help(
                "`$x` in a `.return` probe is read at entry; take the pointer first: `p = $x`",
            ));
        }
        let span = node.span;
        let saved = Operation::Saved(self.routines.entry.roots.len());
        let expression = std::mem::replace(node, Node::new(saved, Vec::new(), span));
        let function = CheckedFunction {
            locals: Vec::new(),
            body: Node::new(Operation::Return, vec![expression], span),
            fallthrough: ScriptValue::NOTHING,
            successor: None,
        };
        self.current = RoutineKind::Entry;
        let at_entry = self.add_root(function)?;
        self.current = RoutineKind::Body;
        // The same expression would have another value at the return.
        Ok(AbstractValue {
            value: None,
            ..at_entry
        })
    }

    /// A variable in a probe that has none. That is an error unless `@defined` guards it.
    fn unavailable(&mut self, node: &mut Node) -> Result<AbstractValue> {
        if self.is_unreachable() {
            *node = Node::nothing(node.span);
            return Ok(AbstractValue::default());
        }
        let help = match self.context {
            ProbeContext::Syscall { .. } => {
                let mut names = self.event_variables();
                names.insert(0, "syscall".into());
                format!("it has `${}`, and on return `$return`", names.join("`, `$"))
            }
            _ => "the target's variables exist in `.function`, `.statement` and `.mark` probes"
                .into(),
        };
        let error = Diagnostic::semantic(node.span, "this probe has no such variable").help(help);
        self.skip_or_fail(node, error)?;
        Ok(AbstractValue::default())
    }

    /// With `--skip-badvars`, replaces a use of a variable that cannot be read. Otherwise it fails.
    pub fn skip_or_fail(&mut self, node: &mut Node, error: Diagnostic) -> Result<()> {
        if !self.dialect.skips_bad_variables {
            return Err(error);
        }
        let is_number = matches!(&node.op, Operation::Unplanned(what)
            if matches!(&**what, Unplanned::Access(Access { pretty: None, .. })));
        *node = if is_number {
            Node::constant(0, node.span)
        } else {
            Node::constant("?", node.span)
        };
        self.routines.skipped.get_or_insert(error);
        Ok(())
    }

    fn access(&mut self, access: &Access, node: &mut Node) -> Result<AbstractValue> {
        if let AccessRoot::Variable(name) = &access.root
            && access.steps.is_empty()
            && !access.address_of
            && let Some(value) = self.syscall_variable(name, node.span)
        {
            *node = match access.pretty {
                Some(_) => Node::new(
                    Operation::Print {
                        pieces: [FormatPiece::Plain].into(),
                        to_string: true,
                    },
                    vec![value],
                    node.span,
                ),
                None => value,
            };
            return Ok(AbstractValue::default());
        }
        let operands = self.walk_all(&mut node.operands)?;
        if self.is_of_kernel(access, &operands) {
            return self.kernel_access(access, node, &operands);
        }
        if matches!(access.root, AccessRoot::Variable(_)) && !self.is_at_place() {
            return self.unavailable(node);
        }

        // A plan knows where its own module lies and no other, so another module's global is read
        // from the stopped thread.
        let is_foreign =
            matches!(&access.root, AccessRoot::Global { module, .. } if !module.is_empty());
        let mut builder = AccessBuilder::new(&operands, is_foreign || !self.is_at_place());
        let Some(built) = builder.build(access) else {
            let message = "the type that this points to is not known";
            return Err(Diagnostic::semantic(node.operands[0].span, message)
                .help("name it: `@cast(pointer, \"struct name\")->member`"));
        };
        let live = builder.has_inputs || is_foreign;
        let form = match access.pretty {
            Some(depth) => ReadForm::Pretty(built.expr.clone(), depth),
            None => ReadForm::Number(built.expr.clone()),
        };
        let read = self.add_read(form, built.module.clone(), live, node.span);
        node.op = Operation::Read(read);

        let mut result = AbstractValue::default();
        let is_plannable_number = !live && access.pretty.is_none() && builder.typed_like.is_none();
        if is_plannable_number {
            result = AbstractValue::of(Some(built));
        }
        result.typed_like = expression_of_same_type(access, &operands);
        self.routine().reads[read].typed_like = builder.typed_like;
        Ok(result)
    }

    /// `@defined(e)` asks only whether `e` has a meaning here, so it reads nothing.
    fn defined(&mut self, node: &mut Node) -> Result<AbstractValue> {
        let mut asked = node.operands.remove(0);
        self.conditions.push(Condition::Fixed(false));
        self.walk(&mut asked)?;
        self.conditions.pop();
        self.forget(&asked);

        if let Operation::Read(index) = asked.op
            && let asked_read = &self.routine().reads[index]
            && let ReadForm::Number(expr) | ReadForm::Pretty(expr, _) = &asked_read.form
        {
            let form = ReadForm::Defined(expr.clone());
            let module = asked_read.module.clone();
            let typed_like = asked_read.typed_like.clone();
            let read = self.add_read(form, module, false, node.span);
            self.routine().reads[read].typed_like = typed_like;
            node.op = Operation::Read(read);
            return Ok(AbstractValue::truth(Condition::Defined {
                read,
                routine: self.current,
            }));
        }
        // The answer is the same at every place. What is unavailable has become an empty block.
        let exists = !matches!(asked.op, Operation::Block);
        *node = Node::constant(exists, node.span);
        Ok(AbstractValue::constant(exists.into()))
    }
}

/// Where an expression first uses a local of the script.
fn first_local(expression: &Node) -> Option<Span> {
    let mut first = None;
    expression.each(&mut |node| {
        if let Some(Storage::Local(_)) = node.slot() {
            first.get_or_insert(node.span);
        }
    });
    first
}

/// Whether it names the parameters or locals of the target's function, which a `.return` probe sees
/// as they were at entry.
fn names_parameter_or_local(node: &Node) -> bool {
    let Operation::Unplanned(what) = &node.op else {
        return false;
    };
    match &**what {
        Unplanned::Access(access) => {
            matches!(&access.root, AccessRoot::Variable(name) if name != "return" && name != "errno")
        }
        Unplanned::Whole(form) => {
            matches!(form, ReadForm::Group(group, _) if *group != Group::Return)
        }
        Unplanned::Defined => names_parameter_or_local(&node.operands[0]),
        Unplanned::Entry => false,
    }
}
