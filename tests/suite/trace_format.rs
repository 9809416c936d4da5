//! Traces as a later release, another processor or a failing disk would leave them. Each is the
//! sample of format 1 with some of its blocks changed.

use crate::support::{Ran, Scratch, fixture};
use serde_json::{Value, json};

const SIGNATURE_BYTES: usize = 16;
const HEADER_BYTES: usize = 40;
const DEFINITIONS: u32 = 1;
const EVENTS: u32 = 2;

struct Block {
    kind: u32,
    /// The rest of the header: the task, the serial, the hits and the time.
    origin: [u8; 24],
    bytes: Vec<u8>,
}

struct Sample {
    signature: Vec<u8>,
    blocks: Vec<Block>,
}

impl Sample {
    fn read() -> Sample {
        let file = std::fs::read(fixture("record/format-1.trace")).unwrap();
        let (signature, mut rest) = file.split_at(SIGNATURE_BYTES);
        let mut blocks = Vec::new();
        while let Some((header, after)) = rest.split_first_chunk::<HEADER_BYTES>() {
            let field = |at: usize| u32::from_le_bytes(header[at..at + 4].try_into().unwrap());
            let (packed, after) = after.split_at(field(8) as usize);
            blocks.push(Block {
                kind: field(4),
                origin: header[16..].try_into().unwrap(),
                bytes: zstd::decode_all(packed).unwrap(),
            });
            rest = after;
        }
        Sample {
            signature: signature.to_vec(),
            blocks,
        }
    }

    /// Replaces each definition with the ones that `edit` returns for it.
    fn edit_definitions(&mut self, mut edit: impl FnMut(Value) -> Vec<Value>) {
        for block in &mut self.blocks {
            if block.kind == DEFINITIONS {
                let old = String::from_utf8(std::mem::take(&mut block.bytes)).unwrap();
                for line in old.lines() {
                    for definition in edit(serde_json::from_str(line).unwrap()) {
                        block.bytes.extend(format!("{definition}\n").bytes());
                    }
                }
            }
        }
    }

    fn first_events(&mut self) -> &mut Vec<u8> {
        let block = self.blocks.iter_mut().find(|block| block.kind == EVENTS);
        &mut block.unwrap().bytes
    }

    /// Saves it as `changed`, and runs `show --json` on that.
    fn show(&self, scratch: &Scratch) -> Ran {
        let mut file = self.signature.clone();
        for block in &self.blocks {
            let packed = zstd::bulk::compress(&block.bytes, 1).unwrap();
            let mut checked = Vec::new();
            for field in [block.kind, packed.len() as u32, block.bytes.len() as u32] {
                checked.extend(field.to_le_bytes());
            }
            checked.extend(block.origin);
            checked.extend(packed);
            file.extend(crc32fast::hash(&checked).to_le_bytes());
            file.extend(checked);
        }
        scratch.write("changed", file);
        scratch.stepdiff(&["show", "--json", "changed"]).success()
    }
}

fn sample_path() -> String {
    fixture("record/format-1.trace").display().to_string()
}

fn without_values(mut events: Vec<Value>) -> Vec<Value> {
    for event in &mut events {
        event.as_object_mut().unwrap().remove("vars");
    }
    events
}

#[test]
fn nothing_of_the_sample_is_passed_over() {
    assert_eq!(Sample::read().show(&Scratch::new()).stderr, "");
}

