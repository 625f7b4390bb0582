//! Keeps as few threads reading the kernel's requests as the work needs.
//!
//! The kernel hands each request to the thread that has slept longest, so with many, every request pays for waking a
//! cold thread on another core: three times the cost of a small write. Spare threads therefore wait here instead. One
//! is called when requests are queueing, or when the last at work has been held up.

use std::cell::Cell;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rustix::event::{PollFd, PollFlags, Timespec};

/// How long requests may go unread while every thread at work is held up.
const WATCH_PERIOD: Duration = Duration::from_millis(1);
/// Each spare thread goes back to the kernel this often, since only there can it learn of an unmount.
const REST_MAX: Duration = Duration::from_millis(500);
/// A thread rests once it has ended this many requests in a row with another thread free.
const IDLE_TURNS_MAX: u32 = 8;
/// How long the last thread looks out for the next request before it sleeps, and how often that may be in vain.
const LOOKOUT: Duration = Duration::from_micros(30);
const VAIN_LOOKOUTS_MAX: u32 = 4;

thread_local! {
    static IDLE_TURNS: Cell<u32> = const { Cell::new(0) };
    static VAIN_LOOKOUTS: Cell<u32> = const { Cell::new(0) };
}

pub(crate) struct Crew {
    device: OwnedFd,
    /// More threads than this would only take cores from the job, unless they wait for a disk.
    computing_max: usize,
    roster: Mutex<Roster>,
    call: Condvar,
    watch: Condvar,
}

#[derive(Default)]
struct Roster {
    /// Reading requests, or about to.
    free: usize,
    busy: usize,
    /// Requests begun so far.
    turns: u64,
    has_watcher: bool,
    watcher_dozes: bool,
}

/// A thread's time on one request.
pub(crate) struct Turn<'a> {
    crew: &'a Crew,
    /// Whether the next request is likely to follow at once.
    pub expects_more: bool,
}

impl Crew {
    pub fn new(device: OwnedFd, threads: usize, cores: usize) -> Self {
        let roster = Mutex::new(Roster { free: threads, ..Roster::default() });
        Self { device, computing_max: cores.div_ceil(4), roster, call: Condvar::new(), watch: Condvar::new() }
    }

    /// `may_wait` if the request may have to wait for a disk.
    pub fn begin(&self, may_wait: bool) -> Turn<'_> {
        let mut roster = self.roster.lock();
        (roster.free, roster.busy, roster.turns) = (roster.free - 1, roster.busy + 1, roster.turns + 1);
        if std::mem::take(&mut roster.watcher_dozes) {
            self.watch.notify_one();
        }
        let could_use_help = roster.free == 0 && (may_wait || roster.busy < self.computing_max);
        drop(roster);
        if could_use_help && self.has_request() {
            self.call.notify_one();
        }
        Turn { crew: self, expects_more: false }
    }

    fn has_request(&self) -> bool {
        rustix::event::poll(&mut [PollFd::new(&self.device, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
    }

    /// A program that waits for each answer asks again within microseconds, sooner than a sleeping thread can wake.
    fn look_out(&self) {
        let (vain, began) = (VAIN_LOOKOUTS.get(), Instant::now());
        let mut has_request = false;
        while (vain < VAIN_LOOKOUTS_MAX || vain.is_multiple_of(64)) && !has_request && began.elapsed() < LOOKOUT {
            has_request = self.has_request();
        }
        VAIN_LOOKOUTS.set(if has_request { 0 } else { vain.wrapping_add(1) });
    }

    fn rest(&self, roster: &mut parking_lot::MutexGuard<'_, Roster>) {
        let until = Instant::now() + REST_MAX;
        if roster.has_watcher {
            self.call.wait_until(roster, until);
            return;
        }
        roster.has_watcher = true;
        while Instant::now() < until {
            let turns = roster.turns;
            self.watch.wait_for(roster, WATCH_PERIOD);
            if roster.turns == turns && roster.free == 0 {
                break;
            } else if roster.turns == turns {
                roster.watcher_dozes = true;
                self.watch.wait_until(roster, until);
            }
        }
        roster.has_watcher = false;
        // Whoever comes finds itself spare, and takes over the watch.
        self.call.notify_one();
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut roster = self.crew.roster.lock();
        roster.busy -= 1;
        let is_alone = roster.free == 0;
        IDLE_TURNS.set(if is_alone { 0 } else { IDLE_TURNS.get() + 1 });
        if IDLE_TURNS.get() >= IDLE_TURNS_MAX || roster.free > 1 {
            self.crew.rest(&mut roster);
        }
        roster.free += 1;
        drop(roster);
        if is_alone && self.expects_more {
            self.crew.look_out();
        }
    }
}
