//! The protocol on a simulated network: how it grows with the job, and what faults cost.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use forebay_peers::{Exchange, Network, Question, Report, Ring, Service, Stream};
use futures::future::{BoxFuture, FutureExt, join_all};
use futures::stream::{self, BoxStream, StreamExt};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, sleep};
use turmoil::net::{TcpListener, TcpStream};

/// The simulator's own work grows with the cube of its hosts, so nodes share hosts, a port each.
const HOSTS: usize = 4;
/// A block stands for a mebibyte. It arrives in two halves.
const BLOCK_BYTES: usize = 4096;
const MARK: u8 = 0xA5;
const TOPIC: u64 = 1;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    None,
    NeverStarts,
    StartsLate,
    Hangs,
    DiesInMidBlock,
    DamagesBytes,
    RunsAnotherVersion,
    IsStuckInTheOrigin,
}

/// A connection on which a faulty node answers.
struct Wire {
    stream: TcpStream,
    fault: Fault,
    blocks_begun: usize,
}

impl AsyncRead for Wire {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Wire {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let (mut bytes, is_data) = (bytes.to_vec(), bytes.len() > BLOCK_BYTES / 2);
        match self.fault {
            Fault::Hangs if self.blocks_begun > 0 => return Poll::Pending,
            Fault::DiesInMidBlock if self.blocks_begun > 0 => {
                return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
            }
            Fault::DamagesBytes if is_data => bytes[BLOCK_BYTES / 4] ^= 1,
            // The first character of the greeting's version.
            Fault::RunsAnotherVersion => bytes[6] = b'0',
            _ => {}
        }
        let written = ready!(Pin::new(&mut self.stream).poll_write(context, &bytes));
        self.blocks_begun += usize::from(is_data);
        Poll::Ready(written)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

struct Simulated;

impl Network for Simulated {
    fn dial<'a>(&'a self, name: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Stream>>> {
        let node: usize = name.parse().unwrap();
        let address = (format!("host{}", node % HOSTS), 1000 + node as u16);
        async move { Ok(Box::new(TcpStream::connect(address).await?) as _) }.boxed()
    }
}

/// One node's way to the origin, and its tier.
struct Store {
    fetches: Arc<AtomicU64>,
    is_stuck: bool,
    kept: Mutex<Vec<Bytes>>,
}

fn content(question: &[u8]) -> Bytes {
    [question, &[MARK; BLOCK_BYTES][question.len()..]].concat().into()
}

impl Service for Store {
    fn held(self: Arc<Self>, question: Bytes) -> BoxFuture<'static, Option<Bytes>> {
        std::future::ready(self.kept.lock().contains(&question).then(|| content(&question))).boxed()
    }

    fn fetch(self: Arc<Self>, question: Bytes) -> BoxStream<'static, forebay_origin::Result<Bytes>> {
        self.fetches.fetch_add(1, Relaxed);
        let (block, delay) = (content(&question), Duration::from_millis(if self.is_stuck { 1_000_000 } else { 20 }));
        let halves = [block.slice(..BLOCK_BYTES / 2), block.slice(BLOCK_BYTES / 2..)];
        stream::iter(halves).then(move |half| sleep(delay).map(|()| Ok(half))).boxed()
    }

    fn keep(self: Arc<Self>, question: Bytes, _: Vec<Bytes>) -> BoxFuture<'static, ()> {
        self.kept.lock().push(question);
        std::future::ready(()).boxed()
    }
}

fn question(block: u32, since: Option<Instant>) -> Question {
    Question { topic: TOPIC, body: block.to_le_bytes().to_vec().into(), bytes: BLOCK_BYTES as u32, since }
}

struct Node {
    number: usize,
    exchange: Arc<Exchange>,
}

impl Node {
    /// Reads with a window of eight, checking each byte.
    async fn read(&self, blocks: u32) {
        let read = async |block| {
            let question = question(block, None);
            assert!(self.exchange.ask(&question).await.unwrap().chunks.concat() == content(&question.body));
        };
        stream::iter(0..blocks).map(read).buffered(8).count().await;
    }
}

struct Outcome {
    fetches: u64,
    /// The longest that a node took for its work.
    slowest: Duration,
    reports: Vec<Report>,
}

/// Runs `work` on each node that is sound or merely late. All keep serving until the last is done.
fn simulate(nodes: usize, fault_of: impl Fn(usize) -> Fault, work: impl AsyncFn(&Node) + Copy + 'static) -> Outcome {
    let mut builder = turmoil::Builder::new();
    builder.rng_seed(1).tcp_capacity(1 << 16).simulation_duration(Duration::from_secs(200));
    let mut simulation =
        builder.tick_duration(Duration::from_millis(5)).max_message_latency(Duration::from_millis(5)).build();
    let (fetches, started) = (Arc::new(AtomicU64::new(0)), Arc::new(Mutex::new(Vec::new())));
    let slowest = Arc::new(Mutex::new(Duration::ZERO));
    let (working, done) = tokio::sync::watch::channel(nodes);
    for host in 0..HOSTS {
        let run = |number: usize| {
            let (fault, fetches, started) = (fault_of(number), fetches.clone(), started.clone());
            let (slowest, working) = (slowest.clone(), working.clone());
            async move {
                sleep(Duration::from_secs(if fault == Fault::StartsLate { 30 } else { 0 })).await;
                if fault != Fault::NeverStarts {
                    let (node, began) = (start(number, nodes, fault, fetches).await, Instant::now());
                    started.lock().push(node.exchange.clone());
                    if matches!(fault, Fault::None | Fault::StartsLate) {
                        work(&node).await;
                        let mut slowest = slowest.lock();
                        *slowest = began.elapsed().max(*slowest);
                    }
                }
                working.send_modify(|working| *working -= 1);
            }
        };
        let (all, mut done) = (join_all((host..nodes).step_by(HOSTS).map(run)), done.clone());
        simulation.client(format!("host{host}"), async move {
            all.await;
            Ok(done.wait_for(|working| *working == 0).await.map(drop)?)
        });
    }
    simulation.run().unwrap();
    let (slowest, reports) = (*slowest.lock(), started.lock().iter().map(|exchange| exchange.report()).collect());
    Outcome { fetches: fetches.load(Relaxed), slowest, reports }
}

