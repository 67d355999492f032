use std::{
    fs::{self, File},
    io::Write,
    time::{Duration, Instant, SystemTime},
};

use tempfile::TempDir;

use super::{fold::Folder, segments::Appender, *};

fn read(state: &TempDir) -> (Vec<Entry>, Vec<String>) {
    let mut reader = Reader::open(state.path()).unwrap().unwrap();
    (std::iter::from_fn(|| reader.next_entry().unwrap()).collect(), reader.notes())
}

fn messages(state: &TempDir) -> Vec<String> {
    read(state).0.into_iter().map(|entry| entry.event.message).collect()
}

fn append(state: &TempDir, message: &str) {
    let entry = Entry::now(Event::action(message));
    Appender::new(segments::dir(state.path())).append(&entry).unwrap();
}

fn files(state: &TempDir) -> impl Iterator<Item = File> {
    let entries = fs::read_dir(segments::dir(state.path())).unwrap();
    entries.map(|entry| File::options().append(true).open(entry.unwrap().path()).unwrap())
}

#[test]
fn repeats_are_folded_but_commands_and_what_follows_them_are_not() {
    let state = TempDir::new().unwrap();
    let log = Log::open(state.path());
    for _ in 0..2 {
        log.record(Event::command("colo on"));
        (0..100).for_each(|_| log.record(Event::action("ranked").about("a\nb")));
    }
    drop(log);
    let times: Vec<_> = read(&state).0.iter().map(|e| e.repeats.map_or(0, |r| r.times)).collect();
    assert_eq!(times, [0, 0, 99, 0, 0, 99]);
}

#[test]
fn a_week_long_fight_takes_a_line_an_hour_and_is_counted_in_full() {
    let (mut folder, start) = (Folder::default(), Instant::now());
    let entry = Entry::now(Event::action("ranked"));
    let (mut written, rounds) = (Vec::new(), 7 * 24 * 360);
    for round in 0..rounds {
        let now = start + Duration::from_secs(round * 10);
        written.extend(folder.expire(entry.time, now));
        written.extend(folder.admit(entry.clone(), now));
    }
    written.extend(folder.close(entry.time, |_| true));
    assert!(written.len() < 7 * 24 + 10, "{}", written.len());
    assert_eq!(written.iter().map(|e| e.repeats.map_or(1, |r| r.times)).sum::<u64>(), rounds);
}

#[test]
fn torn_overlong_and_newer_lines_cost_only_themselves() {
    let state = TempDir::new().unwrap();
    append(&state, "before");
    let junk = format!("{{\"format\":2}}\n{}\n{{\"format\":1,\"ti", "x".repeat(300_000));
    files(&state).next().unwrap().write_all(junk.as_bytes()).unwrap();
    append(&state, "after");
    assert_eq!(messages(&state), ["before", "after"]);
    let notes = read(&state).1.join("\n");
    assert!(notes.contains("skipped 2") && notes.contains("newer Colo"), "{notes}");
}

#[test]
fn the_size_is_bounded_and_the_oldest_goes_first() {
    let state = TempDir::new().unwrap();
    (0..400).for_each(|n| append(&state, &format!("{n} {}", "x".repeat(100_000))));
    let total: u64 = files(&state).map(|file| file.metadata().unwrap().len()).sum();
    assert!((segments::TOTAL_BYTES * 9 / 10..=segments::TOTAL_BYTES).contains(&total), "{total}");
    let kept = messages(&state);
    assert!(kept.iter().rev().zip((0..400).rev()).all(|(m, n)| m.starts_with(&format!("{n} "))));
}

#[test]
fn age_removes_segments_but_a_leap_of_the_clock_leaves_a_weeks_worth() {
    let state = TempDir::new().unwrap();
    for n in 0..12 {
        append(&state, &n.to_string());
        files(&state).for_each(|file| file.set_modified(SystemTime::UNIX_EPOCH).unwrap());
    }
    assert_eq!(messages(&state), (3..12).map(|n| n.to_string()).collect::<Vec<_>>());
}

#[test]
fn what_could_not_be_written_or_queued_is_counted_in_the_record() {
    let state = TempDir::new().unwrap();
    let obstacle = segments::dir(state.path());
    fs::write(&obstacle, "").unwrap();
    let (log, sent) = (Log::open(state.path()), writer::QUEUE * 3);
    (0..sent).for_each(|n| log.record(Event::command(n.to_string())));
    log.flush();
    fs::remove_file(obstacle).unwrap();
    (0..10).for_each(|_| log.flush());
    let lost = |message: &str| message.split(' ').nth(3).map(|n| n.parse::<usize>().unwrap());
    assert_eq!(messages(&state).iter().map(|m| lost(m).unwrap_or(1)).sum::<usize>(), sent);
    assert!(messages(&state)[0].contains("lost"));
}
