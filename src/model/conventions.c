#include "model/conventions.h"

#include "base/text.h"

const bm_convention BM_CONVENTIONS[BM_CONVENTION_COUNT] = {
    [BM_CONVENTION_MLX] = {.target = "mlx",
                           .tower_target = "mlx-vlm",
                           .runtime = "mlx-lm",
                           .library = "MLX",
                           .framework = "mlx",
                           .halves = {"embed_q", "unembed_out"},
                           .aside_file = "unloaded.safetensors", /* it opens only model*.safetensors */
                           .plain_head_key = "norm_head",
                           .has_paths = true,
                           .has_loaders = true,
                           .packs_routers = true,
                           .computes_in_scales = true,
                           .shifts_on_loading = true},
    [BM_CONVENTION_GGUF] = {.target = "llama.cpp",
                            .runtime = "llama.cpp",
                            .library = "GGUF",
                            .framework = "gguf",
                            .halves = {"attn_k_b", "attn_v_b"},
                            .layers = "blk.",
                            .has_lineage = true,
                            .renames_all = true,
                            .f32_vectors = true,
                            .packs_routers = true},
};

const bm_convention *bm_convention_find(const char *target) {
    for (int i = 0; i < BM_CONVENTION_COUNT; i++)
        if (bm_equal(BM_CONVENTIONS[i].target, target) || bm_equal(BM_CONVENTIONS[i].tower_target, target))
            return &BM_CONVENTIONS[i];
    return NULL;
}
