//! Which key does what.

use super::moves::Direction::{self, Backwards, Forwards};
use ratatui::crossterm::event::KeyCode;

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Step(Direction),
    StepOver(Direction),
    StepOut(Direction),
    HitOfLine(Direction),
    Change(Direction),
    Ask(PromptKind),
    SearchAgain(Direction),
    Finding(Direction),
    End(Direction),
    Timeline(Direction),
    Thread(Direction),
    /// Forwards is towards the caller.
    Frame(Direction),
    Variable(Direction),
    ScrollSource(Direction),
    WholeValue,
    OtherRun,
    Help,
    Quit,
}

/// What a line that the user types is for.
#[derive(Clone, Copy, PartialEq)]
pub enum PromptKind {
    Place,
    Search(Direction),
    Variable,
}

/// The keys and what they do, as `?` lists them. It must fit in 80 columns and 24 lines.
pub const HELP: [(&str, &str); 18] = [
    (
        "j k  Down Up",
        "step to the next or previous event of this thread",
    ),
    ("l h  Right Left", "step over calls, forwards or backwards"),
    (
        "o O",
        "step out: to the caller's next line, or back to the call",
    ),
    ("] [", "the next or previous hit of this line"),
    (":", "go to a LINE, a FILE:LINE or an #EVENT"),
    ("c C", "the last or next change of the chosen variable"),
    ("v", "the last change of a variable or member that you name"),
    (
        "/ \\",
        "search code, values and inputs, forwards or backwards",
    ),
    ("f F", "search again, forwards or backwards"),
    ("n p", "the next or previous finding, along the chain first"),
    ("g G  Home End", "the first or last event"),
    ("PgDn PgUp", "move along the timeline"),
    ("t T", "the next or previous thread"),
    ("u d", "look at the caller's frame, or the callee's"),
    ("J K  Enter", "choose a variable; show its whole value"),
    ("> <", "scroll the source"),
    ("Tab", "move in the other run"),
    ("? q", "these keys; quit. Any key stops a long search"),
];

pub fn action_of(key: KeyCode) -> Option<Action> {
    use KeyCode::Char;
    Some(match key {
        Char('j' | 's') | KeyCode::Down => Action::Step(Forwards),
        Char('k' | 'S') | KeyCode::Up => Action::Step(Backwards),
        Char('l') | KeyCode::Right => Action::StepOver(Forwards),
        Char('h') | KeyCode::Left => Action::StepOver(Backwards),
        Char('o') => Action::StepOut(Forwards),
        Char('O') => Action::StepOut(Backwards),
        Char(']') => Action::HitOfLine(Forwards),
        Char('[') => Action::HitOfLine(Backwards),
        Char(':') => Action::Ask(PromptKind::Place),
        Char('c') => Action::Change(Backwards),
        Char('C') => Action::Change(Forwards),
        Char('v') => Action::Ask(PromptKind::Variable),
        Char('/') => Action::Ask(PromptKind::Search(Forwards)),
        Char('\\') => Action::Ask(PromptKind::Search(Backwards)),
        Char('f') => Action::SearchAgain(Forwards),
        Char('F') => Action::SearchAgain(Backwards),
        Char('n') => Action::Finding(Forwards),
        Char('p' | 'N') => Action::Finding(Backwards),
        Char('g') | KeyCode::Home => Action::End(Backwards),
        Char('G') | KeyCode::End => Action::End(Forwards),
        KeyCode::PageDown => Action::Timeline(Forwards),
        KeyCode::PageUp => Action::Timeline(Backwards),
        Char('t') => Action::Thread(Forwards),
        Char('T') => Action::Thread(Backwards),
        Char('u') => Action::Frame(Forwards),
        Char('d') => Action::Frame(Backwards),
        Char('J') => Action::Variable(Forwards),
        Char('K') => Action::Variable(Backwards),
        Char('>') => Action::ScrollSource(Forwards),
        Char('<') => Action::ScrollSource(Backwards),
        KeyCode::Enter => Action::WholeValue,
        KeyCode::Tab => Action::OtherRun,
        Char('?') => Action::Help,
        Char('q') => Action::Quit,
        _ => return None,
    })
}
