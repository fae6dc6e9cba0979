//! What a pool makes of each backend, in any protocol.

/// What a pool adds to each login.
#[derive(Clone, PartialEq, Eq)]
pub struct BackendProfile {
    /// The database to use if neither the URL nor the secret names one.
    pub database: String,
    /// These two hold on a new backend, and again after each reset.
    pub role: Option<String>,
    pub settings: Vec<(String, String)>,
    /// SQL that each new backend runs once.
    pub connect_query: Option<String>,
}

/// A custom setting may well hold a key, so only the names are shown.
impl std::fmt::Debug for BackendProfile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let names: Vec<_> = self.settings.iter().map(|(name, _)| name).collect();
        f.debug_tuple("BackendProfile").field(&self.database).field(&self.role).field(&names).finish()
    }
}
