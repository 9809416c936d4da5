//! Programs that could tell that they are traced, or be harmed by what a plan reads.
//!
//! Each fixture checks itself, and must print the same as it does untraced.

use crate::engines::{ENGINES, record, values};
use crate::support::{Scratch, installed, marked_line, run};
use crate::{require, test_each, test_each_engine};
use serde_json::Value;

/// What a fixture prints if the machine lacks what it is about.
const UNSUPPORTED: &str = "unsupported\n";

/// A fixture that has been built and run untraced.
struct Fixture {
    scratch: Scratch,
    source: String,
    command: Vec<&'static str>,
    output: String,
}

impl Fixture {
    fn new(compiler: &str, source: &str, arguments: &[&'static str]) -> Fixture {
        let scratch = Scratch::new();
        let source = format!("invisible/{source}");
        scratch.build(compiler, &source, "program");
        let untraced = run(&mut scratch.command("./program", arguments)).success();
        Fixture {
            scratch,
            source,
            command: [&["./program"], arguments].concat(),
            output: untraced.stdout,
        }
    }

    /// Records it, and checks that it behaves as before and that no event is lost.
    fn record(&self, engine: &str) {
        let traced = record(&self.scratch, engine, &[], &self.command).success();
        assert_eq!(traced.stdout, self.output, "under {engine}");
        assert_eq!(self.scratch.summary(engine)["gaps"], 0, "under {engine}");
    }

    /// The statements at a marked line.
    fn statements(&self, engine: &str, marker: &str) -> Vec<Value> {
        let line = marked_line(&self.source, marker);
        let mut events = self.scratch.events(engine);
        events.retain(|event| event["kind"] == "statement" && event["line"] == line);
        events
    }

    /// Records it under both of the engines that patch it. The marked line must be seen this often.
    fn runs_undisturbed(&self, marker: &str, times: usize) {
        for engine in ENGINES {
            self.record(engine);
            let seen = self.statements(engine, marker).len();
            assert_eq!(seen, times, "under {engine}");
        }
    }

    /// Why sites kept their traps under the rewrite engine.
    fn fallbacks(&self) -> String {
        let summary = self.scratch.summary("rewrite");
        let reasons = summary["fallbacks"].as_object().unwrap().keys();
        reasons.cloned().collect::<Vec<_>>().join("; ")
    }

    #[track_caller]
    fn fell_back_because(&self, reason: &str) {
        let fallbacks = self.fallbacks();
        assert!(fallbacks.contains(reason), "{fallbacks}");
    }
}

fn a_program_can_have_gs_to_itself(way: &'static str) {
    let fixture = Fixture::new("gcc -O0 -pthread", "segment.c", &[way]);
    require!(fixture.output != UNSUPPORTED, "there is no wrgsbase");
    fixture.runs_undisturbed("compared", 4);
    fixture.fell_back_because("%gs");
}
test_each!(a_program_can_have_gs_to_itself {
    by_an_instruction("instruction"),
    by_a_system_call("call"),
    by_clearing_it("cleared"),
    in_another_thread("thread"),
    in_a_child_that_inherits_it("inherited"),
    when_it_only_reads("read"),
});

#[test]
fn a_program_that_asks_the_kernel_for_gs_finds_it_unused() {
    let fixture = Fixture::new("gcc -O0 -pthread", "segment.c", &["asked"]);
    require!(fixture.output != UNSUPPORTED, "there is no wrgsbase");
    fixture.runs_undisturbed("compared", 4);
}

fn a_program_that_steps_itself_sees_each_of_its_instructions(arguments: &[&'static str]) {
    let fixture = Fixture::new("gcc -O0", "stepping.c", arguments);
    fixture.runs_undisturbed("doubled", 4);
    fixture.fell_back_because("single-steps");
}
test_each!(a_program_that_steps_itself_sees_each_of_its_instructions {
    from_a_site(&[]),
    from_within_a_line(&["within"]),
});

fn split_stacks_grow(compiler: &str) {
    require!(installed("ld.gold"), "gold is not installed");
    let fixture = Fixture::new(compiler, "split_stack.c", &[]);
    fixture.runs_undisturbed("descended", 10);
    fixture.fell_back_because("return address");
}
test_each!(split_stacks_grow {
    unoptimised("gcc -O0 -fsplit-stack -fuse-ld=gold"),
    optimised("gcc -O2 -fsplit-stack -fuse-ld=gold"),
});

fn a_callee_finds_what_follows_its_call(compiler: &str) {
    let fixture = Fixture::new(compiler, "return_address.c", &[]);
    fixture.runs_undisturbed("returned", 1);
    fixture.fell_back_because("return address");
}
test_each!(a_callee_finds_what_follows_its_call {
    unoptimised("gcc -O0"),
    optimised("gcc -O1"),
});

fn our_memory_gives_way_to_the_programs(way: &'static str) {
    let fixture = Fixture::new("gcc -O0 -pthread", "limits.c", &[way]);
    fixture.runs_undisturbed("done", 1);
    fixture.fell_back_because("limit");
}
test_each!(our_memory_gives_way_to_the_programs {
    when_it_locks_all("lock-all"),
    when_it_maps_more("map"),
    when_its_heap_grows("heap"),
    when_its_stack_grows("stack"),
});

fn a_limit_that_we_do_not_strain_leaves_the_copies(way: &'static str) {
    let fixture = Fixture::new("gcc -O0 -pthread", "limits.c", &[way]);
    fixture.runs_undisturbed("done", 1);
    assert_eq!(fixture.fallbacks(), "");
}
test_each!(a_limit_that_we_do_not_strain_leaves_the_copies {
    as_later_buffers_are_not_locked("lock-future"),
    as_earlier_buffers_are_not_locked("lock-then-grow"),
    as_buffers_are_not_data("data"),
    as_the_call_would_fail_anyway("hopeless"),
});

#[test]
fn a_thread_gets_a_buffer_beside_a_vast_reservation() {
    let fixture = Fixture::new("gcc -O0 -pthread", "crowded.c", &[]);
    fixture.runs_undisturbed("worked", 1);
    assert_eq!(fixture.fallbacks(), "");
}

fn looking_allocates_no_page_of_a_memory_file(engine: &str) {
    let fixture = Fixture::new("gcc -O0", "untouched.c", &[]);
    fixture.record(engine);
    let texts = values(&fixture.statements(engine, "look"), "text");
    assert_eq!(texts.len(), 27);
    for of_one_kind in texts.chunks(7) {
        let [
            untouched,
            running_in,
            long,
            ending_before,
            seen,
            again,
            removed @ ..,
        ] = of_one_kind
        else {
            panic!("{of_one_kind:?}");
        };
        for unreadable in [untouched, running_in].into_iter().chain(removed) {
            assert!(!unreadable.starts_with('"'), "{texts:?}");
        }
        assert!(long.starts_with("\"xxx"), "{long}");
        assert_eq!(
            [ending_before, seen, again],
            ["\"ab\"", "\"seen\"", "\"seen\""]
        );
    }
}
test_each_engine!(looking_allocates_no_page_of_a_memory_file);

fn looking_never_waits_for_a_userfaultfd(engine: &str) {
    let fixture = Fixture::new("gcc -O0 -pthread", "userfault.c", &[]);
    require!(fixture.output != UNSUPPORTED, "there is no userfaultfd");
    fixture.record(engine);
    let missing = values(&fixture.statements(engine, "missing"), "page");
    assert_eq!(missing.len(), 2);
    assert!(
        missing.iter().all(|text| !text.starts_with('"')),
        "{missing:?}"
    );
    let present = values(&fixture.statements(engine, "present"), "text");
    assert_eq!(present, ["\"filled\"", "\"filled\""]);
}
test_each_engine!(looking_never_waits_for_a_userfaultfd);

#[test]
fn looking_fills_no_page_that_a_userfaultfd_is_yet_to_get() {
    let fixture = Fixture::new("gcc -O0 -pthread", "userfault.c", &["early"]);
    require!(fixture.output != UNSUPPORTED, "there is no userfaultfd");
    fixture.runs_undisturbed("present", 2);
}
