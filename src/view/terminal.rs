//! Takes the terminal, reads keys, and gives it back: at the end, at a signal, and after a panic.

use super::browser::Browser;
use super::draw::draw;
use crate::attach;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::signal::{Signal, raise};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEventKind, KeyModifiers};
use ratatui::style::Color;
use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

/// How soon a signal is noticed.
const SIGNAL_CHECK: Duration = Duration::from_millis(100);
/// A key that comes sooner after a move has begun was typed ahead, and does not cancel it.
const TYPING_AHEAD: Duration = Duration::from_secs(1);

pub fn run(mut browser: Browser) -> io::Result<()> {
    attach::catch_interrupts();
    // This also has a panic restore the terminal before its message is written.
    let mut terminal = ratatui::try_init()?;
    let result = browse(&mut terminal, &mut browser);
    // Dropping it shows the cursor again.
    drop(terminal);
    result.and(ratatui::try_restore())
}

fn browse(terminal: &mut DefaultTerminal, browser: &mut Browser) -> io::Result<()> {
    let has_colour = anstream::AutoStream::choice(&io::stdout()) != anstream::ColorChoice::Never;
    // Where crossterm reads the keys.
    let keyboard = if io::stdin().is_terminal() {
        File::from(io::stdin().as_fd().try_clone_to_owned()?)
    } else {
        File::open("/dev/tty")?
    };
    loop {
        terminal.draw(|frame| {
            draw(frame, browser);
            for cell in frame
                .buffer_mut()
                .content
                .iter_mut()
                .filter(|_| !has_colour)
            {
                cell.fg = Color::Reset;
            }
        })?;
        if cfg!(debug_assertions) && std::env::var_os("STEPDIFF_TEST_PANIC").is_some() {
            panic!("a test has asked for this");
        }
        if !wait_for_event(&keyboard)? {
            return Ok(());
        }
        // Any other event, such as a change of size, only has the screen drawn again.
        let Event::Key(key) = event::read()? else {
            continue;
        };
        match (key.code, key.modifiers.contains(KeyModifiers::CONTROL)) {
            _ if key.kind == KeyEventKind::Release => {}
            (KeyCode::Char('c'), true) => return Ok(()),
            (KeyCode::Char('z'), true) => suspend(terminal)?,
            (KeyCode::Char('l'), true) => terminal.clear()?,
            (_, true) => {}
            (code, false) => {
                let start = Instant::now();
                let has_key = || {
                    start.elapsed() > TYPING_AHEAD && event::poll(Duration::ZERO).unwrap_or(true)
                };
                if browser
                    .take_key(code, &|| attach::stop_requested() || has_key())
                    .is_break()
                {
                    return Ok(());
                }
            }
        }
    }
}

/// Returns false after a signal, and when the terminal has gone. crossterm would then read from it for ever.
fn wait_for_event(keyboard: &File) -> io::Result<bool> {
    let mut timeout = Duration::ZERO;
    loop {
        let mut watched = [PollFd::new(keyboard.as_fd(), PollFlags::POLLIN)];
        // An interruption only shortens the wait.
        let _ = ppoll(&mut watched, Some(timeout.into()), None);
        let has_gone = watched[0]
            .revents()
            .is_some_and(|it| it.contains(PollFlags::POLLHUP));
        if has_gone || attach::stop_requested() {
            return Ok(false);
        }
        if event::poll(Duration::ZERO)? {
            return Ok(true);
        }
        timeout = SIGNAL_CHECK;
    }
}

fn suspend(terminal: &mut DefaultTerminal) -> io::Result<()> {
    terminal.show_cursor()?;
    ratatui::try_restore()?;
    raise(Signal::SIGTSTP)?;
    *terminal = ratatui::try_init()?;
    Ok(())
}
