//! Reads the `[vault]` table and the environment into [`VaultSettings`].
//!
//! A key in the file wins over its variable. The `VAULT_*` variables mean what they mean to Vault's CLI, and OpenBao's
//! `BAO_*` variables are the fallback.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    time::Duration,
};

use reqwest::header::HeaderMap;
use rustls::pki_types::ServerName;
use secrecy::SecretString;
use serde::Deserialize;
use url::Url;

use super::{
    Environment, KeyError,
    values::{Keyword, TimeSpan, vault_path},
};
use crate::{
    credentials::vault::{HttpProxy, SecretText, VaultAuth, VaultSettings},
    net::tls::{self, Roots, Verify},
};

const DEFAULT_ADDRESS: &str = "https://127.0.0.1:8200";
/// The timeout is short, so that pools recover within seconds once a hung Vault answers again.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(4);
const KUBERNETES_JWT: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "a table")]
pub struct VaultTable {
    address: Option<String>,
    namespace: Option<String>,
    timeout: Option<TimeSpan>,
    ca_cert: Option<PathBuf>,
    ca_path: Option<PathBuf>,
    client_cert: Option<PathBuf>,
    client_key: Option<PathBuf>,
    tls_server_name: Option<String>,
    skip_verify: Option<bool>,
    auth: AuthTable,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "a table, such as { method = \"approle\", ... }")]
struct AuthTable {
    method: Keyword<Method>,
    mount: Option<String>,
    token: Option<SecretString>,
    token_file: Option<PathBuf>,
    role_id: Option<SecretString>,
    role_id_file: Option<PathBuf>,
    secret_id: Option<SecretString>,
    secret_id_file: Option<PathBuf>,
    wrapped: Option<bool>,
    role: Option<String>,
    jwt_file: Option<PathBuf>,
}

#[derive(Deserialize, Default, Clone, Copy, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Method {
    #[default]
    Token,
    Approle,
    Kubernetes,
    Jwt,
    Cert,
}

impl VaultTable {
    /// Resolves a `[vaults.NAME]` table. With no `address`, it reaches the server as `main` does.
    ///
    /// Its login is always its own, since a team that fell back on the process's token could read too much.
    pub(super) fn resolve_named(
        mut self,
        name: &str,
        main: &Self,
        main_folder: &Path,
        environment: &Environment,
    ) -> Result<VaultSettings, KeyError> {
        let is_by_certificate = self.auth.method.0 == Method::Cert;
        if self.address.is_none() {
            let anchor = |path: &Option<PathBuf>| std::path::absolute(main_folder.join(path.as_ref()?)).ok();
            self.address.clone_from(&main.address);
            self.namespace = self.namespace.or(main.namespace.clone());
            self.tls_server_name = self.tls_server_name.or(main.tls_server_name.clone());
            (self.timeout, self.skip_verify) = (self.timeout.or(main.timeout), self.skip_verify.or(main.skip_verify));
            if self.ca_cert.is_none() && self.ca_path.is_none() {
                (self.ca_cert, self.ca_path) = (anchor(&main.ca_cert), anchor(&main.ca_path));
            }
            if self.client_cert.is_none() && self.client_key.is_none() && !is_by_certificate {
                (self.client_cert, self.client_key) = (anchor(&main.client_cert), anchor(&main.client_key));
            }
        }
        if self.auth.method.0 == Method::Token && self.auth.token.is_none() && self.auth.token_file.is_none() {
            return Err(KeyError::at("auth", "needs a login of its own; set token or token_file, or choose a method"));
        }
        let is_identity =
            |name: &str| is_by_certificate && (name.ends_with("_CLIENT_CERT") || name.ends_with("_CLIENT_KEY"));
        let variable = &|name: &str| (environment.variable)(name).filter(|_| !is_identity(name));
        let settings = self.resolve(&Environment { folder: environment.folder, variable })?;
        Ok(VaultSettings { name: Some(name.to_owned()), ..settings })
    }

