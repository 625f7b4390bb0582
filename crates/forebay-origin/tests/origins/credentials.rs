//! Each cloud's ways to name an endpoint and to prove who asks. Every token service here is the test's own.

use std::future::ready;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use forebay_origin::{Cloud, Error, Kind, Location, OriginOptions};
use parking_lot::Mutex;
use rustix::io::Errno;
use serde_json::json;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::proxy::{Proxy, parameter, respond};
use crate::servers::*;
use crate::store::{Bucket, options};

fn at(bucket: &Bucket, variables: &[(&str, &str)]) -> OriginOptions {
    OriginOptions { endpoint: Some(bucket.url()), ..bucket.fenced(variables) }
}

async fn assert_refused(bucket: &Bucket, options: &OriginOptions, words: &str) {
    let error = bucket.open(options).await.err().expect(words);
    let message = error.to_string();
    assert!(error.errno() == Errno::ACCESS && message.contains(words), "{message}");
    assert!(!message.contains(['\n', '\r']) && !message.contains("c2VjcmV0"), "{message}");
}

fn write(directory: &TempDir, name: &str, content: &str) -> String {
    let path = directory.path().join(name);
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(&path, content).unwrap();
    path.to_str().unwrap().into()
}

fn openssl(directory: &TempDir, arguments: &str) {
    let output = Command::new("openssl").args(arguments.split(' ')).current_dir(directory).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

/// Makes the bucket answer only to the token that the result holds.
fn guard(bucket: &Bucket, token: &str) -> Arc<Mutex<String>> {
    let token = Arc::new(Mutex::new(token.to_owned()));
    let wanted = token.clone();
    bucket.proxy.wrap(move |_, mut request, pass| {
        let given = request.headers_mut().remove("authorization");
        let is_right = given.is_some_and(|given| given == format!("Bearer {}", wanted.lock()));
        *request.uri_mut() =
            format!("{}&{}", request.uri(), azure_signature()).replace("file&", "file?").parse().unwrap();
        async move { if is_right { pass(request).await } else { respond(401, "") } }
    });
    token
}

async fn token_service(token: Arc<Mutex<String>>) -> Proxy {
    Proxy::start(move |_| {
        let answer = json!({"access_token": *token.lock(), "token_type": "Bearer", "expires_in": 3600, "expires_on": "4102444800"});
        ready(respond(200, answer.to_string()))
    })
    .await
}

#[tokio::test]
async fn missing_or_wrong_credentials_get_one_line() {
    for cloud in [Cloud::S3, Cloud::Gcs, Cloud::Azure] {
        let bucket = Bucket::new(cloud).await;
        assert_refused(&bucket, &at(&bucket, &[]), "no credentials were found: set ").await;
        assert!(bucket.proxy.log.lock().is_empty());
    }
    let s3 = Bucket::new(Cloud::S3).await;
    let wrong = [("AWS_ACCESS_KEY_ID", S3_USER), ("AWS_SECRET_ACCESS_KEY", "c2VjcmV0"), ("AWS_REGION", S3_REGION)];
    assert_refused(&s3, &at(&s3, &wrong), "wrong or expired").await;
    let azure = Bucket::new(Cloud::Azure).await;
    let wrong = [("AZURE_STORAGE_ACCOUNT", AZURE_ACCOUNT), ("AZURE_STORAGE_KEY", "c2VjcmV0")];
    assert_refused(&azure, &at(&azure, &wrong), "credentials").await;
    let signature = format!("{}c2VjcmV0", azure_signature());
    assert_refused(&azure, &at(&azure, &[("AZURE_STORAGE_SAS_TOKEN", &signature)]), "credentials").await;
}

#[tokio::test]
async fn aws_profiles_give_keys_region_and_endpoint_and_are_read_again() {
    let bucket = Bucket::new(Cloud::S3).await;
    let (home, url) = (tempfile::tempdir().unwrap(), bucket.url());
    let config = format!(
        "[profile plain]\nregion = {S3_REGION}\nendpoint_url = {url}\n\n[profile nested]\nservices = mine\n\
         endpoint_url = {url}wrong\n[services mine]\nsqs =\n  endpoint_url = {url}wrong\ns3 =\n  endpoint_url = {url}\n"
    );
    let keys = |user: &str| {
        ["plain", "nested"]
            .map(|name| format!("[{name}]\naws_access_key_id = {user}\naws_secret_access_key = {S3_SECRET}\n"))
            .concat()
    };
    let as_windows_saves = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));

    let with = |profile| bucket.fenced(&[("HOME", home.path().to_str().unwrap()), ("AWS_PROFILE", profile)]);
    for saved in [str::to_owned, as_windows_saves] {
        write(&home, ".aws/config", &saved(&config));
        write(&home, ".aws/credentials", &saved(&keys(S3_USER)));
        bucket.open(&with("plain")).await.unwrap();
        // This profile names no region, so the store's answer has to.
        bucket.open(&with("nested")).await.unwrap();
    }

    let origin = bucket.open(&with("plain")).await.unwrap();
    write(&home, ".aws/credentials", &keys("rotated"));
    bucket.proxy.wrap(|_, request, _| {
        let is_rotated = request.headers()["authorization"].to_str().unwrap().contains("Credential=rotated/");
        ready(respond(if is_rotated { 404 } else { 400 }, "<Error><Code>ExpiredToken</Code></Error>"))
    });
    assert_eq!(origin.stat(Path::new("file"), None).await, Err(Error::NotFound));
}

