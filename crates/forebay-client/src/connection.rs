//! Messages over a Unix socket: a length, then JSON, with descriptors alongside.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Progress, Reply, Request};

const MESSAGE_BYTES_MAX: usize = 16 << 20;
/// The kernel's own limit for one message.
const DESCRIPTORS_MAX: usize = 253;

/// One end of a conversation.
pub struct Connection(UnixStream);

impl Connection {
    /// Takes over a socket whose other end is this user's.
    pub fn new(stream: UnixStream) -> io::Result<Self> {
        if rustix::net::sockopt::socket_peercred(&stream)?.uid != rustix::process::geteuid() {
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, "the socket belongs to another user"));
        }
        Ok(Self(stream))
    }

    /// The socket, to wait on it or set its timeouts.
    pub fn socket(&self) -> &UnixStream {
        &self.0
    }

    /// Sends a message, with any descriptors.
    pub fn send(&self, message: &impl Serialize, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        let body = serde_json::to_vec(message)?;
        let frame = [&(body.len() as u32).to_le_bytes()[..], &body].concat();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(DESCRIPTORS_MAX))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() && !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
            return Err(io::Error::other("too many descriptors"));
        }
        let mut left = &frame[..];
        while !left.is_empty() {
            let send = || rustix::net::sendmsg(&self.0, &[IoSlice::new(left)], &mut control, SendFlags::NOSIGNAL);
            left = &left[retry_on_intr(send)?..];
            control.clear();
        }
        Ok(())
    }

    /// Waits for a message and the descriptors that came with it.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        let mut length = [0; 4];
        let descriptors = Self::receive_byte(self.0.as_fd(), &mut length[0])?;
        (&self.0).read_exact(&mut length[1..])?;
        let length = u32::from_le_bytes(length) as usize;
        if length > MESSAGE_BYTES_MAX {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the message is too long"));
        }
        let mut body = vec![0; length];
        (&self.0).read_exact(&mut body)?;
        Ok((serde_json::from_slice(&body)?, descriptors))
    }

    /// Waits for one byte on any Unix socket, and returns the descriptors that came with it.
    pub fn receive_byte(socket: BorrowedFd<'_>, byte: &mut u8) -> io::Result<Vec<OwnedFd>> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(DESCRIPTORS_MAX))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let buffers = &mut [IoSliceMut::new(std::slice::from_mut(byte))];
        if retry_on_intr(|| rustix::net::recvmsg(socket, buffers, &mut control, RecvFlags::CMSG_CLOEXEC))?.bytes == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let rights = control.drain().filter_map(|message| match message {
            RecvAncillaryMessage::ScmRights(descriptors) => Some(descriptors),
            _ => None,
        });
        Ok(rights.flatten().collect())
    }

    /// Sends a request and waits for its answer, passing on what is said in the meantime.
    pub fn ask(
        &self,
        request: &Request,
        mut notice: impl FnMut(&str),
        mut progress: impl FnMut(Progress),
    ) -> io::Result<(Reply, Vec<OwnedFd>)> {
        self.send(request, &[])?;
        loop {
            match self.receive()? {
                (Reply::Notice(text), _) => notice(&text),
                (Reply::Progress(report), _) => progress(report),
                (Reply::Failed(reason), _) => return Err(io::Error::other(reason)),
                answer => return Ok(answer),
            }
        }
    }
}