    pub(super) fn resolve(self, environment: &Environment) -> Result<VaultSettings, KeyError> {
        let variable = |names: &[&str]| first_variable(names, environment).map(|(_, value)| value);
        let path = |given: &Option<PathBuf>, name| {
            given.as_ref().map(|path| environment.folder.join(path)).or(variable(&[name]).map(PathBuf::from))
        };
        let identity = match (path(&self.client_cert, "CLIENT_CERT"), path(&self.client_key, "CLIENT_KEY")) {
            (Some(_), None) => return Err(KeyError::at("client_cert", "needs client_key or VAULT_CLIENT_KEY too")),
            (None, Some(_)) => return Err(KeyError::at("client_key", "needs client_cert or VAULT_CLIENT_CERT too")),
            (None, None) if self.auth.method.0 == Method::Cert => {
                return Err(KeyError::at("client_cert", "is required with client_key for the `cert` method"));
            }
            (certificate, key) => certificate.zip(key),
        };
        let verify = self.verification(environment)?;
        let files = identity.as_ref().map(|(certificate, key)| (certificate.as_path(), key.as_path()));
        tls::client_config(&verify, None).map_err(|error| KeyError::at("ca_cert", error))?;
        tls::client_config(&Verify::Nothing, files).map_err(|error| KeyError::at("client_cert", error))?;

        let address = self.address.or(variable(&["AGENT_ADDR", "ADDR"]));
        let address = address.as_deref().unwrap_or(DEFAULT_ADDRESS);
        let socket = address.strip_prefix("unix://").map(PathBuf::from);
        let proxy = variable(&["PROXY_ADDR", "HTTP_PROXY"]);
        let namespace = self.namespace.or(variable(&["NAMESPACE"])).map(|name| name.trim().to_owned());
        if namespace.as_ref().is_some_and(|name| !name.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err(KeyError::at("namespace", "it, or VAULT_NAMESPACE, must be ASCII with no spaces"));
        }
        let timeout = match (self.timeout, variable(&["CLIENT_TIMEOUT"])) {
            (Some(given), _) => given.not_zero("timeout")?,
            (None, None) => DEFAULT_TIMEOUT,
            (None, Some(text)) => (text.parse().map(Duration::from_secs).or(humantime::parse_duration(&text)).ok())
                .map(|timeout| if timeout.is_zero() { DEFAULT_TIMEOUT } else { timeout.min(Duration::from_secs(3600)) })
                .ok_or_else(|| {
                    KeyError::at("timeout", "VAULT_CLIENT_TIMEOUT must be seconds, or a duration such as 10s")
                })?,
        };
        let mut address = http_url(if socket.is_some() { "http://localhost" } else { address }, "it, or VAULT_ADDR,")?;
        // The user and password are removed, because they are never sent and the address is shown to operators.
        // These setters cannot fail on an HTTP URL.
        address.set_username("").and(address.set_password(None)).ok();
        Ok(VaultSettings {
            name: None,
            address,
            socket,
            headers: variable(&["HEADERS"]).map(|text| parse_headers(&text)).transpose()?.unwrap_or_default(),
            namespace: namespace.filter(|name| !name.is_empty()),
            timeout,
            verify,
            identity,
            proxy: proxy.map(|proxy| http_url(&proxy, "VAULT_PROXY_ADDR").map(HttpProxy)).transpose()?,
            follow_redirects: !bool_variable("DISABLE_REDIRECTS", "address", environment)?,
            auth: self.auth.resolve(environment).map_err(KeyError::within("auth"))?,
        })
    }

