//! The names of the state that SQL may leave, with which a probe can ask the server about it.

use std::collections::BTreeSet;

use super::{Effects, Expression, Key};
use crate::mysql::state::{Database, Name};

/// A client that has more than this of one kind of state keeps its backend for good.
pub const MAX_NAMES: usize = 1024;

/// State that cannot move, and whose end can be seen.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hold {
    // These two may exist. Only the server can say.
    Table(Table),
    /// This has SQL for the lock's name.
    Lock(Name),
    /// It ends with `RELEASE_ALL_LOCKS()`.
    UnnamedLock,
    Tables,
    /// `FLUSH TABLES` with a lock.
    Flush,
    Instance,
    BackupStage,
    BackupLock,
    Xa,
    Handler(Name),
    Prepared(Name),
    // These two have a value that cannot be restored.
    Variable(Name),
    UserVariable(Name),
}

/// The database is `None` if it is the one that the request starts in.
pub type Table = (Option<Database>, Name);

/// The statement at this index begins or ends a hold, if it succeeds.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Step {
    pub statement: u32,
    pub opens: bool,
    pub hold: Hold,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Traces {
    // It may set these.
    pub variables: BTreeSet<Name>,
    pub user_variables: BTreeSet<Name>,
    /// The user variables that a prepared statement mentions.
    pub mentioned: BTreeSet<Name>,
    pub steps: Vec<Step>,
    /// The holds that it may begin, whatever its outcome.
    pub opened: BTreeSet<Hold>,
    /// The new names of tables, which matter if a table is temporary.
    pub renamed: BTreeSet<Table>,
    /// The statements that a routine both prepares and deallocates.
    pub deallocated: BTreeSet<Name>,
    /// The names of the locks that it asks for, and the texts of its dynamic SQL.
    pub locks: BTreeSet<Expression>,
    pub sources: BTreeSet<Expression>,
    /// The user variables in those expressions. The empty name stands for the current database.
    pub consulted: BTreeSet<Name>,
    /// The procedures that it calls and that are not known.
    pub calls: BTreeSet<Key>,
    /// The sequences of MariaDB's that it draws from, and whose last values it reads. Each name is one bit.
    pub drawn: u64,
    pub recalled: u64,
    /// Its first savepoint, and the one that it releases after its last.
    pub savepoint: Option<Key>,
    pub released: Option<Key>,
}

impl Hold {
    pub fn kind(&self) -> Effects {
        match self {
            Self::Table(_) => Effects::TEMP,
            Self::Lock(_) | Self::UnnamedLock | Self::Tables => Effects::LOCK,
            Self::Flush | Self::Instance | Self::BackupStage | Self::BackupLock => Effects::LOCK | Effects::TAINT,
            Self::Xa => Effects::XA | Effects::TAINT,
            Self::Handler(_) => Effects::HANDLER,
            Self::Prepared(_) => Effects::PREPARED,
            Self::Variable(_) => Effects::SETTING,
            Self::UserVariable(_) => Effects::USER_VARIABLE,
        }
    }
}

impl Traces {
    pub(super) fn count(&self) -> usize {
        let of_names = [&self.variables, &self.user_variables, &self.deallocated, &self.consulted].map(BTreeSet::len);
        let others = [self.opened.len(), self.renamed.len(), self.locks.len(), self.sources.len(), self.calls.len()];
        of_names.iter().chain(&others).sum()
    }

    /// The other has no steps.
    pub(super) fn include(&mut self, other: &Self) {
        self.variables.extend(other.variables.iter().cloned());
        self.user_variables.extend(other.user_variables.iter().cloned());
        self.opened.extend(other.opened.iter().cloned());
        self.renamed.extend(other.renamed.iter().cloned());
        self.deallocated.extend(other.deallocated.iter().cloned());
        self.locks.extend(other.locks.iter().cloned());
        self.sources.extend(other.sources.iter().cloned());
        self.consulted.extend(other.consulted.iter().cloned());
        self.calls.extend(&other.calls);
    }

    /// Keeps of the steps only what may be left when nobody knows which of them ran.
    pub(super) fn forget_order(&mut self) {
        for Step { opens, hold, .. } in std::mem::take(&mut self.steps) {
            match hold {
                _ if opens => drop(self.opened.insert(hold)),
                Hold::Prepared(ref name) if self.opened.remove(&hold) => drop(self.deallocated.insert(name.clone())),
                _ => {}
            }
        }
        (self.drawn, self.recalled, self.savepoint, self.released) = (0, 0, None, None);
    }

    /// Names the database of each table that has none.
    pub fn qualify(&mut self, database: &Database) {
        let qualify = |(own, name): Table| (own.or_else(|| Some(database.clone())), name);
        let of_hold = |hold| if let Hold::Table(table) = hold { Hold::Table(qualify(table)) } else { hold };
        self.renamed = std::mem::take(&mut self.renamed).into_iter().map(qualify).collect();
        self.opened = std::mem::take(&mut self.opened).into_iter().map(of_hold).collect();
    }

    /// Returns the pins that stand for what it has dropped.
    pub fn cut_to_limits(&mut self) -> Effects {
        fn cut<T: Ord>(set: &mut BTreeSet<T>, pin: Effects) -> Effects {
            let surplus = set.len().saturating_sub(MAX_NAMES);
            (0..surplus).for_each(|_| drop(set.pop_last()));
            if surplus > 0 { pin } else { Effects::empty() }
        }
        let has_too_many_steps = self.steps.len() > 4 * MAX_NAMES;
        self.steps.truncate(4 * MAX_NAMES);
        let of_steps = if has_too_many_steps { Effects::OTHER | Effects::TAINT } else { Effects::empty() };
        of_steps
            | cut(&mut self.variables, Effects::SETTING)
            | cut(&mut self.user_variables, Effects::USER_VARIABLE)
            | cut(&mut self.mentioned, Effects::USER_VARIABLE)
            | cut(&mut self.opened, Effects::OTHER)
            | cut(&mut self.renamed, Effects::empty())
            | cut(&mut self.deallocated, Effects::PREPARED)
            | cut(&mut self.locks, Effects::LOCK)
            | cut(&mut self.sources, Effects::ROUTINE)
            | cut(&mut self.consulted, Effects::OTHER)
            | cut(&mut self.calls, Effects::ROUTINE)
    }
}
