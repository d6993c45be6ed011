"""A model hub on loopback, with a second server as its storage. Both misbehave on request."""

import hashlib
import json
import os
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pytest

NAME = "owner/model"
PAGE = 3  # entries of a listing


@dataclass
class Request:
    server: str  # "hub" or "storage"
    path: str
    range: str | None
    authorization: str | None
    proxied: bool
    at: float = field(default_factory=time.monotonic)

    @property
    def for_weights(self) -> bool:
        return self.server == "storage"


@dataclass(frozen=True)
class Answer:
    status: int  # 0 hangs up without a word
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""
    cut: int | None = None  # hangs up after this many bytes of the body
    stall: bool = False  # keeps silent in place of hanging up
    pause: float = 0  # seconds before each 64 KiB
    announce_length: bool = True
    ready: Callable[[], bool] = lambda: True  # it is held back until then

    def but(self, **changes: Any) -> "Answer":
        return replace(self, **changes)


Fault = Callable[[Request, Answer], Answer]


def refuse(status: int, code: str = "", message: str = "") -> Answer:
    return Answer(status, {"X-Error-Code": code, "X-Error-Message": message}, b'{"error": "no"}')


class Hub:
    """Serves one model. Weights are redirected to signed addresses, as the real hub's are."""

    def __init__(self, home: Path) -> None:
        self.home = home
        self.kind = "models"  # or "datasets"
        self.commits: dict[str, dict[str, bytes]] = {}
        self.branches: dict[str, str] = {}
        self.listings: dict[str, list[dict[str, Any]]] = {}
        self.addresses: dict[str, str] = {}
        self.requests: list[Request] = []
        self.sent = 0  # bytes of bodies
        self.at_once = self.most_at_once = 0  # answers being sent
        self.signature = 0  # addresses signed with an earlier one have expired
        self.fault: Fault = lambda _request, answer: answer
        self.lock = threading.Lock()
        self.closing = threading.Event()

    def publish(self, folder: Path, branch: str = "main") -> str:
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        commit = hashlib.sha1(f"{len(self.commits)}".encode()).hexdigest()
        self.commits[commit], self.branches[branch] = files, commit
        self.listings[commit] = [{"type": "directory", "path": "code", "size": 0}]
        self.listings[commit] += [_entry(name, data) for name, data in sorted(files.items())]
        return commit

    def environment(self, **more: object) -> dict[str, str]:
        """For a client that knows no hub, cache, token or proxy but ours."""
        kept = {
            name: value
            for name, value in os.environ.items()
            if not name.upper().startswith(("HF_", "HUGGING", "TRANSFORMERS_")) and "PROXY" not in name.upper()
        }
        ours = {"HF_ENDPOINT": self.addresses["hub"], "HF_HOME": self.home, "HF_HUB_DOWNLOAD_TIMEOUT": 20} | more
        return kept | {name: str(value) for name, value in ours.items()}

    def adopt_environment(self, patch: pytest.MonkeyPatch) -> None:
        """Makes this process such a client."""
        wanted = self.environment()
        for name in os.environ.keys() - wanted.keys():
            patch.delenv(name)
        for name, value in wanted.items():
            patch.setenv(name, value)

    def answer(self, request: Request) -> Answer:
        address = urlsplit(request.path)
        query = {key: values[0] for key, values in parse_qs(address.query).items()}
        parts = [unquote(part) for part in address.path.split("/")[1:]]
        if request.server == "storage":
            expired = int(query["signature"]) < self.signature
            return Answer(403) if expired else _part(self.commits[parts[0]]["/".join(parts[1:])], request.range)
        if parts[:4] == ["api", self.kind, *NAME.split("/")]:
            return self._describe(parts[5]) if parts[4] == "revision" else self._list(parts[5], query)
        if self.kind == "datasets":
            parts = parts[1:] if parts[0] == self.kind else []
        if parts[:3] != [*NAME.split("/"), "resolve"]:
            return refuse(401, message="Invalid username or password.")
        commit, name = parts[3], "/".join(parts[4:])
        if _is_large(name):
            location = f"{self.addresses['storage']}/{commit}/{quote(name)}?signature={self.signature}"
            return Answer(302, {"Location": location, "X-Repo-Commit": commit}, b"Found")
        if "cached" not in query:
            return Answer(307, {"Location": address.path + "?cached=1"})
        return _part(self.commits[commit][name], request.range)

    def _describe(self, revision: str) -> Answer:
        commit = revision if revision in self.commits else self.branches.get(revision)
        return Answer(200, body=json.dumps({"sha": commit}).encode()) if commit else refuse(404, "RevisionNotFound")

    def _list(self, commit: str, query: dict[str, str]) -> Answer:
        entries, start = self.listings[commit], int(query.get("cursor", 0))
        following = f'<{self.addresses["hub"]}/api/{self.kind}/{NAME}/tree/{commit}?cursor={start + PAGE}>; rel="next"'
        headers = {"Link": following} if start + PAGE < len(entries) else {}
        return Answer(200, headers, json.dumps(entries[start : start + PAGE]).encode())


