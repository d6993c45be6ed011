"""OpenBLAS's serial and OpenMP builds, played by a library that aborts when it is called as they must not be."""

import os
import sys
from pathlib import Path

import pytest

from support.command import bitmill, execute
from support.forward import save_ids
from support.models import make_model

pytestmark = [pytest.mark.unsanitized, pytest.mark.skipif(sys.platform == "darwin", reason="macOS has Accelerate")]

STAND_IN = r"""
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static atomic_int callers;
static _Thread_local int team = 8;
int omp_get_max_threads(void) { return team; }
void omp_set_num_threads(int count) { team = count; }
int openblas_get_parallel(void) { return PARALLEL; }
const char *openblas_get_corename(void) { return "Generic"; }

__attribute__((constructor)) static void load(void) {
    if (strcmp(getenv("OMP_PROC_BIND"), "false"))
        abort();
}

static void work(void) {
    if ((++callers > 1 && PARALLEL == 0) || (team != 1 && PARALLEL == 2))
        abort();
    usleep(1000);
    callers--;
}

void cblas_sgemm(int order, int turn_a, int turn_b, int m, int n, int k, float alpha, const float *a, int a_stride,
                 const float *b, int b_stride, float beta, float *c, int c_stride) {
    for (int row = 0; row < m; row++)
        memset(c + row * c_stride, 0, n * sizeof *c);
    work();
}
void cblas_sgemv(void) { abort(); }
void cblas_ssyrk(void) { abort(); }
void cblas_strsm(void) { abort(); }
void spotrf_(void) { abort(); }
"""


@pytest.mark.parametrize("parallel", [0, 2], ids=["serial", "openmp"])
def test_each_build_is_called_as_it_can_be(tmp_path: Path, parallel: int) -> None:
    library = ("-shared", "-fPIC", f"-DPARALLEL={parallel}", "-o", tmp_path / "libopenblas.so.0")
    execute("cc", *library, "-x", "c", "-", input=STAND_IN)
    model, ids = make_model().save(tmp_path / "model"), tmp_path / "ids.jsonl"
    save_ids(ids, 16, 512)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "OMP_PROC_BIND": "true"}
    result = bitmill("eval", model, "--text", ids, "--window", 512, "--threads", 4, "--json", env=environment)
    assert "OpenBLAS (Generic" in result.stdout
    assert ("a serial build" in result.stdout) == (parallel == 0)
