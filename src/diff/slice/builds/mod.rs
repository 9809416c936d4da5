//! Finds the edit that makes one build go wrong.
//!
//! Two builds share no instructions, and a harmless edit changes which lines run. So their steps are
//! not paired. What a harmless edit leaves as it was is the data: what is stored in globals and on the
//! heap, and the values that each function sees.
//!
//! 1. `edits` compares the sources, and says which lines were edited.
//! 2. `control` and `reach` find all the steps on which the symptom depends. No other step matters.
//! 3. `facts` finds the first of those that stores something which the other run never stores there.
//!    That is the *witness*. If there is none, the symptom itself is.
//! 4. `blame` goes back from the witness to the edited lines on which it depends, the nearest first.
//!
//! `suspects` takes these steps in both runs, since a line that was deleted shows only in the good one.

mod blame;
mod control;
mod edits;
mod facts;
mod reach;
mod suspects;

pub use suspects::{EditChain, find_edit};
