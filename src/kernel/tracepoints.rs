//! The kernel's tracepoints, and their arguments.
//!
//! BTF has a typedef `btf_trace_NAME` for each tracepoint, which gives the types of its arguments.
//! Their names are those of the functions that the kernel generates for it. Only tracefs knows the
//! subsystem that a tracepoint belongs to.

use super::btf::{Btf, BtfId, BtfType};
use crate::matcher::{Glob, nearest_names};
use rustc_hash::FxHashMap;
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};
use std::os::fd::AsRawFd;
use std::sync::OnceLock;

/// The functions whose parameters are a tracepoint's. Which of them BTF has depends on the kernel.
const FUNCTION_PREFIXES: [&str; 3] = ["__probestub_", "__traceiter_", "__bpf_trace_"];

#[derive(Debug)]
pub struct Tracepoint {
    pub name: &'static str,
    /// Its position among all, in the order of their names.
    pub index: usize,
    /// The name and the type of each argument. A name that is not known is `arg1`, `arg2` and so on.
    pub arguments: Vec<(String, BtfId)>,
}

/// The tracepoints of the kernel and of its loaded modules, in the order of their names.
pub fn tracepoints() -> Result<&'static [Tracepoint], String> {
    static ALL: OnceLock<Vec<Tracepoint>> = OnceLock::new();
    let types = Btf::of_this_kernel()?;
    Ok(ALL.get_or_init(|| find_all(types)))
}

/// Those that `name` or `subsystem:name` matches, where each may be a pattern. None is an error.
pub fn tracepoints_matching(pattern: &str) -> Result<Vec<&'static Tracepoint>, String> {
    let (subsystem, name) = pattern.split_once(':').unwrap_or(("*", pattern));
    let (subsystem, name_pattern) = (Glob::new(subsystem), Glob::new(name));
    let all = tracepoints()?;
    let mut found: Vec<_> = all
        .iter()
        .filter(|it| name_pattern.matches(it.name))
        .collect();
    if !subsystem.matches_all() {
        if !found.is_empty() && all.iter().all(|it| it.subsystem().is_none()) {
            return Err(format!(
                "the subsystem in `{pattern}` is known only to root, through tracefs; leave it out"
            ));
        }
        found.retain(|it| it.subsystem().is_some_and(|known| subsystem.matches(known)));
    }
    if !found.is_empty() {
        return Ok(found);
    }
    let advice = match nearest_names(name, all.iter().map(|it| it.name)).first() {
        Some(nearest) => format!("did you mean `{nearest}`?"),
        None => "`stepdiff -l 'kernel.trace(\"*\")'` lists them; a module must be loaded first"
            .to_owned(),
    };
    Err(format!(
        "the kernel has no tracepoint `{pattern}`; {advice}"
    ))
}

fn find_all(types: &'static Btf) -> Vec<Tracepoint> {
    let mut functions = FxHashMap::default();
    for (name, prototype) in types.declared_with_prefix("__") {
        for prefix in FUNCTION_PREFIXES {
            if let Some(tracepoint) = name.strip_prefix(&prefix["__".len()..]) {
                functions.entry(tracepoint).or_insert(prototype);
            }
        }
    }
    let mut declared = types.declared_with_prefix("btf_trace_");
    declared.sort_unstable_by_key(|(name, _)| *name);
    declared.dedup_by_key(|(name, _)| *name);
    let mut all = Vec::new();
    for (index, (name, pointer)) in declared.into_iter().enumerate() {
        let named = functions
            .get(name)
            .map(|&prototype| types.parameters(prototype));
        let mut arguments = Vec::new();
        // The first parameter is the kernel's own, and a program does not get it.
        for (position, (_, ty)) in types.parameters(pointer).into_iter().enumerate().skip(1) {
            let name = match named.as_ref().and_then(|named| named.get(position)) {
                Some((name, _)) if !name.is_empty() => (*name).to_owned(),
                _ => format!("arg{position}"),
            };
            arguments.push((name, ty));
        }
        all.push(Tracepoint {
            name,
            index,
            arguments,
        });
    }
    all
}

impl Tracepoint {
    /// The size of an argument, if it is an integer that has a sign.
    pub fn signed_size(&self, index: usize) -> Option<u8> {
        match Btf::of_this_kernel()
            .ok()?
            .resolve(self.arguments.get(index)?.1)
        {
            BtfType::Integer {
                size: size @ 1..=8,
                signed: true,
                ..
            }
            | BtfType::Enum {
                size: size @ 1..=8,
                signed: true,
                ..
            } => Some(size as u8),
            _ => None,
        }
    }

    /// Such as `net` or `sched`. `None` without root, and for one that tracefs does not list.
    pub fn subsystem(&self) -> Option<&'static str> {
        static BY_NAME: OnceLock<FxHashMap<String, String>> = OnceLock::new();
        let by_name = BY_NAME.get_or_init(|| {
            let mut by_name = FxHashMap::default();
            for line in available_events().unwrap_or_default().lines() {
                if let Some((subsystem, name)) = line.split_once(':') {
                    by_name.insert(name.to_owned(), subsystem.to_owned());
                }
            }
            by_name
        });
        by_name.get(self.name).map(String::as_str)
    }

    /// `subsystem:name`, or the name alone.
    pub fn full_name(&self) -> String {
        match self.subsystem() {
            Some(subsystem) => format!("{subsystem}:{}", self.name),
            None => self.name.to_owned(),
        }
    }
}

/// A line `subsystem:name` for each tracepoint.
fn available_events() -> std::io::Result<String> {
    if let Ok(list) = std::fs::read_to_string("/sys/kernel/tracing/available_events") {
        return Ok(list);
    }
    // This mount is attached to no folder, so nobody else sees it, and it ends with its descriptor.
    let file_system = fsopen("tracefs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_create(&file_system)?;
    let root = fsmount(
        &file_system,
        FsMountFlags::FSMOUNT_CLOEXEC,
        MountAttrFlags::empty(),
    )?;
    std::fs::read_to_string(format!(
        "/proc/self/fd/{}/available_events",
        root.as_raw_fd()
    ))
}
