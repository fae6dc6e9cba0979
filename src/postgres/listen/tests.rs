//! Plays random streams of notifications and markers to the subscribers.

use std::sync::Arc;

use super::{
    Delivery, gap,
    subscribers::{MAX_QUEUED, SubscriberId, Subscribers},
};
use crate::{
    pool::{Borrower, Ending},
    postgres::sql::Name,
};

fn name(number: impl ToString) -> Name {
    number.to_string().into_bytes().into()
}

/// Parks or unparks the subscriber, as its client and the shared connection would.
fn toggle(subscribers: &mut Subscribers, id: SubscriberId) -> bool {
    let (listen, _) = subscribers.take_changes();
    subscribers.confirm(&listen);
    subscribers.expect_marker(id, &name("marker")).unwrap();
    subscribers.handle_marker(b"marker");
    subscribers.forget_marker(id)
}

#[test]
fn a_subscriber_gets_exactly_what_comes_between_its_markers_on_its_channels() {
    for seed in 0..200 {
        let (mut rng, mut subscribers) = (fastrand::Rng::with_seed(seed), Subscribers::default());
        let ids = [(); 4].map(|()| subscribers.add(Arc::new(Borrower::of_leasepool("test"))));
        let mut parked_on: [Vec<Name>; 4] = Default::default();
        let (mut expected, mut delivered): ([Vec<u8>; 4], [Vec<u8>; 4]) = Default::default();
        for step in 0..=255 {
            let (who, channel) = (rng.usize(..4), name(rng.u8(..3)));
            match rng.u8(..4) {
                0 if parked_on[who].is_empty() => {
                    parked_on[who] = [channel, name(3)].into();
                    subscribers.set_channels(ids[who], parked_on[who].clone(), None);
                    assert!(toggle(&mut subscribers, ids[who]), "seed {seed}");
                }
                0 => {
                    assert!(!toggle(&mut subscribers, ids[who]), "seed {seed}");
                    parked_on[who].clear();
                }
                1 => drop(subscribers.deliver(ids[who], &mut delivered[who], rng.usize(..100))),
                _ => {
                    assert!(parked_on.iter().flatten().all(|wanted| subscribers.listened().contains(wanted)));
                    subscribers.handle_notification(&channel, &[step], &Vec::new());
                    (0..4).filter(|who| parked_on[*who].contains(&channel)).for_each(|who| expected[who].push(step));
                }
            }
        }
        subscribers.handle_connection_end(&gap("the test is over"));
        for who in 0..4 {
            let last = subscribers.deliver(ids[who], &mut delivered[who], usize::MAX);
            assert_eq!((&delivered[who], last == Delivery::Done), (&expected[who], parked_on[who].is_empty()));
        }
    }
}

#[test]
fn a_subscriber_is_ended_one_notification_past_the_limit() {
    let mut subscribers = Subscribers::default();
    let id = subscribers.add(Arc::new(Borrower::of_leasepool("test")));
    subscribers.set_channels(id, vec![name(0)], None);
    toggle(&mut subscribers, id);
    (0..MAX_QUEUED).for_each(|_| subscribers.handle_notification(b"0", b"x", &Vec::new()));
    assert_eq!(subscribers.deliver(id, &mut Vec::new(), 0), Delivery::More);
    subscribers.handle_notification(b"0", b"x", &Vec::new());
    let end = subscribers.deliver(id, &mut Vec::new(), 0);
    assert!(matches!(&end, Delivery::Ended(error) if error.0 == Ending::NotificationBacklog), "{end:?}");
}
