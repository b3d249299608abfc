"""Downloads, against a server on loopback that stands in for both the Hub and a proxy."""

import hashlib
import http.server
import threading

import huggingface_hub.constants
import pytest

from faceage_jax import UserError
from faceage_jax.faces import yunet
from faceage_jax.io import hub

PUBLISHED = hub.Published("maker/tower", hashlib.sha256(b"data").hexdigest(), "a" * 40)


class Handler(http.server.BaseHTTPRequestHandler):
    """As the Hub, it has every file. As a proxy, it refuses."""

    def do_HEAD(self, status=200):
        self.server.requests.append(self.path)
        self.send_response(status)
        for header in (("X-Repo-Commit", "a" * 40), ("ETag", '"b"'), ("Content-Length", 4 * (status == 200))):
            self.send_header(*header)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"data")

    def do_CONNECT(self):
        self.do_HEAD(403)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.address = [], f"127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    settings = {"HF_HUB_CACHE": str(tmp_path / "cache[1]"), "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": 1}
    for name, value in settings.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    for name in ("FACEAGE_DETECTOR", "FACEAGE_WEIGHTS"):
        monkeypatch.delenv(name, raising=False)
    connect(monkeypatch, server, through_proxy=False)
    yield server
    huggingface_hub.close_session()
    server.shutdown()


def connect(monkeypatch, server, through_proxy):
    endpoint = f"{'https' if through_proxy else 'http'}://{server.address}"
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setenv("https_proxy", f"http://{server.address}")
    monkeypatch.setenv("no_proxy", "" if through_proxy else "*")
    huggingface_hub.close_session()
    server.requests.clear()


@pytest.mark.parametrize("revision", [None, "a" * 40, "c" * 40])
def test_a_cached_file_with_the_checksum_needs_no_request(server, revision):
    hub.download("maker/tower", hub.WEIGHTS, remedy="")
    server.requests.clear()
    assert hub.checked_weights(PUBLISHED._replace(revision=revision)).read_bytes() == b"data"
    assert server.requests == []


def test_a_timeout_of_decades_does_not_overflow(server, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    assert hub.download("maker/tower", hub.WEIGHTS, remedy="").read_bytes() == b"data"


def test_a_cached_file_with_another_checksum_is_passed_over(server, tmp_path):
    (stale := tmp_path / "cache[1]/models--maker--tower/snapshots" / ("0" * 40)).mkdir(parents=True)
    (stale / hub.WEIGHTS).write_bytes(b"other")
    assert hub.checked_weights(PUBLISHED).read_bytes() == b"data"


def test_behind_a_proxy_that_refuses_only_uncached_files_fail(server, monkeypatch):
    hub.download("maker/ages", "model.json", remedy="")
    connect(monkeypatch, server, through_proxy=True)
    assert hub.download("maker/ages", "model.json", remedy="").read_bytes() == b"data"
    assert set(server.requests) == {server.address}
    with pytest.raises(UserError, match=r"ProxyError.*set FACEAGE_WEIGHTS"):
        hub.checked_weights(PUBLISHED)


def test_the_detector_is_pinned_and_checked(server):
    with pytest.raises(UserError, match="does not have the SHA-256 8f2383e4"):
        yunet.YuNet()
    assert f"/resolve/{yunet.PUBLISHED.revision}/{yunet.HUB_FILE}" in server.requests[0]


def test_the_detector_is_fetched_before_the_large_weights(server, monkeypatch, faceage):
    connect(monkeypatch, server, through_proxy=True)
    status, _, err = faceage("predict", "photo.jpg")
    assert status != 0
    assert f"Could not get {yunet.HUB_FILE}" in err
    assert "FACEAGE_DETECTOR" in err
