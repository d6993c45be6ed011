/* Products are counted exactly. The constants give what else takes time, in the units of pace.h, and come from profiles
 * of whole jobs. */
#include "jobs/estimate.h"

#include "base/sizes.h"
#include "engine/generate.h"
#include "jobs/own_text.h"
#include "measure/trial.h"
#include "tune/training.h"

#include <math.h>

/* BM_WORK_VECTOR for one of each. */
#define PER_ACTIVATION 2.0 /* that a pass makes, and that also goes through memory once */
#define PER_LOGIT 3.0
#define PER_TUNED 100.0 /* weight, which is rehearsed, reordered, packed, written and read back */

#define SMALL_PRODUCTS 1.6 /* how much longer an operation takes in attention and in triangles */
#define ATTENTION_BACK 2.5 /* forward passes */

/* The share of the work that is serial, in effect. Dense matrices go one at a time, and each has only so many parts.
 * With experts it falls as their number grows, to the second over that number. */
#define SERIAL_DENSE 0.04
#define SERIAL_EXPERTS 0.64

/* Writing takes as long to read a matrix as to multiply it by so many rows. */
enum { PACKED_ROWS = 16, EXACT_ROWS = 32 };

/* ---- Passes ---- */

/* What one token meets in all layers. */
typedef struct {
    double activations;
    double attending;       /* operations for each earlier token */
    double cached, states;  /* floats that it adds to the history, and that recurrences carry */
    double routed, experts; /* weights of routed experts: those that it meets, and all */
} per_token;

static double share_of(const bm_step *step) {
    return step->experts ? (double)step->in[BM_IN_CHOICES].width / step->experts : 1;
}

static void add_step(per_token *token, const bm_step *step) {
    token->activations += (double)step->out.width;
    token->states += (double)(step->needs.parts * step->needs.state);
    if (step->op == &BM_OP_ATTEND) {
        token->attending += 2.0 * (double)(step->in[0].width + step->out.width);
        for (unsigned i = 0; i < BM_STEP_INPUTS; i++)
            token->cached += step->op->history >> i & 1 ? (double)step->in[i].width : 0;
    }
    for (int i = 0; step->experts && i < bm_step_projections(step); i++) {
        const bm_operand *matrix = step->linears[i].matrix;
        const double weights = (double)(step->experts * bm_operand_floats(matrix));
        token->activations += (double)(step->in[BM_IN_CHOICES].width * matrix->cols);
        token->routed += share_of(step) * weights;
        token->experts += weights;
    }
}

static per_token per_token_of(const bm_network *network) {
    per_token token = {0};
    for (const bm_stage *stage = network->stages; stage < network->stages + network->stage_count; stage++)
        for (const bm_step *step = stage->steps.items; step < stage->steps.items + stage->steps.count; step++)
            add_step(&token, step);
    return token;
}

static double tokens_of(const bm_batch *text) {
    return (double)(text->windows * text->length);
}

static double head_weights(const bm_network *network) {
    return (double)(network->vocabulary * network->hidden);
}

static void add_products(bm_work *work, bm_dtype products, double operations) {
    work->amounts[bm_work_of_products(products)] += operations;
}

static void add_activations(bm_work *work, double floats) {
    work->amounts[BM_WORK_VECTOR] += PER_ACTIVATION * floats;
    work->amounts[BM_WORK_MEMORY] += floats;
}

/* The layers' matrices meet the text `products_times`, and the rest takes as long as `other_times` forward. */
static void add_layers(bm_work *work, const bm_network *network, const bm_batch *text, bm_dtype products,
                       double products_times, double other_times) {
    const per_token token = per_token_of(network);
    const double tokens = tokens_of(text);
    add_products(work, products, products_times * 2 * tokens * (double)network->active_floats);
    add_products(work, BM_F32, other_times * SMALL_PRODUCTS * tokens * token.attending * (double)text->length / 2);
    add_activations(work, other_times * tokens * token.activations);
    work->amounts[BM_WORK_VECTOR] += other_times * tokens * token.states;
    work->amounts[BM_WORK_MEMORY] += products_times * (double)network->floats;
}

static void add_head(bm_work *work, const bm_network *network, double tokens, bm_dtype products, double times) {
    add_products(work, products, times * 2 * tokens * head_weights(network));
    work->amounts[BM_WORK_VECTOR] += PER_LOGIT * tokens * (double)network->vocabulary;
}

static void add_work(bm_work *work, const bm_work *more, double times) {
    for (int kind = 0; kind < BM_WORK_KINDS; kind++)
        work->amounts[kind] += times * more->amounts[kind];
}

