//! Two ways to the API server: a line that can be slowed and cut, and an HTTP proxy.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Mutex, Once};
use std::time::{Duration, Instant};
use std::{io, thread};

const API_SERVER: &str = "127.0.0.1:6443";
/// The node's own address, since no proxy is used for a loopback one.
pub const LINE: &str = "10.88.255.1:6444";
pub const HTTP_PROXY: &str = "127.0.0.1:3128";

static DELAY: Mutex<Duration> = Mutex::new(Duration::ZERO);
/// `None` while the line is cut.
static CALLERS: Mutex<Option<Vec<TcpStream>>> = Mutex::new(Some(Vec::new()));
static TUNNELS: Mutex<Vec<String>> = Mutex::new(Vec::new());

pub fn start() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        serve(LINE, |caller| {
            CALLERS
                .lock()
                .unwrap()
                .as_mut()
                .ok_or(io::ErrorKind::NotConnected)?
                .push(caller.try_clone()?);
            join(caller)
        });
        serve(HTTP_PROXY, |mut caller| {
            let lines = BufReader::new(&caller).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            TUNNELS.lock().unwrap().push(head.join("\n"));
            caller.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
            join(caller)
        });
    });
}

/// From now on, whatever the API server says arrives this much later.
pub fn delay(by: Duration) {
    *DELAY.lock().unwrap() = by;
}

/// Ends every connection on the line, and each new one until it is mended.
pub fn cut() {
    for caller in CALLERS.lock().unwrap().take().into_iter().flatten() {
        let _ = caller.shutdown(Shutdown::Both);
    }
}

pub fn mend() {
    CALLERS.lock().unwrap().get_or_insert_default();
}

/// The requests that the HTTP proxy has had since the last call.
pub fn tunnels() -> Vec<String> {
    std::mem::take(&mut TUNNELS.lock().unwrap())
}

fn serve(address: &str, handle: fn(TcpStream) -> io::Result<()>) {
    let listener = TcpListener::bind(address).unwrap();
    thread::spawn(move || {
        for caller in listener.incoming().flatten() {
            thread::spawn(move || {
                let ended = caller.try_clone().and_then(handle);
                ended.and(caller.shutdown(Shutdown::Both))
            });
        }
    });
}

fn join(mut caller: TcpStream) -> io::Result<()> {
    let mut server = TcpStream::connect(API_SERVER)?;
    let mut asking = caller.try_clone()?;
    let mut asked = server.try_clone()?;
    thread::spawn(move || io::copy(&mut asking, &mut asked).and(asked.shutdown(Shutdown::Both)));
    // A queue, so that the delays of a long answer's parts do not add up.
    let (said, on_its_way) = std::sync::mpsc::channel();
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = server.read(&mut buffer) {
            let _ = said.send((
                Instant::now() + *DELAY.lock().unwrap(),
                buffer[..length].to_vec(),
            ));
        }
    });
    on_its_way.iter().try_for_each(|(due, bytes)| {
        thread::sleep(due.saturating_duration_since(Instant::now()));
        caller.write_all(&bytes)
    })
}
