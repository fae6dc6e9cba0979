//! What is special about some system variables. Any other is read back after a SET, and set again on the next backend.

use super::{Product, Value, is_on};

pub const CHARACTER_SET_CLIENT: &str = "character_set_client";
pub const CHARACTER_SET_RESULTS: &str = "character_set_results";
pub const COLLATION: &str = "collation_connection";
pub const SQL_MODE: &str = "sql_mode";
/// Reading it gives the time of day unless it has been set.
pub const TIMESTAMP: &str = "timestamp";
/// A backend has the client's value of these two only while a request reads it. Otherwise the server could end an idle
/// backend early, or stop marking changes.
pub const WAIT_TIMEOUT: &str = "wait_timeout";
pub const TRACKER: &str = "session_track_state_change";
pub const TRANSACTION_TRACKER: &str = "session_track_transaction_info";
pub const COMPLETION_TYPE: &str = "completion_type";
pub const READ_ONLY: &str = "transaction_read_only";
const AUTO_IS_NULL: &str = "sql_auto_is_null";

pub const OF_CHARACTER_SET: [&str; 3] = [CHARACTER_SET_CLIENT, CHARACTER_SET_RESULTS, COLLATION];
pub const OF_TRANSACTIONS: [&str; 2] = ["transaction_isolation", READ_ONLY];

/// Drivers and apps often set these, or leasepool depends on them. Each backend reads their defaults, and is replaced when a global value changes.
pub const COMMON: [&str; 25] = [
    CHARACTER_SET_CLIENT,
    CHARACTER_SET_RESULTS,
    COLLATION,
    SQL_MODE,
    "transaction_isolation",
    READ_ONLY,
    COMPLETION_TYPE,
    "autocommit",
    "time_zone",
    "foreign_key_checks",
    "group_concat_max_len",
    "innodb_lock_wait_timeout",
    "lock_wait_timeout",
    "net_read_timeout",
    "net_write_timeout",
    AUTO_IS_NULL,
    "sql_quote_show_create",
    "sql_safe_updates",
    "sql_select_limit",
    "unique_checks",
    "session_track_schema",
    "session_track_system_variables",
    TRANSACTION_TRACKER,
    TRACKER,
    WAIT_TIMEOUT,
];

/// A prepared statement keeps what these were when it was prepared.
pub const OF_STATEMENTS: [&str; 11] = [
    CHARACTER_SET_CLIENT,
    COLLATION,
    SQL_MODE,
    "block_encryption_mode",
    "default_collation_for_utf8mb4",
    "div_precision_increment",
    "explicit_defaults_for_timestamp",
    "group_concat_max_len",
    "lc_time_names",
    "old_mode",
    "optimizer_switch",
];

/// leasepool must know these before it handles the client's next request.
pub const URGENT: [&str; 6] = [AUTO_IS_NULL, COMPLETION_TYPE, READ_ONLY, TRACKER, TRANSACTION_TRACKER, WAIT_TIMEOUT];

/// These can cut short or fail a query of the catalog.
pub const LIMITS: [&str; 6] = [
    "max_execution_time",
    "max_join_size",
    "max_session_mem_used",
    "max_statement_time",
    "sql_big_selects",
    "sql_select_limit",
];

/// Returns one name for all the names of a variable.
pub fn canonical(name: &str) -> &str {
    match name {
        "character_set_connection" => COLLATION,
        "tx_isolation" => OF_TRANSACTIONS[0],
        "tx_read_only" => OF_TRANSACTIONS[1],
        _ => name,
    }
}

/// Returns SQL for a variable. `scope` is SESSION or GLOBAL.
pub fn sql(scope: &str, name: &str, product: Product) -> String {
    let is_renamed = product == Product::OldMariaDb && OF_TRANSACTIONS.contains(&name);
    format!("@@{scope}.{}", super::quote(&if is_renamed { name.replace("transaction_", "tx_") } else { name.into() }))
}

/// Lists the variables that a SET of this one changes.
pub fn changed_with(name: &str) -> impl Iterator<Item = &str> {
    std::iter::once(name).chain((name == "max_join_size").then_some("sql_big_selects"))
}

/// Whether a variable cannot be read back, changes by itself, or collects something that stays on its backend.
pub fn cannot_move(name: &str) -> bool {
    const NAMES: [&str; 8] = [
        "character_set_database",
        "collation_database",
        "gtid_next",
        "gtid_seq_no",
        "insert_id",
        "optimizer_trace",
        "profiling",
        "wsrep_gtid_seq_no",
    ];
    NAMES.contains(&name) || ["debug", "pseudo_", "rand_seed"].iter().any(|prefix| name.starts_with(prefix))
}

/// Whether a variable ties its client to the backend for as long as it has this value.
pub fn pins(name: &str, value: &Value) -> bool {
    match name {
        // Any query may then read the insert id, and only once.
        AUTO_IS_NULL => is_on(value),
        // The next COMMIT closes the connection.
        COMPLETION_TYPE => value.as_deref() == Some(b"RELEASE"),
        _ => false,
    }
}
