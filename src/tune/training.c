#include "tune/training.h"

#include "base/sizes.h"
#include "engine/random.h"
#include "output/workfile.h"
#include "tune/gradients.h"
#include "tune/lesson.h"
#include "tune/untuned.h"

#include <math.h>
#include <stdlib.h>

enum {
    MOST_STEPS = 64,  /* in a round */
    MOST_EPOCHS = 3,  /* of a block */
    MOST_MISSES = 2,  /* rounds of a block that gain less than LEAST_GAIN; after one that gains more, just one */
    STEP_SHARE = 8,   /* a step shows the average expert about a window's tokens over this */
    CHORE = 1 << 14,  /* parameters that a thread moves at a time */
    COPIED = 1 << 18, /* parameters that are copied at a time */
};

/* The first round's rate at its peak, in paces, times the root of its steps: the gradients' noise then moves a
 * parameter as far in a short round as in a long one. */
#define RATE 0.064
#define AFTER_GAIN 0.7 /* what a round multiplies the rate by */
#define AFTER_LOSS 0.35
#define WARM_UP 0.125 /* the share of a round over which the rate rises; it then falls to nothing */
#define MOMENTUM 0.8F
#define SQUARE_MOMENTUM 0.98F
#define LEAST_GAIN 0.005

/* The file holds the parameters twice: those being tried, and the best so far. Each phase says which of them a run
 * that takes the work up may trust, and can be done again from those. */
typedef enum phase {
    IN_ROUND,  /* the best */
    ACCEPTING, /* those tried, which are being copied over the best */
    SETTLING,  /* those tried; the numbers that they stand for are taking the place of the best */
    WRITING    /* those numbers, which are going into the output */
} phase;

/* The file's record. It is zero at first. */
typedef struct progress {
    int64_t block_bytes; /* the most that a block's weights take, as the first run chose it */
    int32_t first;       /* the block's first stage */
    phase phase;
    int32_t rounds, misses; /* of the block */
    double rate, loss;      /* for its next round, and its best; 0 until that is known */
    bm_training_result result;
} progress;
_Static_assert(sizeof(progress) <= BM_RECORD_BYTES, "the record fits its place");

typedef struct {
    const bm_tuning_job *job;
    bm_student *student;
    bm_workspace space;
    bm_loader teacher, source, loader; /* the first two differ if the source is pruned */
    bm_simulation simulation;
    bm_workfile file;
    progress at;
    int64_t count; /* of parameters, which is also where the best start */

    bm_lesson text, held;
    bm_gradients gradients; /* closed while there is one block */
    bm_fisher fisher;

    int64_t first, end; /* the block's parameters */
    bm_tape moments; /* [those][3]: each one's mean gradient and mean square, and what they sum to for a constant 1 */
    float rate;      /* of the current step */
} training;

static int64_t bytes_of(int64_t floats) {
    return floats * (int64_t)sizeof(float);
}

static int64_t step_windows(const bm_tuning_job *job) {
    const bm_network *network = job->network;
    const int64_t wanted = network->floats / bm_max(network->active_floats, 1) / STEP_SHARE;
    return bm_max(bm_min(wanted, job->text->windows / STEP_SHARE), 1);
}

static int64_t round_steps(const bm_tuning_job *job) {
    return bm_min(job->text->windows / step_windows(job), MOST_STEPS);
}

static int64_t most_rounds(const bm_tuning_job *job) {
    return MOST_EPOCHS * bm_ceil_div(job->text->windows / step_windows(job), round_steps(job));
}

/* ---- The cost ---- */

bm_training_extent bm_training_extent_of(const bm_tuning_job *job) {
    return (bm_training_extent){most_rounds(job), round_steps(job), step_windows(job)};
}

static bool find_reserve(const bm_tuning_job *job, const bm_student *student, int64_t *reserve, int64_t *outside,
                         bm_error *err) {
    const bm_network *network = job->network;
    bm_simulation simulation = {0};
    const bm_pass sizes = {.sequences = job->text->windows, .length = job->text->length, .simulation = &simulation};
    bool ok = bm_simulate_output(&simulation, job->tuned_tiles, NULL, err);
    const bm_pass exact = {.sequences = sizes.sequences, .length = sizes.length}; /* a teacher has other weights */
    *reserve = bm_max(bm_lesson_bytes(network, job->machine, &sizes, step_windows(job)),
                      job->teacher ? bm_lesson_bytes(job->teacher, job->machine, &exact, step_windows(job)) : 0) +
               bm_loader_bytes(network, job->machine) +
               bm_student_bytes(student, step_windows(job) * sizes.length, outside) +
               bytes_of(COPIED + bm_fisher_floats(job->effort, network->widest_state));
    bm_simulation_close(&simulation);
    return ok;
}

