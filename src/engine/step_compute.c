/* Steps without a matrix: cutting them into spans for the threads, and keeping what a cache needs. */
#include "base/sizes.h"
#include "engine/step.h"

enum { PIECE = 64, OUT = BM_STEP_INPUTS }; /* tokens in a task, where they are independent; the output's view */
enum { SHORT_TASK_FLOATS = 1 << 15 };

static bool looks_back(const bm_step *step, unsigned input) {
    return step->op && step->op->history >> input & 1;
}

/* A step's cache is, for each sequence, [capacity][width] for each input with history and then its parts' states. */
static int64_t history_floats(const bm_step *step, unsigned before_input, int64_t capacity) {
    int64_t floats = 0;
    for (unsigned i = 0; i < before_input; i++)
        floats += looks_back(step, i) ? capacity * step->in[i].width : 0;
    return floats;
}

static int64_t remembered_floats(const bm_step *step, int64_t capacity) {
    return history_floats(step, BM_STEP_INPUTS, capacity) + step->needs.parts * step->needs.state;
}

/* The step as it runs under a cache, which may be NULL. */
static bm_step step_under(const bm_cache *cache, const bm_step *step) {
    bm_step run = *step;
    if (cache && cache->hasty && step->op && step->op->hasten)
        step->op->hasten(&run, cache->capacity);
    return run;
}

int64_t bm_cache_floats(const bm_network *network, int64_t sequences, const bm_cache *cache) {
    int64_t floats = 0;
    for (int32_t s = 0; s < network->stage_count; s++)
        for (size_t i = 0; i < network->stages[s].steps.count; i++) {
            const bm_step step = step_under(cache, &network->stages[s].steps.items[i]);
            floats += remembered_floats(&step, cache->capacity);
        }
    return floats * sequences;
}

/* A thread's scratch, then a state for when there is no cache. */
static int64_t worker_floats(const bm_pass *pass, const bm_step *step) {
    int64_t positions = pass->cache ? pass->cache->capacity : pass->length;
    return bm_round_up(step->needs.scratch + step->needs.scratch_per_position * positions + step->needs.state, 16);
}

int64_t bm_compute_floats(const bm_pass *pass, const bm_step *step, int threads) {
    const bm_step run = step_under(pass->cache, step);
    int64_t width = step->out.width, floats = threads * worker_floats(pass, &run);
    for (int i = 0; i < BM_STEP_INPUTS; i++)
        width += step->in[i].width;
    for (int i = 0; i < BM_STEP_CONSTANTS; i++)
        floats += bm_operand_floats(step->constants[i]);
    return floats + bm_sweep_floats(pass->sequences * pass->length, width, pass->length);
}

typedef struct {
    const bm_pass *pass;
    const bm_step *step;
    float *constants[BM_STEP_CONSTANTS], *scratch;
    const bm_view *views;   /* of the current stretch */
    int64_t first_sequence; /* in it */
    int64_t tasks;          /* in a sequence */
    int64_t sequences_in_task;
} computation;

/* Where a sequence's history of an input starts; for BM_STEP_INPUTS, its states. */
static float *remembered(const computation *work, int64_t sequence, unsigned input) {
    const bm_cache *cache = work->pass->cache;
    return cache->memory + work->pass->cache_used +
           (work->first_sequence + sequence) * remembered_floats(work->step, cache->capacity) +
           history_floats(work->step, input, cache->capacity);
}

static bool compute_span(void *context, int64_t index, int worker, bm_error *err) {
    (void)err;
    const computation *work = context;
    const bm_pass *pass = work->pass;
    const bm_step *step = work->step;
    int64_t sequence = index / work->tasks, task = index % work->tasks, origin = sequence * pass->length;
    int64_t first = step->needs.parts ? 0 : task * PIECE;
    int64_t count = step->needs.parts ? pass->length : bm_min(PIECE, pass->length - first);
    int64_t known = pass->cache ? pass->cache->position : 0, own = worker_floats(pass, step);
    bm_op_args span = {.out = bm_view_rows(work->views[OUT], origin + first, count),
                       .start = known + first,
                       .ids = pass->ids + work->first_sequence * pass->length + origin + first,
                       .part = task,
                       .settings = step->settings,
                       .kernels = pass->loader->space->machine->kernels,
                       .scratch = work->scratch + worker * own,
                       .capacity = pass->cache ? pass->cache->capacity : 0};
    memcpy(span.constants, work->constants, sizeof span.constants);
    for (unsigned i = 0; i < BM_STEP_INPUTS; i++) {
        if (!step->in[i].id)
            continue;
        if (!looks_back(step, i))
            span.in[i] = bm_view_rows(work->views[i], origin + first, count);
        else if (pass->cache)
            span.in[i] = bm_view_of(remembered(work, sequence, i), known + pass->length, step->in[i].width);
        else
            span.in[i] = bm_view_rows(work->views[i], origin, pass->length);
    }
    span.state = pass->cache ? remembered(work, sequence, BM_STEP_INPUTS) + task * step->needs.state
                             : span.scratch + own - step->needs.state;
    if (!known)
        memset(span.state, 0, (size_t)step->needs.state * sizeof(float));
    step->op->forward(&span);
    return true;
}

