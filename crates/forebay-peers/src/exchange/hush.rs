//! Ends the sharing of answers that go stale, on all nodes, once any of them changes the origin.
//!
//! The empty question asks its owner to spread the word. So however many nodes write, it spreads once.

use std::sync::Arc;

use bytes::Bytes;
use futures::future::join_all;

use super::{Exchange, Question};
use crate::frame::Message;

impl Exchange {
    /// Whether some node has changed what `topic` is about.
    pub fn is_hushed(&self, topic: u64) -> bool {
        self.hushed.lock().contains(&topic)
    }

    /// Returns once every node that can be reached knows that this one has changed what `topic` is about.
    pub async fn hush(self: &Arc<Self>, topic: u64) {
        // It cannot fail: at worst this node spreads the word itself.
        let _ = self.ask(&Question { topic, body: Bytes::new(), bytes: 0, since: None }).await;
    }

    /// Tells the neighbours, who tell theirs unless they knew. Those that connect later hear it in the greeting.
    pub(super) async fn spread_hush(self: &Arc<Self>, topic: u64) {
        self.hushed.lock().insert(topic);
        let tell = async |peer: Arc<super::Peer>| {
            peer.link().await?.call(|id| Message::Hush { id, topic }, Bytes::new()).next().await
        };
        join_all(self.neighbours().into_iter().map(tell).collect::<Vec<_>>()).await;
    }
}
