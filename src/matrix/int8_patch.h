/* The products of one panel, for int8.c to include once for each variant. It defines NAME, TARGET, ROWS, LANES, the
 * types INTS and FLOATS, a fused ADD_SCALED(totals, values, scale), and ADD_QUADS(sums, weights, inputs), which adds
 * four products of bytes to each lane. One that sums by strands also says how to START a group's sums, and how to take
 * their TOTAL. */
#ifndef START
#define START(group) (group).start
#define TOTAL(sums) (sums)
#endif

/* `rows` by two vectors of the panel's columns, from `col`. Meanwhile the next panel is fetched, `lines` a group. */
static inline __attribute__((always_inline)) TARGET void
NAME(patch)(const product *p, panel at, int64_t row, int64_t col, const char **ahead, int64_t lines, const int rows) {
    FLOATS totals[ROWS][2];
    UNROLLED(int i = 0; i < 2 * rows; i++) totals[i / 2][i % 2] = (FLOATS){0};
    const uint8_t *weights = at.codes + (col / HALF * half_words(p->x.cols) + col % HALF) * QUAD;
    const int64_t second = (LANES < HALF ? LANES : half_words(p->x.cols)) * QUAD;
    const input_group *inputs = p->inputs + row * p->groups;
    for (int64_t group = 0; group < p->groups; group++, inputs++) {
        for (int64_t line = 0; line < lines && *ahead < at.next_end; line++, *ahead += LINE_BYTES)
            __builtin_prefetch(*ahead, 0, 2);
        INTS sums[ROWS][2];
        UNROLLED(int i = 0; i < 2 * rows; i++) sums[i / 2][i % 2] = (INTS){0} + START(inputs[i / 2 * p->groups]);
        UNROLLED(int quad = 0; quad < GROUP / QUAD; quad++, weights += HALF * QUAD) {
            INTS both[2];
            memcpy(&both[0], weights, sizeof both[0]);
            memcpy(&both[1], weights + second, sizeof both[1]);
            UNROLLED(int r = 0; r < rows; r++) {
                const INTS four = (INTS){0} + inputs[r * p->groups].quads[quad];
                ADD_QUADS(sums[r][0], both[0], four);
                ADD_QUADS(sums[r][1], both[1], four);
            }
        }
        UNROLLED(int i = 0; i < 2 * rows; i++) {
            totals[i / 2][i % 2] =
                ADD_SCALED(totals[i / 2][i % 2], __builtin_convertvector(TOTAL(sums[i / 2][i % 2]), FLOATS),
                           inputs[i / 2 * p->groups].scale);
        }
    }
    FLOATS scales[2];
    UNROLLED(int i = 0; i < 2; i++) memcpy(&scales[i], at.scales + col + i * LANES, sizeof *scales);
    const int64_t count = bm_min(2 * LANES, p->out.cols - at.first - col);
    UNROLLED(int r = 0; r < rows; r++) {
        const FLOATS results[2] = {totals[r][0] * scales[0] * p->alpha, totals[r][1] * scales[1] * p->alpha};
        float *out = bm_view_at(p->out, row + r, at.first + col);
        for (int64_t half = 0; count == 2 * LANES && half < 2; half++) {
            FLOATS sum = {0};
            if (p->adding)
                memcpy(&sum, out + half * LANES, sizeof sum);
            sum += results[half];
            memcpy(out + half * LANES, &sum, sizeof sum);
        }
        for (int64_t c = 0; count < 2 * LANES && c < count; c++)
            out[c] = (p->adding ? out[c] : 0) + results[c / LANES][c % LANES];
    }
}

TARGET static void NAME(panel)(const product *given, panel at) {
    const product own = *given, *p = &own; /* which no store can be thought to change */
    const int64_t rows = p->out.rows, patches = bm_ceil_div(rows, ROWS) * (PANEL / (2 * LANES));
    const int64_t lines = bm_ceil_div(GROUP * PANEL / LINE_BYTES, patches);
    const char *ahead = at.next;
    for (int64_t col = 0; col < PANEL; col += 2 * LANES) {
        int64_t row = 0;
        for (; rows - row >= ROWS; row += ROWS)
            NAME(patch)(p, at, row, col, &ahead, lines, ROWS);
        for (; rows - row >= 4; row += 4)
            NAME(patch)(p, at, row, col, &ahead, lines, 4);
        for (; rows - row >= 2; row += 2)
            NAME(patch)(p, at, row, col, &ahead, lines, 2);
        if (row < rows)
            NAME(patch)(p, at, row, col, &ahead, lines, 1);
    }
}

#undef NAME
#undef TARGET
#undef ADD_QUADS
#undef START
#undef TOTAL
