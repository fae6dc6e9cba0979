//! Reads the head of a command, and decides whether it needs a backend.

use super::{
    ClientSession, HEAD_BYTES, Interrupt, Kind, Linger, Request, ServerSession, begin, client::Answer, parameters,
};
use crate::{
    frontend::Words,
    mysql::{
        sql::{self, Effects, Kill, Origin, Scan, Scanner},
        wire::{Capabilities, Fields, MyError, Violation, code, command},
    },
};

/// The command, the statement's id, the flags and the iteration count.
const EXECUTE_HEADER_BYTES: usize = 10;

/// The backend must be ready for whatever the rest of a large request may hold.
const OF_UNREAD_SQL: Effects = Effects::SEVERAL
    .union(Effects::NEEDS_DATABASE)
    .union(Effects::RUNS)
    .union(Effects::INSERT_ID)
    .union(Effects::READS_LATER)
    .union(Effects::WAIT_TIMEOUT)
    .union(Effects::USER_VARIABLES);

pub enum Plan {
    NeedsBytes,
    Quit,
    Answer(Answer),
    Request(Request),
}

impl From<MyError> for Plan {
    fn from(error: MyError) -> Self {
        Self::Answer(error.into())
    }
}

impl Request {
    pub(super) fn new(kind: Kind, statement: u32, scan: Scan) -> Self {
        Self { kind, statement, scan, is_large: false, has_semicolon: false, is_unambiguous: false }
    }

    fn plan(kind: Kind, statement: u32, scan: Scan) -> Plan {
        Plan::Request(Self::new(kind, statement, scan))
    }
}

/// Returns where an execute says whether the types of its parameters follow.
#[inline]
pub fn types_flag_at(parameters: usize) -> usize {
    EXECUTE_HEADER_BYTES + parameters.div_ceil(8)
}

pub fn unsupported_kill() -> MyError {
    code::NOT_SUPPORTED_YET.with("leasepool takes KILL only as a query of its own: KILL [QUERY] and a connection's id")
}

/// `arrived` is as much of the first packet's payload as is there, and `length` is all of it.
pub fn plan(
    client: &mut ClientSession,
    server: Option<&mut ServerSession>,
    arrived: &[u8],
    length: usize,
    is_healthy: &dyn Fn() -> bool,
) -> Plan {
    let Some(head) = arrived.get(..length.min(HEAD_BYTES)) else { return Plan::NeedsBytes };
    let Some((&command, argument)) = head.split_first() else {
        return code::UNKNOWN_COM.with("Unknown command").into();
    };
    let (is_large, is_held) = (length > HEAD_BYTES, server.as_ref().is_some_and(|server| server.is_started()));
    let interrupt = |interrupt| Plan::Answer(Answer::Interrupt(interrupt));
    let other = |effects: Effects| Request::plan(Kind::Other, 0, effects.into());
    let planned = match command {
        command::QUERY | command::STMT_PREPARE => Ok(plan_sql(client, server.as_deref(), command, argument, is_large)),
        command::STMT_EXECUTE..=command::STMT_RESET | command::STMT_FETCH => {
            plan_statement(client, server, arrived, length)
        }
        command::QUIT => Ok(Plan::Quit),
        // A client that only lingers for a probe would have no backend by now.
        command::PING
            if is_held && !server.is_some_and(|server| server.linger == Some(Linger::Briefly)) || !is_healthy() =>
        {
            Ok(other(Effects::empty()))
        }
        command::PING => {
            client.leftovers.handle_own_ok();
            Ok(Plan::Answer(Answer::Ok))
        }
        command::INIT_DB => Ok(Request::plan(Kind::Other, 0, Scan { followed: 1, ..Effects::CHANGES_DATABASE.into() })),
        command::REFRESH | command::PROCESS_INFO => Ok(other(Effects::empty())),
        command::FIELD_LIST => Ok(Request::plan(Kind::FieldList, 0, Effects::NEEDS_DATABASE.into())),
        command::STATISTICS => Ok(Request::plan(Kind::Statistics, 0, Scan::default())),
        command::SET_OPTION => Fields(argument).u16().map(|option| set_option(client, option)),
        command::PROCESS_KILL => {
            Fields(argument).u32().map(|id| interrupt(Interrupt::Kill(Kill { id: id.into(), is_of_query: false })))
        }
        command::RESET_CONNECTION => Ok(interrupt(Interrupt::Reset)),
        command::CHANGE_USER => Ok(interrupt(Interrupt::ChangeUser(argument.into()))),
        _ => Ok(code::UNKNOWN_COM
            .with(format!("leasepool does not relay command {command:#04x}; connect to the server itself for it"))
            .into()),
    };
    match planned {
        Ok(plan) => plan,
        Err(_) if matches!(command, command::STMT_CLOSE | command::STMT_SEND_LONG_DATA) => {
            Plan::Answer(Answer::Nothing)
        }
        Err(violation) => code::WRONG_ARGUMENTS.with(violation).into(),
    }
}

fn set_option(client: &mut ClientSession, option: u16) -> Plan {
    if option > 1 {
        return code::UNKNOWN_COM.with("Unknown command").into();
    }
    client.capabilities.set(Capabilities::CLIENT_MULTI_STATEMENTS, option == 0);
    Plan::Answer(Answer::Eof)
}

