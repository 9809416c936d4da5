//! Which of a script's handlers the kernel serves, and what its probes must copy for them.
//!
//! Tracepoints are always the kernel's. System calls can be had in two ways. With ptrace, the thread
//! waits, so nothing is lost and any memory can be read, but a call costs microseconds and there must
//! be a target. In the kernel a call costs a fraction of a microsecond, but it takes root.

use super::counting;
use super::diagnostic::{Diagnostic, Result, Span};
use super::filter::threads_of_handler;
use super::limits::ScriptLimits;
use super::prefetch::{EventNeeds, Prefetcher, SavedGuesses};
use super::program::{CheckedScript, FiresAt, StopReason};
use crate::kernel::Btf;
use crate::probe::{
    AddressSpace, Engine, KernelCapture, KernelHook, KernelProbe, KernelRead, KernelValue,
    MAX_KERNEL_COPY_BYTES, MAX_KERNEL_READS, MAX_KERNEL_STACK_FRAMES, SYSCALL_RESULT,
};
use crate::vars::plan::Arithmetic;
use std::collections::BTreeMap;
use std::rc::Rc;

pub struct PlannedProbe {
    pub probe: KernelProbe,
    /// The indices of its handlers, in the order of the script. A system call's entry also has the
    /// `.return` handlers that save something there.
    pub handlers: Vec<usize>,
    /// The last of its reads is the process's arguments.
    pub reads_command_line: bool,
}

#[derive(Default)]
pub struct KernelPlan {
    pub probes: Vec<PlannedProbe>,
    pub serves_syscalls: bool,
}

/// What decides how system calls are served.
pub struct SyscallChoice {
    pub has_target: bool,
    pub engine: Engine,
    pub can_probe_kernel: fn() -> bool,
}

struct DraftProbe {
    hook: KernelHook,
    handlers: Vec<usize>,
    needs: EventNeeds,
}

pub fn plan(
    script: &CheckedScript,
    limits: ScriptLimits,
    choice: &SyscallChoice,
) -> Result<KernelPlan> {
    let mut tracepoints: BTreeMap<&'static str, (usize, Vec<usize>)> = BTreeMap::new();
    let mut calls: BTreeMap<u32, [Vec<usize>; 2]> = BTreeMap::new();
    for (index, handler) in script.handlers.iter().enumerate() {
        match &handler.when {
            FiresAt::Tracepoint(tracepoint) => {
                tracepoints
                    .entry(tracepoint.name)
                    .or_insert((tracepoint.arguments.len(), Vec::new()))
                    .1
                    .push(index);
            }
            FiresAt::Syscalls(set) => {
                for &number in &set.numbers {
                    let [at_entry, at_return] = calls.entry(number).or_default();
                    if set.returns {
                        at_return.push(index);
                    }
                    if !set.returns || !handler.entry.roots.is_empty() {
                        at_entry.push(index);
                    }
                }
            }
            _ => {}
        }
    }
    let mut drafts = Vec::new();
    for (number, handlers) in calls {
        drafts.extend(draft_syscall(script, limits, number, handlers));
    }
    let serves_syscalls = !drafts.is_empty() && kernel_serves(script, &drafts, choice);
    if !serves_syscalls {
        drafts.clear();
    }
    for (name, (arguments, handlers)) in tracepoints {
        let mut prefetcher = Prefetcher::new(&script.globals, limits);
        prefetcher.arguments = arguments;
        for &index in &handlers {
            prefetcher.run_body(&script.handlers[index], SavedGuesses::default());
        }
        drafts.push(DraftProbe {
            hook: KernelHook::Tracepoint { name, arguments },
            handlers,
            needs: prefetcher.needs,
        });
    }
    let only_counts = counting::only_counts(script);
    let mut probes = Vec::new();
    for draft in drafts {
        let mut planned = finish(script, limits, draft)?;
        planned.probe.capture.only_counts = only_counts;
        probes.push(planned);
    }
    Ok(KernelPlan {
        probes,
        serves_syscalls,
    })
}

/// The probes at the entry and at the return of one call, of which either may have no handler.
fn draft_syscall(
    script: &CheckedScript,
    limits: ScriptLimits,
    number: u32,
    [at_entry, at_return]: [Vec<usize>; 2],
) -> Vec<DraftProbe> {
    let mut prefetcher = Prefetcher::new(&script.globals, limits);
    let mut saved = BTreeMap::new();
    prefetcher.arguments = SYSCALL_RESULT;
    for &index in &at_entry {
        let handler = &script.handlers[index];
        match handler.entry.roots.is_empty() {
            true => prefetcher.run_body(handler, SavedGuesses::default()),
            false => _ = saved.insert(index, prefetcher.run_entry(handler)),
        }
    }
    let entry_needs = std::mem::take(&mut prefetcher.needs);
    prefetcher.arguments = SYSCALL_RESULT + 1;
    for &index in &at_return {
        prefetcher.run_body(
            &script.handlers[index],
            saved.remove(&index).unwrap_or_default(),
        );
    }
    let mut drafts = vec![
        DraftProbe {
            hook: KernelHook::Syscall {
                number,
                returns: false,
            },
            handlers: at_entry,
            needs: entry_needs,
        },
        DraftProbe {
            hook: KernelHook::Syscall {
                number,
                returns: true,
            },
            handlers: at_return,
            needs: prefetcher.needs,
        },
    ];
    drafts.retain(|draft| !draft.handlers.is_empty());
    drafts
}

