/* Manifold-constrained hyper-connections (Xie et al., 2025). With n streams, a token's weights are n to read them, n to
 * write to them, and an n x n matrix that mixes them, which Sinkhorn's iteration makes doubly stochastic. */
#include "engine/ops/ops.h"

#include <math.h>

const bm_setting BM_STREAM_SETTINGS[] = {BM_SETTING(bm_stream_settings, count, SIZE, .required = true),
                                         BM_SETTING(bm_stream_settings, iterations, SIZE, .required = true),
                                         BM_SETTING(bm_stream_settings, epsilon, REAL, .required = true),
                                         BM_SETTING(bm_stream_settings, head, TEXT),
                                         {0}};

typedef struct {
    int64_t streams, iterations;
    float epsilon, norm_epsilon;
} hyper;

/* Makes each of the n lines, `across` apart, of n elements, `along` apart, sum to 1. */
static void balance(float *matrix, int64_t n, int64_t across, int64_t along, float epsilon) {
    for (int64_t i = 0; i < n; i++) {
        float sum = 0;
        for (int64_t j = 0; j < n; j++)
            sum += matrix[i * across + j * along];
        for (int64_t j = 0; j < n; j++)
            matrix[i * across + j * along] /= sum + epsilon;
    }
}

/* After a softmax of each row, columns and rows are balanced in turn. */
static int64_t balancings(const hyper *h) {
    return 2 * h->iterations - 1;
}

static int64_t trail_floats(const hyper *h) {
    return (balancings(h) + 1) * h->streams * h->streams;
}

/* For the way back, `trail` gets the matrix as the softmax left it and as each balancing found it. */
static void sinkhorn(const bm_kernels *kernels, const hyper *h, float *matrix, float *trail) {
    int64_t n = h->streams;
    for (int64_t i = 0; i < n; i++)
        bm_softmax(kernels, matrix + i * n, n, -INFINITY);
    memcpy(trail, matrix, (size_t)(n * n) * sizeof *trail);
    for (int64_t i = 0; i < n * n; i++)
        matrix[i] += h->epsilon;
    for (int64_t turn = 0; turn < balancings(h); turn++) {
        memcpy(trail + (turn + 1) * n * n, matrix, (size_t)(n * n) * sizeof *trail);
        balance(matrix, n, turn % 2 ? n : 1, turn % 2 ? 1 : n, h->epsilon);
    }
}

/* The projection was taken of the streams as they are, so their RMSNorm is applied here, after it. */
static void weigh(const bm_op_args *span) {
    const hyper *h = span->settings;
    const float *base = span->constants[0], *scale = span->constants[1];
    int64_t n = h->streams, width = span->in[1].cols;
    for (int64_t t = 0; t < span->out.rows; t++) {
        const float *streams = bm_view_at(span->in[1], t, 0), *raw = bm_view_at(span->in[0], t, 0);
        float norm = 1 / sqrtf(span->kernels->dot(streams, streams, width) / (float)width + h->norm_epsilon);
        float *weights = bm_view_at(span->out, t, 0);
        for (int64_t i = 0; i < span->out.cols; i++) {
            float x = raw[i] * norm * scale[bm_min(i / n, 2)] + base[i];
            weights[i] = i < n ? 1 / (1 + expf(-x)) + h->epsilon : i < 2 * n ? 2 / (1 + expf(-x)) : x;
        }
        if (span->out.cols > n)
            sinkhorn(span->kernels, h, weights + 2 * n, span->scratch);
    }
}

/* Takes `gradient` back through a balancing of `matrix`, in place. */
static void balance_backward(const float *matrix, float *gradient, int64_t n, int64_t across, int64_t along,
                             float epsilon) {
    for (int64_t i = 0; i < n; i++) {
        float sum = epsilon, pull = 0;
        for (int64_t j = 0; j < n; j++) {
            sum += matrix[i * across + j * along];
            pull += matrix[i * across + j * along] * gradient[i * across + j * along];
        }
        for (int64_t j = 0; j < n; j++)
            gradient[i * across + j * along] = (gradient[i * across + j * along] - pull / sum) / sum;
    }
}

/* The same through all of it. `logits` are spoiled. */
static void sinkhorn_backward(const bm_kernels *kernels, const hyper *h, float *logits, float *gradient, float *trail) {
    int64_t n = h->streams;
    sinkhorn(kernels, h, logits, trail);
    for (int64_t turn = balancings(h) - 1; turn >= 0; turn--)
        balance_backward(trail + (turn + 1) * n * n, gradient, n, turn % 2 ? n : 1, turn % 2 ? 1 : n, h->epsilon);
    for (int64_t i = 0; i < n; i++)
        bm_softmax_backward(kernels, trail + i * n, gradient + i * n, n);
}

static void weigh_backward(const bm_op_args *span, bm_view of_output, const bm_view of_inputs[BM_STEP_INPUTS]) {
    const hyper *h = span->settings;
    const float *base = span->constants[0], *scale = span->constants[1];
    int64_t n = h->streams, width = span->in[1].cols, count = of_output.cols;
    float *x = span->scratch + trail_floats(h), *of_x = x + count;
    for (int64_t t = 0; t < of_output.rows; t++) {
        const float *streams = bm_view_at(span->in[1], t, 0), *raw = bm_view_at(span->in[0], t, 0);
        float norm = 1 / sqrtf(span->kernels->dot(streams, streams, width) / (float)width + h->norm_epsilon);
        for (int64_t i = 0; i < count; i++) {
            x[i] = raw[i] * norm * scale[bm_min(i / n, 2)] + base[i];
            float slope = bm_sigmoid(x[i]) * bm_sigmoid(-x[i]);
            of_x[i] = *bm_view_at(of_output, t, i) * (i < n ? slope : i < 2 * n ? 2 * slope : 1);
        }
        if (count > n)
            sinkhorn_backward(span->kernels, h, x + 2 * n, of_x + 2 * n, span->scratch);
        float of_norm = 0;
        for (int64_t i = 0; i < count; i++) {
            float pull = of_x[i] * scale[bm_min(i / n, 2)];
            *bm_view_at(of_inputs[0], t, i) += pull * norm;
            of_norm += pull * raw[i];
        }
        span->kernels->accumulate(bm_view_at(of_inputs[1], t, 0), streams, -of_norm * norm * norm * norm / (float)width,
                                  width);
    }
}

