"""Quantizes a small random model of each type that transformers has, and loads the result in mlx-lm and transformers.

Prints what came of each type, and exits with 1 if bitmill was at fault for any. Only text is fed, so towers are loaded
but do not run.
"""

import argparse
import json
import math
import multiprocessing
import os
import random
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from peers.shrinking import save_small_model
from peers.swept import FAULTS, LEGS, RIGHT, Row, read_record, write_record
from support.command import BITMILL
from support.forward import log_softmax
from support.tensors import Array, read_folder

IDS = np.random.default_rng(0).integers(8, 200, 24)
TOLERANCE = 0.15  # of `distance`: 8 bits give about 0.03, and one misplaced matrix about 1
PRELOADED = ["transformers.models.llama.modeling_llama", "transformers.quantizers"]


class Outcome(NamedTuple):
    word: str  # see swept.py
    detail: str = ""


def logits_in_mlx(checkpoint: Path) -> Array:
    import mlx.core as mx
    from mlx_lm.utils import load_model

    mx.disable_compile()  # on a CPU it needs a C++ compiler
    model, _ = load_model(checkpoint, strict=True)
    model.set_dtype(mx.float32)
    return np.array(model(mx.array(IDS[None]))[0])


def logits_in_transformers(checkpoint: Path) -> Array:
    import torch
    import transformers

    architecture = json.loads((checkpoint / "config.json").read_text())["architectures"][0]
    model, report = getattr(transformers, architecture).from_pretrained(
        checkpoint, dtype=torch.bfloat16, output_loading_info=True
    )
    assert not any(report.values()), {kind: sorted(map(str, names))[:2] for kind, names in report.items() if names}
    with torch.no_grad():
        return np.array(model(input_ids=torch.from_numpy(IDS[None]), use_cache=False).logits[0].float())


LOADERS: dict[str, Callable[[Path], Array]] = {"mlx": logits_in_mlx, "transformers": logits_in_transformers}


def distance(found: Array, expected: Array) -> float:
    """For the median token, since rounding sends a few to other experts."""
    return float(np.median(np.nan_to_num((found - expected).std(axis=1) / expected.std(axis=1), nan=math.inf)))


