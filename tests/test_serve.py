"""`faceage serve`, in real processes on loopback."""

import contextlib
import http.client
import io
import json
import os
import re
import socket
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from faceage_jax.commands import flags

# The command with a stand-in network, whose age is the photo's brightness. Any file that it writes shows in its log.
WITH_A_STAND_IN = """
import contextlib, dataclasses, os, sys
import numpy as np
from faceage_jax import cli
from faceage_jax.commands import loading, serve
from faceage_jax.distribution import Estimate, ModelOutput
from faceage_jax.faces.align import Alignment
from faceage_jax.faces.quality import Quality
from faceage_jax.scoring.out_of_distribution import OodRecord
from faceage_jax.stored import model_info

builtin = model_info.load("builtin")
model = dataclasses.replace(builtin, alignment=Alignment(sys.argv[1]), ood=OodRecord(poor=Quality(0, 0)))

class BrightnessAsAge:
    def predict(self, faces):
        ages = faces.mean((1, 2, 3)).clip(0, 120)
        assert 99 not in ages, "a fault in the network"
        bells = np.exp(-np.square(model.scale.bins - ages[:, None]) / 50)
        return ModelOutput(Estimate(ages, bells / bells.sum(1, keepdims=True)), np.zeros((len(faces), 8)))

def report_writing(event, details):
    if event.startswith("tempfile.") or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)):
        print("It writes", details, file=sys.stderr)

sys.dont_write_bytecode = True
sys.addaudithook(report_writing)
serve.read_model = lambda *_: model
loading.estimator = lambda *given, **options: contextlib.nullcontext(
    loading.AgeEstimator(*given, backend=BrightnessAsAge(), **options)
)
cli.main(["serve", *sys.argv[2:]])
"""
FORM = {"Content-Type": "multipart/form-data; boundary=edge"}


class Served:
    """A server on a free port. It must end with status 0 on SIGTERM, and `log` then has all that it printed."""

    def __init__(self, *options, stand_in=None):
        command = ["-c", WITH_A_STAND_IN, stand_in] if stand_in else ["-m", "faceage_jax", "serve"]
        argv = [sys.executable, *command, "--port=0", *options]
        self.process = subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        self.log = ""
        while not (found := re.search(r"Listening on http://(.+):(\d+)", self.log)):
            line = self.process.stdout.readline()
            assert line, self.log
            self.log += line
        self.address = found[1], int(found[2])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.log += self.process.communicate(timeout=120)[0]
        assert self.process.returncode == 0, self.log

    def request(self, body=None, path="/v1/predict", headers=None):
        with contextlib.closing(http.client.HTTPConnection(*self.address, timeout=60)) as connection:
            connection.request("GET" if body is None else "POST", path, body, headers or {})
            reply = connection.getresponse()
            return reply.status, json.load(reply)

    def megabytes(self, field="VmRSS"):
        if sys.platform != "linux":
            pytest.skip("Memory is read from /proc")
        return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[0]) / 1000

    def begin_upload(self, length):
        """Sends only the headers, and returns the socket once the server has taken the request."""
        upload = socket.create_connection(self.address, timeout=60)
        upload.sendall(b"POST /v1/predict HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\n")
        upload.sendall(b"Content-Length: %d\r\n\r\n" % length)
        assert upload.recv(25) == b"HTTP/1.1 100 Continue\r\n\r\n"
        return upload


def reply_to(upload, rest=b""):
    with upload:
        upload.sendall(rest)
        (reply := http.client.HTTPResponse(upload)).begin()
        return reply.status, json.load(reply)


def grey(level, side=64, kind="PNG"):
    Image.new("RGB", (side, side), (level,) * 3).save(file := io.BytesIO(), kind)
    return file.getvalue()


def form(*parts):
    """Each part is the end of its Content-Disposition, and its content."""
    start = b"--edge\r\nContent-Disposition: form-data; %s\r\n\r\n%s\r\n"
    return b"".join(start % (names.encode(), content) for names, content in parts) + b"--edge--\r\n"


def as_file(content, name="a.png"):
    return f'name="photo"; filename="{name}"', content