/* Of the layers' passes and of routed experts; see engine/sharing.h. */
static double leaders_share(const bm_work *work) {
    return work->team ? 1 / (double)work->team->ranks.count : 1;
}

void bm_count_pass(bm_work *work, const bm_network *network, const bm_batch *text, bm_dtype products) {
    add_layers(work, network, text, products, 1, 1);
}

static void add_scoring(bm_work *work, const bm_network *network, const bm_batch *text, double times) {
    const bm_batch all = {.windows = (int64_t)(times * (double)text->windows), .length = text->length};
    bm_count_pass(work, network, &all, BM_F32);
    add_head(work, network, tokens_of(&all), BM_F32, 1);
}

void bm_count_writing(bm_work *work, const bm_call *call, const bm_network *network, int64_t windows, int64_t length) {
    if (call->options->text)
        return;
    const bool exact = bm_own_text_is_exact(call);
    const per_token token = per_token_of(network);
    const double steps = (double)bm_sample_length(length), tokens = (double)(windows * length), rows = tokens / steps;
    const double dense = (double)network->active_floats - token.routed + head_weights(network);
    const double met = fmin(token.experts, rows * token.routed), least = exact ? EXACT_ROWS : PACKED_ROWS;
    add_products(work, exact ? BM_F32 : BM_I8,
                 2 * steps * (dense * hypot(rows, least) + hypot(rows * token.routed, least * met)));
    work->amounts[BM_WORK_VECTOR] +=
        tokens * (token.activations + token.states + 2 * PER_LOGIT * (double)network->vocabulary);
    work->amounts[BM_WORK_MEMORY] += tokens * token.cached * (exact ? 1 : 0.5) * steps / 2;
}

/* ---- Work on each matrix ---- */

/* One, or the same one of all a step's experts. */
typedef struct {
    const bm_step *step; /* NULL for the embedding and the head */
    const bm_operand *matrix;
    double count, rows, cols;
    double fed;       /* the share of all tokens that they meet together */
    bool same_inputs; /* as the one before */
} matrices;

typedef struct {
    bm_work *work;
    const bm_tuning_job *job;
    bool prices;
} counting;

static void each_matrix(const counting *c, void (*add)(const counting *c, const matrices *m)) {
    const bm_network *network = c->job->network;
    for (const bm_stage *stage = network->stages; stage < network->stages + network->stage_count; stage++) {
        int32_t inputs = 0;
        for (const bm_step *step = stage->steps.items; step < stage->steps.items + stage->steps.count; step++)
            for (int i = 0; i < bm_step_projections(step); i++) {
                const bm_operand *matrix = step->linears[i].matrix;
                const double count = step->experts ? step->experts * leaders_share(c->work) : 1;
                const bool same =
                    step->experts ? i && i + 1 < bm_step_projections(step) : step->in[BM_IN_X].id == inputs;
                inputs = step->in[BM_IN_X].id;
                add(c, &(matrices){step, matrix, count, (double)matrix->rows, (double)matrix->cols,
                                   count * share_of(step), same});
            }
    }
}

/* Rounding so many weights of a matrix, against a Hessian that is factorised already. */
static void add_sweep(const counting *c, double weights, double cols) {
    c->work->amounts[BM_WORK_ROUNDING] += weights;
    add_products(c->work, c->job->products, 6 * weights * fmax(cols - BM_TIMED_COLS, 0));
}

static void add_gradient(const counting *c, const matrices *m) {
    enum { PRICED_ROWS = 128, PRICED_EXPERT_ROWS = 32 };
    const bm_tuning_job *job = c->job;
    const double tokens = tokens_of(job->text);
    if (!bm_role_is_body(m->matrix->weight->module.role))
        return;
    if (job->effort)
        add_products(c->work, job->products,
                     tokens * (bm_curvature_is_shared(m->step, m->matrix) ? 1 : m->fed) * m->rows *
                         (double)bm_curvature_cuts(job->effort, m->step, m->matrix).block);
    if (!c->prices)
        return;
    const double sampled = fmin(m->rows, m->step->experts ? PRICED_EXPERT_ROWS : PRICED_ROWS);
    add_products(c->work, BM_F32, 4 * tokens * m->fed * sampled * m->cols);
    add_sweep(c, m->count * sampled * m->cols, m->cols);
    if (!m->same_inputs)
        add_products(c->work, job->products, tokens / 2 * m->cols * m->cols);
}

