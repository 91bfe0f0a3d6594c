//! Clients that send the socket's path as `:authority`.

use crate::support::raw::*;
use crate::support::*;

/// The reply's body, or `None` if the call is reset.
async fn call(client: &mut RawClient, stream: u32, body: &[u8]) -> Option<Vec<u8>> {
    client
        .send_call(stream, "/runtime.v1alpha2.RuntimeService/Version", body)
        .await;
    let mut reply = vec![];
    loop {
        let frame = client.read().await.unwrap();
        match frame.kind {
            RST_STREAM => return None,
            DATA => reply.extend(frame.payload),
            HEADERS if frame.flags & END_STREAM != 0 => return Some(reply),
            _ => {}
        }
    }
}

#[tokio::test]
async fn a_path_as_authority_works_through_the_proxy_though_h2_alone_resets_it() {
    let proxy = Proxy::start();
    let _runtime = proxy.runtime(async |call| {
        assert_eq!(call.head.headers["x-a"], "b");
        call.echo().await;
    });
    for authority in [
        "/run/cri-janitor/cri.sock",
        "%2Frun%2Fcri-janitor%2Fcri.sock",
    ] {
        let mut direct = RawClient::connect(&proxy.runtime_socket, authority).await;
        assert_eq!(call(&mut direct, 1, &frame(b"a")).await, None);

        let mut proxied = RawClient::connect(&proxy.socket, authority).await;
        for id in [1, 3, 5] {
            assert_eq!(
                call(&mut proxied, id, &frame(b"a")).await.unwrap(),
                frame(b"a")
            );
        }
    }
}
