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

/* The weights or biases of the run at `at`, or NULL. */
static const float *of_run(const bm_op_args *span, int constant, int64_t at) {
    const bm_norm *norm = span->settings;
    const float *all = span->constants[constant];
    return all && norm->grouped ? all + at % span->out.cols : all;
}

static void normalise(const bm_op_args *span) {
    const bm_norm *norm = span->settings;
    for (int64_t at = 0; at < span->out.rows * span->out.cols; at += norm->width)
        normalise_run(span->kernels, norm, span->in[0].data + at, of_run(span, 0, at), of_run(span, 1, at),
                      span->out.data + at);
}

static void subtract_mean(float *x, int64_t count) {
    float sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += x[i];
    for (int64_t i = 0; i < count; i++)
        x[i] -= sum / (float)count;
}

/* With r = 1 / rms(x), and g the gradient before the weight, that of x is r g - r³ mean(g x) x. */
static void normalise_backward(const bm_op_args *span, bm_view of_output, const bm_view of_inputs[BM_STEP_INPUTS]) {
    const bm_norm *norm = span->settings;
    const bm_kernels *kernels = span->kernels;
    const float offset = norm->from_one ? 1 : 0;
    const int64_t n = norm->width;
    float *x = span->scratch, *g = x + n;
    for (int64_t at = 0; at < of_output.rows * of_output.cols; at += n) {
        const float *weight = of_run(span, 0, at);
        memcpy(x, span->in[0].data + at, (size_t)n * sizeof *x);
        for (int64_t i = 0; i < n; i++)
            g[i] = of_output.data[at + i] * (weight ? weight[i] + offset : 1);
        if (norm->centred) {
            subtract_mean(x, n);
            subtract_mean(g, n);
        }
        float square = kernels->dot(x, x, n) / (float)n + norm->epsilon;
        kernels->accumulate(g, x, -kernels->dot(g, x, n) / (float)n / square, n);
        kernels->accumulate(of_inputs[0].data + at, g, 1 / sqrtf(square), n);
    }
}

static bm_op_needs norm_needs(const bm_step *step) {
    const bm_norm *norm = step->settings;
    return (bm_op_needs){.backward_scratch = 2 * norm->width};
}

const bm_op BM_OP_NORM = {"norm", .forward = normalise, .backward = normalise_backward, .needs = norm_needs};

bm_value bm_normalise(bm_builder *b, bm_value x, bm_norm norm) {
    bm_step step = {.op = &BM_OP_NORM, .in = {x}};
    int64_t floats = norm.grouped ? x.width : norm.width;
    step.constants[0] = bm_constant(b, norm.name, floats);
    if (norm.centred && !norm.unbiased && norm.name)
        step.constants[1] = bm_constant(b, bm_suffixed(norm.name, ".bias").text, floats);
    return bm_emit(b, step, x.width, &norm, sizeof norm);
}

