//! Who an event of the kernel's came from, in the form that built-ins want.

use crate::probe::KernelEvent;
use crate::script::process::ScriptProcess;
use crate::script::value::Text;
use crate::trace::context::{Context, Ids};
use std::rc::Rc;

/// The thread of the latest event. Most events come from the same one as the last.
#[derive(Default)]
pub struct KernelThread {
    pub name: Text,
    pub process: ScriptProcess,
}

impl KernelThread {
    /// `traced` is the process as an engine knows it, if one does.
    #[inline]
    pub fn update(
        &mut self,
        event: &KernelEvent,
        reads_command_line: bool,
        traced: Option<&ScriptProcess>,
    ) {
        if *self.name != *event.name {
            self.name = event.name.into();
        }
        match traced {
            Some(traced) => self.process = traced.clone(),
            None if self.process.pid != event.pid => {
                self.process = ScriptProcess {
                    pid: event.pid,
                    ..ScriptProcess::default()
                }
            }
            None => {}
        }
        if event.credentials.is_none() && !reads_command_line {
            return;
        }
        let mut context = Context::default();
        if let Some(found) = event.credentials {
            self.process.parent = Some(found.parent);
            context.ids = Some(Ids {
                uid: found.uid,
                euid: found.euid,
                gid: found.gid,
                egid: found.egid,
                groups: Vec::new(),
            });
        }
        if reads_command_line
            && let Some(copy) = event.copies.last().filter(|copy| !copy.bytes.is_empty())
        {
            let words = copy
                .bytes
                .strip_suffix(b"\0")
                .unwrap_or(&copy.bytes)
                .split(|&byte| byte == 0);
            context.arguments = words.map(|word| word.into()).collect();
        }
        self.process.context = Rc::new(context);
    }
}
