//! Who is using the daemon, and so whether it may end.

use std::collections::VecDeque;
use std::sync::Arc;

use forebay_client::{Connection, Reply};
use rustix::event::{PollFd, PollFlags, Timespec};

const REMEMBERED_WARNINGS: usize = 5;

struct Member {
    connection: Arc<Connection>,
    is_leaving: bool,
}

#[derive(Default)]
pub(super) struct Clients {
    /// Those who have joined. They hear warnings, and keep the daemon alive.
    members: Vec<Member>,
    is_ending: bool,
    warnings: VecDeque<String>,
}

impl Clients {
    /// False if it is too late.
    pub fn join(&mut self, client: &Arc<Connection>) -> bool {
        if !self.is_ending {
            self.members.push(Member { connection: client.clone(), is_leaving: false });
        }
        !self.is_ending
    }

    /// Whether the client is the last that was staying. `None` if it is no member, or is leaving already.
    pub fn begin_leaving(&mut self, client: &Arc<Connection>) -> Option<bool> {
        self.members
            .iter_mut()
            .find(|member| Arc::ptr_eq(&member.connection, client) && !member.is_leaving)?
            .is_leaving = true;
        Some(self.members.iter().all(|member| member.is_leaving))
    }

    pub fn remove(&mut self, client: &Arc<Connection>) {
        self.members.retain(|member| !Arc::ptr_eq(&member.connection, client));
    }

    /// Whether the daemon may end now. Once its mounts are gone, or nobody needs them, nobody else may join.
    pub fn should_end(&mut self, is_unmounted: bool, stays_mounted: bool) -> bool {
        self.is_ending |= is_unmounted || (self.members.is_empty() && !stays_mounted);
        self.is_ending && (self.members.is_empty() || !stays_mounted)
    }

    pub fn have_all_gone(&self) -> bool {
        self.members.iter().all(|member| {
            let mut waits = [PollFd::new(member.connection.socket(), PollFlags::RDHUP)];
            rustix::event::poll(&mut waits, Some(&Timespec::default())) == Ok(1)
        })
    }

    pub fn warn(&mut self, warning: String) {
        // One task says it for the node.
        self.members.iter().any(|member| member.connection.send(&Reply::Notice(warning.clone()), &[]).is_ok());
        if self.warnings.len() == REMEMBERED_WARNINGS {
            self.warnings.pop_front();
        }
        self.warnings.push_back(warning);
    }

    pub fn warnings(&self) -> Vec<String> {
        self.warnings.clone().into()
    }
}
