//! Lets credential sources read files, run programs and make requests.

use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use bytes::Bytes;
use hyper::body::Incoming;
use reqsign_core::{CommandExecute, CommandOutput, Context, Error, FileRead, HttpSend, Result, StaticEnv};
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use super::crypto::Ring;
use crate::Environment;
use crate::http::{Failure, Payload, Transport, next_data};

/// Far above any key file or token.
const SIZE_MAX: usize = 4 << 20;
/// A metadata service is one hop away, or is not there and says nothing.
const TIMEOUT_PLAIN: Duration = Duration::from_secs(3);
const TIMEOUT_TLS: Duration = Duration::from_secs(20);
const TIMEOUT_PROGRAM: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
struct Host {
    transport: Transport,
    environment: Environment,
}

pub(crate) fn context(environment: &Environment, transport: &Transport) -> Context {
    let host = Host { transport: transport.clone(), environment: environment.clone() };
    let mut envs = environment.0.clone();
    envs.retain(|_, value| !value.is_empty());
    Context::new()
        .with_env(StaticEnv { home_dir: environment.get("HOME").map(PathBuf::from), envs })
        .with_crypto(Ring)
        .with_file_read(host.clone())
        .with_command_execute(host.clone())
        .with_http_send(host)
}

impl FileRead for Host {
    async fn file_read(&self, path: &str) -> Result<Vec<u8>> {
        let mut content = Vec::new();
        let read = async { tokio::fs::File::open(path).await?.take(SIZE_MAX as u64).read_to_end(&mut content).await };
        read.await.map_err(|error| Error::config_invalid(format!("{path:?}: {error}")).with_source(error))?;
        Ok(content.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&content).to_vec())
    }
}

impl CommandExecute for Host {
    async fn command_execute(&self, program: &str, arguments: &[&str]) -> Result<CommandOutput> {
        let mut command = tokio::process::Command::new(program);
        command.args(arguments).env_clear().envs(&self.environment.0).stdin(Stdio::null()).kill_on_drop(true);
        let output = timeout(TIMEOUT_PROGRAM, command.output())
            .await
            .map_err(|_| Error::unexpected(format!("{program:?} did not finish")))?
            .map_err(|error| Error::command_unavailable(format!("{program:?} cannot be run: {error}")))?;
        Ok(CommandOutput { status: output.status.code().unwrap_or(-1), stdout: output.stdout, stderr: output.stderr })
    }
}

impl HttpSend for Host {
    async fn http_send(&self, request: hyper::Request<Bytes>) -> Result<hyper::Response<Bytes>> {
        let limit = if request.uri().scheme_str() == Some("https") { TIMEOUT_TLS } else { TIMEOUT_PLAIN };
        let answer = self.transport.send(request.map(|body| Payload::new(vec![body])));
        let exchange = async { read_reply(answer.await.map_err(|error| broken(&error))?).await };
        let silent = |_| Error::unexpected("the token service does not answer").set_retryable(true);
        timeout(limit, exchange).await.map_err(silent)?
    }
}

fn broken(error: &(dyn std::error::Error + 'static)) -> Error {
    Error::unexpected(Failure::from_transport(error).error.to_string()).set_retryable(true)
}

pub(crate) async fn read_reply(response: hyper::Response<Incoming>) -> Result<hyper::Response<Bytes>> {
    let (head, mut body) = response.into_parts();
    let mut content = Vec::new();
    while content.len() < SIZE_MAX
        && let Some(data) = next_data(&mut body).await.map_err(|error| broken(&error))?
    {
        content.extend_from_slice(&data);
    }
    Ok(hyper::Response::from_parts(head, content.into()))
}
