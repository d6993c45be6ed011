/* Steps that treat each token by itself: norms, gates and rearrangements. */
#include "engine/ops/ops.h"

#include <math.h>

static void normalise_run(const bm_kernels *kernels, const bm_norm *norm, const float *x, const float *weight,
                          const float *bias, float *out) {
    int64_t n = norm->width;
    if (norm->centred) {
        float sum = 0;
        for (int64_t i = 0; i < n; i++)
            sum += x[i];
        for (int64_t i = 0; i < n; i++)
            out[i] = x[i] - sum / (float)n;
        x = out;
    }
    kernels->scale(out, x, 1 / sqrtf(kernels->dot(x, x, n) / (float)n + norm->epsilon), n);
    float offset = norm->from_one ? 1 : 0;
    if (weight)
        for (int64_t i = 0; i < n; i++)
            out[i] *= weight[i] + offset;
    if (bias)
        kernels->accumulate(out, bias, 1, n);
}

static void normalise(const bm_op_args *span) {
    const bm_norm *norm = span->settings;
    for (int64_t at = 0; at < span->out.rows * span->out.cols; at += norm->width)
        normalise_run(span->kernels, norm, span->in[0].data + at, span->constants[0], span->constants[1],
                      span->out.data + at);
}

const bm_op BM_OP_NORM = {"norm", .forward = normalise};

bm_value bm_normalise(bm_builder *b, bm_value x, bm_norm norm) {
    bm_step step = {.op = &BM_OP_NORM, .in = {x}};
    step.constants[0] = bm_constant(b, norm.name, norm.width);
    if (norm.centred && norm.name)
        step.constants[1] = bm_constant(b, bm_suffixed(norm.name, ".bias").text, norm.width);
    return bm_emit(b, step, x.width, &norm, sizeof norm);
}

bm_norm bm_usual_norm(const bm_builder *b, const char *name, int64_t width) {
    return (bm_norm){name, width, (float)b->norm.epsilon, b->norm.from_one, b->norm.centred};
}

bm_value bm_normed(bm_builder *b, bm_value x, const char *name) {
    return name ? bm_normalise(b, x, bm_usual_norm(b, name, x.width)) : x;
}

/* ---- Rearrangements ---- */

typedef struct {
    int64_t first, width, stride;
    float factor;
} runs;

static void copy_runs(const bm_op_args *span) {
    const runs *from = span->settings;
    for (int64_t t = 0; t < span->out.rows; t++)
        for (int64_t i = 0; i * from->width < span->out.cols; i++)
            span->kernels->scale(bm_view_at(span->out, t, i * from->width),
                                 bm_view_at(span->in[0], t, from->first + i * from->stride), from->factor, from->width);
}

const bm_op BM_OP_COPY_RUNS = {"copy runs", .forward = copy_runs};

bm_value bm_slices(bm_builder *b, bm_value x, int64_t first, int64_t width, int64_t stride, int64_t count) {
    runs from = {first, width, stride, 1};
    return bm_emit(b, (bm_step){.op = &BM_OP_COPY_RUNS, .in = {x}}, width * count, &from, sizeof from);
}

bm_value bm_slice(bm_builder *b, bm_value x, int64_t first, int64_t width) {
    return bm_slices(b, x, first, width, 0, 1);
}

bm_value bm_scaled(bm_builder *b, bm_value x, float factor, int64_t copies) {
    if (factor == 1 && copies == 1)
        return x;
    runs from = {0, x.width, 0, factor};
    return bm_emit(b, (bm_step){.op = &BM_OP_COPY_RUNS, .in = {x}}, x.width * copies, &from, sizeof from);
}

static void join(const bm_op_args *span) {
    bm_view left = span->in[0], right = span->in[1];
    for (int64_t t = 0; t < span->out.rows; t++) {
        memcpy(bm_view_at(span->out, t, 0), bm_view_at(left, t, 0), (size_t)left.cols * sizeof(float));
        memcpy(bm_view_at(span->out, t, left.cols), bm_view_at(right, t, 0), (size_t)right.cols * sizeof(float));
    }
}

const bm_op BM_OP_JOIN = {"join", .forward = join};

bm_value bm_join(bm_builder *b, bm_value left, bm_value right) {
    if (!left.id)
        return right;
    return bm_emit(b, (bm_step){.op = &BM_OP_JOIN, .in = {left, right}}, left.width + right.width, NULL, 0);
}

/* ---- Sums and gates ---- */

static void sum(const bm_op_args *span) {
    for (int64_t i = 0; i < span->out.rows * span->out.cols; i++)
        span->out.data[i] = span->in[0].data[i] + span->in[1].data[i];
}

const bm_op BM_OP_SUM = {"sum", .forward = sum};

bm_value bm_sum(bm_builder *b, bm_value x, bm_value y) {
    return bm_emit(b, (bm_step){.op = &BM_OP_SUM, .in = {x, y}}, x.width, NULL, 0);
}

static void gate(const bm_op_args *span) {
    const float *x = span->in[0].data, *gates = span->in[1].data;
    int64_t count = span->out.rows * span->in[1].cols, run = span->out.cols / span->in[1].cols;
    if (run == 1)
        span->kernels->gate(span->out.data, x, gates, count);
    else
        for (int64_t i = 0; i < count; i++)
            span->kernels->scale(span->out.data + i * run, x + i * run, 1 / (1 + expf(-gates[i])), run);
}

const bm_op BM_OP_GATE = {"gate", .forward = gate};

bm_value bm_gated(bm_builder *b, bm_value x, bm_value gates) {
    return bm_emit(b, (bm_step){.op = &BM_OP_GATE, .in = {x, gates}}, x.width, NULL, 0);
}

static void apply_glu(const bm_op_args *span) {
    const bm_glu *glu = span->settings;
    span->kernels->apply_glu(span->out.data, span->in[0].data, span->in[1].data, *glu, span->out.rows * span->out.cols);
}

const bm_op BM_OP_GLU = {"glu", .forward = apply_glu};

bm_value bm_activated(bm_builder *b, bm_value gates, bm_value up, bm_glu glu) {
    return bm_emit(b, (bm_step){.op = &BM_OP_GLU, .in = {gates, up}}, up.width, &glu, sizeof glu);
}
