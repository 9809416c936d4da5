//! Finds the edit that makes one build go wrong.
//!
//! Two builds share no instructions, and a harmless edit changes which lines run. So their steps are
//! not paired. What a harmless edit leaves as it was is the data: what is stored in globals and on the
//! heap, and the values that each function sees.
//!
//! 1. `edits` compares the sources, and says which lines were edited.
//! 2. `control` and `reach` find all the steps on which the symptom depends. No other step matters.
//! 3. `facts` and `run` find those of them that store what the other run does not. Each is a *witness*.
//! 4. `blame` goes back from a witness to the steps on which it depends, the nearest first.
//! 5. `suspects` takes the first witness that has an edit near it, or else the symptom itself, and
//!    ranks the edits by their distance from that. It does so in both runs, since a line that was
//!    deleted shows only in the good one.
//! 6. `findings` puts the result into words.

mod blame;
mod control;
mod edits;
mod facts;
mod findings;
mod reach;
mod run;
mod suspects;

pub use findings::{EditChain, find_edit};
