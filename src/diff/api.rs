use super::report::*;
use crate::trace::{Probe, Trace};
use std::{io, ops::ControlFlow};

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub cause: Option<Cause>,
    pub show_noise: bool,
    pub show_secrets: bool,
    pub no_mask: bool,
}

pub fn compare(_good: &Trace, _bad: &Trace, _also_good: &[Trace], _also_bad: &[Trace], _options: &Options) -> Report {
    todo!()
}

pub fn render(_report: &Report, _out: &mut impl io::Write) -> io::Result<()> {
    todo!()
}

pub fn walk(_good: &Trace, _bad: &Trace, _: &Options, _: &mut dyn FnMut(&Row) -> ControlFlow<()>) -> Vec<String> {
    todo!()
}

pub struct Row<'a> {
    pub position: Position,
    pub good: Option<Step<'a>>,
    pub bad: Option<Step<'a>>,
    pub unknown: bool,
}

#[derive(Clone, Copy)]
pub struct Step<'a> {
    pub probe: &'a Probe,
    pub module: &'a str,
    pub depth: usize,
    pub pid: i32,
    pub tid: i32,
}

impl Row<'_> {
    pub fn variables(&self) -> Vec<Compared> {
        todo!()
    }
}

pub struct Compared {
    pub name: String,
    pub good: Option<String>,
    pub bad: Option<String>,
    pub verdict: Verdict,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Same,
    Differs,
    Noise(Noise),
}
