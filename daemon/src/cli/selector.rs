//! The arguments that say which backends are meant.

use evpulse_config::BackendPattern;

use crate::schema::Selector;

#[derive(Clone, Debug, clap::Args)]
pub struct SelectorArgs {
    /// ADDRESS:PORT, or ADDRESS for all its ports
    backend: BackendPattern,
    /// Only in this pool
    #[arg(long)]
    pool: Option<String>,
    /// Only in this tenant
    #[arg(long)]
    tenant: Option<String>,
}

impl SelectorArgs {
    pub fn query(&self) -> Selector {
        let Self {
            backend,
            pool,
            tenant,
        } = self.clone();
        Selector {
            backend,
            pool,
            tenant,
        }
    }
}