def claiming(side):
    """A small PNG file whose header claims this size."""
    header = b"IHDR" + struct.pack(">II", side, side) + (content := grey(0))[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.fixture(scope="module")
def server():
    with Served("--max_megabytes=4", "--max_megapixels=2", stand_in="none") as server:
        yield server
    *_, last = server.log.splitlines()
    assert last.startswith("Listening"), "A request made it write a file or a log"


def test_it_listens_on_loopback_and_describes_its_model(server):
    assert server.address[0] == "127.0.0.1"
    assert server.request(path="/health")[0] == 200
    status, model = server.request(path="/v1/model")
    assert (status, model["name"], model["calibration"]["calibrated"]) == (200, "builtin", True)
    assert isinstance(model["terms"], list)
    assert "estimates_by_age" not in json.dumps(model)


def test_a_body_and_a_form_give_the_same_answer(server):
    photo, path = grey(70, 1000, "BMP"), "/v1/predict?at_least=18&at_least=90&age_check=18&false_accepts=0.05"
    status, reply = server.request(photo, path, {"Content-Type": "application/x-www-form-urlencoded"})  # As curl sends.
    (face,) = reply["faces"]
    assert (status, reply["path"], reply["age_check"]["result"]) == (200, None, "pass")
    assert face["p_at_least_90"] < 0.5 < face["p_at_least_18"]
    body = form(('name="token"', b"1"), as_file(photo, "me.bmp"))
    assert server.request(body, path, FORM) == (200, reply | {"path": "me.bmp"})
    assert server.request(grey(10), path)[1]["age_check"]["result"] == "refer"


def test_each_of_many_clients_gets_its_own_answer(server):
    def ask(level):
        return server.request(form(as_file(grey(level), level)), headers=FORM)

    levels = range(20, 90)
    with ThreadPoolExecutor(16) as clients:
        assert list(clients.map(ask, levels)) == (in_turn := list(map(ask, levels)))
    assert [reply["path"] for _, reply in in_turn] == list(map(str, levels))
    assert np.all(np.diff([reply["faces"][0]["age"] for _, reply in in_turn]) > 0)


BAD = {
    "empty": (b"", "", {}, 400, "no photo"),
    "text": (b"name,age", "", {}, 422, "not a JPEG"),
    "a path": (os.fsencode(__file__), "", {}, 422, "not a JPEG"),
    "truncated": (grey(9, 500, "JPEG")[:900], "", {}, 422, "truncated"),
    "pixels": (grey(9, 1500), "", {}, 413, "2 megapixels"),
    "many pixels": (claiming(15_800), "", {}, 413, "2 megapixels"),
    "too many for Pillow": (claiming(60_000), "", {}, 413, "2 megapixels"),
    "bytes": (bytes(4_000_001), "", {}, 413, "4 MB"),
    "chunks": ([bytes(1_000_000)] * 5, "", {}, 413, "4 MB"),
    "a file in chunks": ([form(as_file(bytes(4_000_001)))], "", FORM, 413, "4 MB"),
    "fields in chunks": ([form(*[('name="a"', bytes(1_500_000))] * 3)], "", FORM, 413, "4 MB"),
    "compressed": (zlib.compress(grey(9)), "", {"Content-Encoding": "deflate"}, 422, "not a JPEG"),
    "no file": (form(('name="photo"', b"a.png")), "", FORM, 400, "no photo"),
    "two files": (form(*[as_file(grey(9))] * 2), "", FORM, 400, "one file"),
    "an option in the form": (form(as_file(grey(9)), ('name="age_check"', b"18")), "", FORM, 400, "in the query"),
    "half a form": (form(as_file(grey(9)))[:-20], "", FORM, 400, "malformed"),
    "no boundary": (grey(9), "", {"Content-Type": "multipart/form-data"}, 400, "malformed"),
    "misspelt": (grey(9), "age-check=18", {}, 400, "age-check"),
    "not a number": (grey(9), "age_check=adult", {}, 400, "age_check"),
    "not an age": (grey(9), "at_least=500", {}, 400, "at least 500"),
    "not a share": (grey(9), "age_check=18&false_accepts=5", {}, 400, "between 0 and 1"),
    "two limits": (grey(9), "age_check=5&age_check=18", {}, 400, "only once"),
    "two rates": (grey(9), "age_check=18&false_accepts=0.9&false_accepts=0.01", {}, 400, "only once"),
    "no check": (grey(9), "false_accepts=0.05", {}, 400, "needs age_check"),
}


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_request_is_told_the_cause(server, kind):
    body, query, headers, expected, cause = BAD[kind]
    status, reply = server.request(body, f"/v1/predict?{query}", headers)
    assert (status, list(reply)) == (expected, ["error"])
    assert cause in reply["error"]


def test_refusing_a_huge_webp_file_takes_no_memory(server):
    Image.new("RGB", (64, 64)).save(file := io.BytesIO(), "WEBP", lossless=True)
    photo = file.getvalue()[:21] + struct.pack("<I", 9999 << 14 | 9999) + file.getvalue()[25:]  # 10,000 x 10,000 px.
    before = server.megabytes("VmHWM")
    assert [server.request(photo)[0] for _ in range(3)] == [413] * 3
    assert server.megabytes("VmHWM") < before + 50


def test_idle_connections_keep_no_photos(server):
    before = server.megabytes()
    with contextlib.ExitStack() as still_open:
        for start in [grey(30), claiming(15_800), b"not an image"] * 15:
            connection = still_open.enter_context(contextlib.closing(http.client.HTTPConnection(*server.address)))
            connection.request("POST", "/v1/predict", start + bytes(3_900_000))
            connection.getresponse().read()
        assert server.megabytes() < before + 40


def test_broken_http_is_not_logged(server):
    """The fixture checks the log."""
    with socket.create_connection(server.address, timeout=60) as client:
        client.sendall(b"POST /v1/predict HTTP/1.1\r\nHost: a\r\n" + grey(9))
        assert b" 400 " in client.recv(100)
    server.begin_upload(1000).close()
    assert server.request(grey(9))[0] == 200


def test_a_full_server_refuses_and_sigterm_finishes_its_requests():
    with Served("--threads=1", "--max_waiting=1", stand_in="none") as server:
        assert server.request(grey(99))[0] == 500
        photo = grey(30)
        uploads = [server.begin_upload(len(photo)) for _ in range(2)]
        assert server.request(photo)[0] == 503
        assert server.request(path="/health")[0] == 200
        server.process.terminate()
        while server.request(path="/health")[0] != 503:
            pass
        assert [reply_to(upload, photo)[0] for upload in uploads] == [200, 200]
        assert server.process.wait(60) == 0
    assert "a fault in the network" in server.log


def test_a_stalled_upload_gives_up_its_place():
    with Served("--threads=1", "--max_waiting=0", "--max_upload_seconds=1", stand_in="none") as server:
        assert reply_to(server.begin_upload(1000))[0] == 408
        assert server.request(grey(30))[0] == 200


def test_the_limit_on_faces(real_data):
    portrait = np.asarray(Image.open(real_data / "FGNET/images/001A22.JPG").convert("RGB").resize((160, 200)))

    def row_of(count):
        Image.fromarray(np.tile(portrait, (1, count, 1))).save(file := io.BytesIO(), "JPEG")
        return server.request(file.getvalue(), "/v1/predict?age_check=18")

    with Served("--max_faces=2", stand_in="auto") as server:
        assert row_of(2)[1]["age_check"]["reason"] == "several faces"
        status, reply = row_of(3)
        assert (status, "faces than the limit of 2" in reply["error"]) == (413, True)


def test_a_port_that_is_taken_is_one_message(server):
    argv = [sys.executable, "-c", WITH_A_STAND_IN, "none", f"--port={server.address[1]}"]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2
    assert done.stderr.splitlines()[-1].endswith("Choose another --host or --port.")


@pytest.mark.parametrize("flag", ["--max_megabytes=0", "--max_megapixels=nan", "--max_waiting=-1", "--threads=0"])
def test_a_limit_that_makes_no_sense_is_refused(flag, capsys):
    with pytest.raises(SystemExit):
        flags.parse(["serve", flag])
    assert "must be at least" in capsys.readouterr().err
