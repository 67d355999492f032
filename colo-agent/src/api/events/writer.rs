//! The thread that waits for the disk, so that nobody else has to.

use std::{
    io,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender},
    },
    thread,
    time::{Duration, Instant},
};

use jiff::Timestamp;

use super::{Entry, Event, fold::Folder, segments::Appender};

pub(super) const QUEUE: usize = 4096;
/// How often folded repeats are looked over, and what was written is made durable.
const UPKEEP: Duration = Duration::from_secs(2);
/// How long a flush waits for a stalled disk.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

enum Message {
    Entry(Box<Entry>),
    /// Answered by dropping the sender.
    Flush {
        last: bool,
        _done: Sender<()>,
    },
}

pub(super) struct Writer {
    queue: SyncSender<Message>,
    lost: Arc<AtomicU64>,
}

impl Writer {
    pub(super) fn start(dir: PathBuf) -> io::Result<Self> {
        let (queue, inbox) = mpsc::sync_channel(QUEUE);
        let lost = Arc::default();
        let scribe = Scribe {
            appender: Appender::new(dir),
            folder: Folder::default(),
            lost: Arc::clone(&lost),
            failure: None,
            unsynced: false,
        };
        thread::Builder::new().name("events".into()).spawn(move || scribe.run(&inbox))?;
        Ok(Self { queue, lost })
    }

    pub(super) fn submit(&self, entry: Entry) {
        if self.queue.try_send(Message::Entry(entry.into())).is_err() {
            self.lost.fetch_add(1, Relaxed);
        }
    }

    pub(super) fn flush(&self, last: bool) {
        let deadline = Instant::now() + FLUSH_TIMEOUT;
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            let (_done, wait) = mpsc::channel();
            if self.queue.try_send(Message::Flush { last, _done }).is_ok() {
                let _ = wait.recv_timeout(left);
                return;
            }
            thread::sleep(Duration::from_millis(5));
        }
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.flush(true);
    }
}

struct Scribe {
    appender: Appender,
    folder: Folder,
    lost: Arc<AtomicU64>,
    /// Why the last write failed, until a loss has been recorded.
    failure: Option<io::Error>,
    unsynced: bool,
}

impl Scribe {
    fn run(mut self, inbox: &Receiver<Message>) {
        let mut next_upkeep = Instant::now() + UPKEEP;
        loop {
            let is_idle = self.folder.is_empty() && !self.unsynced && self.failure.is_none();
            let left = next_upkeep.saturating_duration_since(Instant::now());
            let message = inbox.recv_timeout(if is_idle { Duration::MAX } else { left });
            self.own_up();
            let now = Instant::now();
            match message {
                Ok(Message::Entry(entry)) => self.write(|folder| folder.admit(*entry, now)),
                Ok(Message::Flush { last: true, _done }) => {
                    self.write(|folder| folder.close(Timestamp::now(), |_| true));
                    self.sync();
                }
                Ok(Message::Flush { .. }) | Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            if is_idle || now >= next_upkeep {
                next_upkeep = now + UPKEEP;
                if !is_idle {
                    self.write(|folder| folder.expire(Timestamp::now(), now));
                    self.sync();
                }
            }
        }
    }

    fn write(&mut self, due: impl FnOnce(&mut Folder) -> Vec<Entry>) {
        for entry in due(&mut self.folder) {
            self.unsynced = true;
            if let Err(error) = self.appender.append(&entry) {
                if self.failure.is_none() {
                    tracing::warn!(
                        "`colo events` will have a gap: {error}; check the state directory's disk"
                    );
                }
                self.failure = Some(error);
                self.lost.fetch_add(entry.repeats.map_or(1, |repeats| repeats.times), Relaxed);
            }
        }
    }

    fn sync(&mut self) {
        if std::mem::take(&mut self.unsynced)
            && let Err(error) = self.appender.sync()
        {
            tracing::warn!("the latest events may not survive a power cut: {error}");
        }
    }

    /// Records how much was lost, as soon as the disk takes it.
    fn own_up(&mut self) {
        let lost = self.lost.load(Relaxed);
        if lost == 0 {
            return;
        }
        let cause = self.failure.as_ref().map(io::Error::to_string);
        let event = Event::warning(format!("the record lost {lost} events"))
            .because(cause.unwrap_or("they came faster than the disk took them".into()));
        if self.appender.append(&Entry::now(event)).is_ok() {
            self.lost.fetch_sub(lost, Relaxed);
            (self.failure, self.unsynced) = (None, true);
        }
    }
}