#[tokio::test]
async fn aws_roles_come_from_metadata_and_web_identity() {
    let (bucket, files) = (Bucket::new(Cloud::S3).await, tempfile::tempdir().unwrap());
    // MinIO issued no such session, so the request goes on as anonymous.
    bucket.proxy.wrap(|_, mut request, pass| async move {
        request.headers_mut().remove("authorization");
        if request.headers_mut().remove("x-amz-security-token").is_some() {
            pass(request).await
        } else {
            respond(403, "")
        }
    });
    let service = Proxy::start(|request| {
        let role = json!({"Code": "Success", "AccessKeyId": "a", "SecretAccessKey": "b", "Token": "c", "Expiration": "2100-01-01T00:00:00Z"});
        let session = "<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>\
            <AccessKeyId>a</AccessKeyId><SecretAccessKey>b</SecretAccessKey><SessionToken>c</SessionToken>\
            <Expiration>2100-01-01T00:00:00Z</Expiration></Credentials></AssumeRoleWithWebIdentityResult>\
            </AssumeRoleWithWebIdentityResponse>";
        ready(match request.uri().path() {
            "/latest/meta-data/iam/security-credentials/node" => respond(200, role.to_string()),
            path if path.starts_with("/latest/") => respond(200, "node"),
            _ => respond(200, session),
        })
    })
    .await;
    let url = format!("http://{}", service.address);
    let mut variables = vec![("AWS_EC2_METADATA_SERVICE_ENDPOINT", &*url), ("AWS_ENDPOINT_URL_STS", &url)];
    assert_refused(&bucket, &at(&bucket, &variables), "no credentials").await;
    assert!(service.log.lock().is_empty());
    variables.push(("AWS_EC2_METADATA_DISABLED", "false"));
    bucket.open(&at(&bucket, &variables)).await.unwrap();

    let token = write(&files, "token", "of the pod");
    variables
        .extend([("AWS_WEB_IDENTITY_TOKEN_FILE", &*token), ("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/pod")]);
    variables.push(("AWS_REGION", "us-east-1"));
    service.log.lock().clear();
    bucket.open(&at(&bucket, &variables)).await.unwrap();
    std::fs::remove_file(&token).unwrap();
    assert_refused(&bucket, &at(&bucket, &variables), "cannot be used").await;
    assert!(service.log.lock().iter().all(|request| !request.uri.path().starts_with("/latest/")));
}

