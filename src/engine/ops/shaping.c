/* Token by token: activations other than the gated ones, and what AltUp does to its streams. */
#include "engine/ops/ops.h"

static int64_t floats_in(bm_view view) {
    return view.rows * view.cols;
}

/* ---- tanh ---- */

static void apply_tanh(const bm_op_args *span) {
    for (int64_t i = 0; i < floats_in(span->out); i++)
        span->out.data[i] = tanhf(span->in[0].data[i]);
}

static void tanh_backward(const bm_op_args *span, bm_view of_output, const bm_view of_inputs[BM_STEP_INPUTS]) {
    for (int64_t i = 0; i < floats_in(of_output); i++)
        of_inputs[0].data[i] += of_output.data[i] * bm_soft_cap_slope(span->out.data[i], 1);
}

const bm_op BM_OP_TANH = {"tanh", .forward = apply_tanh, .backward = tanh_backward};

bm_value bm_tanh(bm_builder *b, bm_value x) {
    return bm_emit(b, (bm_step){.op = &BM_OP_TANH, .in = {x}}, x.width, NULL, 0);
}

/* ---- xIELU: beta x, and then above x² for a positive x, or else below (exp(min(x, edge)) - 1 - x) ---- */

static const char *const XIELU_TENSORS[] = {"alpha_p", "alpha_n", "beta", "eps"};

typedef struct {
    float above, below, beta, edge;
} xielu;

static xielu xielu_of(const bm_op_args *span) {
    const float *const *stored = span->constants;
    return (xielu){bm_softplus(*stored[0]), *stored[2] + bm_softplus(*stored[1]), *stored[2], *stored[3]};
}

static void apply_xielu(const bm_op_args *span) {
    const xielu f = xielu_of(span);
    for (int64_t i = 0; i < floats_in(span->out); i++) {
        float x = span->in[0].data[i], falling = f.below * (bm_exponential(x < f.edge ? x : f.edge) - 1 - x);
        span->out.data[i] = f.beta * x + (x > 0 ? f.above * x * x : falling);
    }
}

static void xielu_backward(const bm_op_args *span, bm_view of_output, const bm_view of_inputs[BM_STEP_INPUTS]) {
    const xielu f = xielu_of(span);
    for (int64_t i = 0; i < floats_in(of_output); i++) {
        float x = span->in[0].data[i], falling = f.below * ((x < f.edge ? bm_exponential(x) : 0) - 1);
        of_inputs[0].data[i] += of_output.data[i] * (f.beta + (x > 0 ? 2 * f.above * x : falling));
    }
}

const bm_op BM_OP_XIELU = {"xielu", .forward = apply_xielu, .backward = xielu_backward};

bm_value bm_xielu(bm_builder *b, bm_value x, const char *name) {
    bm_step step = {.op = &BM_OP_XIELU, .in = {x}};
    size_t outer = bm_enter(b, name);
    for (size_t i = 0; i < BM_COUNT(XIELU_TENSORS); i++)
        step.constants[i] = bm_constant(b, XIELU_TENSORS[i], 1);
    bm_leave(b, outer);
    return bm_emit(b, step, x.width, NULL, 0);
}

/* ---- max(x - mean - z deviation, 0). Its settings are z. ---- */

typedef struct {
    float mean, deviation;
} moments;

static moments moments_of(const float *x, int64_t count) {
    double sum = 0, squares = 0;
    for (int64_t i = 0; i < count; i++) {
        sum += x[i];
        squares += (double)x[i] * x[i];
    }
    double mean = sum / (double)count;
    return (moments){(float)mean, (float)sqrt(fmax(squares / (double)count - mean * mean, 0))};
}

static void sparsify(const bm_op_args *span) {
    for (int64_t t = 0; t < span->out.rows; t++) {
        const float *x = bm_view_at(span->in[0], t, 0);
        const moments m = moments_of(x, span->out.cols);
        float *out = bm_view_at(span->out, t, 0), cut = m.mean + *(const float *)span->settings * m.deviation;
        for (int64_t i = 0; i < span->out.cols; i++)
            out[i] = x[i] < cut ? 0 : x[i] - cut;
    }
}

static void sparsify_backward(const bm_op_args *span, bm_view of_output, const bm_view of_inputs[BM_STEP_INPUTS]) {
    const int64_t n = of_output.cols;
    for (int64_t t = 0; t < of_output.rows; t++) {
        const float *x = bm_view_at(span->in[0], t, 0), *out = bm_view_at(span->out, t, 0);
        const float *of_out = bm_view_at(of_output, t, 0);
        const moments m = moments_of(x, n);
        const float lean = m.deviation > 0 ? *(const float *)span->settings / m.deviation : 0;
        float *of_x = bm_view_at(of_inputs[0], t, 0), of_cut = 0;
        for (int64_t i = 0; i < n; i++)
            of_cut -= out[i] > 0 ? of_out[i] : 0;
        for (int64_t i = 0; i < n; i++)
            of_x[i] += (out[i] > 0 ? of_out[i] : 0) + of_cut / (float)n * (1 + lean * (x[i] - m.mean));
    }
}

