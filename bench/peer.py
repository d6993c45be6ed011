"""Runs one peer's data-free quantizer, and prints the seconds that it took once imported.

python bench/peer.py JOB THREADS MODEL OUTPUT
"""

import sys
import time
from collections.abc import Callable
from functools import partial

Work = Callable[[], object]
KEPT = ["lm_head", "re:.*embed_tokens", "re:.*router.*"]


def mlx_lm(model: str, output: str, threads: int) -> Work:
    from mlx_lm import convert

    return partial(convert, model, output, quantize=True, q_bits=4, q_group_size=64)


def auto_round(scheme: str, layout: str, model: str, output: str, threads: int) -> Work:
    from auto_round import AutoRound

    plain = {"iters": 0, "disable_opt_rtn": True, "enable_torch_compile": False, "device_map": "cpu"}
    return lambda: AutoRound(model, scheme=scheme, model_free=True, **plain).quantize_and_save(output, format=layout)


def llm_compressor(scheme: str, model: str, output: str, threads: int) -> Work:
    from llmcompressor import model_free_ptq

    return partial(model_free_ptq, model, output, scheme=scheme, ignore=KEPT, max_workers=threads, device="cpu")


JOBS: dict[str, Callable[[str, str, int], Work]] = {
    "mlx-lm": mlx_lm,
    "auto-round W4A16": partial(auto_round, "W4A16", "auto_round"),
    "llm-compressor W4A16": partial(llm_compressor, "W4A16"),
    "llm-compressor NVFP4A16": partial(llm_compressor, "NVFP4A16"),
}


def main(job: str, threads: str, model: str, output: str) -> None:
    work = JOBS[job](model, output, int(threads))
    before = time.perf_counter()
    work()
    print(f"\n{time.perf_counter() - before}")


if __name__ == "__main__":
    main(*sys.argv[1:])
