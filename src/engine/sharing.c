#include "engine/sharing.h"

#include "base/sizes.h"
#include "engine/backward.h"
#include "engine/head_gradient.h"

#include <stdlib.h>

/* One stage on one rank. */
typedef struct bm_stage_share {
    bm_team *team;
    bm_workspace *space;
    const bm_pass *whole;
    bm_pass own; /* of this rank's windows */

    /* [value's id][stream]: every token's. A hook may know an input by its address. Only those of `held` are open. */
    bm_tape *inputs;
    int32_t held;
    bool coarse; /* the last stream's are as one matrix has them in the simulation */
} share;

static void close_streams(bm_tape *tapes, int count) {
    for (int s = 0; s < count; s++)
        bm_tape_close(&tapes[s]);
}

/* ---- Who has which tokens ---- */

/* Ranks part between windows, at rows where products do too. The leader has other work, and is never given more. */
static int64_t first_token(const share *s, int rank) {
    const int64_t tokens = s->whole->sequences * s->whole->length;
    int64_t unit = s->whole->length;
    while (unit % BM_PRODUCT_ROWS)
        unit *= 2;
    return bm_min(bm_ceil_div(tokens, unit) * rank / s->team->ranks.count * unit, tokens);
}

static int64_t tokens_of(const share *s, int rank) {
    return first_token(s, rank + 1) - first_token(s, rank);
}

/* A rank's rows of a tape of all tokens. Where this rank lacks the tape, only their shape. */
static bm_tape part_of(const share *s, const bm_tape *whole, int64_t width, int rank) {
    return whole->space ? bm_tape_part(whole, first_token(s, rank), tokens_of(s, rank))
                        : (bm_tape){s->space, tokens_of(s, rank), .width = width};
}

/* Opens `whole` on the leader, or on BM_ALL_RANKS, with every rank's rows. If `own` is closed, so it stays. */
static bool gather(const share *s, const bm_tape *own, bm_tape *whole, int to, bm_error *err) {
    if (!own->space)
        return true;
    const int rank = s->team->ranks.own;
    const bool receives = to == BM_ALL_RANKS || to == rank;
    bool ok = !receives || bm_tape_open(whole, s->space, s->whole->sequences * s->whole->length, own->width, err);
    if (ok && receives) {
        const bm_tape part = part_of(s, whole, own->width, rank);
        ok = bm_tape_assign(&part, own, err);
    }
    for (int from = 0; ok && from < s->team->ranks.count; from++) {
        const bm_tape part = part_of(s, whole, own->width, from);
        ok = from == to || bm_tape_send(from == rank ? own : &part, from, to, err);
    }
    return ok;
}

static bool gather_streams(const share *s, const bm_tape *own, bm_tape *whole, int to, bm_error *err) {
    bool ok = true;
    for (int stream = 0; ok && stream < s->own.streams; stream++)
        ok = gather(s, &own[stream], &whole[stream], to, err);
    return ok;
}

static bool open_own(const share *s, bm_tape *own, int64_t width, bm_error *err) {
    return own->space || bm_tape_open(own, s->space, tokens_of(s, s->team->ranks.own), width, err);
}

/* Gives `own` this rank's rows, and closes `whole`. */
static bool keep_own(const share *s, bm_tape *whole, bm_tape *own, bm_error *err) {
    const bm_tape part = part_of(s, whole, whole->width, s->team->ranks.own);
    bool ok = open_own(s, own, whole->width, err) && bm_tape_assign(own, &part, err);
    bm_tape_close(whole);
    return ok;
}

/* The same on every rank, where only the leader has `whole`. */
static bool scatter(const share *s, bm_tape *whole, bm_tape *own, int64_t width, bm_error *err) {
    bool ok = open_own(s, own, width, err);
    for (int to = BM_LEADER + 1; ok && to < s->team->ranks.count; to++) {
        const bm_tape part = part_of(s, whole, width, to);
        ok = bm_tape_send(to == s->team->ranks.own ? own : &part, BM_LEADER, to, err);
    }
    return ok && (bm_team_follows(s->team) || keep_own(s, whole, own, err));
}

