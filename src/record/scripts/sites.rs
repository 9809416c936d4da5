//! Makes the site of each event of a script.
//!
//! A site has a fixed list of variables, whereas a line has those that are bound when it runs. So a
//! line gets a site for each list that it has. They share an address, and so pair with each other.

use super::functions::ScriptFunction;
use crate::base::LinkAddr;
use crate::language::message::{AgentMessage, MessageKind};
use crate::trace::{Probe, ProbeKind, Site};
use crate::vars::{Role, Variable};
use rustc_hash::FxBuildHasher;
use std::hash::BuildHasher;

/// The low half of an address has the kind of event above this many bits of `part`.
const PART_BITS: u32 = 30;

/// Where an event stands in its function.
#[derive(Clone, Copy)]
pub struct LinePosition {
    pub line: u32,
    /// Only a loop leads to a lower `order`, or within one `order` to a lower `part`.
    pub order: u32,
    pub part: u32,
}

fn address_of(line: u32, low_half: u32) -> LinkAddr {
    LinkAddr(u64::from(line) << 32 | u64::from(low_half))
}

/// `id` is the function's.
pub fn site_of(id: u32, function: &ScriptFunction, at: LinePosition, event: &AgentMessage) -> Site {
    let language = function.interpreter.language();
    // A call comes before all lines, and a return after them. Neither is within a loop.
    let (kind, rank, order) = match event.kind {
        MessageKind::Call => (ProbeKind::Call, 0, None),
        MessageKind::Return => (ProbeKind::Return { tail_call: false }, 3, None),
        MessageKind::Raise => {
            let (provider, name) = (language.name().to_owned(), "raise".to_owned());
            (ProbeKind::Mark { provider, name }, 2, Some(at.order))
        }
        _ => (ProbeKind::Statement, 1, Some(at.order)),
    };
    let mut loops = Vec::new();
    if order.is_some() {
        let heads = function.loops_around(at.line).into_iter();
        loops.extend(heads.map(|head| address_of(head, 0)));
    }
    let variables = variables_of(function, event);
    let mut slots = Vec::new();
    for (index, variable) in variables.iter().enumerate() {
        let hidden = variables[..index]
            .iter()
            .filter(|it| it.name == variable.name);
        slots.push(FxBuildHasher.hash_one((id, &variable.name, hidden.count())));
    }
    let source = &function.source;
    let exit = event.kind == MessageKind::Return;
    Site {
        module: source.path.clone(),
        build_id: Some(source.build_id.clone()),
        addr: address_of(at.line, (rank << PART_BITS) | (at.part % (1 << PART_BITS))),
        body: LinkAddr(id.into()),
        entry: event.kind == MessageKind::Call,
        exit,
        watched: true,
        order: order.unwrap_or(if exit { u32::MAX } else { 0 }),
        loops,
        probes: vec![Probe {
            kind,
            language: Some(language),
            function: function.name.clone(),
            linkage_name: None,
            function_line: function.line,
            inlined_into: Vec::new(),
            file: source.path.clone(),
            line: at.line,
            column: 0,
            discriminator: 0,
            text: source.line(at.line).cloned(),
            quiet_after: Vec::new(),
            variables,
            globals: Vec::new(),
        }],
        slots,
        entry_slot: None,
    }
}

fn variables_of(function: &ScriptFunction, event: &AgentMessage) -> Vec<Variable> {
    let mut variables = Vec::new();
    for (slot, string) in event.strings().iter().enumerate() {
        let (letter, name) = string.split_first().unwrap_or((&0, &[]));
        // The letters are those of `enum role` in agents/agent.h.
        let role = match letter {
            b'p' => Role::Parameter,
            b'g' => Role::Static,
            b'r' => Role::Return,
            _ => Role::Local,
        };
        let name = String::from_utf8_lossy(name).into_owned();
        let language = function.interpreter.language();
        variables.push(Variable::of_script(language, name, role, slot));
    }
    variables
}
