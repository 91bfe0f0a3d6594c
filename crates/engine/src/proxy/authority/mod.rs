//! Lets in kubelets up to 1.30, which send the socket's path as `:authority`.
//!
//! `h2` resets such a call below any middleware, so the header is rewritten in the bytes that `h2` reads.

mod rewrite;
#[cfg(test)]
mod tests;

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, ReadBuf};

pub use rewrite::{BadHeaders, Rewriter};

/// The read half of a client's connection, passed through a [`Rewriter`] for as long as that has work.
pub struct Adapter<T> {
    io: T,
    rewriter: Option<Rewriter>,
    rewritten: BytesMut,
}

impl<T> Adapter<T> {
    pub fn new(io: T) -> Self {
        Self {
            io,
            rewriter: Some(Rewriter::default()),
            rewritten: BytesMut::new(),
        }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Adapter<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self {
            io,
            rewriter,
            rewritten,
        } = &mut *self;
        while rewritten.is_empty() {
            let start = buf.filled().len();
            ready!(Pin::new(&mut *io).poll_read(cx, buf))?;
            let Some(active) = rewriter.as_mut().filter(|_| buf.filled().len() > start) else {
                return Poll::Ready(Ok(()));
            };
            let fed = active.feed(&buf.filled()[start..], rewritten);
            buf.set_filled(start);
            fed.map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
            rewriter.take_if(|rewriter| rewriter.passes_through());
        }
        let size = rewritten.len().min(buf.remaining());
        buf.put_slice(&rewritten[..size]);
        rewritten.advance(size);
        Poll::Ready(Ok(()))
    }
}
