//! Text logs from any tool: viewing one, and comparing two word by word.

pub mod view;
pub mod words;
