//! Why code cannot run at another address. These texts are what `show --summary` counts.

use crate::arch::AREA_REGISTER_IS_TAKEN;

/// Why no code could be generated for an instruction or a plan.
#[derive(Debug, thiserror::Error)]
pub enum Unmovable {
    #[error("an instruction cannot be moved")]
    Instruction,
    #[error("no memory is free within reach of the code")]
    OutOfReach,
    #[error("a plan needs what only a stopped thread can give")]
    Plan,
}

/// Why a function keeps its traps.
#[derive(Debug, thiserror::Error)]
pub enum CopyRefusal {
    #[error("the function holds data, or instructions that we do not know")]
    Undecodable,
    #[error("the function reads or writes its own code")]
    SelfInspecting,
    #[error("the function calls one that does more with its return address than to return")]
    CalleeUsesReturnAddress,
    /// It uses the register through which stubs find their area. Then no other function of the
    /// process may run as a copy either.
    #[error("{AREA_REGISTER_IS_TAKEN}")]
    UsesAreaRegister,
    #[error(transparent)]
    Unmovable(#[from] Unmovable),
}
