//! The tasks of a trace: who started whom, their facts, and where their events lie in the file.

use super::block::{BlockHeader, Fact};
use super::checkpoint::Checkpoint;
use super::damage::Damage;
use super::frames::{FrameContents, Frames};
use super::images::{ImageId, Images};
use super::note::{Birth, Ending, Note};
use super::position::FrameHistory;
use super::raw::TaskId;
use rustc_hash::FxHashMap;
use std::sync::{Arc, OnceLock};

/// What a stream keeps in each frame.
#[derive(Clone, Debug, Default)]
pub struct RecordedFrame {
    pub history: FrameHistory,
    pub(super) entry: EntryValues,
}

impl FrameContents for RecordedFrame {}

/// The slot that was captured at a frame's entry, which has the registers of the call.
#[derive(Clone, Debug, Default)]
pub(super) enum EntryValues {
    #[default]
    Absent,
    Known(Arc<[u64]>),
    /// The frame comes from a checkpoint. They are read from the file when they are first needed.
    Unread(Arc<OnceLock<Option<Box<[u64]>>>>),
}

/// What is known of a task once it has been read from its last stored checkpoint to its end.
pub(super) struct TaskIndex {
    /// The checkpoints after the stored ones.
    pub later_checkpoints: Vec<Checkpoint>,
    pub events: u64,
    pub last_nanos: u64,
}

/// A block of events that is still in the file.
pub(super) struct StoredBlock {
    pub header: BlockHeader,
    /// Where its packed bytes start.
    pub offset: u64,
}

/// One thread of the run.
pub struct RecordedTask {
    pub id: TaskId,
    pub pid: i32,
    pub tid: i32,
    /// Always an earlier task.
    pub parent: Option<TaskId>,
    pub birth: Birth,
    /// Its name at its start; `Note::Exec` has later ones.
    pub name: String,
    /// The first task of its process.
    pub process: TaskId,
    /// Its notes, starting with its `Begin`. Only its stream is sure to have its inputs, signals
    /// and gaps.
    pub facts: Vec<Fact>,
    /// In the first task of a process: the indexes of all its tasks.
    members: Vec<usize>,
    pub(super) blocks: Vec<StoredBlock>,
    /// The modules that it begins with, and those that it has after each exec.
    pub(super) images: Vec<ImageId>,
    /// Its frames at the fork of each child, once a child's stream has asked for them.
    pub(super) forks: OnceLock<FxHashMap<TaskId, Frames<RecordedFrame>>>,
    /// Those that the file has, in order.
    pub(super) checkpoints: Vec<Checkpoint>,
    pub(super) index: OnceLock<TaskIndex>,
}

impl RecordedTask {
    /// Its name after its last exec.
    pub fn last_name(&self) -> &str {
        for fact in self.facts.iter().rev() {
            if let Note::Exec { name, .. } = &fact.note {
                return name;
            }
        }
        &self.name
    }

    /// When it began.
    pub fn first_nanos(&self) -> u64 {
        self.facts.first().map_or(0, |begin| begin.nanos)
    }

    /// How many hits it had, as far as is known without reading them.
    pub fn known_hits(&self) -> u64 {
        let before_last_block = self.blocks.last().map_or(0, |last| last.header.origin.hits);
        let before_last_fact = self.facts.last().map_or(0, |fact| fact.hits);
        before_last_block.max(before_last_fact)
    }

    /// `None` if the trace was cut short before the task ended.
    pub fn ending(&self) -> Option<Ending> {
        let mut latest_first = self.facts.iter().rev();
        match latest_first.find(|fact| fact.note != Note::Unknown)?.note {
            Note::End { how, .. } => Some(how),
            _ => None,
        }
    }
}

/// All the tasks of a trace, in the order in which they began.
#[derive(Default)]
pub(super) struct TaskTable {
    all: Vec<RecordedTask>,
    indexes: FxHashMap<TaskId, usize>,
    /// The first task of the latest process with each pid.
    processes: FxHashMap<i32, TaskId>,
    pub images: Images,
}

impl TaskTable {
    pub fn all(&self) -> &[RecordedTask] {
        &self.all
    }

