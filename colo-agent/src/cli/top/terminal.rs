//! The live view. Keys, signals and the agent each have a thread, so that it can be left at once
//! whichever of them hangs.

use std::mem::ManuallyDrop;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Instant;
use std::{env, io, thread};

use nix::sys::signal::{SigSet, Signal};
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use ratatui::style::Color;
use ratatui::text::Text;
use ratatui::{DefaultTerminal, Frame};

use super::model::{Model, Sample};
use super::{PAUSE, screen};

enum News {
    Sample(Box<anyhow::Result<Sample>>),
    Resized,
    Quit,
}

pub(super) fn watch(
    model: Model,
    take: impl Fn() -> anyhow::Result<Sample> + Send + 'static,
) -> io::Result<()> {
    // Blocked before any thread starts, so that only the one that waits for them gets them.
    let signals =
        SigSet::from_iter([Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM]);
    signals.thread_block()?;
    let (sender, news) = mpsc::channel();
    forward(&sender, move || signals.wait().ok().map(|_| News::Quit))?;
    forward(&sender, move || {
        thread::sleep(PAUSE);
        Some(News::Sample(Box::new(take())))
    })?;

    let shown = ratatui::try_init().and_then(|terminal| {
        // Its `drop` panics if the terminal has hung up.
        let mut terminal = ManuallyDrop::new(terminal);
        forward(&sender, || event::read().map_or(Some(News::Quit), meaning))?;
        let shown = show(&mut terminal, model, &news);
        shown.and(terminal.show_cursor())
    });
    shown.and(ratatui::try_restore())
}

/// Sends whatever `next` comes up with, until the process ends.
fn forward(
    sender: &Sender<News>,
    next: impl Fn() -> Option<News> + Send + 'static,
) -> io::Result<()> {
    let sender = sender.clone();
    let run = move || while next().is_none_or(|news| sender.send(news).is_ok()) {};
    thread::Builder::new().spawn(run).map(drop)
}

fn meaning(event: Event) -> Option<News> {
    match event {
        Event::Key(KeyEvent { code: KeyCode::Char('q' | 'Q') | KeyCode::Esc, .. })
        | Event::Key(KeyEvent {
            code: KeyCode::Char('c'), modifiers: KeyModifiers::CONTROL, ..
        }) => Some(News::Quit),
        Event::Resize(..) => Some(News::Resized),
        _ => None,
    }
}

fn show(terminal: &mut DefaultTerminal, mut model: Model, news: &Receiver<News>) -> io::Result<()> {
    let in_colour = env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    loop {
        terminal.draw(|frame| draw(frame, &model, Instant::now(), in_colour))?;
        match news.recv_timeout(PAUSE) {
            Ok(News::Quit) => return Ok(()),
            Ok(News::Sample(taken)) => match *taken {
                Ok(sample) => model.add(sample),
                Err(error) => model.failure = Some(format!("{error:#}")),
            },
            Ok(News::Resized) | Err(_) => {}
        }
    }
}

pub(super) fn draw(frame: &mut Frame, model: &Model, now: Instant, in_colour: bool) {
    let area = frame.area();
    let lines = screen::lines(model, (area.width.into(), area.height.into()), Some(now));
    frame.render_widget(Text::from(lines), area);
    if !in_colour {
        frame.buffer_mut().content.iter_mut().for_each(|cell| cell.fg = Color::Reset);
    }
}