def _is_large(name: str) -> bool:
    return name.endswith((".safetensors", ".bin", ".gguf"))


def _entry(name: str, data: bytes) -> dict[str, Any]:
    git_hash = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    large = {"lfs": {"oid": hashlib.sha256(data).hexdigest(), "size": len(data)}} if _is_large(name) else {}
    return {"type": "file", "path": name, "size": len(data), "oid": git_hash, **large}


def _part(data: bytes, wanted: str | None) -> Answer:
    if not wanted:
        return Answer(200, body=data)
    first, last = map(int, wanted.removeprefix("bytes=").split("-"))
    return Answer(206, {"Content-Range": f"bytes {first}-{last}/{len(data)}"}, data[first : last + 1])


def _handler(hub: Hub, server: str) -> type[BaseHTTPRequestHandler]:
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def handle(self) -> None:
            with suppress(ConnectionError, ssl.SSLError):
                super().handle()

        def do_GET(self) -> None:
            # As a proxy, either server stands in for the one that the address names.
            proxied = not self.path.startswith("/")
            named = "storage" if self.path.startswith(hub.addresses["storage"] + "/") else "hub"
            request = Request(
                named if proxied else server, self.path, self.headers["Range"], self.headers["Authorization"], proxied
            )
            with hub.lock:
                hub.requests.append(request)
                answer = hub.fault(request, hub.answer(request))
                hub.sent += len(answer.body[: answer.cut])
                hub.at_once += 1
                hub.most_at_once = max(hub.most_at_once, hub.at_once)
            while not answer.ready() and not hub.closing.wait(0.005):
                pass
            self.close_connection = not answer.status or answer.cut is not None or not answer.announce_length
            if answer.status:
                self.send_answer(answer)
            with hub.lock:
                hub.at_once -= 1
            if answer.stall:
                hub.closing.wait()

        def send_answer(self, answer: Answer) -> None:
            self.send_response(answer.status)
            length = {"Content-Length": str(len(answer.body))} if answer.announce_length else {}
            for name, value in (length | answer.headers).items():
                self.send_header(name, value)
            self.end_headers()
            body = answer.body[: answer.cut]
            for start in range(0, len(body), 65536):
                time.sleep(answer.pause)
                self.wfile.write(body[start : start + 65536])

        def log_message(self, format: str, *args: Any) -> None:
            pass

    return Handler


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def serving(home: Path, tls: ssl.SSLContext | None = None) -> Iterator[Hub]:
    """`home` is for the client's cache."""
    hub = Hub(home)
    servers = {name: _Server(("127.0.0.1", 0), _handler(hub, name)) for name in ("hub", "storage")}
    for name, server in servers.items():
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        hub.addresses[name] = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield hub
    finally:
        hub.closing.set()
        for server in servers.values():
            server.shutdown()
            server.server_close()
