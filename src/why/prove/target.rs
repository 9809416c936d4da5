//! Chooses, among the programs that two runs started, the one whose context to compare.

use crate::trace::context::{Kind, differences};
use crate::why::run::survey::{Program, Survey};
use crate::why::{Pair, Side};
use std::cmp::Reverse;

/// Pairs of programs, the likeliest first. Only those that `is_eligible` are considered.
///
/// The best is one that was given something else and ended otherwise, and of those the first to start, since its
/// descendants inherit a change. Where all ended alike it is the last: those before it mostly set the scene.
pub fn candidates<'s>(
    surveys: &Pair<&'s Survey>,
    is_eligible: impl Fn(&Program) -> bool,
) -> Vec<Pair<&'s Program>> {
    let eligible = |side: Side| {
        surveys[side]
            .programs
            .iter()
            .enumerate()
            .filter(|(_, program)| is_eligible(program))
    };
    let mut unpaired: Vec<_> = eligible(Side::Good).collect();
    let mut ranked = Vec::new();
    for (index, bad) in eligible(Side::Bad) {
        let Some(at) = unpaired
            .iter()
            .position(|(_, good)| good.name() == bad.name())
        else {
            continue;
        };
        let (_, good) = unpaired.remove(at);
        let mut differing = differences(&good.context, &bad.context);
        differing
            .retain(|difference| difference.kind != Kind::Other || difference.name == "program");
        let mut asked = surveys
            .bad
            .inputs
            .iter()
            .filter(|(asker, _)| *asker == index);
        let notices = asked.any(|(_, input)| {
            input.is_getenv() && differing.iter().any(|found| input.reads(found))
        });
        let ends_otherwise = good.ending != bad.ending;
        let order = if ends_otherwise {
            -(index as i64)
        } else {
            index as i64
        };
        let stays = !(good.is_wrapper && bad.is_wrapper);
        ranked.push((
            (
                stays,
                ends_otherwise,
                !differing.is_empty(),
                notices && !ends_otherwise,
                order,
            ),
            Pair { good, bad },
        ));
    }
    ranked.sort_by_key(|(rank, _)| Reverse(*rank));
    let mut pairs: Vec<_> = ranked.into_iter().map(|(_, pair)| pair).collect();
    // Two programs of different names, such as an old and a new build.
    let last = Pair::try_of(|side| {
        eligible(side)
            .next_back()
            .map(|(_, program)| program)
            .ok_or(())
    });
    if let Ok(last) = last
        && (pairs.is_empty() || pairs[0].good.ending == pairs[0].bad.ending)
        && unpaired
            .iter()
            .any(|(_, good)| std::ptr::eq(*good, last.good))
        && !pairs.iter().any(|pair| std::ptr::eq(pair.bad, last.bad))
    {
        pairs.insert(0, last);
    }
    pairs
}
