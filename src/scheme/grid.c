#include "scheme/grid.h"

#include "kernels/numbers.h"

/* How many times its one scale the largest magnitude of a whole tensor is. */
static float reach(const bm_grid *grid) {
    if (bm_scheme_is_integer(grid->scheme))
        return bm_scheme_top(grid->scheme) / 2;
    const bm_kind_traits *kind = bm_traits_of(grid->scheme.kind);
    return kind->scale_type == BM_F8_E4M3 ? kind->largest * BM_E4M3_MAX : kind->largest;
}

static float whole_scale(const bm_grid *grid, float peak) {
    bm_dtype type = grid->rule == BM_RULE_COMPRESSED_TENSORS ? grid->input_type : BM_F32;
    float scale =
        grid->tensor_scale == BM_TENSOR_SCALE_DIVIDES ? bm_round_to(1 / peak, type) * reach(grid) : peak / reach(grid);
    scale = bm_round_to(scale, type);
    return isfinite(scale) && scale > 0 ? scale : 1;
}

float bm_grid_tensor_scale(const bm_grid *grid, float peak) {
    return grid->tensor_scale == BM_NO_TENSOR_SCALE ? 1 : whole_scale(grid, peak);
}

float bm_grid_input_scale(const bm_grid *grid, float input_peak) {
    return whole_scale(grid, input_peak);
}