bm_norm bm_usual_norm(const bm_builder *b, const char *name, int64_t width) {
    return (bm_norm){name,
                     width,
                     (float)b->norm.epsilon,
                     b->norm.from_one,
                     .centred = b->norm.centred,
                     .unbiased = b->norm.unbiased};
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

static void copy_runs_backward(const bm_op_args *span, bm_view of_output, const bm_view of_inputs[BM_STEP_INPUTS]) {
    const runs *from = span->settings;
    for (int64_t t = 0; t < of_output.rows; t++)
        for (int64_t i = 0; i * from->width < of_output.cols; i++)
            span->kernels->accumulate(bm_view_at(of_inputs[0], t, from->first + i * from->stride),
                                      bm_view_at(of_output, t, i * from->width), from->factor, from->width);
}

const bm_op BM_OP_COPY_RUNS = {"copy runs", .forward = copy_runs, .backward = copy_runs_backward};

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

static void join_backward(const bm_op_args *span, bm_view of_output, const bm_view of_inputs[BM_STEP_INPUTS]) {
    for (int64_t t = 0; t < of_output.rows; t++)
        for (int side = 0; side < 2; side++)
            span->kernels->accumulate(bm_view_at(of_inputs[side], t, 0),
                                      bm_view_at(of_output, t, side * of_inputs[0].cols), 1, of_inputs[side].cols);
}

const bm_op BM_OP_JOIN = {"join", .forward = join, .backward = join_backward};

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

static void sum_backward(const bm_op_args *span, bm_view of_output, const bm_view of_inputs[BM_STEP_INPUTS]) {
    for (int side = 0; side < 2; side++)
        span->kernels->accumulate(of_inputs[side].data, of_output.data, 1, of_output.rows * of_output.cols);
}

const bm_op BM_OP_SUM = {"sum", .forward = sum, .backward = sum_backward};

bm_value bm_sum(bm_builder *b, bm_value x, bm_value y) {
    return bm_emit(b, (bm_step){.op = &BM_OP_SUM, .in = {x, y}}, x.width, NULL, 0);
}

bm_value bm_added_onto(bm_builder *b, bm_value onto, bm_value x) {
    return onto.id ? bm_sum(b, onto, bm_scaled(b, x, b->residual_scale, 1)) : x;
}

static void product(const bm_op_args *span) {
    for (int64_t i = 0; i < span->out.rows * span->out.cols; i++)
        span->out.data[i] = span->in[0].data[i] * span->in[1].data[i];
}

static void product_backward(const bm_op_args *span, bm_view of_output, const bm_view of_inputs[BM_STEP_INPUTS]) {
    for (int side = 0; side < 2; side++)
        for (int64_t i = 0; i < of_output.rows * of_output.cols; i++)
            of_inputs[side].data[i] += of_output.data[i] * span->in[!side].data[i];
}

const bm_op BM_OP_PRODUCT = {"product", .forward = product, .backward = product_backward};

bm_value bm_times(bm_builder *b, bm_value x, bm_value y) {
    return bm_emit(b, (bm_step){.op = &BM_OP_PRODUCT, .in = {x, y}}, x.width, NULL, 0);
}

/* Its settings are how many factors there are, which repeat along a token's values. */
static void scale(const bm_op_args *span) {
    const int64_t floats = *(const int64_t *)span->settings;
    for (int64_t at = 0; at < span->out.rows * span->out.cols; at += floats)
        for (int64_t i = 0; i < floats; i++)
            span->out.data[at + i] = span->in[0].data[at + i] * span->constants[0][i];
}

static void scale_backward(const bm_op_args *span, bm_view of_output, const bm_view of_inputs[BM_STEP_INPUTS]) {
    const int64_t floats = *(const int64_t *)span->settings;
    for (int64_t at = 0; at < of_output.rows * of_output.cols; at += floats)
        for (int64_t i = 0; i < floats; i++)
            of_inputs[0].data[at + i] += of_output.data[at + i] * span->constants[0][i];
}

const bm_op BM_OP_SCALE = {"scale", .forward = scale, .backward = scale_backward};

bm_value bm_scaled_by(bm_builder *b, bm_value x, const char *name, int64_t floats) {
    bm_step step = {.op = &BM_OP_SCALE, .in = {x}, .constants = {bm_constant(b, name, floats)}};
    return bm_emit(b, step, x.width, &floats, sizeof floats);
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

static void gate_backward(const bm_op_args *span, bm_view of_output, const bm_view of_inputs[BM_STEP_INPUTS]) {
    int64_t count = of_output.rows * span->in[1].cols, run = of_output.cols / span->in[1].cols;
    for (int64_t i = 0; i < count; i++) {
        float open = 1 / (1 + bm_exponential(-span->in[1].data[i])), pull = 0;
        for (int64_t at = i * run; at < (i + 1) * run; at++) {
            of_inputs[0].data[at] += open * of_output.data[at];
            pull += of_output.data[at] * span->out.data[at];
        }
        of_inputs[1].data[i] += (1 - open) * pull;
    }
}

const bm_op BM_OP_GATE = {"gate", .forward = gate, .backward = gate_backward};

bm_value bm_gated(bm_builder *b, bm_value x, bm_value gates) {
    return bm_emit(b, (bm_step){.op = &BM_OP_GATE, .in = {x, gates}}, x.width, NULL, 0);
}

static void apply_glu(const bm_op_args *span) {
    const bm_glu *glu = span->settings;
    span->kernels->apply_glu(span->out.data, span->in[0].data, span->in[1].data, *glu, span->out.rows * span->out.cols);
}

static void glu_backward(const bm_op_args *span, bm_view of_output, const bm_view of_inputs[BM_STEP_INPUTS]) {
    const bm_glu *glu = span->settings;
    span->kernels->glu_backward(of_inputs[0].data, of_inputs[1].data, of_output.data, span->in[0].data,
                                span->in[1].data, *glu, of_output.rows * of_output.cols);
}

const bm_op BM_OP_GLU = {"glu", .forward = apply_glu, .backward = glu_backward};

bm_value bm_activated(bm_builder *b, bm_value gates, bm_value up, bm_glu glu) {
    return bm_emit(b, (bm_step){.op = &BM_OP_GLU, .in = {gates, up}}, up.width, &glu, sizeof glu);
}
