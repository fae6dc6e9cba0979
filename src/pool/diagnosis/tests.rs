//! Checks the diagnosis on simulated pools. Each run also checks that it is never healthy while a client has gone
//! unserved for 10 s, and never advises a larger pool for a slow server.

use super::{
    Condition::*,
    explain::RAISE_MAX_SIZE,
    simulation::{Cause, MILLISECOND, Simulation, USUAL},
    *,
};

const SLOW: Cause = Cause::Slow(Duration::from_millis(300));
const MINUTE: f64 = 60.0;

/// Returns a pool that refuses nobody, and has learned its usual query time.
fn trained(seed: u64, size: usize, clients: usize) -> Simulation {
    let mut sim = Simulation::new(seed, size, clients);
    sim.be_patient();
    assert_eq!(sim.run(4.0), []);
    assert_eq!(sim.diagnoser.usual(), Some(USUAL));
    sim
}

#[track_caller]
fn assert_only(changes: &[(Condition, f64)], wanted: Condition, within: f64) {
    assert!(matches!(changes, [(found, at)] if *found == wanted && *at <= within), "{changes:?}");
}

/// Checks on pools of several sizes that the causes lead straight to `wanted` within 10 s, and that it clears again.
#[track_caller]
fn assert_leads_to(wanted: Condition, causes_for_size: impl Fn(usize) -> Vec<Cause>) {
    for (seed, size) in [(0, 4), (1, 6), (2, 20)] {
        let mut sim = trained(seed, size, 1);
        causes_for_size(size).into_iter().for_each(|cause| sim.begin(cause));
        assert_only(&sim.run(15.0), wanted, 10.0);
        causes_for_size(size).into_iter().for_each(|cause| sim.end(cause));
        assert_only(&sim.run(20.0), Healthy, 12.0);
    }
}

fn worst_finding(sim: &Simulation) -> Finding {
    sim.diagnoser.diagnose().worst
}

#[test]
fn a_lasting_queue_is_undersized_at_the_usual_pace_and_slow_backend_at_a_slow_one() {
    assert_leads_to(Undersized, |size| vec![Cause::Load(size * 3 / 2)]);
    assert_leads_to(SlowBackend, |size| vec![Cause::Load(size * 3 / 2), SLOW]);
}

#[test]
fn slow_answers_count_even_if_the_pool_has_room() {
    assert_leads_to(SlowBackend, |_| vec![Cause::Load(1), SLOW]);
}

#[test]
fn a_slow_minority_does_not_hide_a_shortage() {
    assert_leads_to(Undersized, |size| vec![Cause::Report, Cause::Load(size * 2)]);
}

#[test]
fn idle_holders_are_a_leak_once_they_fill_the_pool_or_pass_the_threshold() {
    assert_leads_to(Leak, |size| vec![Cause::Leaks(size), Cause::Load(2)]);
    assert_leads_to(Leak, |_| vec![Cause::Leaks(1)]);
}

#[test]
fn each_fault_with_one_busy_client_has_its_own_state() {
    let states = [Unreachable, Unreachable, SlowBackend, Paused, Disabled, CredentialsFailing, ClientsFailing];
    let causes = [
        Cause::Frozen,
        Cause::Down,
        Cause::Locked(1),
        Cause::Paused,
        Cause::Disabled,
        Cause::VaultDown,
        Cause::LoginLimit,
    ];
    states.into_iter().zip(causes).for_each(|(state, cause)| assert_leads_to(state, |_| vec![cause]));
}

#[test]
fn a_full_pool_with_no_queue_and_a_long_report_are_healthy() {
    for size in [2, 3, 6] {
        let mut sim = trained(0, size, size - 1);
        sim.begin(Cause::Report);
        assert_eq!(sim.run(2.0 * MINUTE), []);
        sim.end(Cause::Report);
        assert_eq!(sim.run(MINUTE), []);
        assert_eq!(sim.diagnoser.usual(), Some(USUAL));
    }

    let mut alone = Simulation::new(0, 6, 0);
    alone.begin(Cause::Report);
    assert_eq!(alone.run(MINUTE), []);
    assert!(worst_finding(&alone).evidence.contains("running for 60 s"));
}

