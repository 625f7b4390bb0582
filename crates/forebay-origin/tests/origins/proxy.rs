//! An HTTP server that a test scripts, usually in front of a real one.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::{BoxFuture, FutureExt};
use futures::stream::{self, StreamExt};
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};

pub type Request = hyper::Request<Bytes>;
pub type Response = hyper::Response<Bytes>;
type Handler = Arc<dyn Fn(Request) -> BoxFuture<'static, Response> + Send + Sync>;

/// As a response's extension, ends it early.
#[derive(Clone, Copy)]
pub enum Break {
    /// Closes the connection with no answer.
    Lost,
    /// Closes it after this much of the body.
    Cut(usize),
    /// Falls silent after this much of the body.
    Stalled(usize),
}

impl Break {
    pub fn of(self, mut response: Response) -> Response {
        response.extensions_mut().insert(self);
        response
    }
}

#[derive(Clone)]
pub struct Proxy {
    pub address: SocketAddr,
    handler: Arc<Mutex<Handler>>,
    /// The requests so far, without their bodies.
    pub log: Arc<Mutex<Vec<hyper::http::request::Parts>>>,
}

impl Proxy {
    pub async fn start<F: Future<Output = Response> + Send + 'static>(
        handler: impl Fn(Request) -> F + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let handler: Handler = Arc::new(move |request| handler(request).boxed());
        let proxy =
            Self { address: listener.local_addr().unwrap(), handler: Arc::new(handler.into()), log: Arc::default() };
        let serving = proxy.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                socket.set_nodelay(true).unwrap();
                let proxy = serving.clone();
                let service = hyper::service::service_fn(move |request| proxy.clone().answer(request));
                tokio::spawn(
                    hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(socket), service),
                );
            }
        });
        proxy
    }

    /// Puts `wrapper` in front of the present handler. It gets each request's number, from 0, and a way to pass it on.
    pub fn wrap<F: Future<Output = Response> + Send + 'static>(
        &self,
        wrapper: impl Fn(usize, Request, Handler) -> F + Send + Sync + 'static,
    ) {
        let mut handler = self.handler.lock();
        let (inner, numbers) = (handler.clone(), Mutex::new(0..));
        *handler = Arc::new(move |request| wrapper(numbers.lock().next().unwrap(), request, inner.clone()).boxed());
    }

    async fn answer(
        self,
        request: hyper::Request<Incoming>,
    ) -> Result<hyper::Response<StreamBody<stream::BoxStream<'static, Result<Frame<Bytes>, String>>>>, String> {
        let (head, body) = request.into_parts();
        self.log.lock().push(head.clone());
        let body = body.collect().await.map_err(|error| error.to_string())?.to_bytes();
        let handler = self.handler.lock().clone();
        let (mut head, body) = handler(Request::from_parts(head, body)).await.into_parts();
        head.headers.remove("transfer-encoding");
        head.headers.entry("content-length").or_insert(body.len().into());
        let (length, pause) = match head.extensions.remove::<Break>() {
            None => (body.len(), None),
            Some(Break::Lost) => return Err("lost".into()),
            Some(Break::Cut(length)) => (length, Some(Duration::from_millis(20))),
            Some(Break::Stalled(length)) => (length, Some(Duration::from_secs(3600))),
        };
        let failure = stream::iter(pause.filter(|_| length < body.len())).then(|pause| async move {
            tokio::time::sleep(pause).await;
            Err("cut".to_owned())
        });
        let sent = stream::iter([Ok(Frame::data(body.slice(..length.min(body.len()))))]);
        Ok(hyper::Response::from_parts(head, StreamBody::new(sent.chain(failure).boxed())))
    }
}

pub async fn send(address: SocketAddr, mut request: Request) -> Response {
    request.headers_mut().entry("host").or_insert(address.to_string().try_into().unwrap());
    let socket = TcpStream::connect(address).await.unwrap();
    socket.set_nodelay(true).unwrap();
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(socket)).await.unwrap();
    tokio::spawn(connection);
    let request = request.map(|body| Full::new(body).map_err(|never: Infallible| never));
    let (head, body) = sender.send_request(request).await.unwrap().into_parts();
    Response::from_parts(head, body.collect().await.unwrap().to_bytes())
}

pub fn respond(status: u16, body: impl Into<Bytes>) -> Response {
    hyper::Response::builder().status(status).body(body.into()).unwrap()
}

/// A query's parameter, decoded.
pub fn parameter(uri: &hyper::Uri, name: &str) -> Option<String> {
    let value = uri.query()?.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))?;
    Some(percent_encoding::percent_decode_str(value).decode_utf8().unwrap().into())
}
