//! `stepdiff view` in a real terminal, which is a tmux server of the test's own.

use super::{line, number_of, sums};
use crate::require;
use crate::support::{STEPDIFF, Scratch, installed, run, wait_until};

const NO_TMUX: &str = "tmux is not installed";

struct Terminal<'a>(&'a Scratch);

impl Terminal<'_> {
    /// Runs `command` in 80 by 24, and then prints its status and whether the terminal is as it was.
    fn start<'a>(scratch: &'a Scratch, command: &str) -> Terminal<'a> {
        let terminal = Terminal(scratch);
        let script = format!(
            "echo earlier text; before=$(stty -g); {command}; echo status $?; \
             [ $before = $(stty -g) ] && echo restored; exec cat"
        );
        terminal.tmux(&[
            "new-session",
            "-d",
            "-x",
            "80",
            "-y",
            "24",
            "sh",
            "-c",
            &script,
        ]);
        terminal
    }

    fn viewing<'a>(scratch: &'a Scratch, args: &str) -> Terminal<'a> {
        let terminal = Terminal::start(scratch, &format!("{STEPDIFF} view {args}"));
        terminal.shows("q quit");
        terminal
    }

    fn tmux(&self, args: &[&str]) -> String {
        let args = [&["-u", "-f", "/dev/null", "-S", "socket"], args].concat();
        run(&mut self.0.command("tmux", &args)).success().stdout
    }

    fn press(&self, keys: &str) -> &Self {
        self.tmux(&[&["send-keys"], &Vec::from_iter(keys.split(' '))[..]].concat());
        self
    }

    /// Waits for `text`, and returns the screen that has it.
    #[track_caller]
    fn shows(&self, text: &str) -> String {
        let mut screen = String::new();
        wait_until(&format!("`{text}` on the screen"), || {
            let now = self.tmux(&["capture-pane", "-p"]);
            // A screen that has stopped changing is whole. The test's output has each, for a failure.
            let is_steady = now == screen;
            if !is_steady {
                println!("{now}");
            }
            screen = now;
            is_steady && screen.contains(text)
        });
        screen
    }

    #[track_caller]
    fn is_at(&self, event: u64) -> String {
        self.shows(&format!("#{event} of "))
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        run(&mut self.0.command("tmux", &["-S", "socket", "kill-server"]));
    }
}

#[test]
fn it_steps_both_ways_over_and_out() {
    require!(installed("tmux"), NO_TMUX);
    let scratch = sums("gcc -O0");
    let at = |marker, nth| number_of(&scratch, marker, nth);
    let terminal = Terminal::viewing(&scratch, &format!("t --event {}", at("product", 1)));
    let screen = terminal.press("j").is_at(at("total", 1));
    for text in [
        "total += product;",
        "> square sums.c:",
        "main sums.c:",
        "product = 1",
        "total = 0",
    ] {
        assert!(screen.contains(text), "{text}");
    }
    terminal.press("k").is_at(at("product", 1));
    terminal.press("o").is_at(at("loud", 1));
    terminal.press("h").is_at(at("call", 1));
    terminal.press("l").is_at(at("loud", 1));
    terminal.press("O").is_at(at("first", 0));
    terminal.press("l").is_at(at("second", 0));
    terminal.press("G j").shows("there is no later event");
}

#[test]
fn it_jumps_to_hits_changes_and_text() {
    require!(installed("tmux"), NO_TMUX);
    let scratch = sums("gcc -O0");
    let at = |marker, nth| number_of(&scratch, marker, nth);
    let terminal = Terminal::viewing(&scratch, "t");
    terminal
        .press(&format!(": {} Enter", line("total")))
        .is_at(at("total", 0));
    terminal.press("] ] ]").is_at(at("total", 3));
    terminal.press("[").is_at(at("total", 2));
    terminal
        .press(&format!(": {} Enter", line("print")))
        .is_at(at("print", 0));
    terminal.press("v so_far Enter").is_at(at("call", 2));
    terminal.press("g / printf Enter").is_at(at("print", 0));
    terminal.press("f").is_at(at("print", 1));
    terminal
        .press("/ absent Enter")
        .shows("there is no later `absent`");
    terminal.press("?").shows("step over calls");
}

#[test]
fn two_runs_open_on_the_origin_and_move_in_step() {
    require!(installed("tmux"), NO_TMUX);
    let scratch = sums("gcc -O0");
    scratch.shell(&format!(
        "LOUD=1 {STEPDIFF} record -o loud -- ./sums || true"
    ));
    let terminal = Terminal::viewing(&scratch, "t loud");
    let screen = terminal.shows("origin");
    assert!(screen.contains("getenv(\"LOUD\")"));
    terminal.press("n").shows("2 of");
    terminal.press("p").shows("origin");
    let screen = terminal
        .press(&format!(": {} Enter", line("print")))
        .shows("so_far = 5");
    assert_eq!(screen.matches("so_far = 5").count(), 2);
    assert!(screen.contains(&format!("#{} ", number_of(&scratch, "print", 0))));
}

#[test]
fn it_follows_the_size_and_gives_the_terminal_back() {
    require!(installed("tmux"), NO_TMUX);
    let scratch = sums("gcc -O0");
    let terminal = Terminal::viewing(&scratch, "t");
    terminal.tmux(&["resize-window", "-x", "10", "-y", "3"]);
    terminal.press("j");
    terminal.tmux(&["resize-window", "-x", "150", "-y", "60"]);
    let screen = terminal.shows(&"━".repeat(100));
    assert!(screen.contains("#include <stdio.h>"));
    let screen = terminal.press("q").shows("status 0\nrestored");
    assert!(screen.contains("earlier text") && !screen.contains("q quit"));
}

#[test]
fn a_panic_gives_the_terminal_back() {
    require!(installed("tmux"), NO_TMUX);
    require!(
        cfg!(debug_assertions),
        "only a debug build can be made to panic"
    );
    let scratch = sums("gcc -O0");
    let command = format!("RUST_BACKTRACE=0 STEPDIFF_TEST_PANIC=1 {STEPDIFF} view t");
    let screen = Terminal::start(&scratch, &command).shows("restored");
    assert!(screen.contains("earlier text") && screen.contains("panicked"));
}

#[test]
fn it_ends_with_its_terminal() {
    require!(installed("tmux"), NO_TMUX);
    let scratch = sums("gcc -O0");
    let command = format!("trap '' HUP; {STEPDIFF} view t; touch ended; exit");
    Terminal::start(&scratch, &command).shows("q quit");
    wait_until("its end", || scratch.path("ended").exists());
}

#[test]
fn without_a_terminal_it_says_what_to_use() {
    sums("gcc -O0")
        .stepdiff(&["view", "t"])
        .exits(2)
        .says("needs a terminal");
}
