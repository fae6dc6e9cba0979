//! A client's way in, from its first byte to its first ReadyForQuery.

mod startup;

use std::sync::Arc;

use startup::LARGEST_PACKET;
pub use startup::{Opening, Startup};

use super::{
    Door, Route,
    link::Link,
    registry::Membership,
    state::Parameters,
    tracker::Client,
    wire::{Complaint, Violation, sqlstate, write},
};

/// A client that may use `route`, and has not been greeted yet.
pub struct Admitted {
    pub route: Arc<Route>,
    pub membership: Membership,
    pub startup: Box<Startup>,
    secret: Vec<u8>,
}

/// `None` if the connection only carried a cancel request.
pub async fn admit(door: &Door, link: &mut Link) -> Result<Option<Admitted>, Complaint> {
    let Some(startup) = read_startup(door, link).await? else { return Ok(None) };
    startup.negotiate(&mut link.outbox);
    write::authentication(&mut link.outbox, 0, &[]);
    let Some(route) = door.routes.iter().find(|route| route.database.as_bytes() == startup.database) else {
        let text = format!("database \"{}\" does not exist", String::from_utf8_lossy(&startup.database));
        return Err(Complaint::new(sqlstate::UNKNOWN_DATABASE, text));
    };
    let mut secret = vec![0; startup.cancel_secret_length()];
    aws_lc_rs::rand::fill(&mut secret).map_err(std::io::Error::other)?;
    let most = door.rules.max_clients;
    let membership = door.registry.admit(&secret, most).ok_or_else(|| {
        Complaint::new(sqlstate::TOO_MANY_CONNECTIONS, format!("too many clients: leasepool has max_clients = {most}"))
    })?;
    Ok(Some(Admitted { route: route.clone(), membership, startup, secret }))
}

async fn read_startup(door: &Door, link: &mut Link) -> Result<Option<Box<Startup>>, Complaint> {
    let mut declined = Vec::new();
    loop {
        let length = link.take(4).await?.iter().fold(0, |length, byte| length << 8 | usize::from(*byte));
        if !(8..=LARGEST_PACKET).contains(&length) {
            return Err(Violation("invalid length of startup packet").into());
        }
        match Opening::parse(&link.take(length - 4).await?)? {
            Opening::Startup(startup) => return Ok(Some(startup)),
            Opening::Cancel { pid, secret } => {
                door.registry.cancel(pid, &secret);
                return Ok(None);
            }
            request if declined.contains(&request) => return Err(Violation("encryption was requested twice").into()),
            request => {
                link.outbox.push(b'N');
                declined.push(request);
            }
        }
    }
}

impl Admitted {
    pub async fn greet(&mut self, link: &mut Link) -> Result<Client, Complaint> {
        let asked = std::mem::take(&mut self.startup.settings);
        let welcome = self.route.welcome(asked, &self.membership.doorbell).await?;
        self.announce(&welcome.parameters, link);
        Ok(Client::new(self.membership.serial, 0, welcome.settings, welcome.parameters))
    }

    pub fn announce(&self, parameters: &Parameters, link: &mut Link) {
        parameters.announce(&Parameters::default(), &mut link.outbox);
        write::message(&mut link.outbox, b'K', &[&self.membership.pid.to_be_bytes(), &self.secret]);
        write::ready(&mut link.outbox, b'I');
    }
}
