"""Against a hub that misbehaves, the store gives the right bytes or a clear error. store_tool reads every tensor."""

import hashlib
import itertools
import json
import random
import shutil
import ssl
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterator
from email.utils import formatdate
from pathlib import Path

import numpy as np
import pytest

from support.command import execute, tool
from support.folders import contents
from support.hub import NAME, Answer, Fault, Hub, Request, refuse, serving
from support.models import Model
from support.tensors import Tensor

TOKEN = "hf_secret0123"
SIZES = [3_000_000, 7, 0, 900_000, 64, 5_000_001, 300_000, 1_200_000, 2, 2_000_000, 700_000, 900_000]


@pytest.fixture(scope="module")
def model() -> Model:
    """Twice the size of the least read-ahead, in an order unlike that of its files."""
    noise = np.random.default_rng(0)
    tensors = {f"t.{i}": Tensor("U8", noise.integers(0, 256, size, np.uint8)) for i, size in enumerate(SIZES)}
    return Model({"model_type": "noise"}, tensors=tensors)


@pytest.fixture(scope="module")
def folder(model: Model, tmp_path_factory: pytest.TempPathFactory) -> Path:
    path = model.save(tmp_path_factory.mktemp("model"), shards=3)
    (path / "LICENSE a#1%.md").write_text("a name that needs escaping")
    return path


@pytest.fixture(scope="module")
def data(model: Model) -> bytes:
    return b"".join(tensor.raw.tobytes() for tensor in model.tensors.values())


@pytest.fixture
def hub(folder: Path, tmp_path: Path) -> Iterator[Hub]:
    with serving(tmp_path / "home") as server:
        server.publish(folder)
        yield server


def read(hub: Hub, mode: str = "expected", name: str = NAME, **environment: object) -> bytes:
    output = hub.home.with_name("output")
    execute(tool("store_tool"), name, output, mode, env=hub.environment(**environment))
    return output.read_bytes()


def failure(hub: Hub, mode: str = "expected", name: str = NAME, **more: object) -> str:
    environment = hub.environment(**{"BITMILL_HUB_RETRIES": 1, "HF_TOKEN": TOKEN} | more)
    message = execute(tool("store_tool"), name, hub.home.with_name("output"), mode, env=environment, status=1).stderr
    assert NAME in message or name in message
    assert TOKEN not in message
    assert "signature" not in message
    return message


def on_weights(change: Callable[[Answer], Answer], every: int = 1, most: int = 10**9) -> Fault:
    """Spoils every `every`th answer that carries tensors' data, `most` times."""
    count = itertools.count(1)

    def fault(request: Request, answer: Answer) -> Answer:
        if not request.for_weights or len(answer.body) < 10_000:
            return answer
        number = next(count)
        return change(answer) if number % every == 0 and number // every <= most else answer

    return fault


def shifted(answer: Answer) -> Answer:
    first, rest = answer.headers["Content-Range"].removeprefix("bytes ").split("-")
    return answer.but(headers={"Content-Range": f"bytes {int(first) + 1}-{rest}"}, body=bytes(len(answer.body) - 1))


def first_byte(answer: Answer) -> int:
    return int(answer.headers["Content-Range"].removeprefix("bytes ").split("-")[0])


def shortened(answer: Answer) -> Answer:
    first, size = first_byte(answer), answer.headers["Content-Range"].split("/")[1]
    return answer.but(headers={"Content-Range": f"bytes {first}-{first + 499}/{size}"}, body=answer.body[:500])


def zeroed(answer: Answer, **headers: str) -> Answer:
    more = {name.replace("_", "-"): value for name, value in headers.items()}
    return answer.but(headers=answer.headers | more, body=bytes(len(answer.body)))


