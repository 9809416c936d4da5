//! The instructions of both runs in one table, so that equal numbers mean the same instruction.

use crate::arch::{MachineOperation, operation_of};
use crate::base::{LinkAddr, Pair, Side};
use crate::trace::steps::{StepLog, SteppedFile, SteppedLine, SteppedModule, TaskSteps};
use indexmap::IndexSet;
use rustc_hash::FxHashMap;

/// An index into `JointCode::instructions`.
pub type InstructionId = u32;

pub struct JointInstruction {
    pub operation: MachineOperation,
    /// An index into `JointCode::modules`.
    pub module: u32,
    pub addr: LinkAddr,
    /// The log that describes it, and its line there.
    pub side: Side,
    line: u32,
}

impl JointInstruction {
    pub fn end(&self) -> LinkAddr {
        LinkAddr(self.addr.0.wrapping_add(self.operation.len.into()))
    }
}

pub struct JointModule {
    pub module: SteppedModule,
    pub has_run: Pair<bool>,
}

pub struct JointCode {
    pub instructions: Vec<JointInstruction>,
    pub modules: Vec<JointModule>,
    lines: Pair<Vec<SteppedLine>>,
    pub files: Pair<Vec<SteppedFile>>,
}

/// A line, and the file that it is in.
#[derive(Clone, Copy)]
pub struct CodeLine<'c> {
    pub function: &'c str,
    pub number: u32,
    /// That of `file` among the files of its run.
    pub file_index: Option<u32>,
    pub file: Option<&'c SteppedFile>,
}

impl<'c> CodeLine<'c> {
    /// Whether it is a line of the program's own source.
    pub fn is_own(&self) -> bool {
        self.file.is_some_and(|file| !file.is_standard) && self.number != 0
    }

    pub fn text(&self) -> Option<&'c str> {
        let index = (self.number as usize).checked_sub(1)?;
        self.file?.text.as_ref()?.lines().nth(index)
    }
}

impl JointCode {
    /// Returns the tasks too, with their instructions and modules numbered anew.
    pub fn of(mut logs: Pair<StepLog>) -> (JointCode, Pair<Vec<TaskSteps>>) {
        let mut code = JointCode {
            instructions: Vec::new(),
            modules: Vec::new(),
            lines: Pair::of(|side| std::mem::take(&mut logs[side].lines)),
            files: Pair::of(|side| std::mem::take(&mut logs[side].files)),
        };
        let mut identities = IndexSet::new();
        let mut known = FxHashMap::default();
        // What both runs have is described by the bad one.
        for side in [Side::Bad, Side::Good] {
            let log = &mut logs[side];
            let mut module_numbers = Vec::new();
            for module in log.modules.drain(..) {
                let (number, is_new) = identities.insert_full(module.identity);
                if is_new {
                    let has_run = Pair::default();
                    code.modules.push(JointModule { module, has_run });
                }
                module_numbers.push(number as u32);
            }
            let mut numbers = Vec::new();
            for instruction in &log.instructions {
                let module = module_numbers[instruction.module as usize];
                code.modules[module as usize].has_run[side] = true;
                let number = known.entry((module, instruction.addr)).or_insert_with(|| {
                    code.instructions.push(JointInstruction {
                        operation: operation_of(&instruction.bytes.to_le_bytes(), instruction.addr),
                        module,
                        addr: instruction.addr,
                        side,
                        line: instruction.line,
                    });
                    code.instructions.len() as InstructionId - 1
                });
                numbers.push(*number);
            }
            for task in &mut log.tasks {
                for instruction in &mut task.instructions {
                    *instruction = numbers[*instruction as usize];
                }
                for (module, _) in &mut task.biases {
                    *module = module_numbers[*module as usize];
                }
            }
        }
        (code, logs.map(|log| log.tasks))
    }

    pub fn module_of(&self, instruction: &JointInstruction) -> &JointModule {
        &self.modules[instruction.module as usize]
    }

    /// The instruction's line, and then that of each inlined call around it.
    pub fn lines_of(&self, instruction: &JointInstruction) -> impl Iterator<Item = CodeLine<'_>> {
        let (lines, files) = (&self.lines[instruction.side], &self.files[instruction.side]);
        let innermost = &lines[instruction.line as usize];
        let all = std::iter::successors(Some(innermost), |it| Some(&lines[it.caller? as usize]));
        all.map(|line| CodeLine {
            function: &line.function,
            number: line.number,
            file_index: line.file,
            file: line.file.map(|index| &files[index as usize]),
        })
    }

    /// The name of the machine function that holds the instruction. It may be empty.
    pub fn function_of(&self, instruction: &JointInstruction) -> &str {
        let outermost = self.lines_of(instruction).last();
        outermost.map_or("", |it| it.function)
    }
}
