//! One copy of each value that many sessions have, which saves memory and keeps it in the cache.

use std::hash::Hash;
use std::sync::Arc;

use hashbrown::HashSet;

use crate::Hasher;

pub struct Interner<T>(HashSet<Arc<T>, Hasher>);

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Self(HashSet::default())
    }
}

impl<T: Clone + Eq + Hash> Interner<T> {
    /// The copy of `value`. It is kept until each one that was given out has been released.
    pub fn acquire(&mut self, value: &T) -> Arc<T> {
        let copy = |value: &T| Arc::new(value.clone());
        Arc::clone(self.0.get_or_insert_with(value, copy))
    }

    /// Call it just before dropping `value`.
    pub fn release(&mut self, value: &Arc<T>) {
        if Arc::strong_count(value) == 2 {
            self.0.remove(value);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_values_share_a_copy_until_the_last_is_released() {
        let mut interner = Interner::default();
        let [first, second, other] = [1, 1, 2].map(|value| interner.acquire(&value));
        assert!(Arc::ptr_eq(&first, &second));
        for (value, left) in [(first, 2), (other, 1), (second, 0)] {
            interner.release(&value);
            assert_eq!(interner.0.len(), left);
        }
    }
}