const bm_op BM_OP_SPARSIFY = {"sparsify", .forward = sparsify, .backward = sparsify_backward};

/* The normal distribution's quantile, by bisection. */
static float quantile(double share) {
    double low = -10, high = 10;
    while (high - low > 1e-9) {
        double middle = (low + high) / 2;
        *(erfc(-middle / M_SQRT2) / 2 < share ? &low : &high) = middle;
    }
    return (float)low;
}

bm_value bm_sparsify(bm_builder *b, bm_value x, double share) {
    bm_insist(b, share < 1, "an MLP's sparsity must be below 1");
    float z = quantile(share);
    return bm_emit(b, (bm_step){.op = &BM_OP_SPARSIFY, .in = {x}}, x.width, &z, sizeof z);
}

/* ---- x rms(like) / rms(x). Its settings are the least mean square of x. ---- */

static float mean_square(const bm_op_args *span, int input, int64_t t) {
    const float *x = bm_view_at(span->in[input], t, 0);
    return span->kernels->dot(x, x, span->out.cols) / (float)span->out.cols;
}

static void match_size(const bm_op_args *span) {
    for (int64_t t = 0; t < span->out.rows; t++) {
        float own = fmaxf(mean_square(span, 0, t), *(const float *)span->settings);
        span->kernels->scale(bm_view_at(span->out, t, 0), bm_view_at(span->in[0], t, 0),
                             sqrtf(mean_square(span, 1, t) / own), span->out.cols);
    }
}

static void match_size_backward(const bm_op_args *span, bm_view of_output, const bm_view of_inputs[BM_STEP_INPUTS]) {
    const bm_kernels *kernels = span->kernels;
    const float least = *(const float *)span->settings;
    const int64_t n = of_output.cols;
    for (int64_t t = 0; t < of_output.rows; t++) {
        const float *of_out = bm_view_at(of_output, t, 0), own = mean_square(span, 0, t),
                    like = mean_square(span, 1, t);
        const float pull = kernels->dot(of_out, bm_view_at(span->out, t, 0), n) / (float)n;
        kernels->accumulate(bm_view_at(of_inputs[0], t, 0), of_out, sqrtf(like / fmaxf(own, least)), n);
        if (own > least)
            kernels->accumulate(bm_view_at(of_inputs[0], t, 0), bm_view_at(span->in[0], t, 0), -pull / own, n);
        if (like > 0)
            kernels->accumulate(bm_view_at(of_inputs[1], t, 0), bm_view_at(span->in[1], t, 0), pull / like, n);
    }
}

const bm_op BM_OP_MATCH_SIZE = {"match size", .forward = match_size, .backward = match_size_backward};

bm_value bm_match_size(bm_builder *b, bm_value x, bm_value like, float least) {
    return bm_emit(b, (bm_step){.op = &BM_OP_MATCH_SIZE, .in = {x, like}}, x.width, &least, sizeof least);
}

/* ---- Weighted sums of runs. Its settings are their width. ---- */

static void mix(const bm_op_args *span) {
    const int64_t width = *(const int64_t *)span->settings, runs = span->in[0].cols / width;
    memset(span->out.data, 0, (size_t)floats_in(span->out) * sizeof(float));
    for (int64_t t = 0; t < span->out.rows; t++)
        for (int64_t i = 0; i < span->in[1].cols; i++)
            span->kernels->accumulate(bm_view_at(span->out, t, i / runs * width),
                                      bm_view_at(span->in[0], t, i % runs * width), *bm_view_at(span->in[1], t, i),
                                      width);
}

static void mix_backward(const bm_op_args *span, bm_view of_output, const bm_view of_inputs[BM_STEP_INPUTS]) {
    const int64_t width = *(const int64_t *)span->settings, runs = span->in[0].cols / width;
    for (int64_t t = 0; t < of_output.rows; t++)
        for (int64_t i = 0; i < span->in[1].cols; i++) {
            const float *of_run = bm_view_at(of_output, t, i / runs * width);
            span->kernels->accumulate(bm_view_at(of_inputs[0], t, i % runs * width), of_run,
                                      *bm_view_at(span->in[1], t, i), width);
            *bm_view_at(of_inputs[1], t, i) +=
                span->kernels->dot(of_run, bm_view_at(span->in[0], t, i % runs * width), width);
        }
}

const bm_op BM_OP_MIX = {"mix", .forward = mix, .backward = mix_backward};

bm_value bm_mix(bm_builder *b, bm_value x, bm_value weights, int64_t width) {
    int64_t runs = weights.width / bm_max(x.width / width, 1);
    return bm_emit(b, (bm_step){.op = &BM_OP_MIX, .in = {x, weights}}, runs * width, &width, sizeof width);
}