    fn verification(&self, environment: &Environment) -> Result<Verify, KeyError> {
        let folder = environment.folder;
        if self.skip_verify.map_or_else(|| bool_variable("SKIP_VERIFY", "skip_verify", environment), Ok)? {
            return Ok(Verify::Nothing);
        }
        let found = first_variable(&["CACERT", "CACERT_BYTES", "CAPATH"], environment);
        let from_environment = found.map(|(name, value)| match name.split_once('_') {
            Some((_, "CACERT")) => Roots::File(value.into()),
            Some((_, "CACERT_BYTES")) => Roots::Pem(value),
            _ => Roots::Directory(value.into()),
        });
        let roots = (self.ca_cert.as_ref().map(|path| Roots::File(folder.join(path))))
            .or(self.ca_path.as_ref().map(|path| Roots::Directory(folder.join(path))))
            .or(from_environment);
        let name = first_variable(&["TLS_SERVER_NAME"], environment).map(|(_, value)| value);
        let name = self.tls_server_name.clone().or(name).map(ServerName::try_from).transpose();
        let name =
            name.map_err(|_| KeyError::at("tls_server_name", "it, or VAULT_TLS_SERVER_NAME, must be a host name"))?;
        Ok(Verify::ChainAndName(roots.unwrap_or(Roots::System), name))
    }
}

/// Returns the full name and the value of the first of `names` that is set with the prefix `VAULT_`, or else `BAO_`.
fn first_variable(names: &[&str], environment: &Environment) -> Option<(String, String)> {
    let full_names = ["VAULT", "BAO"].map(|prefix| names.iter().map(move |name| format!("{prefix}_{name}")));
    full_names.into_iter().flatten().find_map(|name| (environment.variable)(&name).map(|value| (name, value)))
}

fn http_url(text: &str, what: &str) -> Result<Url, KeyError> {
    let url = Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| KeyError::at("address", format!("{what} must be a URL such as https://vault.example:8200")))
}

fn parse_headers(json: &str) -> Result<HeaderMap, KeyError> {
    let given = serde_json::from_str::<HashMap<String, String>>(json).ok();
    let headers = given.and_then(|given| HeaderMap::try_from(&given).ok());
    let mut headers: HeaderMap =
        headers.ok_or_else(|| KeyError::at("address", "VAULT_HEADERS must be a JSON object of HTTP headers"))?;
    headers.values_mut().for_each(|value| value.set_sensitive(true));
    Ok(headers)
}

/// Reads a variable as a boolean, in any of Go's spellings. Any other value is an error, so that a typo cannot turn
/// verification off.
fn bool_variable(name: &str, key: &str, environment: &Environment) -> Result<bool, KeyError> {
    let Some((full_name, value)) = first_variable(&[name], environment) else { return Ok(false) };
    match value.as_str() {
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Ok(false),
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Ok(true),
        _ => Err(KeyError::at(key, format!("{full_name} must be true or false"))),
    }
}

impl AuthTable {
    fn resolve(self, environment: &Environment) -> Result<VaultAuth, KeyError> {
        self.refuse_keys_of_other_methods()?;
        let Environment { folder, variable } = environment;
        let secret = |key: &str, given: Option<_>, file: Option<PathBuf>| match (given.map(SecretText::Given), file) {
            (Some(_), Some(_)) => Err(KeyError::at(key, format!("give either {key} or {key}_file, not both"))),
            (Some(given), None) => given.read().map(|_| Some(given)).map_err(|error| KeyError::at(key, error)),
            (None, file) => Ok(file.map(|file| SecretText::File(folder.join(file)))),
        };
        let mount = |default| {
            let mount = vault_path("mount", self.mount.as_deref().unwrap_or(default))?;
            Ok(mount.strip_prefix("auth/").unwrap_or(&mount).to_owned())
        };
        let required = |key: &str| KeyError::at(key, "is required for this method");
        Ok(match self.method.0 {
            Method::Token => {
                let cli_file = variable("HOME").map(|home| PathBuf::from(home).join(".vault-token"));
                let cli_token = cli_file.filter(|file| file.exists()).map(SecretText::File);
                let token = match secret("token", self.token, self.token_file)? {
                    None => secret("token", first_variable(&["TOKEN"], environment).map(|(_, t)| t.into()), None)?,
                    given => given,
                };
                let missing = "there is no Vault login; set token, token_file or VAULT_TOKEN, or choose another method";
                VaultAuth::Token(token.or(cli_token).ok_or_else(|| KeyError::at("token", missing))?)
            }
            Method::Approle => VaultAuth::AppRole {
                mount: mount("approle")?,
                role_id: secret("role_id", self.role_id, self.role_id_file)?.ok_or_else(|| required("role_id"))?,
                secret_id: secret("secret_id", self.secret_id, self.secret_id_file)?,
                wrapped: self.wrapped.unwrap_or(false),
            },
            Method::Kubernetes => VaultAuth::Jwt {
                mount: mount("kubernetes")?,
                role: Some(self.role.ok_or_else(|| required("role"))?),
                jwt: SecretText::File(folder.join(self.jwt_file.unwrap_or(KUBERNETES_JWT.into()))),
            },
            Method::Jwt => VaultAuth::Jwt {
                mount: mount("jwt")?,
                role: self.role,
                jwt: SecretText::File(folder.join(self.jwt_file.ok_or_else(|| required("jwt_file"))?)),
            },
            Method::Cert => VaultAuth::Certificate { mount: mount("cert")?, name: self.role },
        })
    }