bool bm_add_training_cost(const bm_tuning_job *job, bm_tuning_cost *cost, bm_error *err) {
    const bm_network *network = job->network;
    bm_student *student = bm_student_new(job, err);
    int64_t reserve = 0, outside = 0;
    bool ok = student && find_reserve(job, student, &reserve, &outside, err);
    cost->reserve = bm_max(cost->reserve, reserve + bm_products_bytes(job->machine, job->products));
    cost->file_bytes += ok ? 2 * bytes_of(bm_student_first_parameter(student, network->stage_count)) : 0;
    bm_student_free(student);
    return ok;
}

/* ---- Adam. An expert that no token chose is not moved, so each parameter counts its own steps. ---- */

typedef struct {
    float rate;
    const float *gradient;
    float *parameters, *moments;
} moving;

static void move_some(void *context, int64_t first, int64_t end) {
    const moving *m = context;
    for (int64_t i = first; i < end; i++) {
        const float gradient = isfinite(m->gradient[i] * m->gradient[i]) ? m->gradient[i] : 0;
        float *mean = &m->moments[3 * i], *square = mean + 1, *mass = mean + 2;
        *mean += (1 - MOMENTUM) * (gradient - *mean);
        *square += (1 - SQUARE_MOMENTUM) * (gradient * gradient - *square);
        *mass += (1 - SQUARE_MOMENTUM) * (1 - *mass);
        m->parameters[i] -= m->rate * *mean / sqrtf(*square / *mass + FLT_MIN);
    }
}

static bool learn(void *context, int64_t first, int64_t count, const float *gradient, bm_error *err) {
    training *t = context;
    moving m = {t->rate, gradient, .parameters = bm_take(&t->space, 4 * count, err)};
    if (!m.parameters)
        return false;
    m.moments = m.parameters + count;
    bool ok = bm_file_read(&t->file.file, bytes_of(first), m.parameters, bytes_of(count), err) &&
              bm_tape_read(&t->moments, first - t->first, count, m.moments, err);
    if (ok)
        bm_pool_share(t->job->machine->pool, count, CHORE, move_some, &m);
    ok = ok && bm_file_write(&t->file.file, bytes_of(first), m.parameters, bytes_of(count), err) &&
         bm_tape_write(&t->moments, first - t->first, count, m.moments, err);
    bm_give(&t->space, m.parameters);
    return ok;
}

/* ---- A round ---- */

static bool record(training *t, phase next, bm_error *err) {
    t->at.phase = next;
    return bm_workfile_record(&t->file, &t->at, sizeof t->at, err);
}

/* Copies the block's parameters between the file's two areas; from -1, it writes zeros. */
static bool copy_parameters(training *t, int64_t from, int64_t to, bm_error *err) {
    float *buffer = bm_take(&t->space, COPIED, err);
    bool ok = buffer && memset(buffer, 0, (size_t)bytes_of(COPIED));
    for (int64_t at = t->first; ok && at < t->end; at += COPIED) {
        const int64_t bytes = bytes_of(bm_min(COPIED, t->end - at));
        ok = (from < 0 || bm_file_read(&t->file.file, bytes_of(from + at), buffer, bytes, err)) &&
             bm_file_write(&t->file.file, bytes_of(to + at), buffer, bytes, err);
    }
    bm_give(&t->space, buffer);
    return ok;
}

/* Leaves both areas with the best. */
static bool reconcile(training *t, bm_error *err) {
    if (t->at.phase == IN_ROUND)
        return copy_parameters(t, t->count, 0, err);
    return copy_parameters(t, 0, t->count, err) && record(t, IN_ROUND, err);
}

static int64_t layers_of(const training *t, int32_t first, int32_t end) {
    return bm_min(end, t->job->network->stage_count - 1) - bm_max(first, 1);
}

static bool score(training *t, const bm_lesson *lesson, double *loss, bm_error *err) {
    const bm_network *network = t->job->network;
    bm_progress_start(t->job->machine->observer, "scoring the held-out text", "steps",
                      layers_of(t, lesson->first, lesson->end) +
                          (lesson->end == network->stage_count ? network->head_slices : 0));
    t->space.products = BM_F32;
    return bm_lesson_loss(lesson, loss, err);
}

