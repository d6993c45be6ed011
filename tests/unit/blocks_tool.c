/* GGUF's types, for comparison with llama.cpp's own functions:
 *
 *   blocks_tool decode|nearest|search TYPE ROWS COLS IN OUT [WEIGHTS]
 *
 * `decode` turns blocks into F32 values, and fails unless packing them again gives the same values. The others round
 * F32 values into blocks, `search` under an F32 weight for each column if WEIGHTS is given. */
#include "tiles.h"

#include "base/text.h"
#include "format/packing/blocks.h"
#include "format/packing/packing.h"
#include "rounding/nearest.h"
#include "rounding/search.h"

#include <stdio.h>

static bool move_file(const char *path, const char *mode, void *data, int64_t bytes) {
    FILE *file = fopen(path, mode);
    size_t count = (size_t)bytes;
    bool ok = file && (*mode == 'r' ? fread(data, 1, count, file) : fwrite(data, 1, count, file)) == count;
    return file && fclose(file) == 0 && ok;
}

static bool decode(const bm_kernels *kernels, const bm_packed *packed, bm_tile *tile, float *values) {
    const int64_t count = tile->rows * tile->cols;
    float *again = allocate(count, sizeof *again);
    bool same = bm_unpack(kernels, packed, 0, tile);
    bm_tile_decode(kernels, tile, values);
    memset(packed->data[0], 0xFF, (size_t)bm_packed_bytes(packed));
    bm_pack(kernels, tile, 0, packed);
    same &= bm_unpack(kernels, packed, 0, tile);
    bm_tile_decode(kernels, tile, again);
    for (int64_t i = 0; i < count; i++)
        same &= values[i] == again[i];
    free(again);
    return same;
}

int main(int argc, char **argv) {
    bm_encoding encoding;
    if (argc < 7 || !bm_layout_gguf(bm_scheme_named(argv[2]), &encoding))
        return 2;
    const bm_kernels kernels = kernels_of(NULL);
    const int64_t rows = strtol(argv[3], NULL, 10), cols = strtol(argv[4], NULL, 10);
    const int64_t stored = bm_encoded_bytes(&encoding, 0, rows, cols), row_bytes = cols * (int64_t)sizeof(float);
    bm_tile tile = new_tile(&encoding.grid, rows, cols);
    bm_packed packed = {&encoding, rows, cols, 0, rows, {0}};
    bm_packed_place(&packed, allocate(bm_packed_bytes(&packed), 1));
    float *values = allocate((rows + 1) * cols, sizeof *values), *weights = argc > 7 ? values + rows * cols : NULL;
    bool ok = !weights || move_file(argv[7], "rb", weights, row_bytes);
    if (bm_equal(argv[1], "decode")) {
        ok = move_file(argv[5], "rb", packed.data[0], stored) && decode(&kernels, &packed, &tile, values) &&
             move_file(argv[6], "wb", values, rows * row_bytes);
    } else {
        ok = ok && move_file(argv[5], "rb", values, rows * row_bytes) &&
             (bm_equal(argv[1], "search") ? bm_round_search(&kernels, values, BM_F32, 0, weights, &tile)
                                          : bm_round_nearest(&kernels, values, BM_F32, 0, &tile));
        if (ok)
            bm_pack(&kernels, &tile, 0, &packed);
        ok = ok && move_file(argv[6], "wb", packed.data[0], stored);
    }
    free(packed.data[0]);
    free(values);
    free(tile.codes);
    return !ok;
}
