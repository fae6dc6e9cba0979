//! Runs the program that prints a pool's credentials, such as a cloud's tool for short-lived tokens.

use std::{io, path::PathBuf, process::Stdio, time::Duration};

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{io::AsyncReadExt, sync::Semaphore, time::timeout};

const MAX_OUTPUT_BYTES: u64 = 64 * 1024;

#[derive(Clone, PartialEq, Eq)]
pub struct Command {
    pub program: PathBuf,
    pub arguments: Vec<String>,
    pub timeout: Duration,
}

/// Ends a program that has not finished, together with whatever it has started.
struct Running(tokio::process::Child);

impl Drop for Running {
    fn drop(&mut self) {
        // A child that has been waited for has no id, so this never hits a process that has reused it.
        if let Some(group) = self.0.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
            kill_process_group(group, Signal::KILL).ok();
        }
    }
}

impl Command {
    /// Returns what the program prints. The wait for one of the `turns` counts toward its timeout.
    pub(super) async fn run(&self, turns: &Semaphore) -> io::Result<String> {
        let late = |_| io::Error::other(format!("it did not finish in {}", humantime::format_duration(self.timeout)));
        let in_turn = async {
            let _turn = turns.acquire().await;
            self.output().await
        };
        timeout(self.timeout, in_turn).await.map_err(late)?
    }

    async fn output(&self) -> io::Result<String> {
        let mut command = tokio::process::Command::new(&self.program);
        // Its errors are not shown, since they may hold a secret.
        command.args(&self.arguments).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
        let (mut running, mut text) = (Running(command.process_group(0).spawn()?), String::new());
        if let Some(output) = running.0.stdout.take() {
            output.take(MAX_OUTPUT_BYTES + 1).read_to_string(&mut text).await?;
        }
        if text.len() as u64 > MAX_OUTPUT_BYTES {
            return Err(io::Error::other(format!("it printed more than {MAX_OUTPUT_BYTES} bytes")));
        }
        match running.0.wait().await? {
            status if status.success() => Ok(text),
            status => Err(io::Error::other(format!("it ended with {status}; run it by hand to see why"))),
        }
    }
}

/// An argument may be a secret.
impl std::fmt::Debug for Command {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.program.fmt(f)
    }
}
