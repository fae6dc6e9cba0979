//! Runs a [`Router`] against made-up servers, on a virtual clock. A position is the number of commits.

use std::time::{Duration, Instant};

use fastrand::Rng;

use super::{
    Access, Claim, Consistency, Effect, Fallback, Needs, Position, PrimaryReading, Reader, Reads, ReplicaReading,
    ReplicaRules, ServerFacts,
    router::{Choice, Router},
};

const MAX_LAG: Duration = Duration::from_secs(1);
const READ: Access = Access { claim: Claim::Declared, effect: Effect::Reads };

impl Position for usize {
    fn includes(&self, other: &Self) -> bool {
        self >= other
    }

    fn is_ahead_of(&self, primary: &Self) -> bool {
        self > primary
    }
}

#[derive(Default, Clone, Copy)]
struct Replica {
    replayed: usize,
    instance: u64,
    is_paused: bool,
}

struct Client {
    reader: Reader,
    /// The number of commits that its next read must show.
    seen: usize,
}

struct World {
    router: Router<usize>,
    now: Instant,
    /// When each commit was made.
    commits: Vec<Instant>,
    primary: u64,
    replicas: [Replica; 3],
    clients: Vec<Client>,
    last_write_of_user: [usize; 2],
}

fn server(instance: u64) -> ServerFacts {
    ServerFacts { instance, ..ServerFacts::default() }
}

impl World {
    fn new(consistency: Consistency) -> Self {
        let (rules, now) = (
            ReplicaRules { reads: Reads::Declared, consistency, max_lag: MAX_LAG, has_own_login: false },
            Instant::now(),
        );
        let mut router = Router::new(rules);
        router.handle_rules(rules, 3, now);
        let clients = (0..6).map(|number| Client { reader: Reader::new(number % 2, None), seen: 0 }).collect();
        Self {
            router,
            now,
            commits: Vec::new(),
            primary: 0,
            replicas: Default::default(),
            clients,
            last_write_of_user: [0; 2],
        }
    }

    fn tick(&mut self) -> Instant {
        self.now += Duration::from_micros(100);
        self.now
    }

    fn sample_primary(&mut self) -> (PrimaryReading<usize>, Instant) {
        (
            PrimaryReading { server: server(self.primary), shipped: self.commits.len(), latest: self.commits.len() },
            self.tick(),
        )
    }

    fn read_replica(&mut self, index: usize) {
        let (Replica { replayed, instance, .. }, now) = (self.replicas[index], self.tick());
        self.router.handle_replica(index, ReplicaReading { server: server(instance), replayed: Some(replayed) }, now);
    }

    fn round(&mut self) {
        let (reading, began) = self.sample_primary();
        self.router.handle_primary(Ok(reading), began);
        (0..3).for_each(|index| self.read_replica(index));
    }

    fn replay_all(&mut self) {
        self.replicas.iter_mut().filter(|it| !it.is_paused).for_each(|it| it.replayed = self.commits.len());
    }

    fn write(&mut self, number: usize) {
        let (now, client) = (self.tick(), &mut self.clients[number]);
        assert_eq!(
            self.router.route(&mut client.reader, (Access::WRITE, Needs::default()), |_| Some(0), now),
            Choice::Primary
        );
        self.commits.push(now);
        (client.seen, self.last_write_of_user[number % 2]) = (self.commits.len(), self.commits.len());
        self.router.handle_reply(&mut client.reader, now);
    }

    /// Fails if the client is shown too little.
    fn read(&mut self, number: usize) -> Choice {
        let (now, client) = (self.tick(), &mut self.clients[number]);
        let choice = self.router.route(&mut client.reader, (READ, Needs::default()), |_| Some(0), now);
        let shown = match choice {
            Choice::CatchUp => return choice,
            Choice::Primary => self.commits.len(),
            Choice::Replica(index) => {
                if !self.router.handle_loan(&mut client.reader, Ok(server(self.replicas[index].instance)), now) {
                    return self.read(number);
                }
                self.replicas[index].replayed
            }
        };
        assert!(shown >= client.seen, "client {number} went back from {} to {shown}", client.seen);
        assert!(self.commits.get(shown).is_none_or(|missed| now <= *missed + MAX_LAG), "beyond max_lag");
        if self.router.rules.consistency == Consistency::User {
            assert!(shown >= self.last_write_of_user[number % 2], "client {number} missed a write of its user's");
        }
        client.seen = shown;
        self.router.handle_reply(&mut client.reader, now);
        choice
    }

    fn trouble(&self, index: usize) -> Option<Fallback> {
        self.router.trouble(&self.router.replicas()[index], self.now).map(|(reason, _)| reason)
    }

