//! The text of a script, positions in it, and messages that point at them.

use crate::base::stderr;
use crate::matcher::nearest_names;
use annotate_snippets::{Annotation, AnnotationKind, Group, Level, Renderer, Snippet};
use std::cell::RefCell;
use std::io::{self, Read};
use std::rc::Rc;

/// A script is read whole, and may be a device that never ends. This also keeps spans in 32 bits.
const MAX_SOURCE_BYTES: u64 = 16 << 20;

/// Reads a script or a library file.
pub fn read_source(from: impl Read) -> io::Result<Vec<u8>> {
    match crate::base::read_text(from, MAX_SOURCE_BYTES)? {
        Some(text) => Ok(text),
        None => {
            let message = format!("a script can have at most {} MiB", MAX_SOURCE_BYTES >> 20);
            Err(io::Error::other(message))
        }
    }
}

/// The script, a library file, or an argument that is pasted into one of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct SourceId(u32);

/// A range of bytes in one source.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Span {
    pub source: SourceId,
    pub start: u32,
    pub end: u32,
}

impl Span {
    /// From here to the end of `last`. It is just this span where a macro or an argument has put
    /// `last` somewhere else.
    pub fn to(self, last: Span) -> Span {
        if last.source != self.source || last.end < self.end {
            return self;
        }
        Span {
            end: last.end,
            ..self
        }
    }

    pub fn overlaps(self, other: Span) -> bool {
        self.source == other.source && self.end > other.start && self.start < other.end
    }
}

struct ScriptSource {
    name: String,
    text: Rc<[u8]>,
}

/// The texts into which spans point.
#[derive(Default)]
pub struct SourceMap(RefCell<Vec<ScriptSource>>);

impl SourceMap {
    /// `name` is what messages call the text.
    pub fn add(&self, name: impl Into<String>, text: &[u8]) -> SourceId {
        let mut sources = self.0.borrow_mut();
        sources.push(ScriptSource {
            name: name.into(),
            text: text.into(),
        });
        SourceId(sources.len() as u32 - 1)
    }

    pub fn text(&self, id: SourceId) -> Rc<[u8]> {
        self.0.borrow()[id.0 as usize].text.clone()
    }

    /// `name:line:column`
    pub fn locate(&self, span: Span) -> String {
        let source = &self.0.borrow()[span.source.0 as usize];
        let mut lines = source.text[..span.start as usize].split(|&byte| byte == b'\n');
        let column = lines.next_back().map_or(0, <[u8]>::len) + 1;
        format!("{}:{}:{column}", source.name, lines.count() + 1)
    }

    /// Writes the message to stderr, with its line and caret.
    pub fn report(&self, diagnostic: &Diagnostic) {
        stderr::write_in_colour(&self.render(diagnostic), || {
            self.render_with(diagnostic, &Renderer::styled())
        });
    }

    /// What `report` writes, without colour and before it is escaped.
    pub fn render(&self, diagnostic: &Diagnostic) -> String {
        self.render_with(diagnostic, &Renderer::plain())
    }

    fn render_with(&self, diagnostic: &Diagnostic, renderer: &Renderer) -> String {
        let details = &*diagnostic.0;
        let level = match details.kind {
            DiagnosticKind::Parse => Level::ERROR.with_name("parse error"),
            DiagnosticKind::Semantic => Level::ERROR.with_name("semantic error"),
            DiagnosticKind::Runtime => Level::ERROR.with_name("ERROR"),
            DiagnosticKind::Warning => Level::WARNING.with_name("WARNING"),
        };
        let mut underlines = Vec::new();
        if let Some(span) = details.span {
            underlines.push(Underline {
                span,
                kind: AnnotationKind::Primary,
                label: None,
            });
        }
        if let Some((span, label)) = &details.related {
            underlines.push(Underline {
                span: *span,
                kind: AnnotationKind::Context,
                label: Some(label),
            });
        }
        let sources = self.0.borrow();
        let mut group = Group::with_title(level.primary_title(&details.message));
        for in_one_source in
            underlines.chunk_by(|left, right| left.span.source == right.span.source)
        {
            let source = &sources[in_one_source[0].span.source.0 as usize];
            group = group.element(source.snippet(in_one_source));
        }
        if let Some(help) = &details.help {
            group = group.element(Level::HELP.message(help));
        }
        renderer.render(&[group]) + "\n"
    }
}

