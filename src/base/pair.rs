//! The two runs that are compared, and one value for each of them.

use std::ops::{Index, IndexMut};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    Good,
    Bad,
}

impl Side {
    pub const BOTH: [Side; 2] = [Side::Good, Side::Bad];

    #[inline]
    pub fn other(self) -> Side {
        match self {
            Side::Good => Side::Bad,
            Side::Bad => Side::Good,
        }
    }

    /// "good" or "bad".
    pub fn name(self) -> &'static str {
        match self {
            Side::Good => "good",
            Side::Bad => "bad",
        }
    }
}

/// One value for each side. Whatever visits both takes the good one first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Pair<T> {
    pub good: T,
    pub bad: T,
}

impl<T> Pair<T> {
    #[inline]
    pub fn new(good: T, bad: T) -> Pair<T> {
        Pair { good, bad }
    }

    /// Calls `make` for each side.
    #[inline]
    pub fn of(mut make: impl FnMut(Side) -> T) -> Pair<T> {
        Pair::new(make(Side::Good), make(Side::Bad))
    }

    /// Like `of`, but makes both at once.
    pub fn in_parallel(make: impl Fn(Side) -> T + Sync) -> Pair<T>
    where
        T: Send,
    {
        let (good, bad) = rayon::join(|| make(Side::Good), || make(Side::Bad));
        Pair { good, bad }
    }

    /// Calls `make` for each side, and stops at the first error.
    pub fn try_of<E>(mut make: impl FnMut(Side) -> Result<T, E>) -> Result<Pair<T>, E> {
        Ok(Pair::new(make(Side::Good)?, make(Side::Bad)?))
    }

    /// The pair that has `own` on `side`, and `other` on the other side.
    #[inline]
    pub fn seen_from(side: Side, own: T, other: T) -> Pair<T> {
        match side {
            Side::Good => Pair::new(own, other),
            Side::Bad => Pair::new(other, own),
        }
    }

    #[inline]
    pub fn map<U>(self, mut convert: impl FnMut(T) -> U) -> Pair<U> {
        Pair::new(convert(self.good), convert(self.bad))
    }

    pub fn into_side(self, side: Side) -> T {
        match side {
            Side::Good => self.good,
            Side::Bad => self.bad,
        }
    }

    #[inline]
    pub fn each_ref(&self) -> Pair<&T> {
        Pair::new(&self.good, &self.bad)
    }

    #[inline]
    pub fn iter(&self) -> std::array::IntoIter<&T, 2> {
        self.each_ref().into_iter()
    }

    #[inline]
    pub fn iter_mut(&mut self) -> std::array::IntoIter<&mut T, 2> {
        [&mut self.good, &mut self.bad].into_iter()
    }

    /// Whether `test` holds on both sides.
    #[inline]
    pub fn all(&self, mut test: impl FnMut(&T) -> bool) -> bool {
        test(&self.good) && test(&self.bad)
    }

    /// Whether `test` holds on at least one side.
    #[inline]
    pub fn any(&self, mut test: impl FnMut(&T) -> bool) -> bool {
        test(&self.good) || test(&self.bad)
    }
}

impl<T> Pair<Option<T>> {
    /// Both values, or `None` if either side has none.
    #[inline]
    pub fn transpose(self) -> Option<Pair<T>> {
        Some(Pair::new(self.good?, self.bad?))
    }
}

impl<T> IntoIterator for Pair<T> {
    type Item = T;
    type IntoIter = std::array::IntoIter<T, 2>;

    #[inline]
    fn into_iter(self) -> Self::IntoIter {
        [self.good, self.bad].into_iter()
    }
}

impl<T> Index<Side> for Pair<T> {
    type Output = T;

    #[inline]
    fn index(&self, side: Side) -> &T {
        match side {
            Side::Good => &self.good,
            Side::Bad => &self.bad,
        }
    }
}

impl<T> IndexMut<Side> for Pair<T> {
    #[inline]
    fn index_mut(&mut self, side: Side) -> &mut T {
        match side {
            Side::Good => &mut self.good,
            Side::Bad => &mut self.bad,
        }
    }
}