fn kernel_serves(script: &CheckedScript, drafts: &[DraftProbe], choice: &SyscallChoice) -> bool {
    if !choice.has_target
        || choice.engine == Engine::Uprobe
        || drafts.iter().any(|draft| draft.needs.reads_kernel)
    {
        return true;
    }
    if choice.engine != Engine::Auto {
        return false;
    }
    // The kernel cannot read a page that is not resident, as that of a path often is not. And a
    // target that is held for other probes stops at its system calls anyway.
    let needs_thread = drafts
        .iter()
        .any(|draft| draft.needs.reads_process || draft.needs.stops.is_some());
    let is_held = script
        .handlers
        .iter()
        .any(|handler| handler.needs_traced_process());
    !needs_thread && !is_held && (choice.can_probe_kernel)()
}

fn finish(script: &CheckedScript, limits: ScriptLimits, draft: DraftProbe) -> Result<PlannedProbe> {
    let DraftProbe {
        hook,
        handlers,
        needs,
    } = draft;
    let first_span = script.handlers[handlers[0]].span;
    if let Some(StopReason { span, why }) = needs.stops {
        let help = match hook {
            KernelHook::Syscall { .. } => {
                "give a target, and leave out `--engine uprobe` and reads of the kernel; ptrace then serves system calls"
            }
            KernelHook::Tracepoint { .. } => {
                "do this in a probe of a process or of its system calls"
            }
        };
        let message =
            format!("this must stop the thread, which a probe in the kernel cannot do: {why}");
        return Err(Diagnostic::semantic(span, message).help(help));
    }
    let mut reads = needs.reads;
    if needs.command_line {
        reads.push(command_line(limits.string_len, first_span)?);
    }
    let bytes: usize = reads.iter().map(|read| read.max).sum();
    if bytes > MAX_KERNEL_COPY_BYTES || reads.len() > MAX_KERNEL_READS {
        let message = format!(
            "this would make {} reads of {bytes} bytes at each event, and the kernel's probes can make \
             {MAX_KERNEL_READS} of {MAX_KERNEL_COPY_BYTES}",
            reads.len()
        );
        return Err(Diagnostic::semantic(first_span, message)
            .help("read less, and give each size as a constant"));
    }
    let mut only_in = Some(Vec::new());
    for &index in &handlers {
        only_in = only_in
            .zip(threads_of_handler(&script.handlers[index]))
            .map(|(known, more)| [known, more].concat());
    }
    let capture = KernelCapture {
        only_in,
        reads,
        credentials: needs.credentials,
        stack_frames: if needs.stack {
            limits.backtrace.min(MAX_KERNEL_STACK_FRAMES)
        } else {
            0
        },
        only_counts: false,
    };
    Ok(PlannedProbe {
        probe: KernelProbe { hook, capture },
        handlers,
        reads_command_line: needs.command_line,
    })
}

/// Reads the process's arguments where the kernel has noted that they are. In `/proc` they would be
/// gone by the time that a short-lived process's handler runs.
fn command_line(max: usize, span: Span) -> Result<KernelRead> {
    let types = Btf::of_this_kernel().map_err(|why| Diagnostic::semantic(span, why))?;
    let member = |pointer: Rc<KernelValue>, structure: &str, member: &str| {
        let missing = || {
            Diagnostic::semantic(
                span,
                format!("the kernel's struct {structure} has no member {member}"),
            )
        };
        let offset = Rc::new(KernelValue::Const(
            types.offset(structure, member).ok_or_else(missing)? as u64,
        ));
        let address = Rc::new(KernelValue::Compute(Arithmetic::Add, pointer, offset));
        Ok(Rc::new(KernelValue::Load(
            AddressSpace::Kernel,
            address,
            size_of::<u64>() as u8,
        )))
    };
    let memory = member(Rc::new(KernelValue::CurrentTask), "task_struct", "mm")?;
    let start = member(memory.clone(), "mm_struct", "arg_start")?;
    let end = member(memory, "mm_struct", "arg_end")?;
    let len = Rc::new(KernelValue::Compute(Arithmetic::Sub, end, start.clone()));
    Ok(KernelRead {
        space: AddressSpace::User,
        address: start,
        len: Some(len),
        max,
    })
}
