//! The `[vaults.NAME]` tables, and which pools and users need each login to Vault.

use std::collections::{BTreeMap, BTreeSet};

use super::{Environment, Includes, KeyError, PoolConfig, UserConfig, on_demand::DATABASE, vault::VaultTable};
use crate::{credentials::vault::VaultSettings, text};

/// Returns the logins that something uses: that of `[vault]`, and those that have a name.
pub(super) fn resolve_all(
    (main, named): (VaultTable, BTreeMap<String, VaultTable>),
    (pools, users): (&[PoolConfig], &[UserConfig]),
    environment: &Environment,
    includes: &Includes,
) -> Result<(Option<VaultSettings>, Vec<VaultSettings>), KeyError> {
    // Only a pool that is made on demand still has the placeholder.
    let of_pools = pools.iter().filter_map(|pool| {
        Some((vec!["pools", &pool.name, "credentials"], pool.credentials.vault()?, pool.settings.is_on_demand))
    });
    let of_replicas = pools.iter().filter_map(|pool| {
        let vault = pool.replicas.as_ref()?.pool.credentials.vault()?;
        Some((vec!["pools", &pool.name, "replicas", "credentials"], vault, pool.settings.is_on_demand))
    });
    let of_users = users.iter().filter_map(|user| {
        Some((vec!["users", &user.rules.name, "password_vault"], user.password.as_ref()?.vault()?, false))
    });
    let (mut needs_main, mut needed) = (false, BTreeSet::new());
    for (place, wanted, is_on_demand) in of_pools.chain(of_replicas).chain(of_users) {
        let Some(wanted) = wanted else {
            needs_main = true;
            continue;
        };
        let is_pattern = is_on_demand && wanted.contains(DATABASE);
        let fitting: Vec<_> = match is_pattern {
            true => named.keys().filter(|name| text::matches(&wanted.replace(DATABASE, "*"), name)).cloned().collect(),
            false => named.get_key_value(wanted).map(|(name, _)| name.clone()).into_iter().collect(),
        };
        // A pattern need not fit any table yet.
        if fitting.is_empty() && !is_pattern {
            let meant = text::closest(wanted, named.keys().map(String::as_str));
            let fix = meant.map_or("add one".to_owned(), |meant| format!("did you mean `{meant}`?"));
            let error = KeyError::at("vault", format!("names no [vaults.NAME] table; {fix}"));
            return Err(place.iter().rev().fold(error, |error, table| KeyError::within(table)(error)));
        }
        needed.extend(fitting);
    }
    let resolve = |(name, table): (String, VaultTable)| {
        let own = includes.environment_of("vaults", &name, environment);
        table.resolve_named(&name, &main, environment.folder, &own).map_err(KeyError::within(&name))
    };
    let named = named.into_iter().filter(|(name, _)| needed.contains(name)).map(resolve);
    let named = named.collect::<Result<_, _>>().map_err(KeyError::within("vaults"))?;
    Ok((needs_main.then(|| main.resolve(environment)).transpose().map_err(KeyError::within("vault"))?, named))
}