/* Each epoch has an order of its own, which its rounds go through. */
static void order_windows(const training *t, int32_t *order) {
    const int64_t windows = t->job->text->windows;
    uint64_t seed = (uint64_t)(t->at.rounds / (most_rounds(t->job) / MOST_EPOCHS));
    for (int32_t i = 0; i < windows; i++) {
        const int64_t other = (int64_t)(bm_random(&seed) * (i + 1));
        order[i] = other < i ? order[other] : i;
        order[other] = i;
    }
}

static bool take_steps(training *t, bm_error *err) {
    const bm_tuning_job *job = t->job;
    const int64_t steps = round_steps(job), count = step_windows(job);
    const int64_t skipped = t->at.rounds % (most_rounds(job) / MOST_EPOCHS) * steps;
    int32_t *order = bm_allocate(job->text->windows, sizeof *order, err);
    bool ok = order && bm_tape_open_zeroed(&t->moments, &t->space, t->end - t->first, 3, err);
    if (ok)
        order_windows(t, order);
    bm_progress_start(job->machine->observer, "training", "layers", steps * layers_of(t, t->text.first, t->text.end));
    t->space.products = job->products;
    for (int64_t step = 0; ok && step < steps; step++) {
        const double done = ((double)step + 0.5) / (double)steps;
        t->rate = (float)(t->at.rate * fmin(done / WARM_UP, (1 - done) / (1 - WARM_UP)));
        ok = bm_lesson_backward(&t->text, order + (skipped + step) % (job->text->windows / count) * count, count, err);
    }
    bm_tape_close(&t->moments);
    free(order);
    return ok;
}

static bool run_round(training *t, bm_error *err) {
    progress *at = &t->at;
    double loss = 0;
    if (!take_steps(t, err) || !score(t, &t->held, &loss, err))
        return false;
    const bool gained = loss < at->loss;
    at->misses = loss < (1 - LEAST_GAIN) * at->loss ? MOST_MISSES - 1 : at->misses + 1;
    at->rate *= gained ? AFTER_GAIN : AFTER_LOSS;
    at->loss = gained ? loss : at->loss;
    at->rounds++;
    at->result.rounds++;
    return record(t, gained ? ACCEPTING : IN_ROUND, err) && reconcile(t, err);
}

/* ---- Blocks ---- */

/* A block has at least one layer. The stages before the first layer and after the last go with those. */
static int32_t block_end(const training *t, int32_t first) {
    const int32_t last = t->job->network->stage_count - 1;
    int32_t end = (int32_t)bm_max(first, 1) + 1;
    while (end < last && (t->job->block_layers ? layers_of(t, first, end) < t->job->block_layers
                                               : bm_student_bytes_before(t->student, end + 1) -
                                                         bm_student_bytes_before(t->student, first) <=
                                                     t->at.block_bytes))
        end++;
    return end < last ? end : last + 1;
}

static bm_lesson lesson_of(training *t, const bm_batch *text) {
    return (bm_lesson){text,
                       {.loader = &t->teacher},
                       {&t->loader, .hook = bm_student_hook(t->student, learn, t), .simulation = &t->simulation},
                       .fisher = &t->fisher};
}

static bool enter(training *t, bm_lesson *lesson, int32_t first, int32_t end, bm_error *err) {
    bm_progress_start(t->job->machine->observer, "running the original", "layers",
                      layers_of(t, lesson->end, end) + bm_max(layers_of(t, lesson->first, first), 0));
    t->space.products = lesson->text == t->job->text ? t->job->products : BM_F32;
    return bm_lesson_enter(lesson, t->student, first, end, err);
}

static bool score_whole(training *t, double *kl, bm_error *err) {
    bm_lesson whole = lesson_of(t, t->job->held);
    bool ok = enter(t, &whole, 0, t->job->network->stage_count, err) && score(t, &whole, kl, err);
    bm_lesson_end(&whole);
    return ok;
}

static bool train_block(training *t, int32_t end, bm_error *err) {
    progress *at = &t->at;
    const bool last = end == t->job->network->stage_count;
    t->first = bm_student_first_parameter(t->student, at->first);
    t->end = bm_student_first_parameter(t->student, end);
    if (!reconcile(t, err) || (!last && !at->result.kl_before && !score_whole(t, &at->result.kl_before, err)) ||
        !enter(t, &t->held, at->first, end, err) || !enter(t, &t->text, at->first, end, err))
        return false;
    bool ok =
        (last || bm_fisher_read(&t->fisher, &t->gradients.curvature, end - 1, t->text.teacher.state->width, err)) &&
        (at->rounds || score(t, &t->held, &at->loss, err));
    at->result.kl_before = at->first || !last || at->rounds ? at->result.kl_before : at->loss;
    at->rate = at->rounds ? at->rate : RATE / sqrt((double)round_steps(t->job));
    while (ok && t->end > t->first && at->rounds < most_rounds(t->job) && at->misses < MOST_MISSES)
        ok = run_round(t, err);
    bm_fisher_free(&t->fisher, &t->space);
    return ok;
}

