//! Which hybrids of two contexts are safe to run.
//!
//! A hybrid gives one side's arguments, variables or directory to the other side's process. That
//! process must not be able to do more with them than the one that they were meant for.
//!
//! - **Confinement.** A process that is confined less than the other side's never gets that side's
//!   arguments. It gets the other values only under a guard, which keeps it from changing anything
//!   that its own command does not change.
//! - **Sandboxes and their arguments.** If the target confines what it starts, or starts it as
//!   another user, its arguments may be what does that. They are not swapped, since half of them
//!   could be the dangerous half.
//! - **Users.** Root is trusted, so a hybrid of root's context and another user's runs as that
//!   user. The contexts of two other users are never mixed.
//!
//! Confinement is seen at each exec. A program that confines itself and starts nothing is not.

use crate::base::{Pair, Side};
use crate::trace::context::{Confinement, Context, Ids};

/// A side's target, and what a change of it reaches.
pub struct TargetTree<'c> {
    pub target: &'c Context,
    /// The other processes that go by the target's name, and the descendants of them all.
    pub others: Vec<&'c Context>,
    /// The confinement under which the side's command starts.
    pub starter: Option<&'c Confinement>,
}

impl TargetTree<'_> {
    fn all(&self) -> impl Iterator<Item = &Context> {
        self.others.iter().copied().chain([self.target])
    }

    /// What the side's command has added to the confinement of one of its processes.
    fn confinement_of(&self, context: &Context) -> Confinement {
        match (&context.confinement, self.starter) {
            (Some(own), Some(starter)) => own.as_set_up_under(starter),
            _ => Confinement::default(),
        }
    }

    fn has_other_user(&self) -> bool {
        self.all().any(|it| real_user(it) != real_user(self.target))
    }

    /// Whether some process of the tree has less freedom than the target, or is another user's.
    fn has_sandbox(&self) -> bool {
        let own = self.confinement_of(self.target);
        let is_more_confined = |it| self.confinement_of(it).missing_from(&own).is_some();
        self.has_other_user() || self.all().any(is_more_confined)
    }
}

fn real_user(context: &Context) -> Option<u32> {
    context.ids.as_ref().map(|ids| ids.uid)
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Mixing {
    #[default]
    Free,
    /// With what only the other side has, in words that complete "it ran with …".
    Guarded(String),
    /// With a sentence that says why not.
    Refused(String),
}

#[derive(Default)]
pub struct MixingRules {
    /// How each side may be given the other's values.
    pub mixing: Pair<Mixing>,
    pub keeps_arguments: bool,
    /// The ids of every hybrid, if the two sides ran as different users.
    pub ids: Option<Ids>,
}

impl MixingRules {
    pub fn new(trees: &Pair<TargetTree>) -> MixingRules {
        let mut rules = MixingRules {
            mixing: Pair::of(|base| mixing(trees, base)),
            keeps_arguments: trees.any(TargetTree::has_sandbox),
            ids: None,
        };
        match ids_of_hybrids(Pair::of(|side| trees[side].target)) {
            Ok(ids) => rules.ids = ids,
            Err(reason) => {
                let sentence = format!("the two contexts were not mixed, since {reason}");
                rules.mixing = Pair::of(|_| Mixing::Refused(sentence.clone()));
            }
        }
        tracing::debug!(
            mixing = ?rules.mixing,
            keeps_arguments = rules.keeps_arguments,
            ids = ?rules.ids,
            "the rules for hybrids"
        );
        rules
    }
}

/// The ids with which every hybrid must run, or `None` if both sides ran as one user. The error
/// tells why there can be no hybrid, and completes "since …".
pub fn ids_of_hybrids(contexts: Pair<&Context>) -> Result<Option<Ids>, String> {
    let Some(Pair { good, bad }) = contexts.map(|it| it.ids.as_ref()).transpose() else {
        return Ok(None);
    };
    if good.user() == bad.user() {
        Ok(None)
    } else if good.is_root() {
        Ok(Some(bad.clone()))
    } else if bad.is_root() {
        Ok(Some(good.clone()))
    } else {
        Err(format!(
            "one side ran as user {} and the other as user {}, and neither may be given the \
             other's values; run both sides as one user",
            good.user(),
            bad.user()
        ))
    }
}

fn mixing(trees: &Pair<TargetTree>, base: Side) -> Mixing {
    let (receiver, giver) = (&trees[base], &trees[base.other()]);
    if receiver.has_other_user() && real_user(receiver.target) != Some(0) {
        return Mixing::Refused(format!(
            "the {} run was given nothing of the {} run's, since its own processes run as more \
             than one user",
            base.name(),
            base.other().name()
        ));
    }
    let available: Vec<_> = receiver
        .all()
        .map(|it| receiver.confinement_of(it))
        .collect();

    // A change reaches every process of the tree.
    let required = giver.confinement_of(giver.target);
    if let Some(missing) = available.iter().find_map(|it| required.missing_from(it)) {
        return Mixing::Guarded(missing);
    }
    // The values may have been meant for a descendant, whose sandbox must be there too.
    for descendant in &giver.others {
        let required = giver.confinement_of(descendant);
        let missing = available.iter().map(|it| required.missing_from(it));
        if let Some(mut all) = missing.collect::<Option<Vec<String>>>() {
            return Mixing::Guarded(all.swap_remove(0));
        }
    }
    Mixing::Free
}

#[cfg(test)]
mod tests {
    use super::*;

    fn context(uid: u32, seccomp_filters: u32) -> Context {
        Context {
            ids: Some(Ids {
                uid,
                euid: uid,
                gid: uid,
                egid: uid,
                groups: Vec::new(),
            }),
            confinement: Some(Confinement {
                seccomp_filters,
                ..Confinement::default()
            }),
            ..Context::default()
        }
    }

    /// Each side is its target, followed by its descendants.
    fn rules(good: &[Context], bad: &[Context]) -> MixingRules {
        let starter = Confinement::default();
        MixingRules::new(&Pair::new(good, bad).map(|tree| TargetTree {
            target: &tree[0],
            others: tree[1..].iter().collect(),
            starter: Some(&starter),
        }))
    }

    /// Whether each side is guarded, or given nothing.
    fn refused(rules: &MixingRules) -> Pair<bool> {
        rules.mixing.each_ref().map(|it| *it != Mixing::Free)
    }

    #[test]
    fn a_confined_side_is_given_values_freely_and_gives_them_under_guard() {
        let rules = rules(&[context(5, 0)], &[context(5, 1)]);
        assert_eq!(refused(&rules), Pair::new(true, false));
        assert!(!rules.keeps_arguments);
    }

    #[test]
    fn a_target_that_confines_its_children_keeps_its_arguments() {
        let sandbox = [context(5, 0), context(5, 1)];
        let both = rules(&sandbox, &sandbox);
        assert!(both.keeps_arguments);
        assert_eq!(refused(&both), Pair::new(false, false));
        assert_eq!(
            refused(&rules(&sandbox[..1], &sandbox)),
            Pair::new(true, false)
        );
    }

    #[test]
    fn hybrids_with_root_run_as_the_other_user() {
        for (good, bad) in [(0, 5), (5, 0)] {
            let rules = rules(&[context(good, 0)], &[context(bad, 0)]);
            assert_eq!(rules.ids, context(5, 0).ids);
            assert_eq!(refused(&rules), Pair::new(false, false));
        }
    }

    #[test]
    fn two_other_users_are_never_mixed() {
        let rules = rules(&[context(5, 0)], &[context(6, 0)]);
        assert_eq!(refused(&rules), Pair::new(true, true));
    }
}