/* ---- The hook, on the leader ---- */

static bm_tape *inputs_of(const share *s, int32_t id) {
    return s->inputs + (int64_t)id * s->own.streams;
}

static void drop_inputs(share *s) {
    close_streams(inputs_of(s, s->held), s->own.streams);
    s->held = 0;
}

static bool hold_inputs(share *s, const bm_step *step, const bm_tape *own, bm_error *err) {
    const int32_t id = step->in[BM_IN_X].id;
    const bool coarse = bm_simulated_inputs(s->own.simulation, step->linears->matrix) != NULL;
    if (id == s->held && !coarse && !s->coarse)
        return true;
    drop_inputs(s);
    s->held = id;
    s->coarse = coarse;
    return gather_streams(s, own, inputs_of(s, id), BM_LEADER, err);
}

static bool show_product(void *context, const bm_product *own, int stream, float *values, bm_error *err) {
    share *s = context;
    const bm_hook *hook = &s->whole->hook;
    bm_tape sums[BM_MAX_STREAMS] = {0};
    bm_product product = *own;
    product.in = inputs_of(s, own->step->in[BM_IN_X].id);
    product.sums = own->sums ? sums : NULL;
    bool ok = (stream ? !own->sums || gather_streams(s, own->sums, sums, BM_LEADER, err)
                      : hold_inputs(s, own->step, own->in, err)) &&
              (bm_team_follows(s->team) || hook->product(hook->context, &product, stream, values, err));
    close_streams(sums, s->own.streams);
    return ok && bm_team_tell(s->team, values, bm_operand_floats(own->matrix) * (int64_t)sizeof *values, err);
}

static bool show_output(void *context, int32_t layer, const bm_step *step, const bm_tape *out, bm_error *err) {
    const share *s = context;
    const bm_hook *hook = &s->whole->hook;
    if (hook->wants_output && !hook->wants_output(hook->context, step))
        return true;
    bm_tape whole[BM_MAX_STREAMS] = {0};
    bool ok = gather_streams(s, out, whole, BM_LEADER, err) &&
              (bm_team_follows(s->team) || hook->output(hook->context, layer, step, whole, err));
    for (int stream = 0; ok && stream < s->own.streams; stream++)
        ok = scatter(s, &whole[stream], (bm_tape[]){out[stream]}, step->out.width, err);
    close_streams(whole, s->own.streams);
    return ok;
}

static bool show_gradient(void *context, const bm_gradient *own, bm_error *err) {
    share *s = context;
    const bm_hook *hook = &s->whole->hook;
    bm_tape rows = {0};
    bm_gradient gradient = *own;
    gradient.rows = &rows;
    gradient.in = inputs_of(s, own->step->in[BM_IN_X].id);
    bool ok = (hook->ignores_inputs || hold_inputs(s, own->step, own->in, err)) &&
              gather(s, own->rows, &rows, BM_LEADER, err) &&
              (bm_team_follows(s->team) || hook->gradient(hook->context, &gradient, err));
    bm_tape_close(&rows);
    return ok;
}

/* ---- Routed experts, on all tokens ---- */

typedef struct {
    bm_pass pass;
    bm_step_tapes tapes;
    bm_tape in[BM_STEP_INPUTS][BM_MAX_STREAMS], out[BM_MAX_STREAMS];
} widened;

