//! The HTML report, as a file and in a real browser.

use crate::support::{Scratch, fixture, installed, marked_line, run};
use crate::{require, test_each};
use serde_json::Value;

const PAGE: &str = "why/page.c";
const PASSWORD: &str = "correct-horse-battery";

/// Records `good` and `bad`.
fn recorded() -> Scratch {
    let scratch = Scratch::new();
    scratch.build("gcc -O0 -pthread", PAGE, "page");
    scratch.write("password.txt", PASSWORD);
    for (trace, setting) in [("good", "OTHER=1"), ("bad", "FRAGILE=</script><img>")] {
        scratch.stepdiff(&[
            "record", "-o", trace, "--name", "page", "--", "env", setting, "./page",
        ]);
    }
    scratch
}

fn page_of(scratch: &Scratch, good: &str, bad: &str) -> String {
    scratch
        .stepdiff(&["diff", "--html", "page.html", good, bad])
        .exits(1);
    std::fs::read_to_string(scratch.path("page.html")).unwrap()
}

#[test]
fn the_page_has_the_commands_and_the_source_but_no_secret_and_no_host() {
    let page = page_of(&recorded(), "good", "bad");
    for text in ["./page", "this line never runs", "&lt;img src=x&gt;"] {
        assert!(page.contains(text), "{text}");
    }
    for text in [PASSWORD, "<img", "http:", "https:"] {
        assert!(!page.contains(text), "{text}");
    }
}

#[test]
fn the_symptom_of_a_crash_is_in_the_thread_that_crashed() {
    let report = recorded()
        .stepdiff(&["diff", "--json", "good", "bad"])
        .exits(1)
        .json();
    let last = report["chain"]
        .as_array()
        .unwrap()
        .last()
        .unwrap()
        .as_u64()
        .unwrap();
    let symptom = &report["findings"][last as usize];
    assert_eq!(symptom["task"], report["crash"]["task"]);
    assert_eq!(symptom["line"], marked_line(PAGE, "crash"));
}

#[test]
fn the_page_of_two_logs_has_their_text() {
    let scratch = Scratch::new();
    scratch.write("good.log", "starting up\nmode is fast\nall done\n");
    scratch.write("bad.log", "starting up\nmode is slow\nall done\n");
    let page = page_of(&scratch, "good.log", "bad.log");
    assert!(page.contains("starting up") && page.contains("bad.log"));
}

#[test]
fn a_page_that_cannot_be_written_is_refused_before_any_work() {
    let scratch = recorded();
    let before = std::fs::read(scratch.path("good")).unwrap();
    scratch
        .stepdiff(&["diff", "--html", "./good", "good", "bad"])
        .exits(2)
        .says("good");
    assert_eq!(std::fs::read(scratch.path("good")).unwrap(), before);
    let args = [
        "why",
        "--html",
        "no/page.html",
        "--good",
        "touch ran",
        "--bad",
        "false",
    ];
    scratch.stepdiff(&args).exits(2).says("no/page.html");
    assert!(!scratch.path("ran").exists());
}

mod oracles {
    use super::*;

    /// What `probe.html` finds in a frame of this width.
    fn seen_in_browser(scratch: &Scratch, page: String, width: u32) -> Value {
        scratch.write(
            "probed.html",
            page + &std::fs::read_to_string(fixture("why/probe.html")).unwrap(),
        );
        let frame = format!(
            "<script>onmessage = event => document.body.textContent = 'SE' + 'EN' + event.data.replace(/[<>&]/g, '_') + 'SE' + 'EN'</script>\
             <iframe src=probed.html width={width} height=800></iframe>"
        );
        let frame = scratch.write("frame.html", frame);
        let flags = [
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--user-data-dir=profile",
            "--host-resolver-rules=MAP * ~NOTFOUND",
            "--virtual-time-budget=5000",
            "--dump-dom",
        ];
        let dumped = run(scratch.command("chromium", &flags).arg(frame))
            .success()
            .stdout;
        serde_json::from_str(dumped.split("SEEN").nth(1).expect(&dumped)).unwrap()
    }

    fn the_page_works_in_a_browser(width: u32) {
        require!(installed("chromium"), "Chromium is not installed");
        let scratch = recorded();
        let seen = seen_in_browser(&scratch, page_of(&scratch, "good", "bad"), width);
        assert_eq!(seen["width"], width);
        assert_eq!(seen["verdictTop"], 0, "it opens on the verdict");
        assert!(
            seen["overflow"].as_i64().unwrap() <= 0,
            "{}",
            seen["overflow"]
        );
        assert_eq!([&seen["injected"], &seen["mouseOnly"]], [0, 0]);

        let selected = seen["selected"].as_array().unwrap();
        assert!(selected[0] != selected[1] && selected[0] == selected[2]);
        assert_eq!(
            seen["address"],
            format!("#{}", selected[1].as_str().unwrap())
        );
        assert_ne!(seen["backgrounds"][0], seen["backgrounds"][1]);
        assert!(
            seen["found"].as_str().unwrap().contains("round=800"),
            "{}",
            seen["found"]
        );

        let cards = seen["cards"].as_array().unwrap();
        let text_of = |card: &Value, key: &str| card[key].as_str().unwrap_or_default().to_owned();
        for card in cards {
            assert!(
                card["step"].is_string() || text_of(card, "text").contains("No step is marked"),
                "{card}"
            );
        }
        let crash = cards.iter().find(|card| card["id"] == "crash").unwrap();
        for key in ["text", "step"] {
            let text = text_of(crash, key);
            assert!(
                text.contains("*order.slot = round;") && text.contains("round=800"),
                "{text}"
            );
        }
        assert!(text_of(crash, "text").contains("thread 1"));
        assert!(
            cards
                .iter()
                .any(|card| text_of(card, "text").contains("limits.high"))
        );
        assert!(
            seen["marked"].as_array().unwrap().contains(&"blue".into()),
            "{}",
            seen["marked"]
        );
    }

    test_each!(the_page_works_in_a_browser { phone(390), desktop(1280) });
}
