//! LISTEN on a backend, and the markers that hand it from one backend to another.
//!
//! Every listening backend gets notifications in the order of their commits. A notification of leasepool's own that two
//! backends both get is therefore an exact cut: one of them is read up to it, and the other from it.

use std::io;

use super::{Backend, ScriptError, maintenance::BEGIN};
use crate::{
    net::consume,
    postgres::{
        sql::Name,
        wire::{Fields, HEADER, MAX_INSPECTED_BYTES, Message, PgError, Script, Violation, write},
    },
};

/// A committed notification arrives with the next round trip, and this allows for a late signal.
const MARKER_ROUND_TRIPS: usize = 3;

/// One NotificationResponse.
#[derive(Clone, Copy)]
pub struct Notification<'a> {
    pub message: &'a [u8],
    pub pid: i32,
    pub channel: &'a [u8],
    pub payload: &'a [u8],
}

impl<'a> Notification<'a> {
    /// Lists the notifications in a backend's buffer.
    pub fn all_in(mut buffer: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let length = Message::peek(buffer, |_, length| Ok(length)).ok()??.seen();
            let message = buffer.split_off(..length)?;
            let mut fields = Fields(&message[HEADER..]);
            Some(Self { message, pid: fields.int().ok()?, channel: fields.text().ok()?, payload: fields.text().ok()? })
        })
    }
}

/// A notification that no client listens for.
pub struct Marker {
    pub channel: Name,
    pub payload: Name,
}

impl Marker {
    pub fn new_channel() -> Name {
        format!("leasepool_{:016x}", fastrand::u64(..)).into_bytes().into()
    }

    pub fn on(channel: Name) -> Self {
        Self { channel, payload: fastrand::u64(..).to_string().into_bytes().into() }
    }

    /// Takes all that is on the marker's channel out of `buffer`. Returns where the marker itself was.
    fn remove_from(&self, buffer: &mut Vec<u8>) -> Option<usize> {
        let (mut kept, mut cut) = (Vec::new(), None);
        for notification in Notification::all_in(buffer) {
            if *notification.channel != *self.channel {
                kept.extend_from_slice(notification.message);
            } else if *notification.payload == *self.payload {
                cut = cut.or(Some(kept.len()));
            }
        }
        *buffer = kept;
        cut
    }
}

/// Channel names are in the server's encoding, so the transaction turns conversion off.
fn begin(script: &mut Script) {
    [BEGIN, "SET LOCAL statement_timeout = 0", "SET LOCAL client_encoding = 'SQL_ASCII'"]
        .iter()
        .for_each(|sql| script.run(sql));
}

fn run_on(script: &mut Script, command: &[u8], channel: &[u8], rest: &[u8]) {
    let quoted = channel.split(|byte| *byte == b'"').collect::<Vec<_>>().join(&b"\"\""[..]);
    script.run([command, b" \"", &quoted, b"\"", rest].concat());
}

impl Backend {
    /// Lists the channels that the backend listens on, in the order of its LISTENs.
    pub async fn channels(&mut self) -> Result<Vec<Name>, ScriptError> {
        // Each row holds a thousand, because a script's rows are limited.
        const CHANNELS: &str = "SELECT string_agg(convert_to(name, getdatabaseencoding()), decode('00', 'hex')) \
            FROM pg_listening_channels() WITH ORDINALITY channels (name, place) GROUP BY place / 1000 \
            ORDER BY place / 1000";
        let rows = self.read_catalog(CHANNELS).await?;
        Ok(rows.iter().flat_map(|row| row.split(|byte| *byte == 0)).map(Name::from).collect())
    }

    pub async fn change_channels(&mut self, listen: &[Name], unlisten: &[Name]) -> Result<(), ScriptError> {
        let change = |script: &mut Script| {
            begin(script);
            listen.iter().for_each(|channel| run_on(script, b"LISTEN", channel, b""));
            unlisten.iter().for_each(|channel| run_on(script, b"UNLISTEN", channel, b""));
            script.run("COMMIT");
        };
        self.run(change).await.map(drop)
    }

