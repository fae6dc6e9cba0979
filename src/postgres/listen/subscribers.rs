//! Who listens on which channel, and the notifications that each has yet to be sent. It does no I/O.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    sync::Arc,
};

use slotmap::SlotMap;

use super::ListenError;
use crate::{
    pool::{Borrower, Ending, Signal},
    postgres::{
        sql::Name,
        wire::{PgError, sqlstate},
    },
};

/// A listener that falls further behind than either of these is ended.
pub const MAX_QUEUED: usize = 65_536;
const MAX_QUEUED_BYTES: usize = 8 << 20;

slotmap::new_key_type! { pub struct SubscriberId; }

/// A notification in each client encoding that is not the server's, or why it cannot be had in that one.
pub type Translations = Vec<(Name, Result<Arc<[u8]>, PgError>)>;

#[derive(Debug, PartialEq, Eq)]
pub enum Delivery {
    Done,
    More,
    /// The client has been given all that can be relied on, and must be ended.
    Ended(Box<ListenError>),
}

struct Subscriber {
    borrower: Arc<Borrower>,
    channels: Vec<Name>,
    encoding: Option<Name>,
    is_parked: bool,
    /// The payload of the marker at which it is parked or unparked.
    marker: Option<Name>,
    queue: VecDeque<Arc<[u8]>>,
    queued_bytes: usize,
    error: Option<Box<ListenError>>,
}

#[derive(Default)]
struct Channel {
    members: HashSet<SubscriberId>,
    /// The shared connection has committed its LISTEN.
    is_listened: bool,
}

#[derive(Default)]
pub struct Subscribers {
    all: SlotMap<SubscriberId, Subscriber>,
    channels: HashMap<Name, Channel>,
    /// The channels that may need a LISTEN or an UNLISTEN.
    changed: HashSet<Name>,
    markers: HashMap<Name, SubscriberId>,
    /// A task holds the shared connection, or is getting one.
    has_connection: bool,
}

impl Subscriber {
    fn push(&mut self, message: Arc<[u8]>) {
        if self.queue.len() >= MAX_QUEUED || self.queued_bytes + message.len() > MAX_QUEUED_BYTES {
            (self.queue, self.queued_bytes) = (VecDeque::new(), 0);
            let text = "terminating connection because it has left more than 65536 notifications or 8 MiB unread";
            return self.end(&(Ending::NotificationBacklog, PgError::new(sqlstate::LIMIT_EXCEEDED, text)));
        }
        if self.queue.is_empty() {
            self.borrower.signals.send(Signal::NOTIFICATION);
        }
        self.queued_bytes += message.len();
        self.queue.push_back(message);
    }

    fn end(&mut self, error: &ListenError) {
        self.error.get_or_insert_with(|| Box::new(error.clone()));
        self.borrower.signals.send(Signal::NOTIFICATION);
    }
}

impl Subscribers {
    pub fn count(&self) -> usize {
        self.all.len()
    }

    pub fn add(&mut self, borrower: Arc<Borrower>) -> SubscriberId {
        let (channels, encoding, is_parked, marker, queue, queued_bytes, error) = Default::default();
        self.all.insert(Subscriber { borrower, channels, encoding, is_parked, marker, queue, queued_bytes, error })
    }

    pub fn remove(&mut self, id: SubscriberId) {
        self.set_channels(id, Vec::new(), None);
        self.forget_marker(id);
        self.all.remove(id);
    }

    pub fn set_channels(&mut self, id: SubscriberId, channels: Vec<Name>, encoding: Option<Name>) {
        let Some(subscriber) = self.all.get_mut(id) else { return };
        subscriber.encoding = encoding;
        if subscriber.channels == channels {
            return;
        }
        for name in std::mem::replace(&mut subscriber.channels, channels) {
            if self
                .channels
                .get_mut(&name)
                .is_some_and(|channel| channel.members.remove(&id) && channel.members.is_empty())
            {
                self.changed.insert(name);
            }
        }
        for name in &subscriber.channels {
            let channel = self.channels.entry(name.clone()).or_default();
            channel.members.insert(id);
            self.changed.extend((!channel.is_listened).then(|| name.clone()));
        }
    }

    pub fn awaits_listen(&self, id: SubscriberId) -> bool {
        let is_listened = |name| self.channels.get(name).is_some_and(|channel| channel.is_listened);
        self.all.get(id).is_some_and(|subscriber| !subscriber.channels.iter().all(is_listened))
    }

    /// Has the marker park or unpark the subscriber. Returns its channels, or `None` if they are not all listened on.
    pub fn expect_marker(&mut self, id: SubscriberId, payload: &Name) -> Option<Vec<Name>> {
        let is_ready = !self.awaits_listen(id);
        let subscriber = self.all.get_mut(id).filter(|subscriber| is_ready && !subscriber.channels.is_empty())?;
        subscriber.marker = Some(payload.clone());
        self.markers.insert(payload.clone(), id);
        Some(subscriber.channels.clone())
    }

