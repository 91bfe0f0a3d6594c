use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use bytes::Bytes;
use parking_lot::Mutex;
use proptest::collection::vec;
use proptest::prelude::*;

use super::read;
use crate::model::seeded;
use crate::proxy::http2::ping_ack::{BULK, PROBE, WAIT};
use crate::proxy::http2::{End, Frame, Headers, Reason, STREAM_WINDOW, Session, Side};

fn cx() -> Context<'static> {
    Context::from_waker(Waker::noop())
}

/// Past the greetings, with these settings of the peer's.
fn session(side: Side, settings: &[(u16, u32)]) -> Session {
    let mut session = Session::new(side);
    session.receive(Frame::Settings(settings.into())).unwrap();
    written(&mut session);
    session
}

/// A server's, with this many calls whose requests go on.
fn serving(calls: u32, settings: &[(u16, u32)]) -> Session {
    let mut session = session(Side::Server, settings);
    for stream in (0..calls).map(|call| 2 * call + 1) {
        session.receive(Frame::Headers { stream, headers: Some(Headers::default()), ends: false }).unwrap();
    }
    session
}

/// Through a socket that takes a little at a time.
fn written(session: &mut Session) -> Vec<u8> {
    let mut bytes = Vec::new();
    session.flush(|slices| {
        let before = bytes.len();
        bytes.extend(slices.iter().flat_map(|slice| slice.iter()).take(10_007));
        Ok::<_, ()>(bytes.len() - before)
    });
    bytes
}

fn sent(session: &mut Session) -> Vec<Frame> {
    read(&written(session), usize::MAX).unwrap()
}

fn data(stream: u32, size: usize, length: u32) -> Frame {
    Frame::Data { stream, data: vec![7; size].into(), length, ends: false }
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn a_body_is_sent_exactly_as_far_as_the_windows_allow(steps in vec((0..3_u8, 0..40_000_u32), 0..30)) {
        let body = Bytes::from((0..=250).collect::<Vec<u8>>().repeat(1000));
        let (mut session, mut rest, mut got) = (serving(1, &[]), body.clone(), Vec::new());
        let (mut initial, mut granted, mut of_connection, mut expected) = (65_535, 0, 65_535, 0);
        for (kind, amount) in steps {
            session.receive(match kind {
                0 => Frame::Settings(vec![(4, amount)]),
                _ => Frame::WindowUpdate { stream: u32::from(kind) - 1, increment: amount },
            }).unwrap();
            match kind {
                0 => initial = amount,
                1 => of_connection += amount,
                _ => granted += amount,
            }
            let _ = session.streams.poll_send(&cx(), 1, &mut rest, false);
            for frame in sent(&mut session) {
                let Frame::Data { data, .. } = frame else { panic!("{frame:?}") };
                got.extend(data);
            }
            expected = expected.max((initial + granted).min(of_connection) as usize).min(body.len());
            prop_assert!(got == body[..expected], "{} in place of {expected}", got.len());
        }
    }
}

#[test]
fn a_body_waits_for_a_socket_that_is_full() {
    let mut session = serving(1, &[(4, 1 << 30)]);
    session.receive(Frame::WindowUpdate { stream: 0, increment: 1 << 30 }).unwrap();
    assert!(session.streams.poll_send(&cx(), 1, &mut vec![0; 8 << 20].into(), true).is_pending());
    assert!(session.streams.outbox.waiting() < 1 << 20);
}

#[test]
fn streams_that_wait_for_the_connection_take_turns() {
    struct Task(u32, Arc<Mutex<Vec<u32>>>);
    impl Wake for Task {
        fn wake(self: Arc<Self>) {
            self.1.lock().push(self.0);
        }
    }
    let (mut session, woken) = (serving(3, &[(4, 1 << 30)]), Arc::new(Mutex::new(vec![1, 3, 5])));
    let mut senders = Vec::new();
    for _ in 0..4 {
        for id in std::mem::take(&mut *woken.lock()) {
            let waker = Waker::from(Arc::new(Task(id, woken.clone())));
            let _ = session.streams.poll_send(&Context::from_waker(&waker), id, &mut vec![0; 1 << 17].into(), false);
        }
        session.receive(Frame::WindowUpdate { stream: 0, increment: 100 }).unwrap();
        let Frame::Data { stream, .. } = sent(&mut session)[0] else { panic!("no data") };
        senders.push(stream);
    }
    assert_eq!(senders, [1, 3, 5, 1]);
}