def said(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def run(*arguments: object) -> subprocess.CompletedProcess[str]:
    done = subprocess.run([BITMILL, *map(str, arguments), "--json", "--threads", "1"], capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stderr
    return done


def share_in_floats(source: Path, output: Path) -> float:
    """Of the weights of the language model's layers, by the tensors that were written."""

    def floats(folder: Path) -> int:
        apart = ("vis", "audio", "image", "video", "projector", "connector", "merger", "scale", "bias")
        return sum(
            math.prod(tensor.shape)
            for name, tensor in read_folder(folder).items()
            if tensor.dtype in ("BF16", "F16", "F32") and len(tensor.shape) > 1
            if any(part.isdigit() for part in name.split(".")) and not any(word in name for word in apart)
        )

    return floats(output) / floats(source)


def judge(runtime: str, source: Path, output: Path, expected: list[Array]) -> Outcome:
    try:
        found = LOADERS[runtime](output)
        apart = min(distance(found, logits) for logits in expected)
    except Exception as error:
        return Outcome("UNLOADABLE", said(error))
    if apart > TOLERANCE:
        return Outcome("WRONG", f"its logits are {apart:.0%} from the source's")
    kept = share_in_floats(source, output)
    return Outcome("USELESS", f"{kept:.0%} of its layers are floats") if kept > 0.5 else Outcome(RIGHT)


def try_runtime(runtime: str, source: Path, reference: Array, plan: Iterable[str] = ("--bits", "8")) -> Outcome:
    """Against the source in transformers, or else in the same runtime, where the two differ on it. A refusal is tried
    too: what it spares the user must not be right."""
    try:
        expected = [LOADERS[runtime](source), reference]
    except (Exception, SystemExit) as error:  # mlx-lm exits where a model needs another package
        return Outcome("-", f"the runtime does not run the source: {said(error)}")
    if runtime == "transformers" and distance(*expected) > TOLERANCE:
        return Outcome("-", "in BF16 the source itself is far from its logits in float32")
    job = ["quantize", source, "-o", source.with_name(runtime), "--runtime", runtime, *plan]
    done = run(*job)
    if done.returncode == 0:
        outcome = judge(runtime, source, source.with_name(runtime), expected)
        return Outcome(outcome.word, outcome.detail or json.loads(done.stdout)["format"])
    written = run(*job, "--allow-unsound").returncode == 0
    needless = written and judge(runtime, source, source.with_name(runtime), expected).word == RIGHT
    return Outcome("NEEDLESS" if needless else "refused", done.stderr.splitlines()[-1])


def try_eval(source: Path, reference: Array) -> Outcome:
    text = source.with_name("text.jsonl")
    text.write_text(json.dumps({"input_ids": IDS.tolist()}))
    done = run("eval", source, "--text", text, "--window", len(IDS), "--windows", 1)
    if done.returncode:
        return Outcome("refused")
    expected = math.exp(-log_softmax(reference[:-1])[np.arange(len(IDS) - 1), IDS[1:]].mean())
    found = json.loads(done.stdout)["perplexity"]
    return Outcome(RIGHT) if math.isclose(found, expected, rel_tol=1e-3) else Outcome("WRONG", f"{found} / {expected}")


def _examine(model_type: str, legs: tuple[str, ...], plan: tuple[str, ...]) -> dict[str, Outcome]:
    import torch

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, Path(os.devnull).open("w") as nowhere:
        for stream in (1, 2):  # loaders print tables and banners
            os.dup2(nowhere.fileno(), stream)
        source = Path(scratch, "source")
        try:
            model = save_small_model(model_type, source)
            reference = np.array(model(input_ids=torch.from_numpy(IDS[None]), use_cache=False).logits[0])
        except Exception as error:
            return dict.fromkeys(legs, Outcome("-")) | {legs[0]: Outcome("-", f"no small model: {said(error)}")}
        return {
            leg: try_eval(source, reference) if leg == "eval" else try_runtime(leg, source, reference, plan)
            for leg in legs
        }


def examine(
    model_type: str, legs: tuple[str, ...] = LEGS, plan: str = "--bits 8", preloaded: Iterable[str] = ()
) -> dict[str, Outcome]:
    """In a process of its own, since the loaders of quantized models patch transformers for every later one."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([*PRELOADED, *preloaded])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(_examine, model_type, legs, tuple(plan.split())).result()


def every_type() -> list[str]:
    from transformers.models.auto import modeling_auto as auto

    return sorted({*auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES})


def sweep(types: list[str], jobs: int, verbose: bool) -> Iterator[tuple[str, Row]]:
    preloaded = ["peers.sweep", "mlx_lm.utils", "compressed_tensors", "auto_round.inference.convert_model"]
    results = ThreadPoolExecutor(jobs).map(lambda name: examine(name, preloaded=preloaded), types)
    for model_type, outcomes in zip(types, results, strict=True):
        print(f"{model_type:28}", *(f"{leg}: {outcome.word:11}" for leg, outcome in outcomes.items()), flush=True)
        for leg, outcome in outcomes.items():
            if outcome.detail and outcome.word != RIGHT and (verbose or outcome.word != "-"):
                print(f"    {leg}: {outcome.detail}", flush=True)
        in_transformers = outcomes["transformers"]
        written = in_transformers.detail if in_transformers.word == RIGHT else "-"
        yield model_type, Row({leg: outcome.word for leg, outcome in outcomes.items()}, written)


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/sweep", description=__doc__)
    parser.add_argument("types", nargs="*", help="as in config.json; by default all that generate text")
    parser.add_argument("--sample", type=int, metavar="N", help="only so many of them, drawn by --seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="types at a time")
    parser.add_argument("--record", action="store_true", help="write the outcomes to tests/peers/swept.txt")
    parser.add_argument("--verbose", action="store_true", help="also say why a type could not be tried")
    options = parser.parse_args()
    known = every_type()
    if strangers := sorted(set(options.types) - set(known)):
        parser.error(f"transformers has no type that generates text called {', '.join(strangers)}")
    types = options.types or known
    if options.sample:
        types = sorted(random.Random(options.seed).sample(types, min(options.sample, len(types))))
    rows = {}
    for name, row in sweep(types, options.jobs, options.verbose):
        rows[name] = row
        if options.record:
            write_record({name: row for name, row in read_record().items() if name in known} | rows)
    for leg in LEGS:
        counts = Counter(row.words[leg] for row in rows.values()).most_common()
        print(f"{leg}:", ", ".join(f"{count} {'not tried' if word == '-' else word}" for word, count in counts))
    return int(any(word in FAULTS for row in rows.values() for word in row.words.values()))
