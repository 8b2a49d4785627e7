//! The parts of a check that are worked out once, and shared by all its connections.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use evpulse_engine::DataCheck;

use super::exchange::Script;
use super::{Unavailable, tls};

/// Room for what varies by connection: a PROXY header, a `Host`, and framing.
const VARYING_BYTES: usize = 160;

pub struct Plan {
    pub script: Script,
    pub tls: Option<tls::Target>,
    /// About how long the request is.
    pub request_bytes: usize,
}

impl Plan {
    fn new(check: &DataCheck) -> Result<Self, Unavailable> {
        let script = Script::new(check)?;
        Ok(Self {
            request_bytes: script.request_bytes() + VARYING_BYTES,
            script,
            tls: tls::Target::of(check)?,
        })
    }
}

#[derive(Default)]
pub struct Plans {
    /// By the address of the check, so that starting a conversation hashes none of its text.
    by_address: HashMap<usize, Known>,
    /// Equal checks of different pools share their compiled expressions.
    by_value: HashMap<DataCheck, Weak<Plan>>,
}

struct Known {
    /// It keeps the address from being given to another check.
    check: Weak<DataCheck>,
    plan: Result<Arc<Plan>, Unavailable>,
}

impl Plans {
    pub fn get(&mut self, check: &Arc<DataCheck>) -> Result<Arc<Plan>, Unavailable> {
        let known = (self.by_address.entry(Arc::as_ptr(check).addr())).or_insert_with(|| {
            let shared = self.by_value.entry(DataCheck::clone(check)).or_default();
            let plan = (shared.upgrade()).map_or_else(|| Plan::new(check).map(Arc::new), Ok);
            if let Ok(plan) = &plan {
                *shared = Arc::downgrade(plan);
            }
            Known {
                check: Arc::downgrade(check),
                plan,
            }
        });
        known.plan.clone()
    }

    pub fn prune(&mut self) {
        (self.by_address).retain(|_, known| known.check.strong_count() > 0);
        self.by_value.retain(|_, plan| plan.strong_count() > 0);
    }
}

#[cfg(test)]
mod tests {
    use evpulse_engine::{Application, HttpCheck};

    use super::*;

    #[test]
    fn equal_checks_share_a_plan_until_the_last_of_them_has_gone() {
        let check = || Arc::new(DataCheck::plain(Application::Http(HttpCheck::default())));
        let (first, second) = (check(), check());
        let mut plans = Plans::default();
        let plan = Arc::downgrade(&plans.get(&first).unwrap());
        assert!(plan.ptr_eq(&Arc::downgrade(&plans.get(&second).unwrap())));

        drop(first);
        plans.prune();
        assert_eq!(plan.strong_count(), 1);
        drop(second);
        plans.prune();
        assert!(plans.by_address.is_empty() && plans.by_value.is_empty());
    }
}