#[tokio::test]
async fn google_key_files_are_exchanged_for_tokens() {
    let (bucket, files) = (Bucket::new(Cloud::Gcs).await, tempfile::tempdir().unwrap());
    let service = token_service(guard(&bucket, "exchanged")).await;
    let url = format!("http://{}", service.address);
    openssl(&files, "genpkey -algorithm RSA -pkeyopt rsa_keygen_bits:2048 -out key.pem");
    let key = std::fs::read_to_string(files.path().join("key.pem")).unwrap();
    let account =
        json!({"type": "service_account", "client_email": "a@b.invalid", "private_key": key, "token_uri": url});
    let path = write(&files, "key.json", &format!("\u{feff}{account}\r\n"));
    let host = service.address.to_string();
    let mut variables = vec![("GCE_METADATA_HOST", &*host)];
    bucket.open(&OriginOptions { key_file: Some(path.clone().into()), ..at(&bucket, &variables) }).await.unwrap();
    variables.push(("NO_GCE_CHECK", "false"));
    bucket.open(&at(&bucket, &variables)).await.unwrap();
    variables.push(("GOOGLE_APPLICATION_CREDENTIALS", &path));
    bucket.open(&at(&bucket, &variables)).await.unwrap();
    let methods: Vec<_> = service.log.lock().iter().map(|request| request.method.to_string()).collect();
    assert_eq!(methods, ["POST", "GET", "POST"]);
    // The machine's own identity is no stand-in for a key that is broken.
    write(&files, "key.json", r#"{"type": "c2VjcmV0"}"#);
    assert_refused(&bucket, &at(&bucket, &variables), "cannot be used").await;
}

#[tokio::test]
async fn a_token_url_is_asked_when_needed() {
    let bucket = Bucket::new(Cloud::Gcs).await;
    let token = guard(&bucket, "first");
    let service = token_service(token.clone()).await;
    let mut options = OriginOptions { token_url: Some(format!("http://{}", service.address)), ..at(&bucket, &[]) };
    let origin = bucket.open(&options).await.unwrap();
    *token.lock() = "second".into();
    let misses = futures::future::join_all((0..8).map(|_| origin.stat(Path::new("file"), Some(Kind::File)))).await;
    assert!(misses.iter().all(|miss| *miss == Err(Error::NotFound)), "{misses:?}");
    assert_eq!(service.log.lock().len(), 2);

    let directory = tempfile::tempdir().unwrap();
    let listener = tokio::net::UnixListener::bind(directory.path().join("socket")).unwrap();
    tokio::spawn(async move {
        while let Ok((mut near, _)) = listener.accept().await {
            let mut far = tokio::net::TcpStream::connect(service.address).await.unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
        }
    });
    (options.token_url, options.reuse_token) = (Some(format!("unix://{}/socket", directory.path().display())), false);
    let origin = bucket.open(&options).await.unwrap();
    assert_eq!(service.log.lock().len() as u64, 2 + origin.traffic().requests);
}

#[tokio::test]
async fn azure_takes_a_key_or_a_managed_identity() {
    let bucket = Bucket::new(Cloud::Azure).await;
    let url = bucket.url();
    let key = [
        ("AZURE_STORAGE_ACCOUNT", AZURE_ACCOUNT),
        ("AZURE_STORAGE_KEY", AZURE_KEY),
        ("AZURE_STORAGE_SERVICE_ENDPOINT", &url),
    ];
    bucket.open(&bucket.fenced(&key)).await.unwrap();
    let service = token_service(guard(&bucket, "managed")).await;
    let url = format!("http://{}", service.address);
    let identity = [("AZURE_IMDS_ENDPOINT", &*url), ("AZURE_TOKEN_CREDENTIALS", "prod")];
    assert_refused(&bucket, &at(&bucket, &identity[..1]), "no credentials").await;
    bucket.open(&at(&bucket, &identity)).await.unwrap();
}

#[tokio::test]
async fn the_payer_and_the_app_are_named() {
    for cloud in [Cloud::S3, Cloud::Gcs] {
        let named = |options: &mut OriginOptions| {
            (options.billing_project, options.app_name) = (Some("my&project".into()), Some("app\r\nx".into()));
        };
        let store = Bucket::new(cloud).await.store(named).await;
        store.plant("file", "x").await;
        store.content("file").await;
        for request in store.bucket().proxy.log.lock().iter() {
            assert!(request.headers["user-agent"].to_str().unwrap().ends_with(" (app%0D%0Ax)"));
            match cloud {
                Cloud::S3 => assert_eq!(request.headers["x-amz-request-payer"], "requester"),
                _ => assert_eq!(parameter(&request.uri, "userProject").unwrap(), "my&project"),
            }
        }
    }
}

#[tokio::test]
async fn tls_checks_the_certificate_and_goes_through_a_proxy() {
    let files = tempfile::tempdir().unwrap();
    let extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    let key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key";
    openssl(&files, &format!("req -x509 {key} -out cert -subj /CN=test {extensions}"));
    let directory = files.path().to_str().unwrap();
    let arguments = format!("{FAKE_GCS_ARGUMENTS} -cert-location \"$FILES/cert\" -private-key-location \"$FILES/key\"");
    let server = Server::start("fake-gcs-server", &arguments, &[("FILES", directory)]);
    let (address, location) = (server.address, Location::parse(format!("gs://{BUCKET}")).unwrap());
    let open = async |variables: &[(&str, &str)]| {
        let options =
            OriginOptions { endpoint: Some(format!("{address}/storage/v1/")), anonymous: true, ..options(variables) };
        forebay_origin::open(&location, &options).await.map(drop)
    };
    assert!(open(&[]).await.unwrap_err().to_string().contains("SSL_CERT_FILE"));
    let trusted = ("SSL_CERT_FILE", &*format!("{directory}/cert"));
    open(&[trusted]).await.unwrap();

    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let proxy = format!("http://{}", listener.local_addr().unwrap());
    let asked = Arc::new(Mutex::new(String::new()));
    let noted = asked.clone();
    tokio::spawn(async move {
        while let Ok((mut near, _)) = listener.accept().await {
            let mut head = [0; 1024];
            let length = near.read(&mut head).await.unwrap();
            *noted.lock() = String::from_utf8_lossy(&head[..length]).into();
            near.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
            let mut far = tokio::net::TcpStream::connect(address).await.unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
        }
    });
    open(&[trusted, ("https_proxy", &proxy), ("NO_PROXY", "127.0.0.1")]).await.unwrap();
    assert_eq!(*asked.lock(), "");
    open(&[trusted, ("https_proxy", &proxy)]).await.unwrap();
    assert!(asked.lock().starts_with(&format!("CONNECT {address} ")));
}
