#include "format/packing/geometry.h"

#include "base/sizes.h"

enum { PART_ALIGNMENT = 64 };

/* The elements of a BM_WHOLE part. */
static int64_t whole_elements(const bm_part *part, int64_t cols) {
    return part->content == BM_SHAPE ? 2 : part->content == BM_GROUP_INDEX ? cols : 1;
}

/* `field` is the bits of one code, zero point or scale, and `element` those of the stored dtype. */
static bm_layout layout_of(const bm_encoding *encoding, int part, int64_t cols) {
    const bm_part *p = &encoding->parts[part];
    const bm_scheme scheme = encoding->grid.scheme;
    const int64_t element = bm_dtype_bits(p->dtype);
    const int64_t width = p->content == BM_CODES ? cols : bm_scheme_groups(scheme, cols);
    const int64_t field = bm_part_holds_floats(encoding, p) ? element : scheme.bits;
    const int64_t sharing = p->content == BM_CODES ? 1 : bm_max(scheme.block_rows, 1);
    switch (p->arrangement) {
    case BM_BY_ROWS:
        return (bm_layout){width, 1, bm_ceil_div(bm_round_up(width * field, element), 8), 1, sharing};
    case BM_BY_ROWS_BYTES:
    case BM_BY_ROWS_SIGNED:
        return (bm_layout){width, 1, width * element / 8, 1, sharing};
    case BM_IN_BLOCKS:
        return (bm_layout){width, 1, cols / p->block->weights * p->block->bytes, 1, 1};
    case BM_WORDS_BY_COLUMNS:
        return (bm_layout){width, bm_ceil_div(width * field, element), element / 8, 1, 1};
    case BM_BY_COLUMNS:
    case BM_BY_COLUMNS_AWQ:
        return (bm_layout){width, width, element / 8, field, element};
    case BM_WORDS_DOWN_ROWS:
        return (bm_layout){width, 1, width * element / 8, field, element};
    default:
        return (bm_layout){1, 1, whole_elements(p, cols) * element / 8, p->matrix_rows > 0, bm_max(p->matrix_rows, 1)};
    }
}

/* The bytes of one line that hold rows `first` to `first + rows`. */
static int64_t run_bytes(bm_layout layout, int64_t first, int64_t rows) {
    if (!layout.units)
        return layout.unit_bytes;
    int64_t end = bm_ceil_div((first + rows) * layout.units, layout.per_rows);
    return (end - first * layout.units / layout.per_rows) * layout.unit_bytes;
}

static int64_t run_offset(bm_layout layout, int64_t first) {
    return first * layout.units / layout.per_rows * layout.unit_bytes;
}

static bool is_strided(bm_arrangement arrangement) {
    return arrangement == BM_WORDS_BY_COLUMNS || arrangement == BM_BY_COLUMNS || arrangement == BM_BY_COLUMNS_AWQ;
}

int bm_part_shape(const bm_encoding *encoding, int part, int64_t stack, int64_t rows, int64_t cols, int64_t *shape) {
    const bm_part *p = &encoding->parts[part];
    const bm_layout layout = layout_of(encoding, part, cols);
    const int64_t units = bm_ceil_div(rows * layout.units, layout.per_rows);
    const int64_t elements = layout.unit_bytes * 8 / bm_dtype_bits(p->dtype);
    int rank = 0;
    if (p->arrangement == BM_WHOLE) {
        shape[0] = p->matrix_rows && stack ? stack : elements;
        return p->dimensions == BM_SQUEEZED && elements == 1 ? 0 : 1;
    }
    if (stack)
        shape[rank++] = stack;
    const int64_t last = is_strided(p->arrangement) ? units : elements;
    shape[rank++] = is_strided(p->arrangement) ? layout.lines : units;
    if (p->dimensions == BM_BLOCK_GRID) {
        shape[rank++] = 1;
        shape[rank++] = last;
        shape[rank++] = 1;
    } else if (p->dimensions == BM_GROUP_BYTES) {
        int64_t groups = bm_scheme_groups(encoding->grid.scheme, cols);
        shape[rank++] = groups;
        shape[rank++] = last / bm_max(groups, 1);
    } else if (p->dimensions != BM_SQUEEZED || last != 1) {
        shape[rank++] = last;
    }
    return rank;
}