#[test]
fn a_brief_queue_is_a_burst_unless_it_is_one_client() {
    for (size, extra, changes) in
        [(4, 12, &[Burst, Healthy][..]), (20, 60, &[Burst, Healthy]), (4, 4, &[]), (1, 1, &[])]
    {
        let mut sim = trained(0, size, 1);
        sim.begin(Cause::Load(extra));
        let during = sim.run(0.02);
        sim.end(Cause::Load(extra));
        assert_eq!([during, sim.run(20.0)].concat().iter().map(|(state, _)| *state).collect::<Vec<_>>(), changes);
    }
}

#[test]
fn a_brief_queue_that_refuses_someone_is_no_burst() {
    let mut diagnoser = trained(0, 4, 1).diagnoser;
    diagnoser.handle_sample(Sample { max_size: 4, newly_queued: 9, refused: 1, ..Sample::default() });
    let mut seen = Vec::new();
    for _ in 0..60 {
        diagnoser.handle_sample(Sample { max_size: 4, ..Sample::default() });
        seen.push(diagnoser.diagnose().worst.condition);
    }
    seen.dedup();
    assert_eq!(seen, [Healthy, Undersized, Healthy]);
}

#[test]
fn a_queue_that_shrinks_with_a_wave_of_slow_answers_is_no_burst() {
    let mut diagnoser = trained(0, 4, 1).diagnoser;
    let full = Sample { max_size: 4, in_use: 4, ..Sample::default() };
    diagnoser.handle_sample(Sample { queued: 6, newly_queued: 6, ..full.clone() });
    diagnoser.handle_sample(Sample { queued: 6, ..full.clone() });
    diagnoser.handle_sample(Sample { queued: 2, queries: 4, query_time: 2000 * MILLISECOND, ..full });
    assert!(!diagnoser.diagnose().has(Burst));
}

#[test]
fn an_incident_is_not_learned_and_a_lasting_change_is() {
    let mut sim = trained(0, 6, 5);
    sim.begin(SLOW);
    assert_only(&sim.run(75.0), SlowBackend, 10.0);
    sim.begin(Cause::Load(7));
    assert_eq!(sim.run(15.0 * MINUTE), []);
    assert!(sim.diagnoser.usual().unwrap() < USUAL + MILLISECOND);
    sim.end(Cause::Load(7));
    assert_only(&sim.run(10.0 * MINUTE), Healthy, 7.0 * MINUTE);
    assert!(sim.diagnoser.usual().unwrap().abs_diff(300 * MILLISECOND) < 5 * MILLISECOND);

    // The new time is in doubt for half an hour, since a long incident looks just the same.
    sim.begin(Cause::Load(7));
    assert_only(&sim.run(15.0), Undersized, 10.0);
    assert!(worst_finding(&sim).evidence.contains("learned only recently"));
    let second = Sample { queries: 5, query_time: 1500 * MILLISECOND, queued: 6, max_size: 6, ..Sample::default() };
    (0..30 * 60 * SECOND).for_each(|_| sim.diagnoser.handle_sample(second.clone()));
    assert_eq!(worst_finding(&sim).advice, RAISE_MAX_SIZE);
}

#[test]
fn the_usual_time_does_not_creep_up_with_a_server_that_slows_down_little_by_little() {
    let mut sim = trained(0, 6, 3);
    for step in 2..=12 {
        sim.begin(Cause::Slow(USUAL * step));
        sim.run(20.0);
        sim.end(Cause::Slow(USUAL * step));
    }
    assert!(sim.diagnoser.usual().unwrap() < USUAL * 5 / 4 && sim.worst() == SlowBackend);
}

#[test]
fn a_pool_that_starts_amid_an_incident_says_that_it_has_no_usual_time() {
    let mut sim = Simulation::new(0, 6, 12);
    sim.be_patient();
    sim.begin(SLOW);
    assert_only(&sim.run(5.0 * MINUTE), Undersized, 10.0);
    assert!(worst_finding(&sim).evidence.contains("No usual query time is known yet"));
    sim.end(SLOW);
    assert_eq!(sim.run(10.0), []);
    assert!(worst_finding(&sim).evidence.contains("learned while clients queued"));
}

/// Has a pool of four answer queries that take `millis` each for a minute, and returns its last advice.
fn advice_after(diagnoser: &mut Diagnoser, millis: u32, queued: usize) -> String {
    let (queries, transactions, query_time) = (20, 20, MILLISECOND * millis * 20);
    let sample = Sample { queries, transactions, query_time, queued, max_size: 4, ..Sample::default() };
    (0..60 * SECOND).for_each(|_| diagnoser.handle_sample(sample.clone()));
    diagnoser.diagnose().worst.advice
}