#[test]
fn what_a_later_release_adds_is_passed_over_and_named() {
    let (scratch, mut sample) = (Scratch::new(), Sample::read());
    let first_task = u32::from_le_bytes({
        let block = sample.blocks.iter().find(|block| block.kind == EVENTS);
        block.unwrap().origin[..4].try_into().unwrap()
    });
    sample.edit_definitions(|mut definition| {
        if let Some(Value::Array(probes)) = definition.pointer_mut("/site/site/probes") {
            let mut new_probe = probes[0].clone();
            new_probe["kind"] = json!({"watchpoint": {"bytes": 8}});
            if let Some(Value::Array(variables)) = probes[0].get_mut("variables") {
                let source = json!({"dictionary": 3});
                let variable =
                    json!({"name": "new", "ty": 0, "role": "local", "line": 1, "source": source});
                variables.insert(0, variable);
            }
            probes.insert(0, new_probe);
        }
        let fact = &definition["fact"];
        if fact["task"] == first_task && fact["note"]["begin"].is_object() {
            let mut new_fact = definition.clone();
            new_fact["fact"]["note"] = json!({"renamed": {"to": "x"}});
            return vec![definition, new_fact, json!({"index": {}})];
        }
        vec![definition]
    });
    // The new fact needs its mark among the events, after that of the `begin`.
    let events = sample.first_events();
    let begin = events.iter().position(|&byte| byte == 0xf4).unwrap();
    let note = br#"{"migrated":{"cpu":1}}"#;
    let added = [&[0xf4, 0xf3, note.len() as u8], &note[..]].concat();
    events.splice(begin + 1..begin + 1, added);
    let new_block = Block {
        kind: 77,
        origin: [0; 24],
        bytes: vec![1, 2, 3],
    };
    sample.blocks.insert(1, new_block);

    let shown = sample.show(&scratch);
    assert_eq!(scratch.events("changed"), scratch.events(&sample_path()));
    assert_eq!(scratch.summary("changed")["complete"], true);
    let compared = scratch.stepdiff(&["diff", &sample_path(), "changed"]);
    let compared = compared.success();
    for kind in [
        "blocks of kind `77`",
        "definitions of kind `index`",
        "notes of kind `renamed`",
        "notes of kind `migrated`",
        "probes of kind `watchpoint`",
        "variables of kind `local dictionary`",
    ] {
        assert!(shown.stderr.contains(kind), "{}", shown.stderr);
        assert!(compared.stdout.contains(kind), "{}", compared.stdout);
    }
}

#[test]
fn a_type_of_an_unknown_kind_is_opaque_and_the_others_keep_their_numbers() {
    let (scratch, mut sample) = (Scratch::new(), Sample::read());
    sample.edit_definitions(|mut definition| {
        if definition["type"]["kind"] == "signed" {
            definition["type"]["kind"] = json!("decimal");
        }
        vec![definition]
    });
    sample.show(&scratch).says("types of kind `decimal`");
    let (mut opaque, mut unchanged) = (0, 0);
    let original = scratch.events(&sample_path());
    for (event, original) in scratch.events("changed").iter().zip(&original) {
        for (name, value) in event["vars"].as_object().into_iter().flatten() {
            if *value == original["vars"][name] {
                unchanged += 1;
            } else {
                assert!(value.as_str().unwrap().contains("{...}"), "{name}={value}");
                opaque += 1;
            }
        }
    }
    assert!(opaque > 0 && unchanged > 0);
}

#[test]
fn a_trace_from_another_processor_gives_its_events_without_values() {
    let (scratch, mut sample) = (Scratch::new(), Sample::read());
    sample.edit_definitions(|mut definition| {
        if let Some(recording) = definition.get_mut("recording") {
            recording["architecture"] = json!("s390x");
        }
        vec![definition]
    });
    sample.show(&scratch).says("was recorded on s390x");
    let events = scratch.events("changed");
    for event in &events {
        assert!(event["vars"].as_object().is_none_or(|vars| vars.is_empty()));
    }
    let original = scratch.events(&sample_path());
    assert_eq!(without_values(events), without_values(original));
}

#[test]
fn a_new_trace_names_its_architecture() {
    let scratch = Scratch::new();
    scratch.build("gcc -g", "record/steps.c", "steps");
    scratch.stepdiff(&["record", "-o", "t", "--", "./steps"]);
    let file = std::fs::read(scratch.path("t")).unwrap();
    let mut first_block = zstd::Decoder::new(&file[SIGNATURE_BYTES + HEADER_BYTES..])
        .unwrap()
        .single_frame();
    let definition: Value = serde_json::from_reader(&mut first_block).unwrap();
    assert_eq!(
        definition["recording"]["architecture"],
        std::env::consts::ARCH
    );
}

#[test]
fn damage_among_the_events_is_a_gap_that_names_it() {
    let (scratch, mut sample) = (Scratch::new(), Sample::read());
    sample.first_events().push(0xfe);
    let shown = sample.show(&scratch);
    let reason = "a block of the file is damaged: a record starts with the unknown byte 0xfe";
    assert!(shown.stdout.contains(reason), "{}", shown.stdout);
}
