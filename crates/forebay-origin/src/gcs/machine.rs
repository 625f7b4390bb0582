//! Asks Google's metadata server what type of machine this is.

use std::time::Duration;

use crate::Environment;

const DMI_PRODUCT: &str = "/sys/class/dmi/id/product_name";
/// An address, so that no name server is asked.
const METADATA_HOST: &str = "169.254.169.254";
const PATIENCE: Duration = Duration::from_secs(1);

/// This machine's type, such as `a3-highgpu-8g`. Nothing is sent unless its DMI data says that it is Google's.
pub async fn google_machine_type() -> Option<String> {
    let environment = Environment::of_process();
    let is_googles = matches!(std::fs::read_to_string(DMI_PRODUCT).ok()?.trim(), "Google" | "Google Compute Engine");
    if !is_googles || super::auth::is_metadata_off(&environment) {
        return None;
    }
    let host = environment.get("GCE_METADATA_HOST").unwrap_or(METADATA_HOST);
    let ask = async {
        let address = if host.contains(':') { host.into() } else { format!("{host}:80") };
        let stream = tokio::net::TcpStream::connect(address).await.ok()?;
        let request = hyper::Request::get("/computeMetadata/v1/instance/machine-type");
        super::auth::ask_over(stream, request.header("host", host).header("metadata-flavor", "Google")).await.ok()
    };
    let reply = tokio::time::timeout(PATIENCE, ask).await.ok()?.filter(|reply| reply.status().is_success())?;
    let name = str::from_utf8(reply.body()).ok()?.trim().rsplit('/').next()?;
    name.bytes().all(|byte| byte.is_ascii_graphic()).then(|| name.into())
}
