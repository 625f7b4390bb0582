//! Finds the storage account and its credentials where Azure's own tools look for them.

use reqsign_azure_storage::{
    AzureCliCredentialProvider, AzurePipelinesCredentialProvider, ClientCertificateCredentialProvider,
    ClientSecretCredentialProvider, Credential, EnvCredentialProvider, ImdsCredentialProvider,
    StaticCredentialProvider, WorkloadIdentityCredentialProvider,
};
use rustix::io::Errno;

use crate::bucket::Setup;
use crate::credentials::Credentials;
use crate::http::parse_endpoint;
use crate::{Error, Result};

pub(super) struct Account {
    pub endpoint: String,
    name: Option<String>,
}

impl Account {
    pub fn load(setup: &Setup<'_>) -> Result<Self> {
        let environment = setup.environment;
        let setting = |name: &str| {
            let settings = environment.get("AZURE_STORAGE_CONNECTION_STRING")?.split(';');
            let mut settings = settings.filter_map(|setting| setting.split_once('='));
            settings.find(|(key, _)| key.trim().eq_ignore_ascii_case(name)).map(|(_, value)| value.trim())
        };
        let name =
            setting("AccountName").or(environment.first(&["AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_ACCOUNT_NAME"]));
        let given = setup.options.endpoint.as_deref().or(setting("BlobEndpoint"));
        let endpoint = match (given.or(environment.get("AZURE_STORAGE_SERVICE_ENDPOINT")), name) {
            (Some(endpoint), _) => endpoint.to_owned(),
            (None, Some(name)) if name.bytes().all(|byte| byte.is_ascii_alphanumeric()) => {
                format!("{name}.blob.{}", setting("EndpointSuffix").unwrap_or("core.windows.net"))
            }
            _ => {
                let message = "set AZURE_STORAGE_ACCOUNT to the account's name, or AZURE_STORAGE_CONNECTION_STRING \
                               to one with an AccountName or a BlobEndpoint";
                return Err(Error::refused(Errno::INVAL, message));
            }
        };
        let endpoint = parse_endpoint(&endpoint, setting("DefaultEndpointsProtocol").unwrap_or("https"))?;
        Ok(Self { endpoint, name: name.map(String::from) })
    }

    pub fn credentials(&self, setup: &Setup<'_>) -> Credentials<Credential> {
        let cure = "set AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT with AZURE_STORAGE_KEY or \
                    AZURE_STORAGE_SAS_TOKEN, run `az login`, or pass --anonymous-access";
        let mut credentials = Credentials::new(&setup.context, cure).or(EnvCredentialProvider::new());
        if let Some((name, key)) = self.name.as_deref().zip(setup.environment.get("AZURE_STORAGE_KEY")) {
            credentials = credentials.or(StaticCredentialProvider::new_shared_key(name, key));
        }
        // The switch of Azure's SDKs: a group of sources, or one source.
        let chosen = setup.environment.get("AZURE_TOKEN_CREDENTIALS");
        let allows =
            |names: [&str; 2]| chosen.is_none_or(|chosen| names.iter().any(|it| it.eq_ignore_ascii_case(chosen)));
        credentials
            .or(ClientCertificateCredentialProvider::new())
            .or(ClientSecretCredentialProvider::new())
            .or(AzurePipelinesCredentialProvider::new())
            .or(WorkloadIdentityCredentialProvider::new())
            .or_guess(allows(["dev", "AzureCliCredential"]), AzureCliCredentialProvider::new())
            .or_guess(allows(["prod", "ManagedIdentityCredential"]), ImdsCredentialProvider::new())
    }
}