    pub fn get(&self, id: TaskId) -> Option<&RecordedTask> {
        self.indexes.get(&id).map(|&index| &self.all[index])
    }

    pub fn process_of(&self, task: &RecordedTask) -> impl Iterator<Item = &RecordedTask> + Clone {
        let first = &self.all[self.indexes[&task.process]];
        first.members.iter().map(|&index| &self.all[index])
    }

    pub fn add_block(&mut self, stored: StoredBlock) -> Result<(), Damage> {
        let origin = stored.header.origin;
        let index = self.index(TaskId(origin.task))?;
        let blocks = &mut self.all[index].blocks;
        if let Some(last) = blocks.last()
            && last.header.origin.serial >= origin.serial
        {
            return Err(Damage::BlocksOutOfOrder);
        }
        blocks.push(stored);
        Ok(())
    }

    pub fn add_fact(&mut self, fact: Fact) -> Result<(), Damage> {
        self.begin_task(&fact)?;
        let index = self.index(fact.task)?;
        let task = &mut self.all[index];
        if let Some(image) = self.images.note(task.pid, fact.nanos, &fact.note) {
            task.images.push(image);
        }
        task.facts.push(fact);
        Ok(())
    }

    /// One that does not fit what has been read so far is passed over, since a reader can do without.
    pub fn add_checkpoint(&mut self, checkpoint: Checkpoint) {
        let Ok(index) = self.index(checkpoint.task) else {
            return;
        };
        let task = &mut self.all[index];
        let follows = |last: &Checkpoint| {
            last.block < checkpoint.block
                && last.events <= checkpoint.events
                && last.nanos <= checkpoint.nanos
        };
        if (checkpoint.block as usize) < task.blocks.len()
            && task.checkpoints.last().is_none_or(follows)
        {
            task.checkpoints.push(checkpoint);
        }
    }

    /// Whether some block of events is not in the file, though later ones of its task are.
    pub fn lacks_blocks(&self) -> bool {
        self.all.iter().any(|task| {
            let last = task
                .blocks
                .last()
                .map(|it| it.header.origin.serial as usize);
            last.is_some_and(|serial| serial + 1 != task.blocks.len())
        })
    }

    pub fn forget_checkpoints(&mut self) {
        for task in &mut self.all {
            task.checkpoints.clear();
        }
    }

    /// A task's place in `all`.
    pub fn order_of(&self, id: TaskId) -> Option<usize> {
        self.indexes.get(&id).copied()
    }

    fn index(&self, id: TaskId) -> Result<usize, Damage> {
        self.indexes.get(&id).copied().ok_or(Damage::UndefinedTask)
    }

    /// Adds a task if the fact is its `Begin`.
    fn begin_task(&mut self, fact: &Fact) -> Result<(), Damage> {
        let Note::Begin {
            pid,
            tid,
            parent,
            birth,
            ref name,
        } = fact.note
        else {
            return Ok(());
        };
        let id = fact.task;
        if self.indexes.contains_key(&id) {
            return Err(Damage::RepeatedTask);
        }
        let parent = parent.and_then(|parent| self.get(parent));
        let forked_from = match parent {
            Some(parent) if birth == Birth::Fork => Some(parent.pid),
            _ => None,
        };
        let parent = parent.map(|parent| parent.id);
        // A new process may have been given the pid of one that has ended.
        if matches!(birth, Birth::Caught | Birth::Fork) {
            self.processes.remove(&pid);
        }
        let process = *self.processes.entry(pid).or_insert(id);
        let image = if process == id {
            self.images.begin(pid, forked_from)
        } else {
            self.images.of(pid)
        };
        let index = self.all.len();
        self.indexes.insert(id, index);
        self.all.push(RecordedTask {
            id,
            pid,
            tid,
            parent,
            birth,
            name: name.clone(),
            process,
            facts: Vec::new(),
            members: Vec::new(),
            blocks: Vec::new(),
            images: vec![image],
            forks: OnceLock::new(),
            checkpoints: Vec::new(),
            index: OnceLock::new(),
        });
        self.all[self.indexes[&process]].members.push(index);
        Ok(())
    }
}
