//! The syntax tree of a D program. Names mean nothing yet.

use crate::script::diagnostic::Span;
use crate::script::front::ast::Identifier;
use crate::script::value::Text;
use std::rc::Rc;

pub enum DItem {
    Declaration(DDeclaration),
    Inline(Rc<InlineDefinition>),
    Translator(Rc<TranslatorDefinition>),
    Clause(DClause),
}

/// A line that starts with `#`.
pub struct ControlLine {
    /// What follows the `#`, without comments.
    pub text: String,
    pub span: Span,
}

pub struct DClause {
    /// Each is `provider:module:function:name` as it was written, with its macros.
    pub descriptions: Vec<Identifier>,
    pub predicate: Option<DExpr>,
    pub body: Vec<DStatement>,
}

pub enum DStatement {
    Expression(DExpr),
    If {
        test: DExpr,
        then: Vec<DStatement>,
        otherwise: Vec<DStatement>,
    },
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum VariableScope {
    Global,
    /// `self->`
    Thread,
    /// `this->`
    Clause,
}

#[derive(Clone, Copy, PartialEq)]
pub enum StorageClass {
    Variable(VariableScope),
    Typedef,
    Extern,
}

pub struct DDeclaration {
    pub class: StorageClass,
    pub base: BaseType,
    pub declarators: Vec<Declarator>,
    pub span: Span,
}

pub enum BaseType {
    /// A typedef, or one of C's own types in its shortest spelling, such as `unsigned long`.
    Named(Identifier),
    /// `members` is `None` where it is only named.
    Record {
        is_union: bool,
        tag: Option<Identifier>,
        members: Option<Vec<DDeclaration>>,
    },
    Enum {
        tag: Option<Identifier>,
        values: Option<Vec<(Identifier, Option<DExpr>)>>,
    },
}

pub struct Declarator {
    pub name: Option<Identifier>,
    /// What is made of the base type, in the order in which it is applied.
    pub derivations: Vec<Derivation>,
    /// The width of a bit-field.
    pub bits: Option<DExpr>,
    pub span: Span,
}

pub enum Derivation {
    Pointer,
    Array(Option<DExpr>),
    /// An associative array, with the types of its keys.
    Associative(Vec<TypeName>),
    Function(Vec<TypeName>),
}

/// One type, perhaps with a name: that of a cast or of a parameter.
pub struct TypeName {
    pub base: BaseType,
    pub declarator: Declarator,
}

/// `inline int name = value;`. With parameters, it is written as an associative array.
pub struct InlineDefinition {
    pub name: Identifier,
    pub ty: TypeName,
    pub parameters: Vec<TypeName>,
    pub value: DExpr,
}

/// `translator output <input name> { member = value; ... };`
pub struct TranslatorDefinition {
    pub output: TypeName,
    pub input: TypeName,
    pub members: Vec<(Identifier, DExpr)>,
}

pub struct DExpr {
    pub kind: DExprKind,
    pub span: Span,
}

#[derive(Clone, Copy)]
pub struct IntegerLiteral {
    pub value: u64,
    pub is_decimal: bool,
    /// Its suffixes `u` and `l`.
    pub is_unsigned: bool,
    pub is_long: bool,
}

/// Operators are kept as they are written.
pub enum DExprKind {
    Integer(IntegerLiteral),
    Text(Text),
    /// A variable, an enumerator or an inline.
    Name(VariableScope, Rc<str>),
    /// `$1`, `$$1` or `$target`, with its `$`.
    Macro(Rc<str>),
    /// With its `@`.
    Aggregation(Rc<str>),
    Index(Box<DExpr>, Vec<DExpr>),
    Call(Identifier, Vec<DExpr>),
    Member {
        of: Box<DExpr>,
        name: Identifier,
        through_pointer: bool,
    },
    Unary(&'static str, Box<DExpr>),
    Increment {
        variable: Box<DExpr>,
        by: i64,
        yields_old: bool,
    },
    /// Also `&&`, `||`, `^^` and the comma.
    Binary(&'static str, Box<DExpr>, Box<DExpr>),
    /// `op` is the `+` of `+=`.
    Assign {
        to: Box<DExpr>,
        op: Option<&'static str>,
        value: Box<DExpr>,
    },
    Choice(Box<[DExpr; 3]>),
    Cast(Box<TypeName>, Box<DExpr>),
    SizeOfType(Box<TypeName>),
    OffsetOf(Box<TypeName>, Identifier),
    /// `xlate <type> (value)`
    Translate(Box<TypeName>, Box<DExpr>),
}

impl IntegerLiteral {
    /// Reads a number as C writes it. `None` if it is malformed, or has more than 64 bits.
    pub fn parse(word: &str) -> Option<IntegerLiteral> {
        let digits = word.trim_end_matches(['u', 'U', 'l', 'L']);
        let suffix = word[digits.len()..].to_ascii_lowercase();
        if !["", "u", "l", "ll", "ul", "ull", "lu", "llu"].contains(&&*suffix)
            || !digits.starts_with(|first: char| first.is_ascii_digit())
        {
            return None;
        }
        Some(IntegerLiteral {
            value: crate::script::value::parse_number(digits)? as u64,
            is_decimal: !digits.starts_with('0'),
            is_unsigned: suffix.contains('u'),
            is_long: suffix.contains('l'),
        })
    }
}