/* Sinkhorn's trail; backward, a token's logits and their gradient too. */
static bm_op_needs weighing_needs(const bm_step *step) {
    return (bm_op_needs){.scratch = trail_floats(step->settings), .backward_scratch = 2 * step->out.width};
}

const bm_op BM_OP_WEIGH_STREAMS = {"weigh streams", .forward = weigh, .backward = weigh_backward,
                                   .needs = weighing_needs};

bm_value bm_hyper_weights(bm_builder *b, const bm_stream_settings *settings, bm_value streams, const char *stem,
                          bool read_only) {
    hyper h = {settings->count, settings->iterations, (float)settings->epsilon, (float)b->norm.epsilon};
    int64_t count = read_only ? h.streams : (2 + h.streams) * h.streams;
    bm_step step = {.op = &BM_OP_WEIGH_STREAMS,
                    .in = {bm_project(b, streams, bm_suffixed(stem, "fn").text, count), streams}};
    step.constants[0] = bm_constant(b, bm_suffixed(stem, "base").text, count);
    step.constants[1] = bm_constant(b, bm_suffixed(stem, "scale").text, read_only ? 1 : 3);
    return bm_emit(b, step, count, &h, sizeof h);
}

static void read_streams(const bm_op_args *span) {
    int64_t width = span->out.cols, n = span->in[0].cols / width;
    memset(span->out.data, 0, (size_t)(span->out.rows * width) * sizeof(float));
    for (int64_t t = 0; t < span->out.rows; t++)
        for (int64_t i = 0; i < n; i++)
            span->kernels->accumulate(bm_view_at(span->out, t, 0), bm_view_at(span->in[0], t, i * width),
                                      span->in[1].data ? *bm_view_at(span->in[1], t, i) : 1 / (float)n, width);
}

static void read_streams_backward(const bm_op_args *span, bm_view of_output, const bm_view of_inputs[BM_STEP_INPUTS]) {
    int64_t width = of_output.cols, n = span->in[0].cols / width;
    for (int64_t t = 0; t < of_output.rows; t++)
        for (int64_t i = 0; i < n; i++) {
            const float *of_read = bm_view_at(of_output, t, 0);
            span->kernels->accumulate(bm_view_at(of_inputs[0], t, i * width), of_read,
                                      span->in[1].data ? *bm_view_at(span->in[1], t, i) : 1 / (float)n, width);
            if (span->in[1].data)
                *bm_view_at(of_inputs[1], t, i) +=
                    span->kernels->dot(of_read, bm_view_at(span->in[0], t, i * width), width);
        }
}

const bm_op BM_OP_READ_STREAMS = {"read streams", .forward = read_streams, .backward = read_streams_backward};

bm_value bm_hyper_read(bm_builder *b, bm_value streams, bm_value weights) {
    return bm_emit(b, (bm_step){.op = &BM_OP_READ_STREAMS, .in = {streams, weights}}, b->network->hidden, NULL, 0);
}

static void write_streams(const bm_op_args *span) {
    int64_t width = span->in[2].cols, n = span->out.cols / width;
    for (int64_t t = 0; t < span->out.rows; t++) {
        const float *writes = bm_view_at(span->in[1], t, n), *mix = writes + n;
        for (int64_t to = 0; to < n; to++) {
            float *stream = bm_view_at(span->out, t, to * width);
            span->kernels->scale(stream, bm_view_at(span->in[2], t, 0), writes[to], width);
            for (int64_t from = 0; from < n; from++)
                span->kernels->accumulate(stream, bm_view_at(span->in[0], t, from * width), mix[from * n + to], width);
        }
    }
}

static void write_streams_backward(const bm_op_args *span, bm_view of_output, const bm_view of_inputs[BM_STEP_INPUTS]) {
    const bm_kernels *kernels = span->kernels;
    int64_t width = span->in[2].cols, n = of_output.cols / width;
    for (int64_t t = 0; t < of_output.rows; t++) {
        const float *writes = bm_view_at(span->in[1], t, n), *mix = writes + n;
        float *of_writes = bm_view_at(of_inputs[1], t, n), *of_mix = of_writes + n;
        for (int64_t to = 0; to < n; to++) {
            const float *of_stream = bm_view_at(of_output, t, to * width);
            kernels->accumulate(bm_view_at(of_inputs[2], t, 0), of_stream, writes[to], width);
            of_writes[to] += kernels->dot(of_stream, bm_view_at(span->in[2], t, 0), width);
            for (int64_t from = 0; from < n; from++) {
                kernels->accumulate(bm_view_at(of_inputs[0], t, from * width), of_stream, mix[from * n + to], width);
                of_mix[from * n + to] += kernels->dot(of_stream, bm_view_at(span->in[0], t, from * width), width);
            }
        }
    }
}

const bm_op BM_OP_WRITE_STREAMS = {"write streams", .forward = write_streams, .backward = write_streams_backward};

bm_value bm_hyper_write(bm_builder *b, bm_value streams, bm_value weights, bm_value output) {
    return bm_emit(b, (bm_step){.op = &BM_OP_WRITE_STREAMS, .in = {streams, weights, output}}, streams.width, NULL, 0);
}
