//! Which backends of a pool take new connections.

use std::net::SocketAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Family, Time};

/// A backend as a load balancer needs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    pub address: SocketAddr,
    pub weight: u16,
}

/// What the frontends of one family serve. An empty list means reject.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Choice {
    /// Serve these until `lease`.
    pub serving: Arc<[Target]>,
    /// When the first result behind `serving` expires; `None` if it rests on no result.
    pub lease: Option<Time>,
    /// Serve these once `lease` has passed.
    pub fallback: Arc<[Target]>,
}

/// A pool's selection. A frontend uses the backends of its own family, so each is chosen apart.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Selection {
    pub v4: Choice,
    pub v6: Choice,
}

impl Selection {
    pub fn of(&self, family: Family) -> &Choice {
        match family {
            Family::V4 => &self.v4,
            Family::V6 => &self.v6,
        }
    }
}
