//! The units in which differences are swapped: a whole one, or one edit within it.

use crate::why::differences::Difference;
use crate::why::differences::edits::Edits;
use std::rc::Rc;

#[derive(Clone, Debug)]
pub struct Suspect {
    pub difference: Rc<Difference>,
    /// The edits into which it was cut, and the index of this one.
    pub edit: Option<(Rc<Edits>, usize)>,
}

impl Suspect {
    pub fn whole(difference: Difference) -> Suspect {
        Suspect {
            difference: Rc::new(difference),
            edit: None,
        }
    }

    /// One for each of the edits into which its difference has been cut.
    pub fn cut_into(&self, edits: Edits) -> Vec<Suspect> {
        let edits = Rc::new(edits);
        let with_index = |index| Suspect {
            difference: self.difference.clone(),
            edit: Some((edits.clone(), index)),
        };
        edits.differing().into_iter().map(with_index).collect()
    }

    pub fn is_part_of(&self, other: &Suspect) -> bool {
        Rc::ptr_eq(&self.difference, &other.difference)
    }
}

impl PartialEq for Suspect {
    fn eq(&self, other: &Suspect) -> bool {
        let index = |suspect: &Suspect| suspect.edit.as_ref().map(|(_, index)| *index);
        self.is_part_of(other) && index(self) == index(other)
    }
}

/// A difference, as far as a set of suspects has it.
pub struct SuspectGroup<'s> {
    pub difference: &'s Difference,
    /// Its edits, and the sorted indexes of those in the set. `None` if it is there whole.
    pub part: Option<(&'s Edits, Vec<usize>)>,
}

/// Puts the edits of each difference together.
pub fn grouped(suspects: &[Suspect]) -> Vec<SuspectGroup<'_>> {
    let mut groups = indexmap::IndexMap::new();
    for suspect in suspects {
        let group = groups
            .entry(Rc::as_ptr(&suspect.difference))
            .or_insert_with(|| SuspectGroup {
                difference: &suspect.difference,
                part: suspect
                    .edit
                    .as_ref()
                    .map(|(edits, _)| (&**edits, Vec::new())),
            });
        if let (Some((_, chosen)), Some((_, index))) = (&mut group.part, &suspect.edit) {
            chosen.push(*index);
        }
    }
    let mut groups: Vec<SuspectGroup> = groups.into_values().collect();
    for (_, chosen) in groups.iter_mut().filter_map(|group| group.part.as_mut()) {
        chosen.sort_unstable();
    }
    groups
}

/// For the debug log, which must not hold values: they may be secrets.
pub fn names(suspects: &[Suspect]) -> Vec<String> {
    let groups = grouped(suspects).into_iter();
    groups.map(|it| it.difference.item().phrase()).collect()
}
