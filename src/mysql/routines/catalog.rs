//! The queries that find out whether stored code has changed, and that read it.

use std::{
    collections::{BTreeSet, HashMap},
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use super::definition::{self, Body, Findings, Kind, Object};
use crate::{
    frontend::fingerprint,
    mysql::{
        backend::{Backend, QueryError, rows_if_allowed},
        sql::Encoding,
        state::{Name, Product, Value, quote, variables},
    },
    net::Endpoint,
    pool::PooledConnection,
};

/// The server counts a statement when it starts, so the catalog is read once more this long after a change.
const SECOND_LOOK: Duration = Duration::from_secs(3);
/// That misses DDL which waits long for a lock, so the catalog is also read at this interval.
const FULL_CHECK_INTERVAL: Duration = Duration::from_secs(300);
/// After a read that takes longer than `QUICK`, DDL made elsewhere waits for this many times as long.
const REST_FACTOR: u32 = 10;
const QUICK: Duration = Duration::from_millis(400);

const CODE_COUNTERS: &str = "'Com_create_function', 'Com_create_package_body', 'Com_create_procedure', \
    'Com_create_trigger', 'Com_create_view', 'Com_drop_db', 'Com_drop_function', 'Com_drop_package', \
    'Com_drop_procedure', 'Com_drop_trigger', 'Com_drop_view', 'Com_grant', 'Com_revoke'";
/// These move or remove a table's triggers.
const TABLE_COUNTERS: &str = ", 'Com_alter_table', 'Com_drop_table', 'Com_rename_table'";

/// Each gives the kind, the database, the name, a trigger's table, the `sql_mode` and the body. `sys` is left out,
/// since it has namesakes of built-in functions.
const ROUTINES: &str = "SELECT routine_type, routine_schema, routine_name, '', sql_mode, \
    IF(routine_body = 'SQL', routine_definition, NULL) FROM information_schema.routines WHERE routine_schema <> 'sys'";
const TRIGGERS: &str = "SELECT 'TRIGGER', trigger_schema, trigger_name, event_object_table, sql_mode, action_statement \
    FROM information_schema.triggers WHERE trigger_schema <> 'sys'";
const VIEWS: &str = "SELECT 'VIEW', table_schema, table_name, '', '', view_definition FROM information_schema.views \
    WHERE table_schema NOT IN ('sys', 'mysql')";

#[derive(Default)]
pub struct Catalog {
    /// Each server counts by itself.
    counters: HashMap<Endpoint, Vec<Vec<Value>>>,
    has_relations: bool,
    harmless: Arc<[String]>,
    /// When the catalog must be read even if no counter changes. `None` is at once.
    due_at: Option<Instant>,
    rests_until: Option<Instant>,
    wants_second_look: bool,
    variables: BTreeSet<Name>,
    /// The key is a fingerprint of the text in the catalog.
    bodies: HashMap<u128, Arc<Body>>,
}

fn text(value: &Value) -> String {
    String::from_utf8_lossy(value.as_deref().unwrap_or_default()).into_owned()
}

impl Catalog {
    /// `is_urgent` says that DDL has run through the pool.
    pub async fn has_changed(
        &mut self,
        backend: &mut Backend,
        harmless: &[String],
        is_urgent: bool,
    ) -> Result<bool, QueryError> {
        let sql = format!("SHOW GLOBAL STATUS WHERE variable_name IN ({CODE_COUNTERS}{TABLE_COUNTERS})");
        backend.lift_limits().await?;
        let counters = rows_if_allowed(backend.query(&sql).await)?;
        let matters =
            |row: &&Vec<Value>| self.has_relations || !row.first().is_some_and(|name| text(name).ends_with("_table"));
        let known = self.counters.insert(backend.info().server, counters.clone()).unwrap_or_default();
        let has_ddl = !known.iter().filter(matters).eq(counters.iter().filter(matters));
        self.wants_second_look |= has_ddl;
        if has_ddl || is_urgent && counters.is_empty() || *self.harmless != *harmless {
            self.due_at = None;
        }
        let has_come = |moment: Option<Instant>| moment.is_none_or(|moment| moment <= Instant::now());
        Ok(has_come(self.due_at) && (is_urgent || has_come(self.rests_until)))
    }

    pub async fn read(&mut self, backend: &mut Backend, harmless: Arc<[String]>) -> Result<Findings, QueryError> {
        let began = Instant::now();
        let outcome = self.read_all(backend, harmless.clone()).await;
        let (now, took) = (Instant::now(), began.elapsed());
        self.rests_until = (took > QUICK).then(|| now + took * REST_FACTOR);
        // On MySQL, reading the catalog starts a transaction if autocommit is off.
        if !backend.server.is_broken {
            backend.commit().await?;
        }
        let findings = outcome?;
        self.has_relations = findings.report.iter().any(|suspect| ["trigger", "view"].contains(&&*suspect.kind));
        let pause = if std::mem::take(&mut self.wants_second_look) { SECOND_LOOK } else { FULL_CHECK_INTERVAL };
        (self.due_at, self.harmless) = (Some(now + pause), harmless);
        Ok(findings)
    }

    async fn read_all(&mut self, backend: &mut Backend, harmless: Arc<[String]>) -> Result<Findings, QueryError> {
        backend.act_as_pool().await?;
        let (mut objects, mut bodies) = (Vec::new(), HashMap::new());
        for sql in [ROUTINES, TRIGGERS, VIEWS] {
            for row in backend.query(sql).await?.rows {
                objects.extend(self.read_object(backend, &row, &mut bodies).await?);
                tokio::task::coop::consume_budget().await;
            }
        }
        self.bodies = bodies;
        let search = tokio::task::spawn_blocking(move || definition::find_suspects(&objects, &harmless));
        Ok(search.await.map_err(io::Error::from)?)
    }

    async fn read_object(
        &mut self,
        backend: &mut Backend,
        row: &[Value],
        bodies: &mut HashMap<u128, Arc<Body>>,
    ) -> Result<Option<Object>, QueryError> {
        let [kind_name, database, name, table, modes, shown] = row else { return Ok(None) };
        let kind = match &*text(kind_name) {
            "FUNCTION" => Kind::Function,
            "PACKAGE BODY" => Kind::Package,
            "PROCEDURE" => Kind::Procedure,
            "TRIGGER" => Kind::Trigger,
            "VIEW" => Kind::View,
            _ => return Ok(None),
        };
        let shown = shown.as_deref().filter(|body| !body.is_empty());
        let key = shown.map(|body| fingerprint([&[kind as u8][..], text(modes).as_bytes(), body]));
        let mut body = key.and_then(|key| self.bodies.get(&key).or(bodies.get(&key))).cloned();
        if body.is_none() {
            let dialect = backend.defaults.dialect(text(modes).as_bytes(), Encoding::Utf8);
            // The catalog drops the escapes in strings. MariaDB's also hides a body whose definer is the session's
            // role.
            let is_flawed = shown.map_or(dialect.is_mariadb, |body| body.iter().any(|byte| b"'\"".contains(byte)));
            let exact = match is_flawed && kind != Kind::View {
                true => show_create(backend, [kind_name, database, name].map(text)).await?,
                false => shown.map(Box::from),
            };
            if let Some(exact) = exact {
                body = Some(Arc::new(Body::read(kind, &exact, dialect, self.variables(backend).await?)));
            }
        }
        bodies.extend(key.zip(body.clone()));
        let database = backend.database_named(database.clone());
        Ok(Some(Object { kind, database, name: text(name), table: text(table), body }))
    }

    async fn variables(&mut self, backend: &mut Backend) -> Result<&BTreeSet<Name>, QueryError> {
        if self.variables.is_empty() {
            let rows = backend.query("SHOW SESSION VARIABLES").await?.rows;
            let names = rows.iter().filter_map(|row| row.first());
            self.variables = names.map(|name| variables::canonical(&text(name)).into()).collect();
        }
        Ok(&self.variables)
    }
}

/// MySQL does not even list a trigger to a user who lacks this right.
pub async fn may_see_triggers(backend: &mut Backend) -> Result<bool, QueryError> {
    let grants = rows_if_allowed(backend.query("SHOW GRANTS").await)?;
    let allows = |grant: &Value| ["GRANT ALL", "TRIGGER"].iter().any(|right| text(grant).contains(right));
    Ok(backend.defaults.product != Product::MySql || grants.is_empty() || grants.iter().flatten().any(allows))
}

async fn show_create(backend: &mut Backend, [kind, database, name]: [String; 3]) -> Result<Value, QueryError> {
    let sql = format!("SHOW CREATE {kind} {}.{}", quote(&database), quote(&name));
    Ok(rows_if_allowed(backend.query(&sql).await)?.into_iter().flatten().nth(2).flatten())
}
