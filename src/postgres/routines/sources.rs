//! The system catalogs that hold code or lead to it, and the SQL that reads them.
//!
//! The SQL runs with `search_path` set to `pg_catalog`. It deparses an expression only if that calls one of a few
//! built-in functions, because deparsing locks tables.

use std::ops::RangeInclusive;

use super::definition::number;

/// Objects with a lower OID come with the server.
const FIRST_USER_OID: u32 = 16384;
/// Objects are compared and read in buckets of consecutive OIDs. This many bits of an OID lie within its bucket.
pub const BUCKET_BITS: u32 = 9;
/// A longer body is cut, and counts as unreadable. Each row must fit in one message that the backend inspects.
pub const MAX_BODY_BYTES: usize = 250_000;

/// A pattern that finds calls of the built-in functions that matter in a stored expression. Built-in objects are not
/// in `pg_depend`.
const BUILT_INS: &str = "(SELECT ':funcid (' || string_agg(oid::text, '|') || ') ' FROM pg_proc WHERE oid < 16384 \
    AND proname IN ('set_config', 'currval', 'lastval', 'setval', 'setseed', 'query_to_xml', 'pg_advisory_lock', \
    'pg_advisory_lock_shared', 'pg_try_advisory_lock', 'pg_try_advisory_lock_shared', 'pg_advisory_unlock', \
    'pg_advisory_unlock_shared', 'pg_advisory_unlock_all', 'pg_advisory_xact_lock', 'pg_try_advisory_xact_lock', \
    'pg_advisory_xact_lock_shared', 'pg_try_advisory_xact_lock_shared'))";

/// The extensions whose C functions and dynamic SQL are known to leave no session state.
const HARMLESS_EXTENSIONS: &str = "^(pgcrypto|uuid-ossp|pg_uuidv7|hstore|vector|postgis.*|pg_stat_statements|\
    pgstattuple|pg_buffercache|pg_prewarm|moddatetime|insert_username|tcn|lo)$";

/// One system catalog. Each field is SQL about its row `x`.
pub struct Source {
    table: &'static str,
    id: &'static str,
    /// How many of the newest rows each poll looks at. One is enough where a change always makes a new row.
    watched: u32,
    filter: &'static str,
    kind: &'static str,
    name: &'static str,
    /// The letter of a [`Reach`](super::definition::Reach).
    reach: &'static str,
    relation: &'static str,
    /// The stored expressions, as text.
    tree: &'static str,
    /// The same expressions as SQL.
    deparsed: &'static str,
    /// The language and the text of a body.
    body: (&'static str, &'static str),
    /// The objects that it uses, where `pg_depend` does not say. Each is `p` or `r` and an OID.
    uses: &'static str,
    /// Whether a query can call it, and it is declared volatile.
    is_volatile: &'static str,
}

const PLAIN: Source = Source {
    table: "",
    id: "x.oid",
    watched: 1,
    filter: "true",
    kind: "",
    name: "''",
    reach: "'w'",
    relation: "0",
    tree: "''",
    deparsed: "''",
    body: ("'sql'", "''"),
    uses: "NULL",
    is_volatile: "false",
};

/// The index of `pg_proc` in [`SOURCES`].
pub const ROUTINES: usize = 0;

