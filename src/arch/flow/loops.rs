//! The loops of a function, and an order of its instructions in which only loops lead backwards.
//!
//! One depth-first search gives reverse postorder, and an edge to an ancestor in that search makes
//! the ancestor a loop's head. Heads are then taken innermost first, and each claims what reaches its
//! back edges from within its own subtree. A loop with several entries therefore has as its head the
//! entry that the search met first.

use super::graph::Graph;

/// Where an instruction stands among the loops of its function.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LoopPosition {
    /// In reverse postorder.
    pub order: u32,
    pub is_head: bool,
    /// The head of the innermost loop around the instruction, not counting one that it heads itself.
    pub within: Option<u32>,
}

struct DepthFirstSearch {
    preorder: Vec<usize>,
    /// For each instruction, the part of `preorder` that its subtree takes up. It is empty until the
    /// instruction is reached.
    subtrees: Vec<std::ops::Range<usize>>,
    /// For each instruction, its place in reverse postorder.
    order: Vec<u32>,
}

impl Graph {
    /// The position of each instruction, by its index.
    pub fn positions(&self) -> Vec<LoopPosition> {
        let search = self.search();
        let mut positions: Vec<_> = search
            .order
            .iter()
            .map(|&order| LoopPosition {
                order,
                ..LoopPosition::default()
            })
            .collect();
        // Union-find: the head of the outermost loop found so far around each instruction.
        let mut merged: Vec<usize> = (0..self.instructions.len()).collect();
        for &head in search.preorder.iter().rev() {
            let is_below =
                |&index: &usize| search.subtrees[head].contains(&search.subtrees[index].start);
            let mut pending: Vec<usize> = self.predecessors(head).filter(is_below).collect();
            positions[head].is_head = !pending.is_empty();
            while let Some(index) = pending.pop() {
                let member = find(&mut merged, index);
                if member != head {
                    merged[member] = head;
                    positions[member].within = Some(head as u32);
                    pending.extend(self.predecessors(member).filter(is_below));
                }
            }
        }
        positions
    }

    fn search(&self) -> DepthFirstSearch {
        let count = self.instructions.len();
        let mut successors: Vec<(usize, usize)> =
            self.edges.iter().map(|edge| (edge.from, edge.to)).collect();
        for index in 1..count {
            if self.instructions[index].follows {
                successors.push((index - 1, index));
            }
        }
        successors.sort();
        let mut search = DepthFirstSearch {
            preorder: Vec::new(),
            subtrees: vec![0..0; count],
            order: vec![0; count],
        };
        let mut next_order = 0;
        for root in self.entry.into_iter().chain(0..count) {
            let mut postorder = Vec::new();
            let mut stack = vec![(root, false)];
            while let Some((index, is_done)) = stack.pop() {
                if is_done {
                    search.subtrees[index].end = search.preorder.len();
                    postorder.push(index);
                } else if search.subtrees[index].is_empty() {
                    search.subtrees[index] = search.preorder.len()..usize::MAX;
                    search.preorder.push(index);
                    stack.push((index, true));
                    // The highest successor is searched first, so that reverse postorder follows
                    // the addresses.
                    let first = successors.partition_point(|&(from, _)| from < index);
                    for &(from, to) in &successors[first..] {
                        if from != index {
                            break;
                        }
                        stack.push((to, false));
                    }
                }
            }
            for index in postorder.into_iter().rev() {
                search.order[index] = next_order;
                next_order += 1;
            }
        }
        search
    }
}

/// The representative of an instruction's set, halving the path to it on the way.
fn find(merged: &mut [usize], mut index: usize) -> usize {
    while merged[index] != index {
        merged[index] = merged[merged[index]];
        index = merged[index];
    }
    index
}

#[cfg(test)]
mod tests {
    use super::super::graph::tests::{ROTATED_LOOP, graph};

    #[test]
    fn a_rotated_loop_is_headed_by_its_test() {
        let positions = graph(ROTATED_LOOP, 12).positions();
        let heads: Vec<_> = positions.iter().map(|position| position.within).collect();
        assert_eq!(heads, [None, None, None, Some(4), None, Some(4), None]);
        assert!(positions[4].order < positions[3].order && positions[3].order < positions[6].order);
    }

    #[test]
    fn an_inner_loop_keeps_its_own_head() {
        // outer: inc eax; inner: dec ecx; jnz inner; dec edx; jnz outer; ret
        let positions = graph(
            &[
                0xff, 0xc0, 0xff, 0xc9, 0x75, 0xfc, 0xff, 0xca, 0x75, 0xf6, 0xc3,
            ],
            11,
        )
        .positions();
        let heads: Vec<_> = positions.iter().map(|position| position.within).collect();
        assert_eq!(heads, [None, Some(0), Some(1), Some(0), Some(0), None]);
        assert!(positions[0].is_head && positions[1].is_head && !positions[2].is_head);
    }
}
