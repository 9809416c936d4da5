//! The ways in which the bytes of a trace can be wrong.

/// What is wrong with a block. The reader adds where the block lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Damage {
    #[error("a block is larger than the format allows")]
    OversizedBlock,
    #[error("a block fails its checksum")]
    Checksum,
    #[error("a block does not unpack to the length that its header gives")]
    Packing,
    #[error("the file can no longer be read")]
    Unreadable,
    #[error("the definitions unpack to far more than those of any real trace")]
    OversizedDefinitions,
    #[error("a definition is malformed")]
    MalformedDefinition,
    #[error("a kept file is incomplete, or does not have its hash")]
    Contents,
    #[error("the trailer is malformed")]
    MalformedTrailer,
    #[error("a task begins twice")]
    RepeatedTask,
    #[error("a block or a fact belongs to a task that has not begun")]
    UndefinedTask,
    #[error("the blocks of a task are out of order")]
    BlocksOutOfOrder,
    #[error("the block ends in the middle of a record")]
    TruncatedRecord,
    #[error("a record starts with the unknown byte {0:#04x}")]
    UnknownRecord(u8),
    #[error("a number takes more than 64 bits")]
    OversizedNumber,
    #[error("a hit is at site {0}, which is not defined")]
    UndefinedSite(u32),
    #[error("the time overflows")]
    TimeOverflow,
    #[error("the captured values are larger than the format allows")]
    OversizedCapture,
    #[error("an edit lies beyond the end of its slot")]
    EditOutsideSlot,
}