# What the server does, and what the user is told if it never stops doing so.
FAULTS: dict[str, tuple[Callable[[Answer], Answer], str]] = {
    "drops": (lambda a: Answer(0), "cannot fetch it from 127.0.0.1"),
    "stalls": (lambda a: a.but(cut=100, stall=True), "stalled"),
    "keeps silent": (lambda a: Answer(0, stall=True), "stalled"),
    "truncates": (lambda a: a.but(cut=100), "partial file"),
    "truncates unannounced": (lambda a: a.but(cut=100, announce_length=False), "ended after 100 of"),
    "sends less": (shortened, "status 206"),
    "sends more": (lambda a: a.but(body=bytes(len(a.body) + 1), announce_length=False), "more than was expected"),
    "announces less": (lambda a: a.but(body=bytes(2000)), "announced 2000"),
    "ignores the range": (lambda a: Answer(200, body=bytes(len(a.body))), "ignores requests for a range"),
    "sends another range": (shifted, "the server sent 'bytes"),
    "sends another file": (lambda a: zeroed(a, Content_Range=a.headers["Content-Range"] + "0"), "the server sent"),
    "sends another commit": (lambda a: zeroed(a, X_Repo_Commit="f" * 40), "asked for commit"),
    "compresses": (lambda a: zeroed(a, Content_Encoding="gzip"), "gzip"),
    "fails": (lambda a: Answer(503, body=bytes(200_000)), "status 503"),
    "forbids": (lambda a: Answer(403), "status 403"),
    "rations": (lambda a: Answer(429), "too many requests"),
}


@pytest.mark.parametrize("mode", ["expected", "direct"])
def test_streaming_fetches_each_byte_once_and_stores_nothing(hub: Hub, data: bytes, mode: str) -> None:
    assert read(hub, mode) == data
    assert hub.sent < 1.1 * len(data)
    assert not hub.home.exists()
    assert sum(request.server == "hub" and ".safetensors" in request.path[-12:] for request in hub.requests) == 3


