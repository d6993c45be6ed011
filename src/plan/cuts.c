#include "plan/cuts.h"

#include "base/sizes.h"
#include "format/packing/packing.h"
#include "source/decoder.h"
#include "source/reader.h"

enum {
    TILE_WEIGHTS = 32 * 1024,
    PLAIN_TILE_WEIGHTS = 64 * 1024,
    PIECE_WEIGHTS = 1024 * 1024,
    STRIDED_PACK_ROWS = 128 /* enough to fill whole cache lines of a layout that runs down the rows */
};

bm_cuts bm_cuts_for(const bm_plan *plan, const bm_item *item, bm_allowance allowance) {
    const bm_encoding *encoding = &item->encoding;
    int64_t rows = bm_max(1, item->slabs->rows), cols = item->slabs->cols;
    bool packed = bm_scheme_is_packed(encoding->grid.scheme);
    bool plain = encoding->grid.scheme.kind == BM_PLAIN, strided = packed && bm_encoding_is_strided(encoding);
    int64_t alignment = packed ? bm_row_alignment(encoding) : bm_max(1, encoding->grid.scheme.block_rows);
    int64_t unit = strided ? bm_max(1, encoding->grid.scheme.block_rows) : alignment;
    bool searched = plan->options->method != BM_NEAREST || bm_scheme_is_always_searched(encoding->grid.scheme);
    if (item->action == BM_ROUND && searched && unit % BM_PANEL_ROWS)
        unit *= BM_PANEL_ROWS;
    if (item->action == BM_REPACK && bm_encoding_is_strided(&bm_matrix_origin(item->slabs)->encoding) &&
        unit % BM_TURNED_ROWS)
        unit = BM_TURNED_ROWS % unit ? unit * BM_TURNED_ROWS : BM_TURNED_ROWS;
    bm_cuts cuts = {.least = unit};
    cuts.tile = bm_round_up(bm_max(1, (plain ? PLAIN_TILE_WEIGHTS : TILE_WEIGHTS) / cols), unit);
    cuts.pack = strided ? bm_round_up(bm_max(STRIDED_PACK_ROWS, cuts.tile), alignment) : cuts.tile;
    int64_t wanted =
        strided ? rows : bm_max(PIECE_WEIGHTS / cols, bm_reader_window_rows(item->slabs, allowance.window));
    if (packed)
        wanted = bm_min(wanted, allowance.staging / bm_ceil_div(bm_encoded_bytes(encoding, 0, rows, cols), rows));
    int64_t pieces = bm_ceil_div(rows, bm_max(cuts.pack, bm_round_down(wanted, cuts.pack)));
    cuts.piece = bm_round_up(bm_ceil_div(rows, pieces), cuts.pack);
    cuts.write = strided ? cuts.piece : bm_min(cuts.piece, bm_round_up(bm_ceil_div(PIECE_WEIGHTS, cols), cuts.pack));
    return cuts;
}

int64_t bm_cut_before(const bm_plan *plan, const bm_item *item, int64_t row) {
    int64_t within = row % item->slabs->rows;
    return row - within + bm_round_down(within, bm_cuts_for(plan, item, (bm_allowance){0}).pack);
}