pub const SOURCES: [Source; 14] = [
    Source {
        table: "pg_proc",
        kind: "CASE x.prokind WHEN 'p' THEN 'procedure' WHEN 'a' THEN 'aggregate' ELSE 'function' END",
        name: "x.proname",
        reach: "'c'",
        is_volatile: "x.provolatile = 'v' AND x.prorettype NOT IN ('trigger'::regtype, 'event_trigger'::regtype)",
        tree: "concat(x.prosqlbody, x.proargdefaults)",
        deparsed: "concat(pg_get_function_sqlbody(x.oid), ';', pg_get_expr(x.proargdefaults, 0))",
        // A C function that is not volatile promises to change nothing, and SQL cannot call one with internal types.
        body: (
            "CASE WHEN (SELECT bool_or(x.provolatile <> 'v' OR extname ~ '$HARMLESS') \
             FROM pg_depend JOIN pg_extension e \
             ON e.oid = refobjid WHERE classid = 1255 AND objid = x.oid AND deptype = 'e') THEN 'of an extension' \
             WHEN x.prolang > 13 THEN (SELECT lanname FROM pg_language WHERE oid = x.prolang) \
             WHEN x.provolatile = 'v' AND x.prokind <> 'a' \
             AND 'internal'::regtype <> ALL (x.proargtypes::oid[] || x.prorettype) \
             AND x.prorettype::regtype::text NOT LIKE '%_handler' THEN 'c' ELSE 'sql' END",
            "CASE WHEN x.prolang > 13 THEN x.prosrc END",
        ),
        ..PLAIN
    },
    Source {
        table: "pg_trigger",
        watched: 200,
        filter: "NOT x.tgisinternal",
        kind: "'trigger'",
        name: "x.tgname",
        reach: "CASE WHEN x.tgtype & 32 > 0 THEN 't' ELSE 'w' END",
        relation: "x.tgrelid",
        tree: "x.tgqual",
        deparsed: "substring(pg_get_triggerdef(x.oid) FROM ' WHEN (.*) EXECUTE FUNCTION')",
        ..PLAIN
    },
    Source {
        table: "pg_rewrite",
        watched: 200,
        kind: "CASE x.ev_type WHEN '1' THEN 'view' ELSE 'rule' END",
        name: "nullif(x.rulename, '_RETURN')",
        reach: "CASE WHEN x.ev_type = '1' AND c.relkind = 'v' THEN 'v' ELSE 'w' END",
        relation: "x.ev_class",
        tree: "concat(x.ev_action, x.ev_qual)",
        deparsed: "substring(pg_get_ruledef(x.oid) FROM ' ON .*')",
        body: (
            "'sql'",
            "CASE WHEN x.ev_action::text ~ concat(':relid ', 'pg_settings'::regclass::oid, ' ') \
             THEN 'UPDATE pg_settings' END",
        ),
        ..PLAIN
    },
    Source {
        table: "pg_policy",
        watched: 200,
        kind: "'policy'",
        name: "x.polname",
        reach: "'r'",
        relation: "x.polrelid",
        tree: "concat(x.polqual, x.polwithcheck)",
        deparsed: "concat(pg_get_expr(x.polqual, x.polrelid), ';', pg_get_expr(x.polwithcheck, x.polrelid))",
        ..PLAIN
    },
    Source {
        table: "pg_attrdef",
        kind: "'default'",
        relation: "x.adrelid",
        tree: "x.adbin",
        deparsed: "pg_get_expr(x.adbin, x.adrelid)",
        ..PLAIN
    },
    Source {
        table: "pg_constraint",
        filter: "x.contype = 'c' OR x.contype = 'f' AND NOT (x.confdeltype IN ('a', 'r') \
            AND x.confupdtype IN ('a', 'r'))",
        kind: "CASE x.contype WHEN 'f' THEN 'foreign key' ELSE 'check' END",
        name: "x.conname",
        reach: "CASE x.conrelid WHEN 0 THEN 'a' ELSE 'w' END",
        relation: "CASE x.contype WHEN 'f' THEN x.confrelid ELSE x.conrelid END",
        tree: "x.conbin",
        deparsed: "pg_get_expr(x.conbin, x.conrelid)",
        ..PLAIN
    },
    Source {
        table: "pg_index",
        id: "x.indexrelid",
        filter: "x.indexprs IS NOT NULL OR x.indpred IS NOT NULL",
        kind: "'index'",
        reach: "'i'",
        relation: "x.indrelid",
        uses: "(SELECT string_agg('p' || id[1], ' ') \
            FROM regexp_matches(concat(x.indexprs, x.indpred), 'funcid ([0-9]{5,})', 'g') id)",
        ..PLAIN
    },
    Source {
        table: "pg_statistic_ext",
        filter: "x.stxexprs IS NOT NULL",
        kind: "'statistics'",
        name: "x.stxname",
        reach: "'i'",
        relation: "x.stxrelid",
        ..PLAIN
    },
    Source {
        table: "pg_partitioned_table",
        id: "x.partrelid",
        filter: "x.partexprs IS NOT NULL",
        kind: "'partition key'",
        relation: "x.partrelid",
        uses: "(SELECT string_agg('p' || id[1], ' ') FROM regexp_matches(x.partexprs, 'funcid ([0-9]{5,})', 'g') id)",
        ..PLAIN
    },
    Source {
        table: "pg_inherits",
        id: "x.inhrelid",
        watched: 200,
        kind: "'partition'",
        relation: "x.inhparent",
        uses: "'r' || x.inhrelid",
        ..PLAIN
    },
    Source {
        table: "pg_type",
        filter: "x.typdefaultbin IS NOT NULL",
        kind: "'domain'",
        name: "x.typname",
        reach: "'a'",
        tree: "x.typdefaultbin",
        deparsed: "x.typdefault",
        ..PLAIN
    },
    Source { table: "pg_event_trigger", kind: "'event trigger'", name: "x.evtname", reach: "'d'", ..PLAIN },
    Source { table: "pg_operator", kind: "'operator'", name: "x.oprname", reach: "'a'", ..PLAIN },
    Source { table: "pg_cast", kind: "'cast'", name: "x.casttarget::regtype", reach: "'a'", ..PLAIN },
];

