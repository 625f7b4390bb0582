//! Runs a request on the thread that read it, unless it has to wait.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use forebay_fs::{Errno, Result};
use rustix::process::Signal;
use tokio::runtime::Handle;

/// How often a request that is still waiting looks for a signal to its caller.
const SIGNAL_CHECK_PERIOD: Duration = Duration::from_millis(250);

/// A fatal signal of any kind shows as SIGKILL.
///
/// The kernel's own interrupts come for any signal, and programs do not expect a timer or a child's exit to fail a
/// file operation. They also never come for reads of the page cache.
pub(crate) const ENDING_SIGNALS: u64 = 1 << (Signal::KILL.as_raw() - 1) | 1 << (Signal::INT.as_raw() - 1);
pub(crate) const ANY_SIGNAL: u64 = u64::MAX;

/// Passes the result of `work` to `reply`. If it has to wait, and `caller` is interrupted, it is dropped instead.
pub(crate) fn run<T: Send + 'static>(
    runtime: &Handle,
    caller: u32,
    work: impl Future<Output = Result<T>> + Send + 'static,
    reply: impl FnOnce(Result<T>) + Send + 'static,
) {
    run_until(ENDING_SIGNALS, runtime, caller, work, reply);
}

/// The same, with a mask of the signals that interrupt.
pub(crate) fn run_until<T: Send + 'static>(
    signals: u64,
    runtime: &Handle,
    caller: u32,
    work: impl Future<Output = Result<T>> + Send + 'static,
    reply: impl FnOnce(Result<T>) + Send + 'static,
) {
    let _context = runtime.enter();
    let mut work: Pin<Box<dyn Future<Output = Result<T>> + Send>> = Box::pin(work);
    match work.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => reply(result),
        Poll::Pending => drop(runtime.spawn(async move {
            loop {
                match tokio::time::timeout(SIGNAL_CHECK_PERIOD, &mut work).await {
                    Ok(result) => return reply(result),
                    Err(_) if pending_signals(caller) & signals != 0 => return reply(Err(Errno::INTR)),
                    Err(_) => {}
                }
            }
        })),
    }
}

fn pending_signals(thread: u32) -> u64 {
    let status = std::fs::read(format!("/proc/{thread}/status")).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let mask = |field: &str| {
        let value = status.lines().find_map(|line| line.strip_prefix(field));
        value.and_then(|value| u64::from_str_radix(value.trim(), 16).ok()).unwrap_or(0)
    };
    (mask("SigPnd:") | mask("ShdPnd:")) & !mask("SigBlk:")
}
