//! From text to a syntax tree: the lexer, the preprocessor and the parser.

pub mod ast;
mod condition;
mod expression;
mod lexer;
mod parser;
mod preprocessor;

pub use lexer::parse_number;
pub use parser::parse;
pub use preprocessor::Preprocessor;