/* Heads read a strip each of a history that has left the cache, which is much slower than reading it straight through.
 * These are real reads, since GCC drops a function that only prefetches. */
static void fetch_history(const computation *work, int64_t sequence) {
    enum { LINE_FLOATS = 16, MOST_FLOATS = 1 << 17 };
    for (unsigned i = 0; i < BM_STEP_INPUTS; i++) {
        const int64_t floats = looks_back(work->step, i) ? work->pass->cache->position * work->step->in[i].width : 0;
        const volatile float *history = remembered(work, sequence, i);
        for (int64_t at = 0; floats <= MOST_FLOATS && at < floats; at += LINE_FLOATS)
            (void)history[at];
    }
}

/* With one new token each, a span is too little for a task, and a sequence's heads should share one core's cache. */
static bool compute_sequences(void *context, int64_t index, int worker, bm_error *err) {
    const computation *work = context;
    const int64_t end = bm_min((index + 1) * work->sequences_in_task, work->views[OUT].rows);
    for (int64_t sequence = index * work->sequences_in_task; sequence < end; sequence++) {
        fetch_history(work, sequence);
        for (int64_t task = 0; task < work->tasks; task++)
            compute_span(context, sequence * work->tasks + task, worker, err);
    }
    return true;
}

static bool compute_stretch(void *context, int64_t first, const bm_view *views, bm_error *err) {
    computation own = *(const computation *)context, *work = &own;
    const bm_pass *pass = work->pass;
    int64_t sequences = views[OUT].rows / pass->length;
    work->views = views;
    work->first_sequence = first / pass->length;
    for (unsigned i = 0; pass->cache && i < BM_STEP_INPUTS; i++)
        for (int64_t s = 0; looks_back(work->step, i) && views[i].data && s < sequences; s++)
            memcpy(remembered(work, s, i) + pass->cache->position * views[i].cols,
                   bm_view_at(views[i], s * pass->length, 0), (size_t)(pass->length * views[i].cols) * sizeof(float));
    bm_pool *pool = pass->loader->space->machine->pool;
    if (!pass->cache || pass->length > 1 || sequences < bm_pool_size(pool))
        return bm_pool_run(pool, sequences * work->tasks, compute_span, work, err);
    work->sequences_in_task = work->step->needs.parts ? 1 : bm_ceil_div(SHORT_TASK_FLOATS, views[OUT].cols);
    return bm_pool_run(pool, bm_ceil_div(sequences, work->sequences_in_task), compute_sequences, work, err);
}

static bool compute_stream(computation *work, const bm_step_tapes *tapes, int stream, bm_error *err) {
    const bm_pass *pass = work->pass;
    bm_tape *out = &tapes->out[stream];
    if (stream && pass->one_routing && bm_step_chooses_experts(work->step))
        return bm_tape_copy(out, &tapes->out[0], err);
    bm_sweep sweep = {.tapes[OUT] = out, .writes = 1 << OUT, .multiple = pass->length, .at_once = true};
    for (int i = 0; i < BM_STEP_INPUTS; i++)
        sweep.tapes[i] = &tapes->in[i][stream];
    return bm_tape_open(out, pass->loader->space, pass->sequences * pass->length, work->step->out.width, err) &&
           bm_sweep_run(&sweep, compute_stretch, work, err);
}

bool bm_run_compute(bm_pass *pass, const bm_step *given, const bm_step_tapes *tapes, bm_error *err) {
    const bm_step run = step_under(pass->cache, given), *step = &run;
    bm_workspace *space = pass->loader->space;
    computation work = {pass, step, .tasks = step->needs.parts ? step->needs.parts : bm_ceil_div(pass->length, PIECE)};
    work.scratch = bm_take(space, bm_pool_size(space->machine->pool) * worker_floats(pass, step), err);
    bool ok = work.scratch != NULL;
    for (int i = 0; ok && i < BM_STEP_CONSTANTS; i++)
        ok = bm_load(pass->loader, step->constants[i], &work.constants[i], err);
    for (int s = 0; ok && s < pass->streams; s++)
        ok = compute_stream(&work, tapes, s, err);
    for (int i = 0; i < BM_STEP_CONSTANTS; i++)
        bm_unload(pass->loader, step->constants[i], work.constants[i]);
    bm_give(space, work.scratch);
    if (pass->cache)
        pass->cache_used += pass->sequences * remembered_floats(step, pass->cache->capacity);
    return ok;
}

/* ---- Backward ---- */

enum { GRADIENTS = OUT + 1 }; /* the views of gradients follow those of the values, in the same order */