/* The layers run forward, most of each runs again, and all go backward; the head's logits are found and taken back. */
void bm_count_gradients(bm_work *work, const bm_network *network, const bm_batch *text, bm_dtype products,
                        const bm_effort *effort, bool prices) {
    bm_work passes = {0};
    add_layers(&passes, network, text, products, 2.75, 2 + ATTENTION_BACK + prices);
    add_head(&passes, network, tokens_of(text), products, 2);
    add_work(work, &passes, leaders_share(work));
    each_matrix(&(counting){work, &(bm_tuning_job){network, NULL, text, effort, .products = products}, prices},
                add_gradient);
    if (!prices)
        return;
    const bm_batch tried = bm_trial_sizes(text);
    add_scoring(work, network, &tried, 1 + BM_CHECKED_PLANS);
    work->amounts[BM_WORK_MEMORY] += 2 * BM_CHECKED_PLANS * (double)network->floats;
}

static bool is_tuned(const counting *c, const matrices *m) {
    if (!c->job->tuned_tiles)
        return !m->step || bm_role_is_body(m->matrix->weight->module.role);
    const bm_grid *grid = bm_tuning_grid(c->job, m->matrix);
    if (grid && (m->step || !c->work->grid))
        c->work->grid = grid;
    return grid != NULL;
}

/* Inputs give a Hessian and a cross product; a matrix that adds to a sum gives its drift at once instead. */
static void add_rounding(const counting *c, const matrices *m) {
    const bm_tuning_job *job = c->job;
    const double weights = m->count * m->rows * m->cols, tokens = tokens_of(job->text) * m->fed;
    if (!is_tuned(c, m))
        return;
    add_sweep(c, weights, m->cols);
    c->work->amounts[BM_WORK_VECTOR] += PER_TUNED * weights;
    add_products(c->work, BM_F32, (2 + 2 * SMALL_PRODUCTS) * weights * m->cols * (m->fed > 0));
    if (m->step && job->effort->gradients) {
        const double block = (double)bm_curvature_cuts(job->effort, m->step, m->matrix).block;
        add_products(c->work, BM_F32, SMALL_PRODUCTS * weights * block);
    }
    if (m->same_inputs)
        return;
    const double crossed = m->matrix->weight->module.writes_residual ? m->rows : m->cols;
    add_products(c->work, job->products, tokens * m->cols * (m->cols + 2 * crossed));
    add_products(c->work, BM_F32, SMALL_PRODUCTS * m->count * m->cols * m->cols * m->cols);
    add_activations(c->work, tokens * m->cols);
}

static void add_ends(const counting *c) {
    const bm_network *network = c->job->network;
    bm_operand slice = *network->head[0];
    matrices end = {NULL, &slice, 1, (double)network->vocabulary, (double)network->hidden, .fed = 1};
    if (!bm_has_tied_head(network))
        add_rounding(c, &end);
    slice.weight = network->embedding->weight;
    end.fed = 0;
    add_rounding(c, &end);
    const bm_batch starts = {.windows = c->job->text->windows, .length = bm_tied_head_length(c->job->text)};
    if (!c->job->effort->gradients && bm_has_tied_head(network) && is_tuned(c, &end))
        bm_count_pass(c->work, network, &starts, c->job->products);
}

/* A step runs its layers forward twice and takes two products back. */
static void add_training(bm_work *work, const bm_tuning_job *job) {
    const bm_training_extent most = bm_training_extent_of(job);
    bm_count_pass(work, job->network, job->text, job->products);
    const bm_batch step = {.windows = most.step_windows, .length = job->text->length};
    bm_work one = {0};
    add_layers(&one, job->network, &step, job->products, 4, 2 + ATTENTION_BACK);
    add_head(&one, job->network, tokens_of(&step), job->products, 3);
    add_work(work, &one, (double)(most.rounds * most.steps));
    add_scoring(work, job->network, job->held, (double)most.rounds + 2);
    add_head(work, job->network, tokens_of(job->held), BM_F32, (double)most.rounds);
}

void bm_count_tuning(bm_work *work, const bm_tuning_job *job) {
    const counting c = {work, .job = job};
    bm_work streams = {0};
    add_layers(&streams, job->network, job->text, job->products, 2, 2);
    add_work(work, &streams, leaders_share(work));
    if (job->teacher)
        bm_count_pass(work, job->teacher, job->text, job->products);
    each_matrix(&c, add_rounding);
    add_ends(&c);
    if (job->effort->trains)
        add_training(work, job);
    add_scoring(work, job->network, job->held, 2);
}

double bm_estimate_seconds(const bm_work *work, const bm_machine *machine, const bm_network *network) {
    return bm_work_seconds(work, machine,
                           fmin(SERIAL_DENSE, SERIAL_EXPERTS / (double)bm_max(network->source->expert_count, 1)));
}
