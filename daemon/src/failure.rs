//! Why a request was not carried out.

use std::collections::BTreeSet;

use evpulse_config::{ConfigErrors, Kind};

use crate::schema::{ErrorBody, Selector};

#[derive(Debug, thiserror::Error)]
#[error("{}", body.error)]
pub struct Failure {
    pub cause: Cause,
    pub body: ErrorBody,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    /// Any daemon would refuse the request.
    Malformed,
    TooLarge,
    ReadOnly,
    NotFound,
    WrongMethod,
    Conflict,
    InvalidConfig,
    TooManyClients,
    Unavailable,
    Storage,
}

impl Failure {
    pub fn new(cause: Cause, error: impl Into<String>) -> Self {
        let body = ErrorBody {
            error: error.into(),
            details: None,
        };
        Self { cause, body }
    }

    pub fn malformed(error: impl Into<String>) -> Self {
        Self::new(Cause::Malformed, error)
    }

    pub fn conflict(error: impl Into<String>) -> Self {
        Self::new(Cause::Conflict, error)
    }

    pub fn missing(kind: Kind, name: &str) -> Self {
        Self::new(Cause::NotFound, format!("there is no {kind} {name:?}"))
    }

    /// Fails if a pool or a tenant is named that does not exist.
    pub fn unless_known(
        pool: &Option<String>,
        tenant: &Option<String>,
        exists: impl Fn(Kind, &str) -> bool,
    ) -> Result<(), Self> {
        for (kind, name) in [(Kind::Pool, pool), (Kind::Tenant, tenant)] {
            if let Some(name) = name.as_ref().filter(|name| !exists(kind, name)) {
                return Err(Self::missing(kind, name));
            }
        }
        Ok(())
    }

    /// No pool lists a backend that `selector` means.
    pub fn unlisted(selector: &Selector) -> Self {
        let scope = match (&selector.pool, &selector.tenant) {
            (Some(pool), _) => format!("pool {pool:?} does not list"),
            (None, Some(tenant)) => format!("no pool of tenant {tenant:?} lists"),
            (None, None) => "no pool lists".to_owned(),
        };
        Self::new(Cause::NotFound, format!("{scope} {}", selector.backend))
    }

    /// Tenants reuse addresses, so those of two tenants are different machines.
    pub fn unless_one_tenant(selector: &Selector, mut tenants: BTreeSet<&str>) -> Result<(), Self> {
        match tenants.pop_first().zip(tenants.pop_first()) {
            Some((one, other)) => Err(Self::conflict(format!(
                "tenants {one:?} and {other:?} both have {}; name the tenant or the pool",
                selector.backend
            ))),
            None => Ok(()),
        }
    }

    pub fn fleet_unavailable(cause: String) -> Self {
        let refusal = evpulse_fleet::Refusal::Unavailable(cause);
        Self::new(Cause::Unavailable, refusal.to_string())
    }

    pub fn no_fleet() -> Self {
        Self::conflict("this host is in no fleet; add [fleet] to its config")
    }

    pub fn stopping() -> Self {
        Self::new(Cause::Unavailable, "the daemon is stopping")
    }

    pub fn invalid(error: &str, errors: ConfigErrors) -> Self {
        let mut failure = Self::new(Cause::InvalidConfig, error);
        failure.body.details = Some(errors);
        failure
    }
}

impl From<ConfigErrors> for Failure {
    fn from(errors: ConfigErrors) -> Self {
        Self::invalid("the change is not valid, and nothing was changed", errors)
    }
}