#[inline]
fn plan_sql(
    client: &mut ClientSession,
    server: Option<&ServerSession>,
    command: u8,
    text: &[u8],
    is_large: bool,
) -> Plan {
    let kind = if command == command::QUERY { Kind::Query } else { Kind::Prepare };
    let mut scan = if is_large {
        let mut scanner = Scanner::new(client.dialect, Origin::Query);
        scanner.feed(text, &client.suspects);
        (scanner.effects() | OF_UNREAD_SQL).into()
    } else {
        sql::scan(text, client.dialect, Origin::Query, &client.suspects)
    };
    if kind == Kind::Prepare {
        client.statements.begin_prepare();
    }
    // All clients share one account on the server, so the server would let them kill each other.
    if scan.effects.contains(Effects::KILL) {
        let kill = Kill::parse(text, client.dialect).filter(|_| kind == Kind::Query && !is_large);
        return Plan::Answer(
            kill.map_or_else(|| unsupported_kill().into(), |kill| Answer::Interrupt(Interrupt::Kill(kill))),
        );
    }
    if kind == Kind::Prepare {
        scan = (scan.effects & Effects::USER_VARIABLES | Effects::NEEDS_DATABASE).into();
    } else if !is_large && begin::answer(client, server, text, scan.effects) {
        return Plan::Answer(Answer::TransactionState);
    }
    let has_semicolon = memchr::memchr(b';', text).is_some_and(|at| !Words(&text[at..]).is_at_end());
    let is_unambiguous = server.is_some_and(|server| !server.unread.is_empty())
        && !is_large
        && text.iter().all(|byte| byte.is_ascii() && !b"\\\"".contains(byte));
    Plan::Request(Request { kind, statement: 0, scan, is_large, has_semicolon, is_unambiguous })
}

fn plan_statement(
    client: &mut ClientSession,
    server: Option<&mut ServerSession>,
    arrived: &[u8],
    length: usize,
) -> Result<Plan, Violation> {
    let mut fields = Fields(arrived);
    let (command, given_id) = (fields.u8()?, fields.u32()?);
    let id = client.statements.resolve(given_id);
    let is_held = server.as_ref().is_some_and(|server| server.statements.is_held_for(id));
    let Some(statement) = client.statements.get_mut(id) else {
        return Ok(match command {
            command::STMT_CLOSE | command::STMT_SEND_LONG_DATA => Plan::Answer(Answer::Nothing),
            _ => code::UNKNOWN_STMT_HANDLER.with(format!("Unknown prepared statement handler ({given_id})")).into(),
        });
    };
    let request = |kind| Request::plan(kind, id, Effects::NEEDS_DATABASE.into());
    Ok(match command {
        command::STMT_EXECUTE => {
            let (flag_at, types_bytes) = (types_flag_at(statement.parameters), 2 * statement.parameters);
            if arrived.len() < length.min(flag_at + 1 + types_bytes) {
                return Ok(Plan::NeedsBytes);
            }
            fields.bytes(flag_at - 5)?;
            if statement.parameters > 0 && fields.u8()? != 0 {
                fields.bytes(types_bytes)?.clone_into(&mut statement.types);
            }
            match statement.failure.take() {
                Some(error) => Plan::Answer(Answer::Error(error)),
                None if statement.types.len() < types_bytes => return Err(Violation("the parameters have no types")),
                None => plan_execute(client, id, arrived, length, is_held),
            }
        }
        command::STMT_SEND_LONG_DATA if statement.failure.is_some() => Plan::Answer(Answer::Nothing),
        command::STMT_SEND_LONG_DATA => request(Kind::LongData),
        command::STMT_FETCH if is_held => request(Kind::Fetch),
        command::STMT_FETCH => {
            code::STMT_HAS_NO_OPEN_CURSOR.with(format!("The statement ({id}) has no open cursor.")).into()
        }
        command::STMT_RESET => {
            statement.failure = None;
            if is_held { request(Kind::ResetStatement) } else { Plan::Answer(Answer::Ok) }
        }
        _ => {
            client.statements.remove(id);
            if let Some(server) = server.filter(|_| is_held) {
                server.statements.let_go(id, None);
                server.has_long_data &= server.statements.holds_any();
            }
            Plan::Answer(Answer::Nothing)
        }
    })
}

#[inline]
fn plan_execute(client: &mut ClientSession, id: u32, arrived: &[u8], length: usize, is_held: bool) -> Plan {
    let Some(statement) = client.statements.get_mut(id) else { return Plan::NeedsBytes };
    if statement.scanned_for != client.suspects.version
        && let Some(text) = &statement.text
    {
        statement.scan = sql::scan(text, statement.dialect, Origin::Prepare, &client.suspects);
        statement.scanned_for = client.suspects.version;
    }
    // After DDL, the server prepares a statement again in the session's settings. No other client must get that copy.
    if !(statement.is_private || is_held || client.settings.prepares_like(&statement.settings)) {
        (statement.key, statement.is_private) = (fastrand::u128(..), true);
    }
    let mut scan = statement.scan.clone();
    scan.effects |= Effects::NEEDS_DATABASE;
    // The server goes to the statement's database and back, and marks that as a change.
    if statement.settings.database != client.settings.database {
        scan.followed = scan.followed.saturating_add(1);
        scan.effects |= Effects::CODE | Effects::ELSEWHERE;
    }
    // With a cursor, the rows come later.
    scan.question = scan.question.filter(|_| arrived[5] == 0);
    if scan.traces.as_ref().is_some_and(|traces| !traces.locks.is_empty()) {
        let has_all_values = length <= HEAD_BYTES && !is_held;
        parameters::bind(&mut scan, statement, has_all_values.then_some(arrived), client.dialect.encoding);
    }
    Request::plan(Kind::Execute, id, scan)
}