/// Returns SQL for one `bytea` that holds the values, each followed by a NUL.
fn fields(values: &[&str]) -> String {
    let field = |value| format!("convert_to(concat({value}), getdatabaseencoding()) || decode('00', 'hex')");
    values.iter().map(field).collect::<Vec<_>>().join(" || ")
}

/// What one poll has shown. A hint means nothing by itself, but changes when its source does.
#[derive(Default)]
pub struct Hints {
    /// Each source's newest rows, and its count of changes.
    pub of_sources: Vec<[Vec<u8>; 2]>,
    pub of_relation_names: Vec<u8>,
    pub have_routines_changed: bool,
    /// Each new table has a type, so this is about the newest OID.
    pub newest_type: u32,
}

impl Hints {
    /// Returns SQL whose cost does not grow with the catalog. Most of that cost is planning, so the SQL is plain.
    ///
    /// The server's statistics count every change, but up to ten seconds late. So each hint also has the newest rows.
    /// CREATE OR REPLACE may change any routine, but it also makes each backend forget which routines have which name.
    /// A backend that has to scan the index for a name that it has looked up before has therefore seen a change.
    pub fn query() -> String {
        // PostgreSQL 14 would write and read a file with the statistics of every table, so it is not asked.
        const HAS_STATISTICS: &str = "current_setting('server_version_num') >= '15'";
        const SCANS: &str = "pg_stat_get_xact_numscans('pg_proc_proname_args_nsp_index'::regclass)";
        let newest = |Source { table, id, watched, .. }| {
            format!("ARRAY(SELECT xmin FROM {table} x ORDER BY {id} DESC LIMIT {watched})")
        };
        let (newest, tables) = (SOURCES.map(newest).join(", "), SOURCES.map(|source| source.table).join(","));
        format!(
            "SELECT convert_to(concat_ws(';', \
             {SCANS}::text <> concat(to_regproc('leasepool_none'), {SCANS}) \
             OR NOT current_setting('track_counts')::bool, \
             CASE WHEN {HAS_STATISTICS} THEN pg_stat_get_tuples_updated('pg_class'::regclass) ELSE 0 END, \
             (SELECT oid FROM pg_type ORDER BY oid DESC LIMIT 1), \
             ARRAY(SELECT pg_stat_get_tuples_inserted(t) + pg_stat_get_tuples_updated(t) + \
             pg_stat_get_tuples_deleted(t) \
             FROM unnest('{{{tables}}}'::regclass[]) t WHERE {HAS_STATISTICS}), {newest}), 'SQL_ASCII')"
        )
    }

