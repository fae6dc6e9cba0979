//! Writes trails to real files, a full disk and a pipe that nobody reads.

use std::{fs, path::Path, process::Command};

use serde_json::{Value, json};

use super::*;

const LIMIT: usize = 4096;
const TIMEOUT: Duration = Duration::from_secs(30);

fn send_to(audit: &Audit, path: &Path, when_full: WhenFull) {
    let settings = AuditSettings { file: Some(path.into()), transactions: false, when_full, queue_bytes: LIMIT };
    audit.switch_to(AuditFile::open(Some(path)).unwrap(), &settings).unwrap();
}

fn record(audit: &Audit, event: AuditEvent, number: usize) -> bool {
    audit.record(event, |line| _ = line.add("number", number))
}

fn lines_in(path: &Path) -> Vec<Value> {
    fs::read_to_string(path).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn any_text_stays_within_its_field_and_its_line() {
    let (audit, file, text) = (Audit::default(), tempfile::NamedTempFile::new().unwrap(), "\"}\n{\\ é\0");
    assert!(!record(&audit, AuditEvent::Login, 0));
    send_to(&audit, file.path(), WhenFull::Drop);
    audit.record(AuditEvent::LeaseUsed, |line| _ = line.add("one", text).text("two", text));
    audit.finish(TIMEOUT);
    let [line] = &lines_in(file.path())[..] else { panic!("expected one line") };
    assert_eq!([&line["event"], &line["one"], &line["two"]], [&json!("lease_used"), &json!(text), &json!(text)]);
}

#[test]
fn half_a_line_from_an_earlier_process_does_not_spoil_the_next() {
    let (audit, file) = (Audit::default(), tempfile::NamedTempFile::new().unwrap());
    fs::write(&file, "{\"torn").unwrap();
    send_to(&audit, file.path(), WhenFull::Drop);
    record(&audit, AuditEvent::Login, 1);
    audit.finish(TIMEOUT);
    assert!(fs::read_to_string(file).unwrap().starts_with("{\"torn\n{\"time\""));
}

#[test]
fn what_a_full_disk_refused_goes_to_the_next_file_with_the_count_of_what_was_dropped() {
    let (audit, file) = (Audit::default(), tempfile::NamedTempFile::new().unwrap());
    send_to(&audit, "/dev/full".as_ref(), WhenFull::Drop);
    let queued = (0..100).filter(|number| record(&audit, AuditEvent::Login, *number)).count();
    assert!(queued < 100 && !audit.refuses_logins());

    send_to(&audit, file.path(), WhenFull::Drop);
    // The old thread puts its lines back in its own time.
    while Arc::strong_count(&audit.0) > 2 {
        std::thread::sleep(Duration::from_millis(5));
    }
    audit.finish(TIMEOUT);
    let lines = lines_in(file.path());
    let mut numbers: Vec<_> = lines.iter().filter_map(|line| line["number"].as_u64()).collect();
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter(0..queued as u64));
    assert_eq!(lines.iter().filter_map(|line| line["count"].as_u64()).sum::<u64>(), 100 - queued as u64);
}

#[test]
fn while_logins_are_refused_only_clients_that_are_in_get_more_room() {
    let audit = Audit::default();
    send_to(&audit, "/dev/full".as_ref(), WhenFull::Refuse);
    let before = (0..).take_while(|number| !audit.refuses_logins() && record(&audit, AuditEvent::Login, *number));
    let before = before.count();
    assert!(audit.refuses_logins() && !record(&audit, AuditEvent::Refusal, 0));
    let more = (0..1000).take_while(|number| record(&audit, AuditEvent::Logout, *number)).count();
    assert!((2 * before..=3 * before).contains(&more), "{before} lines and then {more}");
    audit.finish(TIMEOUT);
}

#[test]
fn a_pipe_that_nobody_reads_holds_up_neither_a_task_nor_a_switch() {
    let (audit, folder) = (Audit::default(), tempfile::tempdir().unwrap());
    let [pipe, file] = ["pipe", "file"].map(|name| folder.path().join(name));
    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    send_to(&audit, &pipe, WhenFull::Refuse);
    // No pipe holds this much.
    assert!(audit.record(AuditEvent::Login, |line| _ = line.add("text", "x".repeat(2 << 20))));
    while !audit.0.state.lock().queue.is_empty() {
        std::thread::sleep(Duration::from_millis(5));
    }
    assert!(audit.refuses_logins() && !record(&audit, AuditEvent::Logout, 1));

    send_to(&audit, &file, WhenFull::Refuse);
    assert!(!audit.refuses_logins() && record(&audit, AuditEvent::Login, 2));
    audit.finish(TIMEOUT);
    assert!(lines_in(&file).iter().any(|line| line["number"] == 2));
}
