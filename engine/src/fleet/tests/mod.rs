//! The fleet's decisions, in virtual time.

mod counting;
mod writing;

use std::net::SocketAddr;
use std::sync::Arc;

use super::{Meta, PoolRecord, Record, Stored};
use crate::Pool;

const RECORD_BYTES: usize = 100;

/// The pool `web` in `blue`, with two backends, as `hv1` writes it after `edit`.
pub fn record(edit: fn(&mut Pool)) -> Arc<PoolRecord> {
    let backends = [11, 12].map(|host| SocketAddr::from(([198, 18, 0, host], 80)));
    let mut pool = Pool::new("web".into(), "blue".into(), backends);
    edit(&mut pool);
    Arc::new(PoolRecord::new(Arc::new(pool), Some("hv1"), 3))
}

pub fn stored(record: Record, lease: i64) -> Stored {
    Stored {
        meta: Meta { revision: 1, lease },
        record: Some(record),
        bytes: RECORD_BYTES,
        warning: None,
    }
}

pub fn unreadable(bytes: usize) -> Stored {
    Stored {
        meta: Meta::default(),
        record: None,
        bytes,
        warning: None,
    }
}
