//! Text logs from any tool. `view/` shows one, and `words/` compares two word by word.

pub mod view;
pub mod words;