    pub fn awaits_marker(&self, id: SubscriberId) -> bool {
        self.all.get(id).is_some_and(|subscriber| subscriber.marker.is_some())
    }

    /// Returns whether the subscriber is parked.
    pub fn forget_marker(&mut self, id: SubscriberId) -> bool {
        let Some(subscriber) = self.all.get_mut(id) else { return false };
        subscriber.marker.take().and_then(|payload| self.markers.remove(&payload));
        subscriber.is_parked
    }

    pub fn deliver(&mut self, id: SubscriberId, out: &mut Vec<u8>, limit: usize) -> Delivery {
        let Some(subscriber) = self.all.get_mut(id) else { return Delivery::Done };
        while out.len() < limit
            && let Some(message) = subscriber.queue.pop_front()
        {
            subscriber.queued_bytes -= message.len();
            out.extend_from_slice(&message);
        }
        if !subscriber.queue.is_empty() {
            return Delivery::More;
        }
        subscriber.queue.shrink_to(4);
        subscriber.error.clone().map_or(Delivery::Done, Delivery::Ended)
    }

    /// Returns whether the caller must start the shared connection's task.
    pub fn claim_connection(&mut self) -> bool {
        !self.is_unused() && !std::mem::replace(&mut self.has_connection, true)
    }

    pub fn is_unused(&self) -> bool {
        self.channels.is_empty()
    }

    pub fn has_changes(&self) -> bool {
        !self.changed.is_empty()
    }

    /// Returns the channels to listen on, which must then be confirmed, and those to leave.
    pub fn take_changes(&mut self) -> (Vec<Name>, Vec<Name>) {
        let (mut listen, mut unlisten) = (Vec::new(), Vec::new());
        for name in std::mem::take(&mut self.changed) {
            match self.channels.get(&name) {
                Some(channel) if channel.members.is_empty() => {
                    unlisten.extend(self.channels.remove(&name).map(|_| name))
                }
                Some(channel) if !channel.is_listened => listen.push(name),
                _ => {}
            }
        }
        (listen, unlisten)
    }

    pub fn confirm(&mut self, listened: &[Name]) {
        for name in listened {
            self.channels.get_mut(name).into_iter().for_each(|channel| channel.is_listened = true);
        }
    }

    pub fn listened(&self) -> Vec<Name> {
        self.channels.iter().filter(|(_, channel)| channel.is_listened).map(|(name, _)| name.clone()).collect()
    }

    pub fn handle_marker(&mut self, payload: &[u8]) {
        if let Some(subscriber) = self.markers.remove(payload).and_then(|id| self.all.get_mut(id)) {
            (subscriber.is_parked, subscriber.marker) = (!subscriber.is_parked, None);
        }
    }

    /// Lists the encodings other than the server's in which the channel's notifications are wanted.
    pub fn encodings(&self, channel: &[u8]) -> HashSet<Name> {
        let members = self.channels.get(channel).into_iter().flat_map(|channel| &channel.members);
        let parked = members.filter_map(|id| self.all.get(*id)).filter(|subscriber| subscriber.is_parked);
        parked.filter_map(|subscriber| subscriber.encoding.clone()).collect()
    }

    /// Queues a notification for the channel's parked subscribers.
    pub fn handle_notification(&mut self, channel: &[u8], message: &[u8], translations: &Translations) {
        let (Some(channel), message) = (self.channels.get(channel), Arc::<[u8]>::from(message)) else { return };
        for id in &channel.members {
            let Some(subscriber) = self.all.get_mut(*id).filter(|each| each.is_parked && each.error.is_none()) else {
                continue;
            };
            match translations.iter().find(|(encoding, _)| subscriber.encoding.as_ref() == Some(encoding)) {
                None => subscriber.push(message.clone()),
                Some((_, Ok(translated))) => subscriber.push(translated.clone()),
                Some((_, Err(error))) => subscriber.end(&(Ending::NotificationGap, error.clone())),
            }
        }
    }

    /// Ends every parked subscriber, because the shared connection is gone. Returns how many there were.
    pub fn handle_connection_end(&mut self, error: &ListenError) -> usize {
        (self.channels, self.changed, self.markers, self.has_connection) = Default::default();
        self.all.values_mut().for_each(|subscriber| (subscriber.channels, subscriber.marker) = (Vec::new(), None));
        self.all.values_mut().filter(|subscriber| subscriber.is_parked).map(|subscriber| subscriber.end(error)).count()
    }
}
