"""Settings that torch and the runtimes read when they are imported."""

import os

os.environ.update(TORCH_COMPILE_DISABLE="1", DO_NOT_TRACK="1", TOKENIZERS_PARALLELISM="false")