/* `skipped` is an input that is not wanted, or -1. */
static bool widen(share *s, const bm_step *step, const bm_step_tapes *own, int skipped, widened *w, bm_error *err) {
    drop_inputs(s);
    s->held = step->in[BM_IN_X].id;
    *w = (widened){s->own, .tapes.out = w->out};
    w->pass.ids = s->whole->ids;
    w->pass.sequences = s->whole->sequences;
    w->pass.hook = s->whole->hook;
    w->pass.team = s->team;
    w->pass.share = NULL;
    bool ok = true;
    for (int i = 0; i < BM_STEP_INPUTS; i++) {
        w->tapes.in[i] = i == BM_IN_X ? inputs_of(s, s->held) : w->in[i];
        ok = ok && (i == skipped || gather_streams(s, own->in[i], w->tapes.in[i], BM_ALL_RANKS, err));
    }
    return ok;
}

static void narrow(share *s, widened *w) {
    drop_inputs(s);
    for (int i = 0; i < BM_STEP_INPUTS; i++)
        close_streams(w->in[i], s->own.streams);
    close_streams(w->out, s->own.streams);
}

bool bm_share_experts(bm_pass *pass, const bm_step *step, const bm_step_tapes *tapes, bm_error *err) {
    share *s = pass->share;
    widened w;
    bool ok = widen(s, step, tapes, -1, &w, err);
    w.pass.filler_rows = pass->filler_rows;
    ok = ok && bm_run_experts(&w.pass, step, &w.tapes, err);
    for (int stream = 0; ok && stream < pass->streams; stream++)
        ok = keep_own(s, &w.out[stream], &tapes->out[stream], err);
    narrow(s, &w);
    return ok;
}

bool bm_share_experts_backward(bm_pass *pass, const bm_step *step, const bm_step_tapes *tapes, const bm_step_tapes *of,
                               bm_error *err) {
    static const int SUMMED[] = {BM_IN_X, BM_IN_SHARES};
    share *s = pass->share;
    widened w;
    bm_tape of_in[BM_STEP_INPUTS] = {0};
    bm_step_tapes of_all = {.out = w.out};
    for (int i = 0; i < BM_STEP_INPUTS; i++)
        of_all.in[i] = &of_in[i];
    bool ok = widen(s, step, tapes, BM_IN_ONTO, &w, err) && gather(s, of->out, w.out, BM_ALL_RANKS, err);
    for (size_t i = 0; ok && i < BM_COUNT(SUMMED); i++)
        ok = gather(s, of->in[SUMMED[i]], &of_in[SUMMED[i]], BM_ALL_RANKS, err);
    ok = ok && bm_experts_backward(&w.pass, step, &w.tapes, &of_all, err);
    for (size_t i = 0; ok && i < BM_COUNT(SUMMED); i++)
        ok = keep_own(s, &of_in[SUMMED[i]], of->in[SUMMED[i]], err);
    close_streams(of_in, BM_STEP_INPUTS);
    narrow(s, &w);
    return ok;
}

/* ---- Stages ---- */

typedef struct {
    enum { DISMISSED, FORWARD, BACKWARD, HEAD } kind;
    int32_t stage;
    int64_t filler_rows;
} order;

/* `end` follows, whatever happens. A follower has had the order by now. */
static bool begin(share *s, const bm_pass *pass, order given, bm_error *err) {
    const bm_hook *hook = &pass->hook;
    const bm_network *network = pass->loader->network;
    *s = (share){pass->team, pass->loader->space, pass, .own = *pass};
    memset(s->own.state, 0, sizeof s->own.state);
    s->own.ids += first_token(s, s->team->ranks.own);
    s->own.sequences = tokens_of(s, s->team->ranks.own) / pass->length;
    s->own.hook = (bm_hook){s, hook->product ? show_product : NULL, hook->output ? show_output : NULL,
                            .gradient = hook->gradient ? show_gradient : NULL};
    s->own.team = NULL;
    s->own.share = s;
    const int64_t steps = given.kind == HEAD ? 0 : (int64_t)network->stages[given.stage].steps.count;
    return (s->inputs = bm_allocate_zeroed((BM_STAGE_INPUT + steps + 1) * pass->streams, sizeof *s->inputs, err)) &&
           (bm_team_follows(s->team) || bm_team_tell(s->team, &given, sizeof given, err));
}

