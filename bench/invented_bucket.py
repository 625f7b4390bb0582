"""Answers GCS's listings for a bucket that is nowhere stored: invented_bucket.py PORT OBJECTS"""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

NAMES_PER_DIRECTORY = 5000


def listing(prefix: str) -> str:
    if not prefix:
        return json.dumps({"prefixes": [f"class{n:05}/" for n in range(int(sys.argv[2]) // NAMES_PER_DIRECTORY)]})
    rest = '"size":"110000","generation":"1798899848520664","updated":"2026-01-02T03:04:05.678Z"'
    items = (f'{{"name":"{prefix}{prefix[:-1]}_{n:08}.JPEG",{rest}}}' for n in range(NAMES_PER_DIRECTORY))
    return f'{{"items":[{",".join(items)}]}}'


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        target = urlsplit(self.path)
        is_listing = target.path.endswith("/o")
        body = listing(dict(parse_qsl(target.query)).get("prefix", "")).encode() if is_listing else b"{}"
        self.send_response_only(200 if is_listing else 404)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer(("", int(sys.argv[1])), Handler).serve_forever()
