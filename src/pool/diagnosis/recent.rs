//! Which of the last 64 samples showed something.

/// One bit for each sample. The lowest is the newest.
#[derive(Clone, Copy, Default)]
pub struct Recent(u64);

impl Recent {
    pub fn push(&mut self, is_so: bool) {
        self.0 = self.0 << 1 | u64::from(is_so);
    }

    /// Keeps only the newest `samples`, which must be fewer than 64.
    pub fn within(self, samples: u32) -> Self {
        Self(self.0 & ((1 << samples) - 1))
    }

    /// Keeps only the newest `count` of the samples that showed it.
    pub fn latest(mut self, count: u32) -> Self {
        while self.count() > count {
            self.0 &= !(1 << self.0.ilog2());
        }
        self
    }

    pub fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn count(self) -> u32 {
        self.0.count_ones()
    }

    pub fn any(self) -> bool {
        self.0 != 0
    }

    /// Returns how many samples ago it was last seen, and how many ago it was first seen.
    pub fn ages(self) -> Option<(u32, u32)> {
        Some((self.0.trailing_zeros(), self.0.checked_ilog2()?))
    }
}

impl std::fmt::Debug for Recent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:b}", self.0)
    }
}
