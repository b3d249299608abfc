"""As much of Google Cloud Storage's JSON API as gcsfs uses, in memory and on loopback, with faults to order."""

import collections
import dataclasses
import http.server
import json
import re
import sys
import threading
from urllib.parse import parse_qsl, unquote, urlsplit

NAME = "bucket"


def environment(port):
    """For every client, should one come to be used. None of it looks for credentials or a metadata server."""
    address = f"http://127.0.0.1:{port}"
    return {
        "STORAGE_EMULATOR_HOST": address,
        "CLOUD_STORAGE_EMULATOR_ENDPOINT": address,
        "TENSORSTORE_GCS_HTTP_URL": address,
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "FSSPEC_GCS": '{"token":"anon"}',
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "NO_GCE_CHECK": "true",
    }


@dataclasses.dataclass
class Fault:
    pattern: str  # Searched for in the request's entry in the log.
    status: int | None  # None drops the connection, once `release` is set.
    times: float = 1
    hit: threading.Event = dataclasses.field(default_factory=threading.Event)
    release: threading.Event = dataclasses.field(default_factory=threading.Event)


class Bucket(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, port):
        super().__init__(("127.0.0.1", port), _Handler)
        self.objects, self.faults, self.log = {}, [], []  # An entry of the log is like "read data/a.json".
        self.refused, self.lock = collections.Counter(), threading.Lock()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def fail(self, *fault):
        self.faults.append(Fault(*fault))
        return self.faults[-1]

    def names(self, prefix):
        return sorted(name for name in list(self.objects) if name.startswith(prefix))

    def handle_error(self, *request):
        if not isinstance(sys.exception(), ConnectionError):  # A killed client leaves one.
            super().handle_error(*request)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        url, bucket = urlsplit(self.path), self.server
        self.query, self.body = dict(parse_qsl(url.query)), self.rfile.read(int(self.headers["Content-Length"] or 0))
        route = re.fullmatch(r"(/upload|/download)?/storage/v1/b/([^/]+)(/o)?/?([^/]*)", url.path)
        if not route or route[2] != NAME:
            return self.reply(404)
        name = unquote(route[4]) or self.query.get("name") or self.query.get("prefix", "")
        if self.query.get("uploadType") == "multipart":
            _, about, content, _ = (b"\n" + self.body).split(f"\n--{self.headers.get_boundary()}".encode())
            name, self.body = json.loads(about.split(b"\n\n", 1)[1])["name"], content.split(b"\n\n", 1)[1]
        if self.command == "GET":
            action = "read" if route[1] else "describe" if route[4] else "list"
        else:
            action = "write" if route[1] else "delete"
        with bucket.lock:
            bucket.log.append(entry := f"{action} {name}")
            fault = next((each for each in bucket.faults if each.times and re.search(each.pattern, entry)), None)
            if fault:
                fault.times -= 1
                bucket.refused[fault.status] += 1
                fault.hit.set()
        if fault and fault.status is None:
            fault.release.wait()
            self.close_connection = True
        elif fault:
            self.reply(fault.status)
        elif action not in ("list", "write") and name not in bucket.objects:
            self.reply(404)
        else:
            getattr(self, action)(name)

    do_POST = do_DELETE = do_GET

    def about(self, name):
        return {"kind": "storage#object", "bucket": NAME, "name": name, "size": len(self.server.objects.get(name, b""))}

    def describe(self, name):
        self.reply(200, self.about(name))

    def read(self, name):
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "bytes=0-")
        self.reply(200, self.server.objects[name][int(span[1]) : int(span[2]) + 1 if span[2] else None])

    def list(self, prefix):
        names = self.server.names(prefix)
        deep = [name for name in names if self.query.get("delimiter") and "/" in name[len(prefix) :]]
        folders = sorted({name[: name.index("/", len(prefix)) + 1] for name in deep})
        items = [self.about(name) for name in names if name not in deep]
        self.reply(200, {"kind": "storage#objects", "items": items, "prefixes": folders})

    def write(self, name):
        self.server.objects[name] = self.body
        self.describe(name)

    def delete(self, name):
        del self.server.objects[name]
        self.reply(200)

    def reply(self, status, content=b""):
        if status >= 400:
            content = {"error": {"code": status, "message": self.responses[status][0]}}
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content)
