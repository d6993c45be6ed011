#include "rounding/comparison.h"

#include "base/memory.h"
#include "base/sizes.h"
#include "kernels/numbers.h"
#include "rounding/gptq.h"

#include <stdlib.h>

/* No side is a multiple of a warp or of a block, and a row is more than one block. */
enum { ROWS = 37, COLS = 176, TOKENS = 203, WEIGHTS = ROWS * COLS, OUTPUTS = TOKENS * ROWS };

static const struct {
    const char *scheme;
    bm_dtype scale_type;
    bm_tensor_scale tensor_scale;
} GRIDS[] = {{"int4-g64", BM_F16, BM_NO_TENSOR_SCALE},      {"affine3-g32", BM_BF16, BM_NO_TENSOR_SCALE},
             {"uint4-channel", BM_F32, BM_NO_TENSOR_SCALE}, {"nvfp4", BM_F8_E4M3, BM_TENSOR_SCALE_DIVIDES},
             {"mxfp4", BM_F8_E8M0, BM_NO_TENSOR_SCALE},     {"iq4_nl", BM_F16, BM_NO_TENSOR_SCALE},
             {"q2_k", BM_F16, BM_NO_TENSOR_SCALE},          {"q3_k", BM_F16, BM_NO_TENSOR_SCALE}};

/* The job's numbers. A copy lies on the device, where only the addresses of its members are taken. */
typedef struct {
    float inputs[TOKENS * COLS], weights[WEIGHTS], shares[TOKENS];
    int32_t places[TOKENS];
    float hessian[COLS * COLS], exact[OUTPUTS], rough[OUTPUTS], mixed[OUTPUTS]; /* results; zero at the start */
    float rounded[BM_COUNT(GRIDS)][WEIGHTS];                                    /* decoded on the host */
} trial;

static float noise(uint32_t *state) {
    *state = *state * 1664525U + 1013904223U;
    return (float)(*state >> 8) * 0x1p-23f - 1;
}

/* Each input follows the one before, so that errors have somewhere to go. */
static void pose(trial *t) {
    uint32_t state = 1;
    for (int i = 0; i < TOKENS * COLS; i++)
        t->inputs[i] = noise(&state) + (i % COLS ? 0.8f * t->inputs[i - 1] : 0);
    for (int i = 0; i < WEIGHTS; i++) {
        const float first = noise(&state);
        t->weights[i] = 0.05f * (first + noise(&state));
    }
    for (int i = 0; i < TOKENS; i++) {
        t->shares[i] = noise(&state);
        t->places[i] = i * 5 % TOKENS;
    }
}

static bool compute(const bm_device *device, trial *far, bm_error *err) {
    const bm_view x = bm_view_of(far->inputs, TOKENS, COLS),
                  w = bm_view_transpose(bm_view_of(far->weights, ROWS, COLS));
    const bm_view exact = bm_view_of(far->exact, TOKENS, ROWS), rough = bm_view_of(far->rough, TOKENS, ROWS);
    const bm_view mixed = bm_view_of(far->mixed, TOKENS, ROWS);
    const bm_glu glu = {.limit = 15, .sharpness = 1.7f, .shift = 1}; /* far off, since slopes jump there */
    const bm_row_op ops[] = {
        {BM_ROWS_GATHER, mixed, exact, .places = far->places},
        {BM_ROWS_GLU, mixed, mixed, exact, .glu = glu},
        {BM_ROWS_GATE_SLOPE, mixed, exact, exact, .glu = {.limit = INFINITY, .sharpness = 1.7f, .shift = 1}},
        {BM_ROWS_UP_SLOPE, mixed, exact, exact, .glu = {.limit = INFINITY, .sharpness = 1}},
        {BM_ROWS_DOT, bm_view_cols(mixed, 0, 1), exact, .b = exact},
        {BM_ROWS_GATE_SLOPE, mixed, exact, exact, .glu = glu},
        {BM_ROWS_UP_SLOPE, mixed, exact, exact, .glu = glu},
        {BM_ROWS_DOT, bm_view_cols(mixed, 0, 1), exact, .b = exact},
        {BM_ROWS_COMBINE, mixed, mixed, exact, 2, -1, .factors = far->shares},
        {BM_ROWS_SCATTER, mixed, exact, .alpha = 3, .factors = far->shares, .places = far->places}};
    bool ok = bm_device_multiply(device, BM_F32, 1, x, w, 0, exact, err) &&
              bm_device_multiply(device, bm_device_is_cpu(device) ? BM_F32 : BM_BF16, 1, x, w, 0, rough, err) &&
              bm_device_add_gram(device, BM_F32, x, true, bm_view_of(far->hessian, COLS, COLS), err);
    for (size_t i = 0; ok && i < BM_COUNT(ops); i++)
        ok = bm_device_apply(device, ops[i], err);
    return ok;
}