static void end(share *s) {
    if (s->inputs)
        drop_inputs(s);
    free(s->inputs);
    bm_pass_end(&s->own);
}

bool bm_share_stage(bm_pass *pass, bm_error *err) {
    const int64_t width = bm_stage_input_width(pass->loader->network, pass->stage);
    share s;
    bool ok = begin(&s, pass, (order){FORWARD, pass->stage, pass->filler_rows}, err);
    pass->stage++;
    for (int stream = 0; ok && stream < pass->streams; stream++)
        ok = scatter(&s, &pass->state[stream], &s.own.state[stream], width, err);
    ok = ok && bm_pass_run_stage(&s.own, err) && gather_streams(&s, s.own.state, pass->state, BM_LEADER, err);
    end(&s);
    return ok;
}

bool bm_share_stage_backward(bm_pass *pass, int32_t stage, bm_tape *input, bm_tape *gradient, bm_error *err) {
    const bm_network *network = pass->loader->network;
    bm_tape own = {0};
    share s;
    bool ok = begin(&s, pass, (order){BACKWARD, stage, pass->filler_rows}, err) &&
              scatter(&s, input, s.own.state, bm_stage_input_width(network, stage), err) &&
              scatter(&s, gradient, &own, bm_stage_input_width(network, stage + 1), err) &&
              bm_stage_backward(&s.own, stage, s.own.state, &own, err) && gather(&s, &own, gradient, BM_LEADER, err);
    bm_tape_close(&own);
    end(&s);
    return ok;
}

bool bm_share_head_gradient(bm_pass *pass, const bm_batch *text, int32_t *labels, bm_tape *gradient, bm_error *err) {
    const int64_t tokens = pass->sequences * pass->length;
    bm_tape own = {0}, states = {0};
    share s;
    bool ok = begin(&s, pass, (order){.kind = HEAD}, err) &&
              (bm_team_follows(s.team) || bm_tape_copy(&states, pass->state, err)) &&
              scatter(&s, &states, s.own.state, pass->loader->network->hidden, err);
    const int64_t first = first_token(&s, s.team->ranks.own);
    memset(labels, 0, (size_t)tokens * sizeof *labels);
    ok = ok && bm_head_gradient(pass->loader, s.own.state, text, first, labels + first, &own, err) &&
         bm_team_merge(s.team, labels, tokens * (int64_t)sizeof *labels, err) &&
         gather(&s, &own, gradient, BM_LEADER, err);
    bm_tape_close(&states);
    bm_tape_close(&own);
    end(&s);
    return ok;
}

/* ---- Following ---- */

static bool obey(bm_pass *pass, const bm_batch *text, order given, bm_error *err) {
    bm_tape none[2] = {0};
    pass->stage = given.stage;
    pass->filler_rows = given.filler_rows;
    if (given.kind != HEAD)
        return given.kind == FORWARD ? bm_share_stage(pass, err)
                                     : bm_share_stage_backward(pass, given.stage, &none[0], &none[1], err);
    float *labels = bm_take(pass->loader->space, pass->sequences * pass->length, err);
    bool ok = labels && bm_share_head_gradient(pass, text, (int32_t *)labels, none, err);
    bm_give(pass->loader->space, labels);
    return ok;
}

bool bm_follow(bm_pass *pass, const bm_batch *text, bm_error *err) {
    order given = {0};
    while (bm_team_tell(pass->team, &given, sizeof given, err)) {
        if (given.kind == DISMISSED)
            return true;
        if (!obey(pass, text, given, err))
            break;
    }
    return false;
}

bool bm_dismiss_followers(bm_team *team, bm_error *err) {
    return bm_team_tell(team, &(order){.kind = DISMISSED}, sizeof(order), err);
}