struct Underline<'a> {
    span: Span,
    kind: AnnotationKind,
    label: Option<&'a str>,
}

impl ScriptSource {
    fn snippet<'a>(&'a self, underlines: &[Underline<'a>]) -> Snippet<'a, Annotation<'a>> {
        // Bytes that are not UTF-8 are replaced one for one, so that spans stay right.
        let mut text = String::with_capacity(self.text.len());
        for chunk in self.text.utf8_chunks() {
            text += chunk.valid();
            text += &"?".repeat(chunk.invalid().len());
        }
        let mut annotations = Vec::new();
        for underline in underlines {
            let start = text.floor_char_boundary(underline.span.start as usize);
            let end = text.ceil_char_boundary(underline.span.end as usize);
            annotations.push(underline.kind.span(start..end).label(underline.label));
        }
        Snippet::source(text)
            .path(self.name.as_str())
            .annotations(annotations)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum DiagnosticKind {
    Parse,
    Semantic,
    Runtime,
    Warning,
}

/// An error or a warning. It is boxed, since every result of the parser and of the interpreter has
/// room for one.
#[derive(Clone, Debug, PartialEq)]
pub struct Diagnostic(Box<Details>);

#[derive(Clone, Debug, PartialEq)]
struct Details {
    kind: DiagnosticKind,
    message: String,
    span: Option<Span>,
    related: Option<(Span, String)>,
    help: Option<String>,
}

pub type Result<T> = std::result::Result<T, Diagnostic>;

impl Diagnostic {
    fn new(kind: DiagnosticKind, span: Option<Span>, message: String) -> Diagnostic {
        Diagnostic(Box::new(Details {
            kind,
            message,
            span,
            related: None,
            help: None,
        }))
    }

    pub fn parse(span: Span, message: impl Into<String>) -> Diagnostic {
        Diagnostic::new(DiagnosticKind::Parse, Some(span), message.into())
    }

    pub fn semantic(span: impl Into<Option<Span>>, message: impl Into<String>) -> Diagnostic {
        Diagnostic::new(DiagnosticKind::Semantic, span.into(), message.into())
    }

    pub fn runtime(span: impl Into<Option<Span>>, message: impl Into<String>) -> Diagnostic {
        Diagnostic::new(DiagnosticKind::Runtime, span.into(), message.into())
    }

    pub fn warning(span: impl Into<Option<Span>>, message: impl Into<String>) -> Diagnostic {
        Diagnostic::new(DiagnosticKind::Warning, span.into(), message.into())
    }

    pub fn into_warning(mut self) -> Diagnostic {
        self.0.kind = DiagnosticKind::Warning;
        self
    }

    /// For `--skip-badvars`: makes a warning of the error for a variable that cannot be read.
    pub fn skipped(self) -> Diagnostic {
        self.into_warning()
            .help("--skip-badvars makes this 0, and any others like it")
    }

    /// Adds what to do about it, in place of any earlier advice.
    pub fn help(mut self, help: impl Into<String>) -> Diagnostic {
        self.0.help = Some(help.into());
        self
    }

    /// Points at a second place, such as an earlier use that this one conflicts with.
    pub fn related(mut self, span: Span, label: impl Into<String>) -> Diagnostic {
        self.0.related = Some((span, label.into()));
        self
    }

    /// Offers the known name that is nearest to `name`, if one is near.
    pub fn suggest<'a>(self, name: &str, known: impl IntoIterator<Item = &'a str>) -> Diagnostic {
        match nearest_names(name, known.into_iter().filter(|&known| known != name)).first() {
            Some(nearest) => self.help(format!("did you mean `{nearest}`?")),
            None => self,
        }
    }

    pub fn message(&self) -> &str {
        &self.0.message
    }
}