@pytest.mark.parametrize("mode", ["reversed", "twice", "late"])
def test_reads_need_not_be_those_expected(hub: Hub, data: bytes, mode: str) -> None:
    wanted = data[sum(SIZES[: len(SIZES) // 2]) :] if mode == "late" else data
    assert read(hub, mode) == wanted
    assert hub.sent < {"late": 1.2, "twice": 3, "reversed": 5}[mode] * len(wanted)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_passing_fault_changes_no_byte(hub: Hub, data: bytes, fault: str) -> None:
    hub.fault = on_weights(FAULTS[fault][0], every=5, most=2)
    assert read(hub, HF_HUB_DOWNLOAD_TIMEOUT=0.5 if FAULTS[fault][1] == "stalled" else 30) == data


@pytest.mark.parametrize("fault", FAULTS)
def test_a_lasting_fault_is_named(hub: Hub, fault: str) -> None:
    change, cause = FAULTS[fault]
    hub.fault = on_weights(change)
    for seconds in (0.5, 5, 50) if cause == "stalled" else (50,):  # a busy server also stalls on what is not spoiled
        message = failure(hub, BITMILL_HUB_RETRIES=0, HF_HUB_DOWNLOAD_TIMEOUT=seconds)
        if f"{NAME}/model-0000" in message:
            break
    assert cause in message
    assert f"{NAME}/model-0000" in message


def test_a_cut_answer_is_continued_and_not_repeated(hub: Hub, data: bytes) -> None:
    hub.fault = on_weights(lambda answer: answer.but(cut=len(answer.body) * 2 // 3))
    assert read(hub, BITMILL_HUB_RETRIES=0) == data
    assert hub.sent < 1.1 * len(data)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 21))])
def test_faults_at_random_on_every_kind_of_request(hub: Hub, data: bytes, seed: int) -> None:
    """Each request has its own dice, so their order does not matter; and its third try always succeeds."""
    tries: Counter[str] = Counter()

    def fault(request: Request, answer: Answer) -> Answer:
        wanted = f"{request.server} {request.path} {(request.range or '').partition('-')[2]}"
        tries[wanted] += 1
        dice = random.Random(f"{seed} {wanted} {tries[wanted]}")
        cut = answer.but(cut=dice.randrange(len(answer.body) + 1))
        spoiled = dice.choice([Answer(0), Answer(502), cut, answer.but(pause=0.01), *[answer] * 20])
        return spoiled if tries[wanted] < 3 else answer

    hub.fault = fault
    assert read(hub, "download" if seed % 2 else "expected") == data


def test_expired_addresses_are_renewed(hub: Hub, data: bytes) -> None:
    def expire(answer: Answer) -> Answer:
        hub.signature += 1
        return answer

    hub.fault = on_weights(expire, every=8)
    assert read(hub) == data
    assert hub.signature >= 3


@pytest.mark.parametrize("headers", [{"Retry-After": "1"}, {"RateLimit": '"api";r=0;t=1'}])
def test_a_request_to_wait_is_honoured(hub: Hub, data: bytes, headers: dict[str, str]) -> None:
    hub.fault = lambda _request, answer: Answer(429, headers) if len(hub.requests) == 1 else answer
    assert read(hub) == data
    assert hub.requests[1].at - hub.requests[0].at >= 1


def test_a_request_to_wait_until_a_date_is_honoured(hub: Hub, data: bytes) -> None:
    def pause(_request: Request, answer: Answer) -> Answer:
        until = formatdate(time.time() + 3, usegmt=True)  # in whole seconds
        return Answer(429, {"Retry-After": until}) if len(hub.requests) == 1 else answer

    hub.fault = pause
    assert read(hub) == data
    assert hub.requests[1].at - hub.requests[0].at >= 1


def test_one_commit_is_read_though_the_branch_moves(hub: Hub, data: bytes, tmp_path: Path) -> None:
    other = Model({}, tensors={"t": Tensor("U8", np.ones(3, np.uint8))}).save(tmp_path / "other")
    first, second = hub.branches["main"], hub.publish(other, "refs/pr/7")

    def move(_request: Request, answer: Answer) -> Answer:
        hub.branches["main"] = second
        return answer

    hub.fault = move
    assert read(hub) == data
    assert read(hub, name=f"{NAME}@{first}") == data
    assert read(hub, name=f"{NAME}@refs/pr/7") == b"\1\1\1"
    assert "no branch, tag or commit" in failure(hub, name=f"{NAME}@absent")


@pytest.mark.parametrize("source", ["variable", "file", "disabled"])
def test_the_token_goes_to_the_hub_alone(hub: Hub, source: str) -> None:
    hub.home.mkdir()
    (hub.home / "token").write_text("hf_saved\n")
    read(hub, HF_TOKEN=TOKEN if source != "file" else "", HF_HUB_DISABLE_IMPLICIT_TOKEN=int(source == "disabled"))
    expected = {"variable": f"Bearer {TOKEN}", "file": "Bearer hf_saved", "disabled": None}[source]
    assert {(r.server, r.authorization) for r in hub.requests} == {("hub", expected), ("storage", None)}


def test_tls_is_verified_and_never_left(hub: Hub, folder: Path, data: bytes, tmp_path: Path) -> None:
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    identity = "-newkey rsa:2048 -nodes -subj /CN=127.0.0.1 -addext subjectAltName=IP:127.0.0.1"
    execute("openssl", "req", "-x509", *identity.split(), "-keyout", key, "-out", certificate)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with serving(hub.home, tls) as secure:
        secure.publish(folder)
        assert "certificate" in failure(secure)
        assert not secure.requests
        assert read(secure, SSL_CERT_FILE=certificate) == data
        subject = execute("openssl", "x509", "-hash", "-noout", "-in", certificate).stdout.strip()
        shutil.copy(certificate, tmp_path / f"{subject}.0")
        assert read(secure, SSL_CERT_DIR=tmp_path) == data
        secure.addresses["storage"] = hub.addresses["storage"]
        assert "not HTTPS" in failure(secure, SSL_CERT_FILE=certificate)
        assert not hub.requests


def test_a_token_that_has_expired_is_dropped_for_a_public_model(hub: Hub, data: bytes) -> None:
    expired = refuse(401, message="OAuth token has expired")
    hub.fault = lambda request, sound: expired if request.authorization else sound
    assert read(hub, HF_TOKEN=TOKEN) == data
    assert "OAuth token has expired; renew it" in failure(hub, name="owner/private")


@pytest.mark.parametrize("spelling", ["$PLACE/home", "${PLACE}/home"])
def test_variables_in_the_caches_path_are_expanded(hub: Hub, spelling: str) -> None:
    read(hub, "download", HF_HOME=spelling, PLACE=hub.home.parent)
    assert list(hub.home.glob("hub/*/snapshots/*/config.json"))


def test_a_cache_without_links(hub: Hub, folder: Path, data: bytes) -> None:
    """The second commit's blobs are those that the first one's links lead to, and the third's are fetched anew."""
    read(hub, "download")
    (first,) = hub.home.glob("hub/*/snapshots/*")
    for fresh in (False, True):
        if fresh:
            shutil.rmtree(hub.home)
        snapshot = first.with_name(hub.publish(folder))
        assert read(hub, "download", HF_HUB_DISABLE_SYMLINKS=1) == data
        assert not any(path.is_symlink() for path in snapshot.iterdir())
        assert fresh or contents(snapshot) == contents(first)


def test_a_token_cannot_add_a_header(hub: Hub) -> None:
    assert "expected a token" in failure(hub, HF_TOKEN=f"{TOKEN}\r\nX-Other: 1")
    assert not hub.requests


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "ALL_PROXY"])
def test_proxies_are_used(hub: Hub, data: bytes, variable: str) -> None:
    assert read(hub, "expected", NAME, **{variable: hub.addresses["storage"]}) == data
    assert all(request.proxied for request in hub.requests)


