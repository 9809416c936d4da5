//! The text of a script, positions in it, and messages that point at them.

use crate::matcher::nearest_names;
use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use std::cell::RefCell;
use std::io::Write;
use std::rc::Rc;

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
    /// From here to the end of `last`; or just this, where a macro or an argument has taken `last` elsewhere.
    pub fn to(self, last: Span) -> Span {
        if last.source == self.source && last.end >= self.end {
            Span {
                end: last.end,
                ..self
            }
        } else {
            self
        }
    }
}

struct Source {
    name: String,
    text: Rc<[u8]>,
}

#[derive(Default)]
pub struct Sources(RefCell<Vec<Source>>);

impl Sources {
    pub fn add(&self, name: impl Into<String>, text: &[u8]) -> SourceId {
        let mut sources = self.0.borrow_mut();
        sources.push(Source {
            name: name.into(),
            text: text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text).into(),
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

    pub fn report(&self, diagnostic: &Diagnostic) {
        // There is nowhere to report a failure to print.
        let _ = writeln!(anstream::stderr(), "{}", self.render(diagnostic));
    }

    /// The message with its line and caret, in colour, for an `anstream` stream.
    pub fn render(&self, diagnostic: &Diagnostic) -> String {
        let Details {
            kind,
            message,
            span,
            related,
            help,
        } = &*diagnostic.0;
        let level = match kind {
            Kind::Parse => Level::ERROR.with_name("parse error"),
            Kind::Semantic => Level::ERROR.with_name("semantic error"),
            Kind::Runtime => Level::ERROR.with_name("ERROR"),
            Kind::Warning => Level::WARNING.with_name("WARNING"),
        };
        let mut marks: Vec<_> = span
            .iter()
            .map(|&span| (span, AnnotationKind::Primary, None))
            .collect();
        marks.extend(
            related
                .iter()
                .map(|(span, label)| (*span, AnnotationKind::Context, Some(label.as_str()))),
        );
        let sources = self.0.borrow();
        let snippets = marks
            .chunk_by(|left, right| left.0.source == right.0.source)
            .map(|marks| {
                let source = &sources[marks[0].0.source.0 as usize];
                let text = same_length_text(&source.text);
                let annotations: Vec<_> = (marks.iter())
                    .map(|&(span, kind, label)| {
                        let range = text.floor_char_boundary(span.start as usize)
                            ..text.ceil_char_boundary(span.end as usize);
                        kind.span(range).label(label)
                    })
                    .collect();
                Snippet::source(text)
                    .path(source.name.as_str())
                    .annotations(annotations)
            });
        let group = level.primary_title(message).elements(snippets);
        Renderer::styled()
            .render(&[group.elements(help.iter().map(|help| Level::HELP.message(help)))])
    }
}

/// Replaces bytes that are not UTF-8 one for one, so that spans stay right.
fn same_length_text(bytes: &[u8]) -> String {
    bytes
        .utf8_chunks()
        .map(|chunk| chunk.valid().to_owned() + &"?".repeat(chunk.invalid().len()))
        .collect()
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Parse,
    Semantic,
    Runtime,
    Warning,
}

/// An error or a warning. It is boxed, as every result of the parser and the interpreter can hold one.
#[derive(Clone, Debug, PartialEq)]
pub struct Diagnostic(Box<Details>);

#[derive(Clone, Debug, PartialEq)]
struct Details {
    kind: Kind,
    message: String,
    span: Option<Span>,
    related: Option<(Span, String)>,
    help: Option<String>,
}

pub type Result<T> = std::result::Result<T, Diagnostic>;

impl Diagnostic {
    fn new(kind: Kind, span: Option<Span>, message: String) -> Diagnostic {
        Diagnostic(Box::new(Details {
            kind,
            message,
            span,
            related: None,
            help: None,
        }))
    }

    pub fn parse(span: Span, message: impl Into<String>) -> Diagnostic {
        Diagnostic::new(Kind::Parse, Some(span), message.into())
    }

    pub fn semantic(span: impl Into<Option<Span>>, message: impl Into<String>) -> Diagnostic {
        Diagnostic::new(Kind::Semantic, span.into(), message.into())
    }

    pub fn runtime(span: impl Into<Option<Span>>, message: impl Into<String>) -> Diagnostic {
        Diagnostic::new(Kind::Runtime, span.into(), message.into())
    }

    pub fn warning(span: impl Into<Option<Span>>, message: impl Into<String>) -> Diagnostic {
        Diagnostic::new(Kind::Warning, span.into(), message.into())
    }

    pub fn into_warning(mut self) -> Diagnostic {
        self.0.kind = Kind::Warning;
        self
    }

    pub fn help(mut self, help: impl Into<String>) -> Diagnostic {
        self.0.help = Some(help.into());
        self
    }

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