async fn start(number: usize, nodes: usize, fault: Fault, fetches: Arc<AtomicU64>) -> Node {
    let listener = TcpListener::bind(("0.0.0.0", 1000 + number as u16)).await.unwrap();
    let ring = Ring::new(&number.to_string(), (0..nodes).map(|node| node.to_string()));
    let exchange = Exchange::start(ring, Arc::new(Simulated));
    let store = Store { fetches, is_stuck: fault == Fault::IsStuckInTheOrigin, kept: Mutex::default() };
    exchange.offer(TOPIC, Arc::new(store), Arc::default());
    let server = exchange.clone();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(server.clone().attend(Box::new(Wire { stream, fault, blocks_begun: 0 })));
        }
    });
    Node { number, exchange }
}

#[test]
fn nothing_grows_with_the_square_of_the_job() {
    const BLOCKS: u32 = 32;
    println!("| nodes | origin reads | connections | a node | messages | a node | busiest node sends |");
    for nodes in [16, 64, 256, 1024] {
        let Outcome { fetches, reports, .. } = simulate(nodes, |_| Fault::None, async |node| node.read(BLOCKS).await);
        let total = |field: fn(&Report) -> u64| reports.iter().map(field).sum::<u64>();
        let (connections, messages, nodes) = (total(|it| it.connections), total(|it| it.messages), nodes as u64);
        let busiest = reports.iter().map(|report| report.sent_bytes).max().unwrap();
        let copies = busiest as f64 / (BLOCKS as usize * BLOCK_BYTES) as f64;
        let (links, frames) = (connections / nodes, messages / nodes);
        println!("| {nodes} | {fetches} | {connections} | {links} | {messages} | {frames} | {copies:.1} copies |");
        assert_eq!(fetches, u64::from(BLOCKS));
        assert!(links <= 32 && frames <= 4 * u64::from(BLOCKS) + 2 * 32 && copies < 5.0);
    }
}

#[test]
fn a_faulty_peer_costs_seconds_once_and_no_wrong_byte() {
    use Fault::*;
    for fault in [NeverStarts, Hangs, DiesInMidBlock, DamagesBytes, RunsAnotherVersion, IsStuckInTheOrigin] {
        for nodes in [4, 20] {
            let fault_of = |node| if node == 1 { fault } else { None };
            let Outcome { fetches, slowest, .. } = simulate(nodes, fault_of, async |node| node.read(100).await);
            println!("{fault:?}, {nodes} nodes: {slowest:?}, {fetches} fetches");
            assert!(slowest < Duration::from_secs(6) && fetches < 150, "{fault:?} {nodes}: {slowest:?} {fetches}");
        }
    }
}

#[test]
fn a_node_whose_peers_never_start_waits_once() {
    let fault_of = |node| if node == 0 { Fault::None } else { Fault::NeverStarts };
    let work = async |node: &Node| {
        node.read(100).await;
        node.exchange.linger().await;
    };
    let Outcome { fetches, slowest, .. } = simulate(1024, fault_of, work);
    assert!(fetches == 100 && slowest < Duration::from_secs(4), "{slowest:?}");
}

#[test]
fn late_nodes_find_their_own_blocks_with_those_that_stood_in() {
    for nodes in [4, 20] {
        let fault_of = |node| if node % 2 == 0 { Fault::None } else { Fault::StartsLate };
        assert_eq!(simulate(nodes, fault_of, async |node| node.read(50).await).fetches, 50);
    }
}

#[test]
fn an_answer_that_goes_stale_keeps_its_age_and_is_fetched_again_when_too_old() {
    let work = async |node: &Node| {
        let start = Instant::now();
        sleep(Duration::from_secs(node.number as u64 + 1)).await;
        let asked = node.exchange.ask(&question(0, Some(start))).await.unwrap().asked;
        assert!(asked < start + Duration::from_millis(1100));
        sleep(Duration::from_secs(30)).await;
        let now = Instant::now();
        assert!(node.exchange.ask(&question(0, Some(now))).await.unwrap().asked >= now);
    };
    assert_eq!(simulate(20, |_| Fault::None, work).fetches, 1 + 20);
}

#[test]
fn a_change_is_known_to_all_nodes_before_the_call_returns() {
    static NODES: Mutex<Vec<Arc<Exchange>>> = Mutex::new(Vec::new());
    let work = async |node: &Node| {
        NODES.lock().push(node.exchange.clone());
        sleep(Duration::from_secs(1)).await;
        node.exchange.hush(TOPIC).await;
        assert!(NODES.lock().iter().all(|exchange| exchange.is_hushed(TOPIC)));
    };
    let reports = simulate(64, |node| if node == 1 { Fault::NeverStarts } else { Fault::None }, work).reports;
    // A greeting each way on each connection, and the word once on each.
    assert!(reports.iter().map(|report| report.messages).sum::<u64>() < 64 * (4 * 14 + 30));
}
