//! The things in which two runs can differ, without their values.

use super::process::signal_name;
use crate::base::{Bytes, escaped};
use serde::ser::SerializeStruct;
use serde::{Serialize, Serializer};

/// The `kind` of a cause or a difference in the JSON. Reports list differences in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ContextKind {
    Env,
    Arg,
    Cwd,
    Umask,
    Rlimit,
    Fd,
    Signal,
    File,
    Library,
    Syscall,
    Id,
    Other,
}

impl ContextKind {
    /// As in the JSON.
    pub fn name(self) -> &'static str {
        match self {
            ContextKind::Env => "env",
            ContextKind::Arg => "arg",
            ContextKind::Cwd => "cwd",
            ContextKind::Umask => "umask",
            ContextKind::Rlimit => "rlimit",
            ContextKind::Fd => "fd",
            ContextKind::Signal => "signal",
            ContextKind::File => "file",
            ContextKind::Library => "library",
            ContextKind::Syscall => "syscall",
            ContextKind::Id => "id",
            ContextKind::Other => "other",
        }
    }
}

/// One thing that a process gets from outside. In JSON it is the two keys `kind` and `name`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ContextItem {
    Variable(Bytes),
    /// Its index in the bad run, or in the good run if only that has it.
    Argument(usize),
    Directory,
    Umask,
    /// A key of `Context::limits`.
    Limit(String),
    Descriptor(i32),
    Signal(i32),
    File(Bytes),
    Library(Bytes),
    /// What a system call of this name answers.
    Syscall(String),
    User,
    Group,
    /// The supplementary groups.
    Groups,
    /// The path of the program.
    Program,
    Personality,
    /// What is mounted at this point.
    Mount(Bytes),
    /// A key of `Context::other`.
    Attribute(String),
}

impl ContextItem {
    pub fn kind(&self) -> ContextKind {
        match self {
            ContextItem::Variable(_) => ContextKind::Env,
            ContextItem::Argument(_) => ContextKind::Arg,
            ContextItem::Directory => ContextKind::Cwd,
            ContextItem::Umask => ContextKind::Umask,
            ContextItem::Limit(_) => ContextKind::Rlimit,
            ContextItem::Descriptor(_) => ContextKind::Fd,
            ContextItem::Signal(_) => ContextKind::Signal,
            ContextItem::File(_) => ContextKind::File,
            ContextItem::Library(_) => ContextKind::Library,
            ContextItem::User | ContextItem::Group | ContextItem::Groups => ContextKind::Id,
            ContextItem::Syscall(_) => ContextKind::Syscall,
            ContextItem::Program
            | ContextItem::Personality
            | ContextItem::Mount(_)
            | ContextItem::Attribute(_) => ContextKind::Other,
        }
    }

    /// As in the JSON, and escaped for a terminal.
    pub fn name(&self) -> String {
        match self {
            ContextItem::Variable(name) => name.to_string(),
            ContextItem::Argument(index) => index.to_string(),
            ContextItem::Directory => "cwd".to_owned(),
            ContextItem::Umask => "umask".to_owned(),
            ContextItem::Limit(name)
            | ContextItem::Syscall(name)
            | ContextItem::Attribute(name) => escaped(name),
            ContextItem::Descriptor(number) => number.to_string(),
            ContextItem::Signal(signal) => signal_name(*signal),
            ContextItem::File(path) | ContextItem::Library(path) => path.to_string(),
            ContextItem::User => "uid".to_owned(),
            ContextItem::Group => "gid".to_owned(),
            ContextItem::Groups => "groups".to_owned(),
            ContextItem::Program => "program".to_owned(),
            ContextItem::Personality => "personality".to_owned(),
            ContextItem::Mount(point) => format!("mount at {point}"),
        }
    }

    /// Completes "the cause is …".
    pub fn phrase(&self) -> String {
        let name = self.name();
        match self.kind() {
            ContextKind::Env => format!("the environment variable {name}"),
            ContextKind::Arg => format!("argument {name}"),
            ContextKind::Cwd => "the working directory".to_owned(),
            ContextKind::Rlimit => format!("the limit {name}"),
            ContextKind::Fd => format!("descriptor {name}"),
            ContextKind::Signal => format!("the state of {name}"),
            ContextKind::File => format!("the file {name}"),
            ContextKind::Library => format!("the library {name}"),
            ContextKind::Syscall => format!("the result of the system call {name}"),
            ContextKind::Umask | ContextKind::Id | ContextKind::Other => format!("the {name}"),
        }
    }
}

impl Serialize for ContextItem {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = serializer.serialize_struct("ContextItem", 2)?;
        object.serialize_field("kind", &self.kind())?;
        object.serialize_field("name", &self.name())?;
        object.end()
    }
}
