//! The threads that wait for keys, signals and the daemon, so that the screen never does.

use std::io;
use std::path::Path;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread;
use std::time::{Duration, Instant};

use ratatui::crossterm::event::{self, KeyEvent};
use tokio::signal::unix::{SignalKind, signal};

use crate::cli::client::Client;
use crate::schema::Event;
use crate::schema::Status;

pub const BACKLOG: usize = 1024;
const REFRESH: Duration = Duration::from_secs(1);

pub enum Input {
    Key(KeyEvent),
    Resized,
    /// With the time at which it was asked for.
    Status(Box<Status>, Instant),
    /// Why there is no status.
    Lost(String),
    Event(Box<Event>),
    Quit,
}

/// The threads end with the process.
pub fn start(run_dir: &Path) -> io::Result<Receiver<Input>> {
    let (inputs, receiver) = sync_channel(BACKLOG);
    let jobs: [fn(&Client, &SyncSender<Input>); 4] = [statuses, events, keys, signals];
    for job in jobs {
        let (client, inputs) = (Client::new(run_dir), inputs.clone());
        thread::Builder::new().spawn(move || job(&client, &inputs))?;
    }
    Ok(receiver)
}

/// Round trips and ages are no events, so the status is asked for again and again.
fn statuses(client: &Client, inputs: &SyncSender<Input>) {
    loop {
        let asked = Instant::now();
        let input = match client.get("/v1/status", &()) {
            Ok(status) => Input::Status(status, asked),
            Err(error) => Input::Lost(format!("{error:#}")),
        };
        let _ = inputs.send(input);
        // A large status must not keep the daemon busy.
        thread::sleep(REFRESH.max((asked.elapsed() * 4).min(REFRESH * 10)));
    }
}

/// Failures are for `statuses` to report.
fn events(client: &Client, inputs: &SyncSender<Input>) {
    loop {
        let stream = client.stream("GET", "/v1/events", &());
        for event in stream.into_iter().flatten().map_while(Result::ok) {
            let _ = inputs.send(Input::Event(event));
        }
        thread::sleep(REFRESH / 4);
    }
}

fn keys(_: &Client, inputs: &SyncSender<Input>) {
    while let Ok(event) = event::read() {
        let key = event.as_key_press_event();
        let _ = inputs.send(key.map_or(Input::Resized, Input::Key));
    }
    let _ = inputs.send(Input::Quit);
}

/// Being killed would leave the terminal raw.
fn signals(_: &Client, inputs: &SyncSender<Input>) {
    let either = async {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        tokio::select! { _ = terminate.recv() => Ok(()), _ = interrupt.recv() => Ok(()) }
    };
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_io().build();
    if runtime.and_then(|it| it.block_on(either)).is_ok() {
        let _ = inputs.send(Input::Quit);
    }
}