@pytest.mark.parametrize(
    ("answer", "advice"),
    [
        (refuse(403, "GatedRepo"), "accept its terms"),
        (refuse(401, message="Invalid credentials in Authorization header"), "does not accept the token"),
        (refuse(403, message="Access to this resource is disabled."), "is disabled"),
        (refuse(403, message=f"{TOKEN} may not"), "status 403"),
        (Answer(302, {"Location": f"/{NAME}/resolve/{hashlib.sha1(b'0').hexdigest()}/config.json"}), "redirects more"),
        (Answer(302, {"Location": "file:///dev/zero"}), "not HTTPS"),
        (Answer(429, {"Retry-After": "86400"}), "too many requests"),
    ],
)
def test_refusals_say_what_to_do(hub: Hub, answer: Answer, advice: str) -> None:
    hub.fault = lambda request, sound: answer if "/resolve/" in request.path else sound
    assert advice in failure(hub)


def test_a_missing_model_may_be_a_mistyped_path(hub: Hub) -> None:
    assert "no such folder or file, and no such model" in failure(hub, name="owner/other")
    hub.requests.clear()
    for path in ("./owner/model", "owner/model/", "owner/model.safetensors", "a/b/c", "model", f"{NAME}@../x"):
        assert "no such folder or file" in failure(hub, name=path)
    assert not hub.requests


@pytest.mark.parametrize("name", ["../escape.txt", "/escape.txt", "a/../../escape.txt"])
def test_no_listed_name_leaves_the_cache(hub: Hub, name: str) -> None:
    hub.listings[hub.branches["main"]].append({"type": "file", "path": name, "size": 1})
    assert "leaves the model's folder" in failure(hub, "download")
    assert not hub.home.exists()


def snapshot(hub: Hub) -> Path:
    return hub.home / "hub/models--owner--model/snapshots" / hub.branches["main"]