int64_t bm_encoded_bytes(const bm_encoding *encoding, int64_t stack, int64_t rows, int64_t cols) {
    int64_t bytes = 0;
    for (int i = 0; i < encoding->part_count; i++) {
        bm_layout layout = layout_of(encoding, i, cols);
        bytes += (stack && layout.units ? stack : 1) * layout.lines * run_bytes(layout, 0, rows);
    }
    return bytes;
}

/* The least multiple of `rows` that takes whole units. */
static int64_t fill_units(bm_layout layout, int64_t rows) {
    int64_t multiple = rows;
    while (multiple * layout.units % layout.per_rows)
        multiple += rows;
    return multiple;
}

static int64_t alignment_of(const bm_encoding *encoding, bool for_reading) {
    int64_t alignment = 1;
    for (int i = 0; i < encoding->part_count; i++) {
        if (!encoding->parts[i].matrix_rows && (!for_reading || encoding->parts[i].arrangement != BM_BY_ROWS))
            alignment = fill_units(layout_of(encoding, i, 1), alignment);
    }
    return alignment;
}

int64_t bm_row_alignment(const bm_encoding *encoding) {
    return alignment_of(encoding, false);
}

int64_t bm_read_alignment(const bm_encoding *encoding) {
    return alignment_of(encoding, true);
}

bool bm_encoding_is_strided(const bm_encoding *encoding) {
    for (int i = 0; i < encoding->part_count; i++)
        if (is_strided(encoding->parts[i].arrangement))
            return true;
    return false;
}

int64_t bm_band_alignment(const bm_encoding *encoding) {
    int32_t group = encoding->grid.scheme.group;
    return is_strided(encoding->parts[0].arrangement) && group % 32 == 0 ? group : 0; /* 32 codes fill whole words */
}

bm_region bm_packed_region(const bm_packed *packed, int part) {
    bm_layout layout = layout_of(packed->encoding, part, packed->cols);
    bm_region region = {.offset = run_offset(layout, packed->first_row),
                        .run_bytes = run_bytes(layout, packed->first_row, packed->rows),
                        .runs = layout.lines,
                        .stride = run_bytes(layout, 0, packed->matrix_rows)};
    if (region.runs == 1 || region.run_bytes == region.stride) {
        region.stride = region.run_bytes *= region.runs;
        region.runs = 1;
    }
    return region;
}

static int64_t part_room(const bm_packed *packed, int part) {
    bm_region region = bm_packed_region(packed, part);
    return bm_round_up(region.runs * region.run_bytes, PART_ALIGNMENT);
}

int64_t bm_packed_bytes(const bm_packed *packed) {
    int64_t bytes = 0;
    for (int i = 0; i < packed->encoding->part_count; i++)
        bytes += part_room(packed, i);
    return bytes;
}

void bm_packed_place(bm_packed *packed, void *memory) {
    uint8_t *next = memory;
    for (int i = 0; i < packed->encoding->part_count; i++) {
        packed->data[i] = next;
        next += part_room(packed, i);
    }
}

bm_part_rows bm_place_of(const bm_packed *packed, int part, int64_t row, const bm_tile *tile) {
    bm_layout layout = layout_of(packed->encoding, part, tile->cols);
    int64_t pitch = run_bytes(layout, packed->first_row, packed->rows);
    int64_t offset = run_offset(layout, row) - run_offset(layout, packed->first_row);
    if (tile->first_col) {
        bm_layout before = layout_of(packed->encoding, part, tile->first_col);
        offset += layout.units ? before.lines * pitch : before.unit_bytes;
    }
    return (bm_part_rows){.part = &packed->encoding->parts[part],
                          .layout = layout,
                          .data = packed->data[part] + offset,
                          .pitch = pitch,
                          .rows = tile->rows,
                          .skipped = layout.units == 1 ? row % layout.per_rows : 0};
}
