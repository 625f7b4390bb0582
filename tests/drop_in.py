"""Runs one command line of gcsfuse's on the real program, or on Forebay under its names."""

import json
from pathlib import Path
from typing import Any
from urllib.parse import quote

from harness import Forebay, Mount, Result
from origins import Bucket
from stores import BUCKET
from testbed import HEAD_ADDRESS, TOOLS

NAMES = ["gcsfuse", "mount.gcsfuse", "mount.fuse.gcsfuse"]
REAL = TOOLS / "bin/gcsfuse"


class DropIn:
    def __init__(self, forebay: Forebay, binary: Path, bucket: Bucket) -> None:
        self.forebay, self.bucket, self.links = forebay, bucket, forebay.home / "sbin"
        self.links.mkdir()
        for name in NAMES:
            (self.links / name).symlink_to(binary)
        # The emulator serves the real program's reads only at its public address.
        self.endpoint = f"http://{HEAD_ADDRESS}:{bucket.store.slow_port}/storage/v1/"
        self.access = [f"--custom-endpoint={self.endpoint}", "--anonymous-access", "--disable-autoconfig"]

    def call(self, *arguments: object, real: bool = False, check: bool = True, **options: Any) -> Result:
        program = REAL if real else self.links / "gcsfuse"
        return self.forebay.finish(self.forebay.spawn(program, *arguments, root=True, **options), check)

    def mount(self, *flags: object, real: bool = False, prefix: str = "", **options: Any) -> Mount:
        """Root's mount of the test's part of the bucket."""
        path, inner = self.forebay.mount_point(), f"--only-dir={self.bucket.prefix}{prefix}"
        self.call(*self.access, "--enable-hns=false", inner, *flags, BUCKET, path, real=real, **options)
        return Mount(self.forebay, path, root=True)

    def put(self, name: str, content: bytes = b"", **fields: object) -> None:
        """Stores an object with these fields of the JSON API."""
        description = json.dumps({"name": self.bucket.prefix + name, **fields})
        head = (
            f"--cut\r\nContent-Type: application/json\r\n\r\n{description}\r\n--cut\r\nContent-Type: text/plain\r\n\r\n"
        )
        body, kind = head.encode() + content + b"\r\n--cut--\r\n", "multipart/related; boundary=cut"
        target = f"/upload/storage/v1/b/{BUCKET}/o?uploadType=multipart"
        self.bucket.store.request("POST", target, body, content_type=kind)

    def objects(self, prefix: str = "") -> dict[str, Any]:
        """Each object's description, markers too, by its name."""
        root = self.bucket.prefix + prefix
        page = json.loads(self.bucket.store.request("GET", f"/storage/v1/b/{BUCKET}/o?prefix={quote(root)}"))
        return {item["name"].removeprefix(root): item for item in page.get("items", [])}
