//! Bodies, going out and coming in.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use parking_lot::Mutex;
use tokio::time::Instant;

/// A body is handed over in slices, so that a slow upload can be told from a stalled one.
const SLICE_SIZE_MAX: usize = 256 << 10;

/// A request's body.
pub(crate) struct Payload {
    pieces: VecDeque<Bytes>,
    moved: Option<Arc<Mutex<Instant>>>,
}

impl Payload {
    pub fn new(mut pieces: Vec<Bytes>) -> Self {
        pieces.retain(|piece| !piece.is_empty());
        Self { moved: (!pieces.is_empty()).then(|| Arc::new(Mutex::new(Instant::now()))), pieces: pieces.into() }
    }

    pub fn length(&self) -> usize {
        self.pieces.iter().map(Bytes::len).sum()
    }

    /// When the connection last took a slice; `None` for an empty body.
    pub(super) fn progress(&self) -> Option<Arc<Mutex<Instant>>> {
        self.moved.clone()
    }
}

impl Body for Payload {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        if let Some(moved) = &self.moved {
            *moved.lock() = Instant::now();
        }
        let slice = match self.pieces.front_mut() {
            Some(piece) if piece.len() > SLICE_SIZE_MAX => Some(piece.split_to(SLICE_SIZE_MAX)),
            _ => self.pieces.pop_front(),
        };
        Poll::Ready(slice.map(|slice| Ok(Frame::data(slice))))
    }

    fn is_end_stream(&self) -> bool {
        self.pieces.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.length() as u64)
    }
}

/// The next bytes of an answer, or `None` at its end.
pub(crate) async fn next_data(body: &mut Incoming) -> hyper::Result<Option<Bytes>> {
    let frame = std::future::poll_fn(|context| Pin::new(&mut *body).poll_frame(context)).await;
    // Any other frame is the trailers, which come last.
    Ok(frame.transpose()?.and_then(|frame| frame.into_data().ok()))
}
