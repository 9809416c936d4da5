//! A timeline in Perfetto's own format. Each constant is the number of a field, and is named after
//! its message and that field in `trace_packet.proto` and the files that it imports.

use super::timeline::{Timeline, TimelineEvent, TimelinePhase};
use crate::trace::RecordedTask;
use std::io::{self, Write};

const TRACE_PACKET: u64 = 1;

const PACKET_TIMESTAMP: u64 = 8;
const PACKET_SEQUENCE_ID: u64 = 10;
const PACKET_TRACK_EVENT: u64 = 11;
const PACKET_TRACK_DESCRIPTOR: u64 = 60;

const TRACK_UUID: u64 = 1;
const TRACK_PROCESS: u64 = 3;
const TRACK_THREAD: u64 = 4;

const PROCESS_PID: u64 = 1;
const PROCESS_NAME: u64 = 6;

const THREAD_PID: u64 = 1;
const THREAD_TID: u64 = 2;
const THREAD_NAME: u64 = 5;

const EVENT_ANNOTATIONS: u64 = 4;
const EVENT_TYPE: u64 = 9;
const EVENT_TRACK_UUID: u64 = 11;
const EVENT_NAME: u64 = 23;

const ANNOTATION_STRING_VALUE: u64 = 6;
const ANNOTATION_NAME: u64 = 10;

/// A protobuf message, built field by field.
#[derive(Default)]
struct ProtobufMessage(Vec<u8>);

impl ProtobufMessage {
    fn varint(mut self, mut number: u64) -> Self {
        while number >= 0x80 {
            self.0.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.0.push(number as u8);
        self
    }

    fn number(self, field: u64, number: u64) -> Self {
        const WIRE_TYPE_VARINT: u64 = 0;
        self.varint(field << 3 | WIRE_TYPE_VARINT).varint(number)
    }

    fn bytes(self, field: u64, bytes: &[u8]) -> Self {
        const WIRE_TYPE_LENGTH: u64 = 2;
        let mut message = self
            .varint(field << 3 | WIRE_TYPE_LENGTH)
            .varint(bytes.len() as u64);
        message.0.extend(bytes);
        message
    }

    fn text(self, field: u64, text: &str) -> Self {
        self.bytes(field, text.as_bytes())
    }

    fn message(self, field: u64, inner: ProtobufMessage) -> Self {
        self.bytes(field, &inner.0)
    }
}

pub struct ProtobufTimeline<W>(pub W);

impl<W: Write> ProtobufTimeline<W> {
    fn write_packet(&mut self, packet: ProtobufMessage) -> io::Result<()> {
        // All packets come from one writer, and so are one sequence.
        let packet = packet.number(PACKET_SEQUENCE_ID, 1);
        let framed = ProtobufMessage::default().message(TRACE_PACKET, packet);
        self.0.write_all(&framed.0)
    }

    /// `kind` is `TRACK_PROCESS` or `TRACK_THREAD`.
    fn write_track(&mut self, uuid: u64, kind: u64, descriptor: ProtobufMessage) -> io::Result<()> {
        let track = ProtobufMessage::default()
            .number(TRACK_UUID, uuid)
            .message(kind, descriptor);
        self.write_packet(ProtobufMessage::default().message(PACKET_TRACK_DESCRIPTOR, track))
    }
}

/// The id of a thread's track. It is even and not 0, and its process's track has the next one.
fn thread_uuid(task: &RecordedTask) -> u64 {
    2 * u64::from(task.id.0) + 2
}

impl<W: Write> Timeline for ProtobufTimeline<W> {
    fn add_track(&mut self, task: &RecordedTask) -> io::Result<()> {
        let is_main_thread = task.process == task.id;
        if is_main_thread {
            let process = ProtobufMessage::default()
                .number(PROCESS_PID, task.pid as u64)
                .text(PROCESS_NAME, task.last_name());
            self.write_track(thread_uuid(task) + 1, TRACK_PROCESS, process)?;
        }
        let thread = ProtobufMessage::default()
            .number(THREAD_PID, task.pid as u64)
            .number(THREAD_TID, task.tid as u64)
            .text(THREAD_NAME, task.last_name());
        self.write_track(thread_uuid(task), TRACK_THREAD, thread)
    }

    fn add_event(&mut self, event: TimelineEvent) -> io::Result<()> {
        // The values of `TrackEvent.Type`.
        let event_type = match event.phase {
            TimelinePhase::Begin => 1,
            TimelinePhase::End => 2,
            TimelinePhase::Instant => 3,
        };
        let mut message = ProtobufMessage::default()
            .number(EVENT_TYPE, event_type)
            .number(EVENT_TRACK_UUID, thread_uuid(event.task));
        if !event.name.is_empty() {
            message = message.text(EVENT_NAME, event.name);
        }
        for annotation in event.annotations {
            let annotation = ProtobufMessage::default()
                .text(ANNOTATION_NAME, annotation.name)
                .text(ANNOTATION_STRING_VALUE, &annotation.value);
            message = message.message(EVENT_ANNOTATIONS, annotation);
        }
        let packet = ProtobufMessage::default()
            .number(PACKET_TIMESTAMP, event.nanos)
            .message(PACKET_TRACK_EVENT, message);
        self.write_packet(packet)
    }

    fn finish(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
