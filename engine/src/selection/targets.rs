//! Lists of the backends that a load balancer is to serve.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use crate::{Backend, Pool};

/// A backend as a load balancer needs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    pub address: SocketAddr,
    pub weight: u16,
}

/// Some of a pool's backends, in the pool's order. It holds their indexes rather than copies of
/// them, and clones share their memory.
#[derive(Clone, Default)]
pub struct Targets {
    /// `None` if the list is empty.
    pool: Option<Arc<Pool>>,
    indexes: Arc<[u32]>,
}

impl Targets {
    /// The backends of `pool` at `indexes`, which ascend.
    pub(super) fn new(pool: &Arc<Pool>, indexes: &[u32]) -> Self {
        match indexes {
            [] => Self::default(),
            _ => Self {
                pool: Some(pool.clone()),
                indexes: indexes.into(),
            },
        }
    }

    pub(super) fn indexes(&self) -> &[u32] {
        &self.indexes
    }

    pub fn len(&self) -> usize {
        self.indexes.len()
    }

    pub fn is_empty(&self) -> bool {
        self.indexes.is_empty()
    }

    /// The one at `place` in this list, which must have that many.
    pub fn get(&self, place: usize) -> Target {
        let backends = self.pool.as_ref().map_or(&[][..], |pool| &pool.backends);
        let backend = &backends[self.indexes[place] as usize];
        Target {
            address: backend.address(),
            weight: backend.weight,
        }
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = Target> + Clone {
        (0..self.len()).map(|place| self.get(place))
    }

    pub fn to_vec(&self) -> Vec<Target> {
        self.iter().collect()
    }
}

/// Lists are equal if their targets are, whichever pools they are of.
impl PartialEq for Targets {
    fn eq(&self, other: &Self) -> bool {
        let [ours, theirs] = [self, other].map(|it| it.pool.as_ref().map(Arc::as_ptr));
        let is_same_list = ours == theirs && Arc::ptr_eq(&self.indexes, &other.indexes);
        is_same_list || (self.len() == other.len() && self.iter().eq(other.iter()))
    }
}

impl Eq for Targets {}

impl fmt::Debug for Targets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

/// A list that no selector has made gets a pool of its own, with no name.
impl FromIterator<Target> for Targets {
    fn from_iter<I: IntoIterator<Item = Target>>(targets: I) -> Self {
        let backend = |Target { address, weight }| Backend {
            weight,
            ..address.into()
        };
        let pool = Pool {
            backends: targets.into_iter().map(backend).collect(),
            ..Pool::new("".into(), "".into(), [])
        };
        let indexes = Vec::from_iter(0..pool.backends.len() as u32);
        Self::new(&Arc::new(pool), &indexes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pool(ports: &[u16]) -> Arc<Pool> {
        let addresses = ports.iter().map(|&port| ([10, 0, 0, 1], port).into());
        Arc::new(Pool::new("web".into(), "blue".into(), addresses))
    }

    #[test]
    fn lists_are_compared_by_their_targets_and_not_by_their_indexes() {
        let list = Targets::new(&pool(&[80, 81, 82]), &[1, 2]);
        assert_eq!(list, Targets::new(&pool(&[81, 82]), &[0, 1]));
        assert_eq!(list, list.iter().collect());
        assert_ne!(list, Targets::new(&pool(&[80, 81, 83]), &[1, 2]));
        let heavier = list.iter().map(|it| Target { weight: 2, ..it });
        assert_ne!(list, heavier.collect());
    }
}
