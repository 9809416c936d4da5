//! Gives places the names that `matcher` spells.

use super::find::source_file::SourceFile;
use super::module::Module;
use super::places::place::{Detail, Function, Place, PlaceKind};
use crate::matcher::{MarkName, MatchedPlace, ProbePoint, SourceLine};

impl Place {
    /// SystemTap's `pp()` for this place, which `point` found in `module`.
    pub fn pp(&self, module: &Module, point: &ProbePoint) -> String {
        self.as_matched().pp(module.path(), point)
    }

    /// SystemTap's `pn()`, which `-l` prints. `program` differs from `module` under `.library()`.
    pub fn pn(&self, program: &Module, module: &Module, point: &ProbePoint) -> String {
        self.as_matched().pn(program.path(), module.path(), point)
    }

    fn as_matched(&self) -> MatchedPlace<'_> {
        let function = self.function.as_deref();
        let name = function.map_or("", |function| &function.name);
        let mut matched = MatchedPlace {
            addr: self.addr,
            entry: function.map_or(self.addr, |function| function.entry),
            at: source_line(name, self.file.as_deref(), self.line),
            declared: function.map(declaration).unwrap_or_default(),
            label: self.label(),
            ..MatchedPlace::default()
        };
        match self.detail.as_deref() {
            Some(Detail::Nearest(asked)) => matched.nearest_to = Some(*asked),
            Some(Detail::Callee { caller, .. }) => matched.caller = Some(declaration(caller)),
            Some(Detail::Label(_)) | None => {}
        }
        if let PlaceKind::Mark(mark) = &self.kind {
            matched.mark = Some(MarkName {
                provider: &mark.provider,
                name: &mark.name,
            });
        }
        matched
    }
}

fn declaration(function: &Function) -> SourceLine<'_> {
    source_line(&function.name, function.file.as_deref(), function.line)
}

fn source_line<'p>(function: &'p str, file: Option<&'p SourceFile>, line: u32) -> SourceLine<'p> {
    SourceLine {
        function,
        file: file.map(|file| file.path.as_str()),
        line,
    }
}