/* A gain too small to be sure of is given up. */
static bool train_blocks(training *t, bm_error *err) {
    progress *at = &t->at;
    for (int32_t end = block_end(t, at->first);; end = block_end(t, at->first)) {
        if (!train_block(t, end, err))
            return false;
        if (end == t->job->network->stage_count)
            break;
        *at = (progress){at->block_bytes, end, .result = at->result};
        at->result.blocks++;
        if (!record(t, IN_ROUND, err))
            return false;
    }
    at->result.blocks++;
    at->result.kl_after = at->loss < (1 - LEAST_GAIN) * at->result.kl_before ? at->loss : at->result.kl_before;
    return record(t, SETTLING, err);
}

/* ---- The whole ---- */

static bool write_result(training *t, bm_error *err) {
    t->first = 0;
    t->end = t->count;
    bm_progress_start(t->job->machine->observer, "writing what was trained", "parameters",
                      (t->at.phase == SETTLING ? 2 : 1) * t->count);
    return (t->at.phase == WRITING ||
            ((t->at.result.kl_after < t->at.result.kl_before || copy_parameters(t, -1, 0, err)) &&
             bm_student_settle(t->student, t->count, err) && record(t, WRITING, err))) &&
           bm_student_write(t->student, t->count, err);
}

static bool open_space(training *t, bm_error *err) {
    const bm_tuning_job *job = t->job;
    int64_t reserve = 0, outside = 0;
    if (!find_reserve(job, t->student, &reserve, &outside, err) ||
        !bm_workspace_open(&t->space, job->machine, reserve, "training this model", err))
        return false;
    t->space.limit -= outside;
    t->gradients.curvature.space = &t->space;
    bool ok = bm_loader_open(&t->teacher, job->teacher ? job->teacher : job->network, &t->space, false, err) &&
              bm_loader_open(&t->source, job->network, &t->space, false, err) &&
              bm_loader_open(&t->loader, job->network, &t->space, false, err);
    bm_student_open(t->student, &t->file.file, &t->source, &t->loader);
    return ok;
}

static bool open_file(training *t, bm_error *err) {
    const bm_output *output = t->job->output;
    const char *path = bm_output_training_path(output);
    return bm_workfile_open(&t->file, path, bm_output_identity(output), 2 * bytes_of(t->count), &t->at, sizeof t->at,
                            err) &&
           (t->file.file.path ||
            bm_workfile_create(&t->file, path, 0, "start again with --force --effort normal", err));
}

/* The journal counts the training as one more layer. After that the mill may write, so the output is left alone. */
static bool run(training *t, bm_error *err) {
    const bm_tuning_job *job = t->job;
    bm_progress_record record = bm_output_progress(job->output);
    const int64_t layers = bm_tuning_layers(job) + 1;
    if (record.layers >= layers)
        return true;
    record.layers = layers;
    t->at.block_bytes = t->at.block_bytes ? t->at.block_bytes : job->machine->memory;
    const bool in_blocks = t->at.phase < SETTLING && block_end(t, t->at.first) < job->network->stage_count;
    t->text = lesson_of(t, job->text);
    t->held = lesson_of(t, job->held);
    return (!in_blocks || bm_tuning_gradients(job, &t->gradients, err)) &&
           bm_simulate_output(&t->simulation, job->tuned_tiles, job->statistics, err) && open_space(t, err) &&
           (t->at.phase >= SETTLING || train_blocks(t, err)) && write_result(t, err) &&
           bm_output_record(job->output, record, err);
}

bool bm_train(const bm_tuning_job *job, bm_training_result *result, bm_error *err) {
    training t = {job, .student = bm_student_new(job, err)};
    if (!t.student)
        return false;
    t.count = bm_student_first_parameter(t.student, job->network->stage_count);
    bool ok = open_file(&t, err) && run(&t, err);
    bm_student_claim_norms(t.student);
    *result = t.at.result;
    bm_lesson_end(&t.text);
    bm_lesson_end(&t.held);
    bm_gradients_close(&t.gradients);
    bm_workfile_close(&t.file);
    bm_simulation_close(&t.simulation);
    bm_loader_close(&t.loader);
    bm_loader_close(&t.source);
    bm_loader_close(&t.teacher);
    bm_workspace_close(&t.space);
    bm_student_free(t.student);
    return ok;
}