    fn refuse_keys_of_other_methods(&self) -> Result<(), KeyError> {
        use Method::{Approle, Cert, Jwt, Kubernetes, Token};
        let keys: [(&str, bool, &[Method]); 10] = [
            ("token", self.token.is_some(), &[Token]),
            ("token_file", self.token_file.is_some(), &[Token]),
            ("role_id", self.role_id.is_some(), &[Approle]),
            ("role_id_file", self.role_id_file.is_some(), &[Approle]),
            ("secret_id", self.secret_id.is_some(), &[Approle]),
            ("secret_id_file", self.secret_id_file.is_some(), &[Approle]),
            ("wrapped", self.wrapped.is_some(), &[Approle]),
            ("role", self.role.is_some(), &[Kubernetes, Jwt, Cert]),
            ("jwt_file", self.jwt_file.is_some(), &[Kubernetes, Jwt]),
            ("mount", self.mount.is_some(), &[Approle, Kubernetes, Jwt, Cert]),
        ];
        match keys.iter().find(|(_, is_given, methods)| *is_given && !methods.contains(&self.method.0)) {
            Some((key, ..)) => Err(KeyError::at(key, "does not go with this `method`; remove it, or set the method")),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(variables: &[(&str, &str)]) -> VaultSettings {
        let variable =
            |name: &str| variables.iter().find(|(known, _)| *known == name).map(|(_, value)| (*value).into());
        VaultTable::default().resolve(&Environment { folder: Path::new(""), variable: &variable }).ok().unwrap()
    }

    #[test]
    fn bao_variables_apply_after_all_of_vaults() {
        let names = [("AGENT_ADDR", "http://bao"), ("TOKEN", "t"), ("NAMESPACE", "team"), ("SKIP_VERIFY", "1")];
        let [vault, bao] =
            ["VAULT_", "BAO_"].map(|prefix| names.map(|(name, value)| (format!("{prefix}{name}"), value)));
        let [vault, bao] = [&vault, &bao].map(|all| all.each_ref().map(|(name, value)| (name.as_str(), *value)));
        assert_eq!(resolve(&bao), resolve(&vault));

        let mixed = resolve(&[&bao[..], &[("VAULT_ADDR", "http://vault"), ("VAULT_SKIP_VERIFY", "0")]].concat());
        assert_eq!((mixed.address.as_str(), mixed.namespace.as_deref()), ("http://vault/", Some("team")));
        assert_ne!(mixed.verify, Verify::Nothing);
    }

    #[test]
    fn the_user_and_password_of_a_url_are_never_shown() {
        let url = "http://HUSH-user:HUSH-password@host:8200";
        let settings = resolve(&[("VAULT_ADDR", url), ("VAULT_PROXY_ADDR", url), ("VAULT_TOKEN", "HUSH")]);
        assert!(!format!("{settings:?} {}", settings.address).contains("HUSH"), "{settings:?}");
        assert_eq!(settings.proxy.unwrap().0.password(), Some("HUSH-password"));
    }
}