static int64_t backward_worker_floats(const bm_pass *pass, const bm_step *step) {
    const bm_op_needs *needs = &step->needs;
    return bm_round_up(needs->scratch + needs->backward_scratch +
                           (needs->scratch_per_position + needs->backward_scratch_per_position) * pass->length,
                       16);
}

int64_t bm_compute_backward_floats(const bm_pass *pass, const bm_step *step, int threads) {
    int64_t width = step->out.width, floats = threads * backward_worker_floats(pass, step);
    for (int i = 0; i < BM_STEP_INPUTS; i++)
        width += step->in[i].width;
    for (int i = 0; i < BM_STEP_CONSTANTS; i++)
        floats += bm_operand_floats(step->constants[i]);
    return floats + bm_sweep_floats(pass->sequences * pass->length, 2 * width, pass->length);
}

/* A value that is several inputs of a step has one gradient, which is swept as the first of them. */
static unsigned first_use(const bm_step *step, unsigned input) {
    unsigned first = 0;
    while (step->in[first].id != step->in[input].id)
        first++;
    return first;
}

static bool takes_whole_sequences(const bm_step *step) {
    return step->needs.parts || step->op->history;
}

static bool backward_span(void *context, int64_t index, int worker, bm_error *err) {
    (void)err;
    const computation *work = context;
    const bm_pass *pass = work->pass;
    const bm_step *step = work->step;
    const bool whole = takes_whole_sequences(step);
    int64_t task = index % work->tasks, start = whole ? 0 : task * PIECE,
            first = index / work->tasks * pass->length + start;
    int64_t count = whole ? pass->length : bm_min(PIECE, pass->length - start);
    bm_op_args span = {.kernels = pass->loader->space->machine->kernels,
                       .out = bm_view_rows(work->views[OUT], first, count),
                       .start = start,
                       .ids = pass->ids + work->first_sequence * pass->length + first,
                       .settings = step->settings,
                       .scratch = work->scratch + worker * backward_worker_floats(pass, step)};
    memcpy(span.constants, work->constants, sizeof span.constants);
    bm_view of_inputs[BM_STEP_INPUTS] = {0};
    for (unsigned i = 0; i < BM_STEP_INPUTS; i++) {
        const bm_view gradient = work->views[GRADIENTS + first_use(step, i)];
        if (step->in[i].id)
            span.in[i] = bm_view_rows(work->views[i], first, count);
        if (gradient.data)
            of_inputs[i] = bm_view_rows(gradient, first, count);
    }
    const int64_t run = bm_max(step->needs.parts / work->tasks, 1);
    for (span.part = task * run; span.part < (task + 1) * run; span.part++)
        step->op->backward(&span, bm_view_rows(work->views[GRADIENTS + OUT], first, count), of_inputs);
    return true;
}

static bool backward_stretch(void *context, int64_t first, const bm_view *views, bm_error *err) {
    computation own = *(const computation *)context, *work = &own;
    const bm_pass *pass = work->pass;
    work->views = views;
    work->first_sequence = first / pass->length;
    return bm_pool_run(pass->loader->space->machine->pool, views[OUT].rows / pass->length * work->tasks, backward_span,
                       work, err);
}

bool bm_compute_backward(bm_pass *pass, const bm_step *step, const bm_step_tapes *tapes, const bm_step_tapes *of,
                         bm_error *err) {
    bm_workspace *space = pass->loader->space;
    computation work = {pass, step,
                        .tasks = takes_whole_sequences(step) ? bm_max(step->needs.separate_runs, 1)
                                                             : bm_ceil_div(pass->length, PIECE)};
    bm_sweep sweep = {
        .tapes = {[OUT] = tapes->out, [GRADIENTS + OUT] = of->out}, .multiple = pass->length, .at_once = true};
    work.scratch = bm_take(space, bm_pool_size(space->machine->pool) * backward_worker_floats(pass, step), err);
    bool ok = work.scratch != NULL;
    for (unsigned i = 0; ok && i < BM_STEP_INPUTS; i++) {
        sweep.tapes[i] = tapes->in[i];
        if (!step->in[i].id || step->op->discrete_inputs >> i & 1 || first_use(step, i) != i)
            continue;
        sweep.tapes[GRADIENTS + i] = of->in[i];
        sweep.updates |= 1U << (GRADIENTS + i);
        ok = bm_open_gradient(pass, step->in[i], of->in[i], err);
    }
    for (int i = 0; ok && i < BM_STEP_CONSTANTS; i++)
        ok = bm_load(pass->loader, step->constants[i], &work.constants[i], err);
    ok = ok && bm_sweep_run(&sweep, backward_stretch, &work, err);
    for (int i = 0; i < BM_STEP_CONSTANTS; i++)
        bm_unload(pass->loader, step->constants[i], work.constants[i]);
    bm_give(space, work.scratch);
    return ok;
}
