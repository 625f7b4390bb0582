//! MinIO, fake-gcs-server and Azurite, each started once for all tests.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use reqsign_core::hash::{base64_decode, base64_encode};

pub const BUCKET: &str = "bucket";
pub const S3_USER: &str = "tester";
pub const S3_SECRET: &str = "s3-secret-of-the-tests";
pub const S3_REGION: &str = "eu-test-1";
pub const AZURE_ACCOUNT: &str = "tester";
pub const AZURE_KEY: &str = "YXp1cmUta2V5LW9mLXRoZS10ZXN0cw==";

pub struct Server {
    pub address: SocketAddr,
    _keeper: Child,
}

impl Server {
    /// Runs `command` in a scratch directory, with `$PORT` set, until this is dropped or this process ends.
    pub fn start(program: &str, arguments: &str, variables: &[(&str, &str)]) -> Self {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let tools = PathBuf::from(std::env::var_os("FOREBAY_TOOLS").unwrap_or("/opt/forebay-tools".into()));
        let path = format!("{}:{}", std::env::var("PATH").unwrap(), tools.join("bin").display());
        let script = format!(
            "command -v {program} >/dev/null || exit; export HOME=$(mktemp -d); cd; mkdir -p data/{BUCKET}
             {program} {arguments} >log 2>&1 & read -r _; kill -9 $!; wait; rm -rf \"$HOME\""
        );
        let mut command = Command::new("sh");
        command.args(["-c", &script]).env_clear().env("PATH", path).env("PORT", address.port().to_string());
        command.envs(variables.iter().copied()).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let mut keeper = command.spawn().unwrap();
        wait_until(program, || {
            assert!(keeper.try_wait().unwrap().is_none(), "{program} is missing: run scripts/install-tools");
            TcpStream::connect(address).is_ok()
        });
        Self { address, _keeper: keeper }
    }
}

fn wait_until(what: &str, mut is_ready: impl FnMut() -> bool) {
    let started = Instant::now();
    while !is_ready() {
        assert!(started.elapsed() < Duration::from_secs(90), "{what} did not start");
        std::thread::sleep(Duration::from_millis(50));
    }
}

fn put_with_curl(url: &str, arguments: &[&str]) -> bool {
    let mut curl = Command::new("curl");
    curl.args(["-q", "-sf", "--noproxy", "*", "-X", "PUT", url]).args(arguments).output().unwrap().status.success()
}

/// Its bucket is open to all, so that tests can fill it with plain requests. Wrong keys are still refused.
pub static MINIO: LazyLock<Server> = LazyLock::new(|| {
    let variables = [
        ("MINIO_ROOT_USER", S3_USER),
        ("MINIO_ROOT_PASSWORD", S3_SECRET),
        ("MINIO_SITE_REGION", S3_REGION),
        ("MINIO_UPDATE", "off"),
        ("MINIO_BROWSER", "off"),
    ];
    let server = Server::start("minio", "server --address 127.0.0.1:$PORT data", &variables);
    let policy = serde_json::json!({"Version": "2012-10-17", "Statement": [{
        "Effect": "Allow", "Principal": "*", "Action": "s3:*",
        "Resource": [format!("arn:aws:s3:::{BUCKET}"), format!("arn:aws:s3:::{BUCKET}/*")],
    }]});
    let (scheme, user) = (format!("aws:amz:{S3_REGION}:s3"), format!("{S3_USER}:{S3_SECRET}"));
    let unsigned = "x-amz-content-sha256: UNSIGNED-PAYLOAD";
    let arguments = ["--aws-sigv4", &scheme, "-u", &user, "-H", unsigned, "-d", &policy.to_string()];
    wait_until("MinIO's bucket", || put_with_curl(&format!("http://{}/{BUCKET}?policy=", server.address), &arguments));
    server
});

pub const FAKE_GCS_ARGUMENTS: &str = "-host 127.0.0.1 -port $PORT -backend memory -data data -log-level error";

pub static FAKE_GCS: LazyLock<Server> =
    LazyLock::new(|| Server::start("fake-gcs-server", &format!("-scheme http {FAKE_GCS_ARGUMENTS}"), &[]));

pub static AZURITE: LazyLock<Server> = LazyLock::new(|| {
    let arguments = "--blobHost 127.0.0.1 --blobPort $PORT --inMemoryPersistence --disableTelemetry --silent";
    let accounts = format!("{AZURE_ACCOUNT}:{AZURE_KEY}");
    let server = Server::start("azurite-blob", arguments, &[("AZURITE_ACCOUNTS", &accounts)]);
    let url = format!("http://{}/{AZURE_ACCOUNT}/{BUCKET}?restype=container&{}", server.address, azure_signature());
    wait_until("Azurite's container", || put_with_curl(&url, &[]));
    server
});

/// A shared access signature that allows everything in the account.
pub fn azure_signature() -> String {
    let (rights, expiry, version) = ("rwdlac", "2100-01-01T00:00:00Z", "2019-12-12");
    let signed = format!("{AZURE_ACCOUNT}\n{rights}\nb\nsco\n\n{expiry}\n\n\n{version}\n");
    let key = ring::hmac::Key::new(ring::hmac::HMAC_SHA256, &base64_decode(AZURE_KEY).unwrap());
    let signature = crate::store::encode(&base64_encode(ring::hmac::sign(&key, signed.as_bytes()).as_ref()));
    format!("sv={version}&ss=b&srt=sco&sp={rights}&se={expiry}&sig={signature}")
}