#[test]
fn padding_is_given_back_and_a_window_that_is_overrun_ends_that_call_alone() {
    let mut session = serving(2, &[]);
    (0..8192).for_each(|_| session.receive(data(1, 0, 256)).unwrap());
    let update = || Frame::WindowUpdate { stream: 1, increment: STREAM_WINDOW / 2 };
    assert_eq!(sent(&mut session), [update(), update(), update(), update()]);

    (0..64).for_each(|_| session.receive(data(3, 16_384, 16_384)).unwrap());
    assert_eq!(sent(&mut session), []);
    session.receive(data(3, 1, 1)).unwrap();
    assert_eq!(sent(&mut session), [Frame::Reset { stream: 3, reason: Reason::FLOW_CONTROL_ERROR }]);
    assert_eq!(session.streams.get(1).end, None);
}

#[test]
fn the_connections_window_is_renewed_whether_or_not_anybody_reads() {
    let mut session = serving(0, &[]);
    (0..=1 << 16).for_each(|_| session.receive(data(9, 0, 16_384)).unwrap());
    assert_eq!(sent(&mut session), [Frame::WindowUpdate { stream: 0, increment: 1 << 30 }]);
}

#[test]
fn a_peer_that_asks_and_never_reads_is_cut_off() {
    let mut session = serving(0, &[]);
    let ping = || Frame::Ping { payload: [0; 8], is_ack: false };
    let violation = (0..3_000_000).find_map(|_| session.receive(ping()).err());
    assert_eq!(violation.unwrap().0, Reason::ENHANCE_YOUR_CALM);
}

#[test]
fn a_call_waits_for_the_runtimes_settings_and_for_a_free_stream() {
    let (mut session, head) = (Session::new(Side::Client), Headers::default());
    assert!(session.poll_open(&cx(), &head, true).is_pending());
    session.receive(Frame::Settings(vec![(3, 1)])).unwrap();
    assert_eq!(session.poll_open(&cx(), &head, true), Poll::Ready(Ok(1)));
    assert!(session.poll_open(&cx(), &head, true).is_pending());
    session.remove(1);
    assert_eq!(session.poll_open(&cx(), &head, true), Poll::Ready(Ok(3)));
}

#[test]
fn a_runtime_that_goes_away_keeps_the_calls_that_it_took() {
    let (mut session, head) = (session(Side::Client, &[]), Headers::default());
    assert!((0..2).all(|_| session.poll_open(&cx(), &head, true).is_ready()));
    session.receive(Frame::GoAway { last_stream: 1 }).unwrap();
    assert_eq!(session.streams.get(1).end, None);
    assert!(matches!(session.streams.get(3).end, Some(End::Broken(_))));
    assert!(matches!(session.poll_open(&cx(), &head, true), Poll::Ready(Err(_))));
}

#[test]
fn long_headers_are_continued_and_a_table_size_is_answered_once() {
    let mut session = serving(1, &[(1, 0)]);
    let headers = Headers::from_iter([("grpc-message", [b'x'; 40_000])]);
    for is_first in [true, false] {
        session.send_headers(1, &headers, false);
        let bytes = written(&mut session);
        assert_eq!(bytes[9] == 0x20, is_first);
        let block = Frame::Headers { stream: 1, headers: Some(headers.clone()), ends: false };
        assert_eq!(read(&bytes, usize::MAX), Ok(vec![block]));
    }
}

#[test]
fn a_call_that_is_dropped_is_reset_unless_it_has_ended() {
    let mut session = serving(3, &[]);
    session.receive(Frame::Data { stream: 5, data: Bytes::new(), length: 0, ends: true }).unwrap();
    [3, 5].into_iter().for_each(|id| session.send_headers(id, &Headers::default(), true));
    written(&mut session);
    [1, 3, 5].into_iter().for_each(|id| session.remove(id));
    let resets = [(1, Reason::CANCEL), (3, Reason::NO_ERROR)].map(|(stream, reason)| Frame::Reset { stream, reason });
    assert_eq!(sent(&mut session), resets);
}

#[tokio::test(start_paused = true)]
async fn only_a_bandwidth_probe_waits_and_only_for_a_second_or_a_large_message() {
    let mut session = serving(1, &[]);
    let ping = |payload, is_ack| Frame::Ping { payload, is_ack };
    [PROBE, [0; 8]].into_iter().for_each(|payload| session.receive(ping(payload, false)).unwrap());
    assert_eq!(sent(&mut session), [ping([0; 8], true)]);
    tokio::time::advance(WAIT).await;
    assert_eq!(sent(&mut session), [ping(PROBE, true)]);
    assert_eq!(sent(&mut session), []);

    session.receive(ping(PROBE, false)).unwrap();
    assert!(session.streams.poll_send(&cx(), 1, &mut vec![0; BULK as usize].into(), false).is_ready());
    assert_eq!(sent(&mut session).pop(), Some(ping(PROBE, true)));
}
