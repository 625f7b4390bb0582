"""Object stores on a testbed's head, each with one bucket, and plain requests to them from a node."""

import base64
import hmac
import http.client
import json
import shlex
import subprocess
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote, unquote_plus, urlencode
from xml.etree import ElementTree

from testbed import HEAD_ADDRESS, TOOLS, Testbed, wait_for

BUCKET = "bucket"
DELAY_SECS = 0.02


class Store(ABC):
    """Answers on `port` at once, and on `slow_port` after a delay."""

    scheme: str
    port: int

    def __init__(self, bed: Testbed) -> None:
        self.slow_port = self.port + 1
        self._connections = threading.local()
        home = bed.memory / self.scheme
        (home / "data" / BUCKET).mkdir(parents=True)
        bed.start("head", f"cd {home}; export HOME={home} PATH={TOOLS}/bin:$PATH; {self._command()} >log 2>&1")
        wait_for(self._is_ready, f"the {self.scheme} server", 90)
        proxy = [sys.executable, Path(__file__).with_name("delay_proxy.py"), self.slow_port, self.port, DELAY_SECS]
        bed.start("head", f"ulimit -n $(ulimit -Hn); exec {shlex.join(map(str, proxy))}")
        wait_for(lambda: bed.succeeds("head", f": </dev/tcp/127.0.0.1/{self.slow_port}"), "the delay proxy")

    def url(self, prefix: str) -> str:
        return f"{self.scheme}://{BUCKET}/{prefix}"

    def request(self, method: str, target: str, body: bytes | None = None, **headers: str) -> bytes:
        if not hasattr(self._connections, "open"):
            self._connections.open = http.client.HTTPConnection(HEAD_ADDRESS, self.port)
        connection: http.client.HTTPConnection = self._connections.open
        for is_last_try in (False, True):  # the server may have closed an idle connection
            try:
                connection.request(method, target, body, {k.replace("_", "-"): v for k, v in headers.items()})
                response = connection.getresponse()
                break
            except ConnectionError:
                connection.close()
                if is_last_try:
                    raise
        content = response.read()
        if response.status >= 300:
            raise (FileNotFoundError if response.status == 404 else OSError)(f"{method} {target}: {content!r}")
        return content

    def get(self, key: str) -> bytes:
        return self.request("GET", self._target(key))

    def put(self, key: str, content: bytes) -> None:
        self.request("PUT", self._target(key), content, x_ms_blob_type="BlockBlob")

    def delete(self, key: str) -> None:
        self.request("DELETE", self._target(key))

    @abstractmethod
    def sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        """Each key that starts with the prefix, and its size."""

    @abstractmethod
    def environment(self, endpoint: str) -> dict[str, str]:
        """The variables that lead the cloud's own tools to this store, at HOST:PORT."""

    @abstractmethod
    def _command(self) -> str: ...

    @abstractmethod
    def _target(self, key: str) -> str: ...

    @abstractmethod
    def _prepare(self) -> None: ...

    def _is_ready(self) -> bool:
        try:
            self._prepare()
        except (OSError, subprocess.CalledProcessError):
            return False
        return True