/* The inputs serve as a drift too. */
static bool round_on_grid(const bm_device *device, const bm_kernels *kernels, const trial *far, size_t index,
                          float *rounded, bm_error *err) {
    bm_grid grid = {bm_scheme_named(GRIDS[index].scheme), .scale_type = GRIDS[index].scale_type,
                    GRIDS[index].tensor_scale, .signed_scales = true};
    grid.scheme.super_group = grid.scheme.super_group ? COLS : 0; /* a row here is shorter than a real one */
    void *memory = bm_allocate(bm_tile_bytes(&grid, ROWS, COLS), 1, err);
    if (!memory)
        return false;
    bm_tile tile = bm_tile_at(memory, &grid, ROWS, COLS);
    bm_tuner *tuner =
        bm_tuner_new(device, far->hessian, COLS, grid.scheme.group, bm_tuning_for(grid.scheme, false), err);
    bool ok = tuner && bm_round_tuned(kernels, tuner, far->weights, far->inputs, 0.1f, &tile, err);
    if (ok)
        bm_tile_decode(kernels, &tile, rounded);
    bm_tuner_free(tuner);
    free(memory);
    return ok;
}

static bool run(const bm_device *device, const bm_kernels *kernels, trial *t, bm_error *err) {
    pose(t);
    trial *far = bm_device_allocate(device, 1, sizeof *far, err);
    bool ok = far && bm_device_upload(device, far, t, sizeof *t, err) && compute(device, far, err) &&
              bm_device_download(device, t, far, sizeof *t, err);
    for (size_t i = 0; ok && i < BM_COUNT(GRIDS); i++)
        ok = round_on_grid(device, kernels, far, i, t->rounded[i], err);
    bm_device_release(device, far);
    return ok;
}

/* Within `tolerance` of the largest magnitude, everywhere. */
static bool are_near(const float *found, const float *wanted, int64_t count, float tolerance) {
    const float most = tolerance * BM_PORTABLE.peak(wanted, count);
    bool near = true;
    for (int64_t i = 0; i < count; i++)
        near &= fabsf(found[i] - wanted[i]) <= most;
    return near;
}

/* A last bit that differs can tip one weight over, and then the rest of its row follows. So a few rows may differ. */
static bool are_rounded_alike(const float *found, const float *wanted) {
    int differing = 0;
    for (int at = 0; at < WEIGHTS; at += COLS)
        differing += !are_near(found + at, wanted + at, COLS, 1e-3f);
    return differing <= ROWS / 8;
}

/* NULL if there is none. */
static const char *first_difference(const trial *found, const trial *wanted) {
    if (!are_near(found->exact, wanted->exact, OUTPUTS, 1e-5f) ||
        !are_near(found->rough, wanted->rough, OUTPUTS, 2e-2f) ||
        !are_near(found->hessian, wanted->hessian, COLS * COLS, 1e-5f))
        return "matrix products";
    if (!are_near(found->mixed, wanted->mixed, OUTPUTS, 1e-4f))
        return "operations on rows";
    for (size_t i = 0; i < BM_COUNT(GRIDS); i++)
        if (!are_rounded_alike(found->rounded[i], wanted->rounded[i]))
            return GRIDS[i].scheme;
    return NULL;
}

bool bm_compare_with_cpu(const bm_device *accelerator, const bm_kernels *kernels, bm_error *err) {
    const bm_device cpu = bm_cpu_device(NULL, kernels);
    trial *trials = bm_allocate_zeroed(2, sizeof *trials, err);
    bool ok = trials && run(&cpu, kernels, &trials[0], err) && run(accelerator, kernels, &trials[1], err);
    const char *difference = ok ? first_difference(&trials[1], &trials[0]) : NULL;
    free(trials);
    if (difference)
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "the %s does not give the CPU's result for %s in a small trial, so it is not trusted; leave the "
                       "option out",
                       accelerator->facts.name, difference);
    return ok;
}