#[test]
fn a_larger_pool_is_advised_only_at_a_pace_that_was_seen_with_no_queue() {
    let mut diagnoser = Simulation::new(0, 4, 0).diagnoser;
    assert_ne!(advice_after(&mut diagnoser, 2, 10), RAISE_MAX_SIZE);
    advice_after(&mut diagnoser, 2, 0);
    assert_eq!(advice_after(&mut diagnoser, 2, 10), RAISE_MAX_SIZE);
    assert_ne!(advice_after(&mut diagnoser, 9, 10), RAISE_MAX_SIZE);
}

#[test]
fn logins_that_are_seldom_and_all_refused_are_reported_from_the_second() {
    let mut diagnoser = Simulation::new(0, 4, 0).diagnoser;
    let refusal = ClientFailures { count: 1, last_error: "max_clients".into(), has_refused_login: true };
    let gap = 7 * SECOND;
    for number in 0..5 * gap {
        let failures = (number % gap == 0).then(|| refusal.clone());
        diagnoser.handle_sample(Sample { failures, max_size: 4, ..Sample::default() });
        let found = diagnoser.diagnose().worst;
        assert_eq!(found.condition, if number < gap { Healthy } else { ClientsFailing });
        assert!(found.evidence.contains("max_clients"), "{found:?}");
    }
}

#[test]
fn every_finding_that_holds_is_listed_worst_first() {
    let mut sim = trained(0, 6, 2);
    [Cause::Leaks(1), Cause::VaultDown, Cause::Disabled, SLOW].into_iter().for_each(|cause| sim.begin(cause));
    sim.run(10.0);
    let listed = |sim: &Simulation| sim.diagnoser.diagnose().findings().map(|own| own.condition).collect::<Vec<_>>();
    assert_eq!(listed(&sim), [Disabled, CredentialsFailing, SlowBackend, Leak]);
    sim.begin(Cause::Frozen);
    sim.run(8.0);
    assert_eq!(listed(&sim), [Unreachable, Disabled, CredentialsFailing, Leak]);
}

#[test]
fn any_two_causes_in_any_order_keep_the_promises() {
    mix_causes(0..1);
}

#[test]
fn long_test_of_more_mixes_of_causes() {
    mix_causes(1..std::env::var("DIAGNOSIS_SEEDS").map_or(10, |count| count.parse().unwrap()));
}

fn draw_causes(sim: &mut Simulation) -> [Cause; 11] {
    let (rng, size) = (&mut sim.rng, sim.size);
    [
        Cause::Frozen,
        Cause::Down,
        Cause::Slow(MILLISECOND * [150, 300, 1500, 4000, 15_000][rng.usize(..5)]),
        Cause::Locked(rng.usize(1..=size)),
        Cause::Leaks(rng.usize(1..=size)),
        Cause::Load(rng.usize(size..size * 3)),
        Cause::Report,
        Cause::Paused,
        Cause::Disabled,
        Cause::VaultDown,
        Cause::LoginLimit,
    ]
}

fn mix_causes(rounds: std::ops::Range<u64>) {
    for seed in rounds.start * 121..rounds.end * 121 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let size = rng.usize(1..12);
        let mut sim = Simulation::new(seed, size, rng.usize(1..=size));
        let causes = draw_causes(&mut sim);
        let mut pair = [causes[seed as usize % 11], causes[seed as usize / 11 % 11]];
        println!("seed {seed}: {pair:?} on a pool of {size}");
        // One pool in four meets its first fault before it knows its usual time.
        sim.run(if rng.u8(..4) == 0 { 0.0 } else { 4.0 });
        sim.begin(pair[0]);
        sim.run(rng.f64() * 15.0);
        sim.begin(pair[1]);
        sim.run(12.0 + rng.f64() * 15.0);
        for (cause, condition) in
            [(Cause::Paused, Paused), (Cause::Disabled, Disabled), (Cause::VaultDown, CredentialsFailing)]
        {
            assert_eq!(sim.diagnoser.diagnose().has(condition), pair.contains(&cause));
        }
        rng.shuffle(&mut pair);
        for cause in pair {
            sim.run(rng.f64() * 15.0);
            sim.end(cause);
        }
        sim.run(20.0);
        assert_eq!(sim.worst(), Healthy, "{:?}", sim.diagnoser);
    }
}
