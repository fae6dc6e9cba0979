//! Translates the options of a login by LDAP, which are those of pg_hba.conf.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;
use toml::Table;
use url::Url;

use super::{Import, hba, ini::IniKeys, put};
use crate::frontend::USER;

pub type Options = BTreeMap<String, String>;

pub fn of_settings(settings: &mut IniKeys, import: &mut Import) -> Option<Table> {
    let fields = hba::split(&settings.text("auth_ldap_options").unwrap_or_default());
    let table = fields.and_then(|fields| translate(hba::options(&fields)?, import));
    if table.is_none() {
        import.note("auth_ldap_options: missing or not understood, so no user is carried over");
    }
    table
}

/// Returns `None` if an option is unknown or the server is missing.
pub fn translate(mut options: Options, import: &mut Import) -> Option<Table> {
    let mut table = Table::new();
    if let Some(url) = options.remove("ldapurl") {
        options = read_url(&url)?.into_iter().chain(options).collect();
    }
    let mut take = |key: &str| options.remove(key);
    let (scheme, port) = (take("ldapscheme").unwrap_or("ldap".into()), take("ldapport").map(|port| format!(":{port}")));
    let url = |host: &str| format!("{scheme}://{host}{}", port.as_deref().unwrap_or_default());
    put(&mut table, "url", take("ldapserver")?.split_whitespace().map(url).collect::<Vec<_>>());
    if take("ldaptls").is_none_or(|flag| flag != "1") && scheme == "ldap" {
        put(&mut table, "starttls", false);
    } else {
        import.note("LDAP: ldap.conf is not read; if the system's roots have not signed the server's certificate, add `ca_file`");
    }
    if let Some(base) = take("ldapbasedn") {
        let attribute = take("ldapsearchattribute").unwrap_or("uid".into());
        let filter =
            take("ldapsearchfilter").map_or(format!("({attribute}={USER})"), |given| given.replace("$username", USER));
        put(&mut table, "base", base);
        put(&mut table, "filter", filter);
        for (ours, theirs) in [("scope", "ldapscope"), ("bind_dn", "ldapbinddn"), ("bind_password", "ldapbindpasswd")] {
            take(theirs).into_iter().for_each(|value| put(&mut table, ours, value));
        }
    } else {
        let [prefix, suffix] = ["ldapprefix", "ldapsuffix"].map(|key| take(key).unwrap_or_default());
        put(&mut table, "user_dn", format!("{prefix}{USER}{suffix}"));
    }
    options.is_empty().then_some(table)
}

/// Reads `ldap://host:port/base?attribute?scope?filter` (RFC 4516), whose default scope is the base alone.
fn read_url(text: &str) -> Option<Options> {
    let url = Url::parse(text).ok()?;
    let decode = |part: &str| percent_decode_str(part).decode_utf8_lossy().into_owned();
    let mut options =
        Options::from([("ldapscheme".into(), url.scheme().into()), ("ldapserver".into(), url.host_str()?.into())]);
    options.extend(url.port().map(|port| ("ldapport".into(), port.to_string())));
    let base = url.path().trim_start_matches('/');
    options.extend((!base.is_empty()).then(|| ("ldapscope".into(), "base".into())));
    let parts = [base].into_iter().chain(url.query().unwrap_or_default().split('?'));
    let given = ["ldapbasedn", "ldapsearchattribute", "ldapscope", "ldapsearchfilter"].into_iter().zip(parts);
    options.extend(given.filter(|(_, part)| !part.is_empty()).map(|(key, part)| (key.into(), decode(part))));
    Some(options)
}
