//! An output's warnings, and the connections that each stops.

use std::fmt;
use std::net::IpAddr;

use evpulse_engine::{Family, Pool, PoolName, Tenant, TenantName};

/// Something that the operator must put right. One that is made from a string stops no connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Warning {
    text: String,
    stops: Option<Scope>,
    /// The family of the connections that it stops. `None` stands for both.
    family: Option<Family>,
    /// False for the excess over the limit on warnings of its kind, which the status and the log omit.
    pub(crate) is_listed: bool,
}

/// Whose connections a warning stops.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    Host,
    /// The tenants that have an L3VNI.
    RoutedTenants,
    Tenant(TenantName),
    Pool(PoolName),
}

impl Warning {
    pub(crate) fn stopping(scope: Scope, family: Option<Family>, text: String) -> Self {
        Self {
            stops: Some(scope),
            family,
            ..text.into()
        }
    }

    /// Whether it stops connections through the frontends of `pool`, which is in `tenant`, to `backend`.
    pub fn stops(&self, pool: &Pool, tenant: Option<&Tenant>, backend: IpAddr) -> bool {
        let family = Family::of(backend);
        let is_balanced = (pool.frontends.iter()).any(|it| Family::of(it.ip()) == family);
        let is_in_scope = self.stops.as_ref().is_some_and(|scope| match scope {
            Scope::Host => true,
            Scope::RoutedTenants => tenant.is_some_and(|it| it.l3vni.is_some()),
            Scope::Tenant(name) => *name == pool.tenant,
            Scope::Pool(name) => *name == pool.name,
        });
        is_balanced && is_in_scope && self.family.is_none_or(|it| it == family)
    }
}

impl From<String> for Warning {
    fn from(text: String) -> Self {
        Self {
            text,
            stops: None,
            family: None,
            is_listed: true,
        }
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_warning_stops_only_the_balanced_connections_of_its_scope_and_family() {
        let pool =
            r#"{"name": "web", "tenant": "blue", "backends": [], "frontends": "203.0.113.10:80"}"#;
        let pool = evpulse_config::restore_pool(pool, "test").unwrap().object;
        let [ipv4, ipv6] = ["198.18.0.11", "2001:db8::11"].map(|it| it.parse().unwrap());
        for (scope, family, expected) in [
            (Scope::Host, None, true),
            (Scope::Host, Some(Family::V4), true),
            (Scope::Host, Some(Family::V6), false),
            (Scope::RoutedTenants, None, false),
            (Scope::Tenant("blue".into()), None, true),
            (Scope::Tenant("blue2".into()), None, false),
            (Scope::Pool("web".into()), None, true),
            (Scope::Pool("db".into()), None, false),
        ] {
            let warning = Warning::stopping(scope, family, String::new());
            assert_eq!(warning.stops(&pool, None, ipv4), expected, "{warning:?}");
            // The pool has no IPv6 frontend.
            assert!(!warning.stops(&pool, None, ipv6), "{warning:?}");
        }
        assert!(!Warning::from("tenant blue: slow".to_owned()).stops(&pool, None, ipv4));
    }
}