class S3(Store):
    """MinIO. The bucket is open to unsigned requests, and still refuses wrong keys."""

    scheme, port = "s3", 9000
    USER, SECRET = "testbed", "testbed-secret"

    def environment(self, endpoint: str) -> dict[str, str]:
        keys = {"AWS_ACCESS_KEY_ID": self.USER, "AWS_SECRET_ACCESS_KEY": self.SECRET}
        return keys | {"AWS_REGION": "us-east-1", "AWS_ENDPOINT_URL": f"http://{endpoint}"}

    def sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        query = {"list-type": "2", "encoding-type": "url", "prefix": prefix}
        while True:
            page = ElementTree.fromstring(self.request("GET", f"/{BUCKET}?{urlencode(query)}"))
            for item in page.iterfind("{*}Contents"):
                yield unquote_plus(item.findtext("{*}Key", "")), int(item.findtext("{*}Size", ""))
            if not (token := page.findtext("{*}NextContinuationToken")):
                return
            query["continuation-token"] = token

    def _command(self) -> str:
        keys = f"MINIO_ROOT_USER={self.USER} MINIO_ROOT_PASSWORD={self.SECRET}"
        return f"{keys} MINIO_UPDATE=off MINIO_BROWSER=off exec minio server --address :{self.port} data"

    def _target(self, key: str) -> str:
        return f"/{BUCKET}/{quote(key)}"

    def _prepare(self) -> None:
        resources = [f"arn:aws:s3:::{BUCKET}", f"arn:aws:s3:::{BUCKET}/*"]
        rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:*", "Resource": resources}
        policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
        signing = ["--aws-sigv4", "aws:amz:us-east-1:s3", "-u", f"{self.USER}:{self.SECRET}"]
        request = ["-X", "PUT", "-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "-d", policy]
        url = f"http://{HEAD_ADDRESS}:{self.port}/{BUCKET}?policy="
        subprocess.run(["curl", "-q", "-sf", "--noproxy", "*", *signing, *request, url], check=True)


class Gcs(Store):
    """fake-gcs-server, which ignores most preconditions."""

    scheme, port = "gs", 4443

    def environment(self, endpoint: str) -> dict[str, str]:
        return {"STORAGE_EMULATOR_HOST": f"http://{endpoint}"}

    def get(self, key: str) -> bytes:
        return self.request("GET", f"{self._target(key)}?alt=media")

    def put(self, key: str, content: bytes) -> None:
        self.request("POST", f"/upload/storage/v1/b/{BUCKET}/o?uploadType=media&name={quote(key, safe='')}", content)

    def sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        query = {"prefix": prefix}
        while True:
            page = json.loads(self.request("GET", f"/storage/v1/b/{BUCKET}/o?{urlencode(query)}"))
            yield from ((item["name"], int(item.get("size", 0))) for item in page.get("items", []))
            if "nextPageToken" not in page:
                return
            query["pageToken"] = page["nextPageToken"]

    def _command(self) -> str:
        public = f"{HEAD_ADDRESS}:{self.port + 1}"
        return (
            f"exec fake-gcs-server -scheme http -port {self.port} -backend memory -data data -log-level error "
            f"-public-host {public} -external-url http://{public}"
        )

    def _target(self, key: str) -> str:
        return f"/storage/v1/b/{BUCKET}/o/{quote(key, safe='')}"

    def _prepare(self) -> None:
        self.request("GET", f"/storage/v1/b/{BUCKET}")


class Azure(Store):
    """Azurite."""

    scheme, port = "az", 10000
    ACCOUNT, KEY = "testbed", base64.b64encode(b"testbed-secret").decode()

    def environment(self, endpoint: str) -> dict[str, str]:
        text = f"AccountName={self.ACCOUNT};AccountKey={self.KEY};BlobEndpoint=http://{endpoint}/{self.ACCOUNT}"
        return {"AZURE_STORAGE_CONNECTION_STRING": f"DefaultEndpointsProtocol=http;{text}"}

    def sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        query = {"restype": "container", "comp": "list", "prefix": prefix}
        while True:
            page = ElementTree.fromstring(self.request("GET", f"{self._target('')}&{urlencode(query)}"))
            for blob in page.iter("Blob"):
                yield blob.findtext("Name", ""), int(blob.findtext("Properties/Content-Length", ""))
            if not (marker := page.findtext("NextMarker")):
                return
            query["marker"] = marker

    def _command(self) -> str:
        return (
            f"AZURITE_ACCOUNTS={self.ACCOUNT}:{self.KEY} exec azurite-blob --blobHost 0.0.0.0 --blobPort {self.port} "
            "--inMemoryPersistence --disableTelemetry --silent"
        )

    def _target(self, key: str) -> str:
        rights, expiry, version = "rwdlac", "2100-01-01T00:00:00Z", "2019-12-12"
        signed = f"{self.ACCOUNT}\n{rights}\nb\nsco\n\n{expiry}\n\n\n{version}\n"
        signature = base64.b64encode(hmac.digest(base64.b64decode(self.KEY), signed.encode(), "sha256"))
        query = urlencode({"sv": version, "ss": "b", "srt": "sco", "sp": rights, "se": expiry, "sig": signature})
        return f"/{self.ACCOUNT}/{BUCKET}{'/' if key else ''}{quote(key)}?{query}"

    def _prepare(self) -> None:
        self.request("PUT", f"{self._target('')}&restype=container")