def test_a_download_fills_the_cache_and_serves_later_jobs(hub: Hub, folder: Path, data: bytes) -> None:
    (config,) = (entry for entry in hub.listings[hub.branches["main"]] if entry["path"] == "config.json")
    config["oid"] = "../../../escape"
    assert read(hub, "download") == data
    assert {p.name: p.read_bytes() for p in snapshot(hub).iterdir()} == {
        p.name: p.read_bytes() for p in folder.iterdir()
    }
    shard = next(snapshot(hub).glob("*.safetensors"))
    assert str(shard.readlink()) == f"../../blobs/{hashlib.sha256(shard.read_bytes()).hexdigest()}"
    assert not list(hub.home.parent.rglob("escape*"))

    hub.requests.clear()
    assert read(hub, HF_HUB_OFFLINE=1) == data
    assert not hub.requests
    assert "HF_HUB_OFFLINE is set" in failure(hub, name=f"{NAME}@other", HF_HUB_OFFLINE="true")
    hub.publish(folder)  # a new commit of the same blobs
    assert read(hub) == data
    assert all("/api/" in request.path or "/config.json" in request.path for request in hub.requests)
    hub.fault = lambda _request, _answer: Answer(0)
    assert read(hub, BITMILL_HUB_RETRIES=0) == data


def test_a_cached_file_of_the_wrong_size_is_passed_over(hub: Hub, data: bytes) -> None:
    read(hub, "download")
    shard = next(snapshot(hub).glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])
    assert read(hub) == data
    assert read(hub, "download") == data
    assert read(hub, HF_HUB_OFFLINE=1) == data


def test_a_damaged_download_never_enters_the_cache(hub: Hub) -> None:
    hub.fault = on_weights(zeroed, every=2, most=1)
    assert "SHA-256" in failure(hub, "download")
    assert not list(snapshot(hub).glob("*.safetensors"))
    assert all(path.stat().st_size < 10_000 for path in hub.home.rglob("blobs/*"))
    assert "not in the Hugging Face cache" in failure(hub, HF_HUB_OFFLINE=1)


@pytest.mark.parametrize("spoiled", [False, True])
def test_an_interrupted_download_goes_on(hub: Hub, data: bytes, spoiled: bool) -> None:
    broken = Answer(503, ready=lambda: any(path.stat().st_size for path in hub.home.rglob("*.incomplete")))
    hub.fault = on_weights(lambda answer: broken if first_byte(answer) > 3_000_000 else answer)
    failure(hub, "download", BITMILL_HUB_RETRIES=0)
    (draft,) = hub.home.rglob("*.incomplete")
    kept = draft.stat().st_size
    assert kept > 0
    if spoiled:
        draft.write_bytes(bytes(kept))
    hub.fault, hub.sent = (lambda _request, answer: answer), 0
    assert read(hub, "download") == data
    assert (hub.sent < len(data) - kept + 100_000) != spoiled


def test_two_downloads_at_once_fetch_each_file_once(hub: Hub, data: bytes, tmp_path: Path) -> None:
    hub.fault = on_weights(lambda answer: answer.but(pause=0.002))
    outputs = [tmp_path / "first", tmp_path / "second"]
    runs = [subprocess.Popen([tool("store_tool"), NAME, path, "download"], env=hub.environment()) for path in outputs]
    assert [run.wait() for run in runs] == [0, 0]
    assert all(path.read_bytes() == data for path in outputs)
    assert hub.sent < 1.2 * len(data)


def test_a_download_that_cannot_fit_does_not_start(hub: Hub) -> None:
    entry = {"type": "file", "path": "vocab.txt", "size": 10**15, "oid": "0" * 40}
    hub.listings[hub.branches["main"]].append(entry)
    assert "set HF_HOME" in failure(hub, "download")
    assert hub.sent < len(json.dumps(hub.listings)) + 10_000