    fn settled(consistency: Consistency) -> Self {
        let mut world = Self::new(consistency);
        (0..2).for_each(|_| world.round());
        world
    }
}

#[test]
fn no_client_goes_back_in_time_or_beyond_max_lag() {
    let mut on_replicas = 0;
    for seed in 0..60 {
        let (mut rng, mut under_way) = (Rng::with_seed(seed), None);
        let mut world = World::new([Consistency::Client, Consistency::User][seed as usize % 2]);
        for _ in 0..4000 {
            let (client, index) = (rng.usize(..6), rng.usize(..3));
            let (replica, written) = (&mut world.replicas[index], world.commits.len());
            match rng.u32(..200) {
                0..10 => world.write(client % 3),
                10..100 => on_replicas += usize::from(matches!(world.read(client), Choice::Replica(_))),
                100..130 if !replica.is_paused => replica.replayed = rng.usize(replica.replayed..=written),
                130..155 => world.read_replica(index),
                // The primary's answer comes some steps after the question.
                155..190 => match under_way.take() {
                    Some((reading, began)) => world.router.handle_primary(Ok(reading), began),
                    None => under_way = Some(world.sample_primary()),
                },
                190..193 => replica.is_paused ^= true,
                193 => (replica.replayed, replica.instance) = (rng.usize(..=replica.replayed), replica.instance + 1),
                194 => world.router.handle_failure(index, Fallback::Unreachable, String::new()),
                195..198 => world.now += Duration::from_millis(rng.u64(..700)),
                _ => {}
            }
        }
        world.replicas.iter_mut().for_each(|replica| replica.is_paused = false);
        world.replay_all();
        world.now += Duration::from_secs(60);
        (0..3).for_each(|_| world.round());
        (0..6).for_each(|client| assert!(matches!(world.read(client), Choice::Replica(_)), "seed {seed}"));
    }
    assert!(on_replicas > 10_000, "only {on_replicas} reads were on replicas");
}

#[test]
fn an_idle_primary_is_no_lag_and_a_paused_replica_is() {
    let mut world = World::settled(Consistency::Client);
    world.replicas[0].is_paused = true;
    for (has_written, trouble) in [(false, None), (true, Some(Fallback::Lag))] {
        if has_written {
            world.write(0);
            world.replay_all();
        }
        for _ in 0..1000 {
            world.now += Duration::from_millis(100);
            world.round();
        }
        assert_eq!((world.trouble(0), world.trouble(1)), (trouble, None));
        assert_eq!(world.router.replicas()[0].lag().unwrap().as_secs(), if has_written { 100 } else { 0 });
    }
}

#[test]
fn a_replica_that_was_ahead_of_a_new_primary_stays_out_when_that_passes_it() {
    let mut world = World::settled(Consistency::Client);
    (0..5).for_each(|_| world.write(0));
    (world.replicas[0].replayed, world.replicas[1].replayed) = (5, 3);
    world.round();
    world.commits.truncate(3);
    (world.primary, world.replicas[0].is_paused) = (1, true);
    for _ in 0..4 {
        world.round();
        assert_eq!(world.trouble(0), Some(Fallback::Mismatch));
        world.write(1);
        world.replay_all();
    }
    assert_eq!(world.trouble(1), None);
}

#[test]
fn a_client_that_never_pauses_lets_a_replica_catch_up_but_never_waits_for_its_write() {
    let mut world = World::settled(Consistency::Client);
    world.write(0);
    world.round();
    assert!((0..100).all(|_| world.read(0) == Choice::Primary));
    world.replay_all();
    world.round();
    world.write(1);
    assert!(matches!(world.read(0), Choice::Replica(_)));

    world.write(0);
    world.replay_all();
    world.round();
    world.clients[0].reader.fall_back(Fallback::Full);
    let waits: Vec<_> = (0..100).filter(|_| world.read(0) == Choice::CatchUp).collect();
    assert_eq!(waits, [4, 16, 64]);
}

#[test]
fn an_address_that_keeps_changing_its_server_is_left_out() {
    let mut world = World::settled(Consistency::Client);
    for trouble in [None, Some(Fallback::Mismatch)] {
        world.replicas[0].instance += 1;
        (0..2).for_each(|_| world.round());
        assert_eq!(world.trouble(0), trouble);
    }
}

#[test]
fn a_user_that_is_forgotten_still_reads_its_write() {
    let mut world = World::settled(Consistency::User);
    world.write(0);
    world.now += MAX_LAG * 2;
    for user in 2..3000 {
        world.router.handle_reply(&mut Reader::new(user, None), world.now);
    }
    world.router.rules.max_lag *= 10;
    assert_eq!(world.read(2), Choice::Primary);
}