    pub fn parse(row: &[u8]) -> Self {
        let mut fields = row.split(|byte| *byte == b';');
        let [has_scanned, names, newest_type, counts] = [(); 4].map(|()| fields.next().unwrap_or_default());
        let mut counts = counts.split(|byte| *byte == b',');
        let of_sources = fields.map(|newest| [newest, counts.next().unwrap_or_default()].map(<[u8]>::to_vec)).collect();
        Self {
            of_sources,
            of_relation_names: names.to_vec(),
            have_routines_changed: has_scanned != b"f",
            newest_type: number(newest_type).unwrap_or(0),
        }
    }
}

/// Returns SQL for the OID and the name of each of these relations that exists.
pub fn relation_names(oids: &[u32]) -> String {
    let list: Vec<_> = oids.iter().map(u32::to_string).collect();
    format!("SELECT {} FROM pg_class WHERE oid = ANY ('{{{}}}')", fields(&["oid", "relname"]), list.join(","))
}

/// Returns SQL for the bodies that may set a custom setting, among the `newest` routines.
pub fn bodies_with_settings(newest: u32) -> String {
    format!(
        "SELECT convert_to(left(prosrc, 20000), getdatabaseencoding()) FROM (SELECT prosrc FROM pg_proc \
         WHERE oid >= {FIRST_USER_OID} ORDER BY oid DESC LIMIT {newest}) newest \
         WHERE prosrc ~ '[Ss][Ee][Tt](_[Cc]|[[:space:]][^=;]*[.])' LIMIT 1000"
    )
}

impl Source {
    /// Whether a change that matters always makes a row with a new OID.
    pub fn only_grows(&self) -> bool {
        self.watched == 1 && self.table != SOURCES[ROUTINES].table
    }

    /// Returns SQL that gives 16 bytes for each bucket from this one on: its number, its count of rows, and a digest.
    pub fn digests(&self, first_bucket: u32) -> String {
        let Self { table, id, filter, .. } = self;
        let first = FIRST_USER_OID.max(first_bucket << BUCKET_BITS);
        format!(
            "SELECT string_agg(int4send(bucket::int4) || int4send(rows::int4) || int8send(digest), '') \
             FROM (SELECT {id}::int8 >> {BUCKET_BITS} bucket, count(*) rows, sum(hashtext(xmin::text)) digest \
             FROM {table} x WHERE {id} >= '{first}' AND ({filter}) GROUP BY 1) buckets GROUP BY bucket >> 12"
        )
    }

    /// Returns SQL for the rows that [`Definition::parse`](super::definition::Definition::parse) reads.
    pub fn definitions(&self, buckets: RangeInclusive<u32>) -> String {
        let Self {
            table,
            id,
            filter,
            kind,
            name,
            reach,
            relation,
            tree,
            deparsed,
            body: (language, body),
            uses,
            is_volatile,
            ..
        } = self;
        let (first, last) = (buckets.start() << BUCKET_BITS, buckets.end() << BUCKET_BITS | ((1 << BUCKET_BITS) - 1));
        let uses = format!(
            "coalesce({uses}, (SELECT string_agg(DISTINCT CASE refclassid WHEN 1255 THEN 'p' ELSE 'r' \
             END || refobjid, ' ') \
             FROM pg_depend WHERE classid = '{table}'::regclass AND objid = {id} AND refclassid IN (1255, 1259)))"
        );
        let language = language.replace("$HARMLESS", HARMLESS_EXTENSIONS);
        let writes = format!("{tree}::text ~ ':commandType [2-5]'");
        let row = fields(&[id, kind, name, reach, relation, "c.relname", &uses, &writes, &language, is_volatile]);
        format!(
            "SELECT {row} || substr(convert_to(concat(CASE WHEN {tree}::text ~ {BUILT_INS} THEN {deparsed} \
             END, ';', {body}), \
             getdatabaseencoding()), 1, {MAX_BODY_BYTES}) FROM {table} x LEFT JOIN pg_class c ON c.oid = {relation} \
             AND c.oid > 0 WHERE {id} BETWEEN '{first}' AND '{last}' AND ({filter})"
        )
    }
}