    /// Stops listening, and drops the notifications from `cut` on.
    pub async fn unlisten_at(&mut self, cut: usize) -> Result<(), ScriptError> {
        let outcome = self.run(|script| script.run("UNLISTEN *")).await;
        self.notifications.truncate(cut);
        outcome.map(drop)
    }

    /// Listens on `channels` too, and sends the marker. Returns where in `notifications` the marker came.
    pub async fn send_marker(&mut self, marker: &Marker, channels: &[Name]) -> Result<usize, ScriptError> {
        let send = |script: &mut Script| {
            begin(script);
            channels.iter().chain([&marker.channel]).for_each(|channel| run_on(script, b"LISTEN", channel, b""));
            run_on(script, b"NOTIFY", &marker.channel, &[b", '", &*marker.payload, b"'"].concat());
            script.run("COMMIT");
        };
        self.run(send).await?;
        self.find_marker(marker).await?.ok_or_else(|| Violation("the server did not deliver a notification").into())
    }

    /// Returns where the marker came, if it did, and stops listening for markers.
    async fn find_marker(&mut self, marker: &Marker) -> Result<Option<usize>, ScriptError> {
        for _ in 0..MARKER_ROUND_TRIPS {
            if Notification::all_in(&self.notifications).any(|each| *each.payload == *marker.payload) {
                break;
            }
            self.ping().await?;
        }
        let outcome = self.change_channels(&[], std::slice::from_ref(&marker.channel)).await;
        let cut = marker.remove_from(&mut self.notifications);
        outcome.map(|()| cut)
    }

    /// Makes `next` listen on `channels`, and get what is committed from now on. Returns how much of this backend's
    /// `notifications` came before that, or `None` if the two are not in the same database.
    pub async fn hand_channels_to(&mut self, next: &mut Self, channels: &[Name]) -> Result<Option<usize>, ScriptError> {
        let marker = Marker::on(Marker::new_channel());
        self.change_channels(std::slice::from_ref(&marker.channel), &[]).await?;
        let sent = next.send_marker(&marker, channels).await;
        let cut = self.find_marker(&marker).await?;
        next.notifications.drain(..sent?);
        Ok(cut)
    }

    pub async fn ping(&mut self) -> Result<(), ScriptError> {
        self.run(|_| {}).await.map(drop)
    }

    /// Waits on an idle backend until more has arrived, and adds it to `notifications`. It is safe to cancel.
    pub async fn receive_notifications(&mut self) -> io::Result<()> {
        loop {
            let (mut used, whole) = (0, |_, length: usize| Ok(length.min(MAX_INSPECTED_BYTES)));
            while let Some(message) = Message::peek(&self.link.inbox[used..], whole).map_err(io::Error::other)? {
                match message.tag {
                    b'E' => return Err(io::Error::other(PgError::from_server(message.body))),
                    _ if message.uninspected > 0 => return Err(io::Error::other(Violation("invalid message length"))),
                    b'A' => self.notifications.extend_from_slice(&self.link.inbox[used..used + message.seen()]),
                    _ => {}
                }
                used += message.seen();
            }
            consume(&mut self.link.inbox, used);
            if !self.notifications.is_empty() {
                return Ok(());
            }
            self.link.fill().await?;
        }
    }

    /// Converts a notification's channel and payload from the server's encoding to `encoding`.
    pub async fn convert(&mut self, notification: Notification<'_>, encoding: &[u8]) -> Result<Vec<u8>, ScriptError> {
        const CONVERT: &str = "SELECT pg_catalog.convert($1, pg_catalog.getdatabaseencoding(), \
            pg_catalog.convert_from($2, 'SQL_ASCII')::pg_catalog.name)";
        let convert = |script: &mut Script| {
            script.prepare(CONVERT, 2);
            [notification.channel, notification.payload].iter().for_each(|text| script.execute(&[text, encoding]));
        };
        let texts: Vec<_> = self.run(convert).await?.into_iter().flatten().collect();
        let mut message = Vec::new();
        write::message(&mut message, b'A', &[&notification.pid.to_be_bytes(), &texts.join(&0), b"\0"]);
        Ok(message)
    }
}
