//! Traces made up by unit tests and fuzz targets.

use super::block::{Block, Trailer};
use super::encode::RawHit;
use super::note::{Birth, Ending, Note};
use super::raw::{SiteId, TaskId};
use super::reader::Trace;
use super::site::{Probe, ProbeKind, Recording, Site};
use super::store::{BlockStore, SizeLimit};
use super::writer::TraceWriter;
use crate::base::LinkAddr;
use crate::vars::Types;
use std::path::Path;

pub struct Synthetic {
    pub types: Types,
    pub writer: TraceWriter<Vec<Block>>,
    sites: Vec<Site>,
    tasks: u32,
    nanos: u64,
}

impl Synthetic {
    /// The task that a new trace has begun.
    pub const MAIN: TaskId = TaskId(0);

    pub fn new() -> Synthetic {
        Synthetic::with_budget(u64::MAX)
    }

    /// A small budget makes small blocks.
    pub fn with_budget(budget: u64) -> Synthetic {
        let writer = TraceWriter::new(Vec::new(), Recording::default(), SizeLimit::First(budget));
        let mut trace = Synthetic {
            types: Types::default(),
            writer,
            sites: Vec::new(),
            tasks: 0,
            nanos: 0,
        };
        trace.begin(None, Birth::Caught, 100);
        trace
    }

    /// A statement of the function that starts at `function_line` of `main.c`; on that line it is
    /// the entry. Addresses and order follow the lines.
    pub fn statement(function: &str, function_line: u32, line: u32) -> Site {
        let probe = Probe {
            kind: ProbeKind::Statement,
            language: None,
            function: function.into(),
            linkage_name: None,
            function_line,
            inlined_into: Vec::new(),
            file: "main.c".into(),
            line,
            column: 0,
            discriminator: 0,
            text: None,
            quiet_after: Vec::new(),
            variables: Vec::new(),
            globals: Vec::new(),
        };
        Site {
            module: "/bin/main".into(),
            build_id: None,
            addr: LinkAddr(line.into()),
            body: LinkAddr(function_line.into()),
            entry: line == function_line,
            exit: false,
            watched: true,
            order: line,
            loops: Vec::new(),
            probes: vec![probe],
            slots: Vec::new(),
            entry_slot: None,
        }
    }

    /// The id is for `hit` and `quiet_after`; the trace that is read has others.
    pub fn site(&mut self, site: Site) -> SiteId {
        self.sites.push(site);
        SiteId(self.sites.len() as u32 - 1)
    }

    /// A hit `depth` frames down the stack.
    pub fn hit(&mut self, task: TaskId, site: SiteId, depth: u32, capture: &[u64]) {
        if !self.writer.is_defined(site) {
            self.writer
                .define_site(site, &self.sites[site.0 as usize], &self.types, false);
        }
        self.writer.hit(
            task,
            RawHit {
                site,
                frame: 0x1000u32.wrapping_sub(depth * 64),
                capture,
            },
        );
    }

    /// Each note is a microsecond after the last.
    pub fn note(&mut self, task: TaskId, note: Note) {
        self.nanos += 1000;
        self.writer.note(task, self.nanos, note);
    }

    /// Begins a task of the process `pid`, with a `Spawn` in its parent.
    pub fn begin(&mut self, parent: Option<TaskId>, birth: Birth, pid: i32) -> TaskId {
        let child = TaskId(self.tasks);
        self.tasks += 1;
        if let Some(parent) = parent {
            self.note(parent, Note::Spawn { child });
        }
        let tid = if birth == Birth::Thread {
            pid + child.0 as i32
        } else {
            pid
        };
        self.note(
            child,
            Note::Begin {
                pid,
                tid,
                parent,
                birth,
                name: "main".into(),
            },
        );
        child
    }

    pub fn exit(&mut self, task: TaskId, status: i32) {
        self.note(
            task,
            Note::End {
                how: Ending::Exited(status),
                last: true,
            },
        );
    }

    pub fn into_bytes(mut self, limit: SizeLimit) -> Vec<u8> {
        self.writer.flush();
        let mut bytes = Vec::new();
        let mut store = BlockStore::new(&mut bytes, limit).unwrap();
        let cut = self
            .writer
            .sink
            .iter()
            .try_for_each(|block| store.put(block))
            .err()
            .map(|error| error.to_string());
        store
            .finish(&Trailer {
                cut,
                ..Trailer::default()
            })
            .unwrap();
        bytes
    }

    pub fn finish(self) -> Trace {
        Trace::read(
            &self.into_bytes(SizeLimit::First(u64::MAX))[..],
            Path::new("synthetic"),
        )
        .unwrap()
    }
}
