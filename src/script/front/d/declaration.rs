//! Tokens to declarations and types, which are C's.

use super::ast::{
    BaseType, DDeclaration, DItem, Declarator, Derivation, InlineDefinition, StorageClass,
    TranslatorDefinition, TypeName, VariableScope,
};
use super::lexer::DTokenKind;
use super::parser::{DParser, is_name};
use crate::kernel::{Btf, BtfTag};
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::front::ast::Identifier;
use std::rc::Rc;

/// The words that make up C's own types, and D's `string`.
const TYPE_WORDS: [&str; 10] = [
    "void", "char", "short", "int", "long", "float", "double", "signed", "unsigned", "string",
];

/// These mean nothing to a program that cannot write to the target. Headers use the last three.
const QUALIFIERS: [&str; 7] = [
    "const",
    "volatile",
    "restrict",
    "userland",
    "__const",
    "__restrict",
    "__extension__",
];

const CLASSES: [&str; 7] = [
    "typedef", "extern", "self", "this", "static", "auto", "register",
];

fn is_kernel_typedef(name: &str) -> bool {
    Btf::of_this_kernel().is_ok_and(|types| types.named(BtfTag::Plain, name).is_some())
}

impl DParser<'_> {
    /// Whether a type starts so many tokens ahead, as far as that is known without the kernel.
    pub fn starts_type(&self, ahead: usize) -> bool {
        let word = self.peek_at(ahead).spelling();
        TYPE_WORDS.contains(&word)
            || QUALIFIERS.contains(&word)
            || ["struct", "union", "enum"].contains(&word)
            || self.typedefs.contains(word)
    }

    /// Whether a `(` and a type come next.
    ///
    /// Reading the kernel's types takes a while. So they are asked about a name only where it could
    /// not be a variable: before `*)`, or before `)` and an operand.
    pub fn starts_cast(&self, is_after_sizeof: bool) -> bool {
        if !self.peek().is("(") {
            return false;
        }
        if self.starts_type(1) {
            return true;
        }
        let mut closing = 2;
        while self.peek_at(closing).is("*") {
            closing += 1;
        }
        let after = self.peek_at(closing + 1);
        let has_operand =
            after.is("(") || !matches!(after.kind, DTokenKind::Operator(_) | DTokenKind::End);
        is_name(self.peek_at(1))
            && self.peek_at(closing).is(")")
            && (closing > 2
                || (has_operand || is_after_sizeof)
                    && is_kernel_typedef(self.peek_at(1).spelling()))
    }

    /// Whether a declaration comes next, and not a clause.
    pub fn starts_declaration(&self) -> bool {
        let (first, second) = (self.peek(), self.peek_at(1));
        let touches = first.span.end == second.span.start;
        if touches && [":", "-"].contains(&second.spelling()) {
            return false;
        }
        let word = first.spelling();
        if CLASSES.contains(&word)
            || word == "inline"
            || word == "translator"
            || self.starts_type(0)
        {
            return true;
        }
        let has_declarator = is_name(second) || second.is("*") && is_name(self.peek_at(2));
        is_name(first) && !touches && has_declarator
    }

    pub fn top_level_declaration(&mut self) -> Result<Option<DItem>> {
        if self.take("inline") {
            return Ok(Some(DItem::Inline(Rc::new(self.inline()?))));
        }
        if self.take("translator") {
            return Ok(Some(DItem::Translator(Rc::new(self.translator()?))));
        }
        if self.peek().is("provider") && self.peek_at(2).is("{") {
            let error = Diagnostic::parse(
                self.peek().span,
                "a provider is defined for a program, and not in a script",
            );
            return Err(error.help("give this file to `dtrace -h -s FILE` and `dtrace -G -s FILE`"));
        }
        // A header may define a function, which D has no use for.
        if self.peek().is("static") && self.skip_function_definition() {
            return Ok(None);
        }
        let start = self.peek().span;
        self.skip_qualifiers();
        let class = self.storage_class()?;
        let declaration = self.declaration(class, start)?;
        if class == StorageClass::Typedef {
            for name in declaration
                .declarators
                .iter()
                .filter_map(|it| it.name.as_ref())
            {
                self.typedefs.insert(name.text.clone());
            }
        }
        Ok(Some(DItem::Declaration(declaration)))
    }

    /// Skips up to and with the body of a function, if one comes before the next `;`.
    fn skip_function_definition(&mut self) -> bool {
        let mut ahead = 0;
        while !(self.peek_at(ahead).is(")") && self.peek_at(ahead + 1).is("{")) {
            if self.peek_at(ahead).is(";") || self.peek_at(ahead).kind == DTokenKind::End {
                return false;
            }
            ahead += 1;
        }
        for _ in 0..=ahead {
            self.advance();
        }
        let mut open = 0;
        loop {
            let token = self.advance();
            open += i32::from(token.is("{")) - i32::from(token.is("}"));
            if open == 0 || token.kind == DTokenKind::End {
                return true;
            }
        }
    }

    fn storage_class(&mut self) -> Result<StorageClass> {
        let class = match self.peek().spelling() {
            "typedef" => StorageClass::Typedef,
            "extern" => StorageClass::Extern,
            "self" => StorageClass::Variable(VariableScope::Thread),
            "this" => StorageClass::Variable(VariableScope::Clause),
            word @ ("static" | "auto" | "register") => {
                let error =
                    Diagnostic::parse(self.peek().span, format!("D has no `{word}` variables"));
                return Err(error.help("leave it out, or write `self` or `this`"));
            }
            _ => return Ok(StorageClass::Variable(VariableScope::Global)),
        };
        self.advance();
        Ok(class)
    }

    /// A type and its declarators, up to and with the `;`.
    fn declaration(&mut self, class: StorageClass, start: Span) -> Result<DDeclaration> {
        // As in old C, `self x;` declares an `int`.
        let omits_type = class != StorageClass::Variable(VariableScope::Global)
            && !self.starts_type(0)
            && [";", ",", "["].contains(&self.peek_at(1).spelling());
        let base = match omits_type {
            true => BaseType::Named(Identifier {
                text: "int".into(),
                span: start,
            }),
            false => self.base_type()?,
        };
        let declarators = self.list_to(";", |parser| {
            let mut declarator = parser.declarator()?;
            if parser.take(":") {
                declarator.bits = Some(parser.conditional()?);
            } else if declarator.name.is_none() {
                return Err(parser.expected("a name or `;`"));
            }
            Ok(declarator)
        })?;
        Ok(DDeclaration {
            class,
            base,
            declarators,
            span: self.since(start),
        })
    }

    fn skip_qualifiers(&mut self) {
        while QUALIFIERS.contains(&self.peek().spelling()) {
            self.advance();
        }
    }

    fn base_type(&mut self) -> Result<BaseType> {
        self.skip_qualifiers();
        let start = self.peek().span;
        let base = match self.peek().spelling() {
            "struct" | "union" => self.nested(Self::record)?,
            "enum" => self.enumeration()?,
            word if TYPE_WORDS.contains(&word) => {
                let mut words = Vec::new();
                while TYPE_WORDS.contains(&self.peek().spelling()) {
                    words.push(self.advance().spelling());
                    self.skip_qualifiers();
                }
                let span = self.since(start);
                let Some(text) = shortest_spelling(&words) else {
                    return Err(Diagnostic::parse(
                        span,
                        format!("`{}` is no type", words.join(" ")),
                    ));
                };
                BaseType::Named(Identifier {
                    text: text.into(),
                    span,
                })
            }
            _ => BaseType::Named(self.name("a type")?),
        };
        self.skip_qualifiers();
        Ok(base)
    }

    /// What follows `struct`, `union` or `enum`: a tag, a `{`, or both. Says whether there was a `{`.
    fn tag(&mut self) -> Result<(Option<Identifier>, bool)> {
        self.advance();
        if self.take("{") {
            return Ok((None, true));
        }
        Ok((Some(self.name("a tag or `{`")?), self.take("{")))
    }

    fn record(&mut self) -> Result<BaseType> {
        let is_union = self.peek().is("union");
        let (tag, has_body) = self.tag()?;
        if !has_body {
            return Ok(BaseType::Record {
                is_union,
                tag,
                members: None,
            });
        }
        let mut members = Vec::new();
        while !self.take("}") {
            let class = StorageClass::Variable(VariableScope::Global);
            members.push(self.declaration(class, self.peek().span)?);
        }
        Ok(BaseType::Record {
            is_union,
            tag,
            members: Some(members),
        })
    }

    fn enumeration(&mut self) -> Result<BaseType> {
        let (tag, has_body) = self.tag()?;
        if !has_body {
            return Ok(BaseType::Enum { tag, values: None });
        }
        let mut values = Vec::new();
        while !self.take("}") {
            let name = self.name("an enumerator")?;
            let value = if self.take("=") {
                Some(self.conditional()?)
            } else {
                None
            };
            values.push((name, value));
            if !self.peek().is("}") {
                self.expect(",")?;
            }
        }
        Ok(BaseType::Enum {
            tag,
            values: Some(values),
        })
    }

    pub fn type_name(&mut self) -> Result<TypeName> {
        Ok(TypeName {
            base: self.base_type()?,
            declarator: self.declarator()?,
        })
    }

    /// Stars, then a name or a declarator in brackets, then what makes arrays and functions. The
    /// name may be missing.
    fn declarator(&mut self) -> Result<Declarator> {
        self.nested(|parser| {
            let start = parser.peek().span;
            let mut derivations = Vec::new();
            while parser.take("*") {
                parser.descend()?;
                derivations.push(Derivation::Pointer);
                parser.skip_qualifiers();
            }
            let mut inner = Declarator {
                name: None,
                derivations: Vec::new(),
                bits: None,
                span: start,
            };
            if parser.peek().is("(") && parser.peek_at(1).is("*") {
                parser.advance();
                inner = parser.declarator()?;
                parser.expect(")")?;
            } else if is_name(parser.peek()) {
                inner.name = Some(parser.word());
            }
            // In `a[2][3]` it is the last that applies first.
            let first_suffix = derivations.len();
            while let Some(suffix) = parser.suffix()? {
                parser.descend()?;
                derivations.insert(first_suffix, suffix);
            }
            derivations.extend(inner.derivations);
            Ok(Declarator {
                derivations,
                span: parser.since(start),
                ..inner
            })
        })
    }

    fn suffix(&mut self) -> Result<Option<Derivation>> {
        if self.take("(") {
            let parameters = self.list_to(")", |parser| match parser.take("...") {
                true => Ok(None),
                false => parser.type_name().map(Some),
            })?;
            return Ok(Some(Derivation::Function(
                parameters.into_iter().flatten().collect(),
            )));
        }
        if !self.take("[") {
            return Ok(None);
        }
        if self.starts_type(0) {
            return Ok(Some(Derivation::Associative(
                self.list_to("]", Self::type_name)?,
            )));
        }
        if self.take("]") {
            return Ok(Some(Derivation::Array(None)));
        }
        let len = self.conditional()?;
        self.expect("]")?;
        Ok(Some(Derivation::Array(Some(len))))
    }

    fn inline(&mut self) -> Result<InlineDefinition> {
        let mut ty = self.type_name()?;
        let Some(name) = ty.declarator.name.clone() else {
            return Err(self.expected("the name of the inline"));
        };
        let is_associative = |last: &mut Derivation| matches!(last, Derivation::Associative(_));
        let parameters = match ty.declarator.derivations.pop_if(is_associative) {
            Some(Derivation::Associative(parameters)) => parameters,
            _ => Vec::new(),
        };
        self.expect("=")?;
        let value = self.assignment()?;
        self.expect(";")?;
        Ok(InlineDefinition {
            name,
            ty,
            parameters,
            value,
        })
    }

    fn translator(&mut self) -> Result<TranslatorDefinition> {
        let output = self.type_name()?;
        self.expect("<")?;
        let input = self.type_name()?;
        self.expect(">")?;
        self.expect("{")?;
        let mut members = Vec::new();
        while !self.take("}") {
            let name = self.name("a member")?;
            self.expect("=")?;
            members.push((name, self.assignment()?));
            self.expect(";")?;
        }
        self.expect(";")?;
        Ok(TranslatorDefinition {
            output,
            input,
            members,
        })
    }
}

/// The usual name of the type that these words make, if they make one.
fn shortest_spelling(words: &[&str]) -> Option<String> {
    let (signs, mut rest): (Vec<&str>, Vec<&str>) =
        words.iter().partition(|word| word.ends_with("signed"));
    rest.sort_unstable();
    let size = match rest[..] {
        [] | ["int"] => "int",
        ["char"] => "char",
        ["short"] | ["int", "short"] => "short",
        ["long"] | ["int", "long"] => "long",
        ["long", "long"] | ["int", "long", "long"] => "long long",
        ["double", "long"] if signs.is_empty() => "long double",
        [only] if signs.is_empty() => only,
        _ => return None,
    };
    match signs[..] {
        [] => Some(size.to_owned()),
        ["signed"] if size != "char" => Some(size.to_owned()),
        [sign] => Some(format!("{sign} {size}")),
        _ => None,
    }
}
