//! A runtime that lists what it is told to, since 1,100 real pods do not fit on a small machine.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use bytes::Bytes;
use engine::cri::Status;
use engine::proxy::grpc;
use h2::server::SendResponse;
use k8s_cri::v1::*;
use prost::Message;
use tokio::net::UnixListener;

pub const SOCKET: &str = "/run/scripted.sock";
pub const HUGE: usize = 1 << 30;

pub type Script = Arc<Mutex<Replies>>;

#[derive(Default)]
pub struct Replies {
    pub sandboxes: ListPodSandboxResponse,
    pub containers: ListContainersResponse,
    /// The method whose reply is `HUGE` bytes long.
    pub huge: Option<&'static str>,
}

pub fn start() -> Result<Script> {
    let listener = UnixListener::bind(SOCKET)?;
    let script = Script::default();
    let shared = script.clone();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let script = shared.clone();
            tokio::spawn(async move {
                let mut connection = h2::server::handshake(stream).await?;
                while let Some((request, respond)) = connection.accept().await.transpose()? {
                    let method = request.uri().path().rsplit('/').next().unwrap_or_default();
                    answer(&script.lock().unwrap(), method, respond)?;
                    // Dropped unread, it would reset the call.
                    let mut body = request.into_body();
                    tokio::spawn(async move { while let Some(Ok(_)) = body.data().await {} });
                }
                anyhow::Ok(())
            });
        }
    });
    Ok(script)
}

fn answer(replies: &Replies, method: &str, mut respond: SendResponse<Bytes>) -> Result<()> {
    let head = http::Response::builder()
        .header("content-type", "application/grpc")
        .body(())?;
    let mut stream = respond.send_response(head, false)?;
    if replies.huge == Some(method) {
        stream.send_data(
            [&[0][..], &u32::try_from(HUGE)?.to_be_bytes()]
                .concat()
                .into(),
            false,
        )?;
        let part = Bytes::from(vec![0; 1 << 20]);
        (0..HUGE >> 20).try_for_each(|_| stream.send_data(part.clone(), false))?;
    } else {
        let message = match method {
            "ListPodSandbox" => replies.sandboxes.encode_to_vec(),
            "ListContainers" => replies.containers.encode_to_vec(),
            _ => vec![],
        };
        stream.send_data(grpc::frame(&message), false)?;
    }
    Ok(stream.send_trailers([(Status::GRPC_STATUS, 0.into())].into_iter().collect())?)
}
