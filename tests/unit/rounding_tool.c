/* Rounds a matrix plainly, for comparison with a vendor's own functions:
 *
 *   rounding_tool RULE SCHEME DTYPE ROWS COLS IN OUT
 *
 * IN holds F32 values. OUT gets the scales, the offsets and the tensor scale in F32, then the codes, one a byte. */
#include "tiles.h"

#include "base/text.h"
#include "rounding/nearest.h"

#include <stdio.h>

static bool write_tile(const char *path, const bm_tile *tile) {
    const size_t groups = (size_t)(tile->rows * tile->groups);
    FILE *file = fopen(path, "wb");
    if (!file)
        return false;
    fwrite(tile->scales, sizeof(float), groups, file);
    fwrite(tile->offsets, sizeof(float), groups, file);
    fwrite(&tile->tensor_scale, sizeof(float), 1, file);
    fwrite(tile->codes, 1, (size_t)(tile->rows * tile->cols), file);
    return fclose(file) == 0;
}

int main(int argc, char **argv) {
    static const char *const RULES[BM_RULE_COUNT] = {"mlx", "autoround", "compressed-tensors", "modelopt", "ggml"};
    bm_dtype dtype;
    if (argc != 8 || !bm_dtype_from_name(argv[3], &dtype))
        return 2;
    int rule = 0;
    while (rule < BM_RULE_COUNT - 1 && !bm_equal(argv[1], RULES[rule]))
        rule++;
    bm_grid grid = grid_of((bm_plain_rule)rule, argv[2]);
    grid.input_type = dtype;
    grid.scale_type = grid.scale_type == BM_BF16 ? dtype : grid.scale_type;

    const bm_kernels kernels = kernels_of(NULL);
    bm_tile tile = new_tile(&grid, strtol(argv[4], NULL, 10), strtol(argv[5], NULL, 10));
    const size_t count = (size_t)(tile.rows * tile.cols);
    float *values = allocate((int64_t)count, sizeof *values);
    FILE *input = fopen(argv[6], "rb");
    bool ok = input && fread(values, sizeof *values, count, input) == count &&
              bm_round_nearest(&kernels, values, dtype, kernels.widen[BM_F32](values, values, count), &tile) &&
              write_tile(argv[7], &tile);
    if (input)
        fclose(input);
    free(values);
    free(tile.codes);
    return !ok;
}
