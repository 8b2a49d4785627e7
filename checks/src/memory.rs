//! The memory that long answers take, by tenant.

use std::collections::BTreeMap;

use evpulse_engine::Vni;

/// A connection may always hold this much, so that other backends' long answers never put off a usual one.
const ALLOWANCE: usize = 32 << 10;
/// What connections may hold beyond that, together.
const MAX_PER_TENANT: usize = 64 << 20;
const MAX_PER_HOST: usize = 256 << 20;

#[derive(Default)]
pub struct AnswerMemory {
    tenants: BTreeMap<Vni, usize>,
    total: usize,
}

impl AnswerMemory {
    /// Notes that a connection which held `before` now holds `after`; false if it has grown past a limit.
    pub fn change(&mut self, vni: Vni, before: usize, after: usize) -> bool {
        let [before, after] = [before, after].map(|bytes| bytes.saturating_sub(ALLOWANCE));
        if before == after {
            return true;
        }
        let tenant = self.tenants.remove(&vni).unwrap_or(0) + after - before;
        self.tenants.extend((tenant > 0).then_some((vni, tenant)));
        self.total = self.total + after - before;
        after < before || (tenant <= MAX_PER_TENANT && self.total <= MAX_PER_HOST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenant_at_its_limit_refuses_only_its_own_long_answers() {
        let [blue, red] = [1, 2].map(|vni| Vni::new(vni).unwrap());
        let mut memory = AnswerMemory::default();
        let long = ALLOWANCE + (1 << 20);
        assert!((0..64).all(|_| memory.change(blue, 0, long)));
        assert!(!memory.change(blue, 0, long));
        assert!(memory.change(blue, 0, ALLOWANCE) && memory.change(red, 0, long));
        assert!((0..2).all(|_| memory.change(blue, long, 0)));
        assert!(memory.change(blue, 0, long));
    }
}
