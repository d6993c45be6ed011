#include "runtime/appetite.h"

#include "base/sizes.h"

/* Defaults that a runtime or the system takes up from this much memory on. */
typedef struct tier {
    int64_t from;
    int64_t batch, logit_rows;
    double share;
    const char *reserve;
} tier;

typedef struct habits {
    const char *runtimes; /* separated by spaces. A family's target for the first serves the others too */
    bm_appetite usual;
    tier tiers[3];
} habits;

/* A runtime keeps a window short only for a family whose target says so, unless it does for all. The last row is for
 * every other runtime, and counts no less than any keeps. */
static const habits HABITS[] = {
    {"mlx mlx-vlm",
     {.token_step = 256, .state_bytes = 4, .latents = true, .batches = 1, .work_bytes = 2, .unfused_latents = true},
     {{0, 2048, 1, 1.0 / 3, "a third, which macOS keeps from the GPU"},
      {36000000000, 2048, 1, 0.25, "a quarter, which macOS keeps from the GPU"}}},
    {"llama.cpp ollama",
     {.token_step = 256,
      .key_bytes = 2,
      .input_bytes = 4,
      .state_bytes = 4,
      .latents = true,
      .spare_tokens = 512,
      .rounds_windows = true,
      .work_bytes = 4,
      .mask_bytes = 6,
      .fixed_bytes = BM_GIB},
     {{0, 512, 512, 0, "1 GiB, the margin of llama.cpp's --fit-target"}}},
    {"vllm",
     {.token_step = 16,
      .key_bytes = 2,
      .input_bytes = 2,
      .state_bytes = 4,
      .windows = true,
      .latents = true,
      .paged = true,
      .batches = 2,
      .work_bytes = 2,
      .fixed_bytes = 2 * BM_GIB},
#define VLLM_RESERVE "8% by --gpu-memory-utilization, and 2 GiB for CUDA"
     {{0, 2048, 1024, 0.08, VLLM_RESERVE},
      {70000000000, 8192, 4096, 0.08, VLLM_RESERVE},
      {160000000000, 16384, 4096, 0.08, VLLM_RESERVE}}},
    {"sglang",
     {.token_step = 1, .key_bytes = 2, .input_bytes = 2, .state_bytes = 4, .latents = true, .fixed_bytes = BM_GIB},
     {{0, 0, 0, 0.2, "a fifth by --mem-fraction-static, and 1 GiB for CUDA"}}},
    {"", {.token_step = 1, .state_bytes = 4}, {{0}}},
};

static const bm_json *family_setting(const bm_family *family, const char *runtime, const habits *row) {
    const bm_json *own = bm_targets_setting(&family->targets, runtime, "cache");
    const bm_name first = bm_name_of("%.*s", (int)strcspn(row->runtimes, " "), row->runtimes);
    return own ? own : bm_targets_setting(&family->targets, first.text, "cache");
}

bm_appetite bm_appetite_of(const bm_runtime *runtime, const bm_family *family, int64_t memory) {
    const char *name = runtime ? bm_runtime_name(runtime) : "";
    const habits *row = HABITS;
    while (*row->runtimes && !(runtime && bm_has_word(row->runtimes, name)))
        row++;
    bm_appetite appetite = row->usual;
    for (const tier *t = row->tiers; t < row->tiers + BM_COUNT(row->tiers) && t->reserve && memory >= t->from; t++) {
        appetite.batch = t->batch;
        appetite.logit_rows = t->logit_rows;
        appetite.share = t->share;
        appetite.reserve = t->reserve;
    }
    const bm_json *cache = family_setting(family, name, row);
    appetite.windows = bm_json_get_boolean(cache, "windows", appetite.windows);
    appetite.latents = bm_json_get_boolean(cache, "latents", appetite.latents);
    appetite.spare_tokens = bm_max(bm_json_get_integer(cache, "spare_tokens", appetite.spare_tokens), 0);
    appetite.pools_in_flight = bm_json_get_boolean(cache, "pools_in_flight", false);
    appetite.doubled_entries = bm_json_get_boolean(cache, "doubled_entries", false);
    if (bm_json_get_boolean(cache, "narrow_states", false))
        appetite.state_bytes = 2;
    return appetite;
}
