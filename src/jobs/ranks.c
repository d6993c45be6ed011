#include "jobs/ranks.h"

#include "base/sizes.h"
#include "jobs/forward.h"
#include "jobs/groundwork.h"
#include "jobs/launcher.h"
#include "jobs/lone_file.h"
#include "jobs/planning.h"
#include "jobs/products.h"
#include "jobs/pruning.h"
#include "output/copies.h"
#include "output/digest.h"
#include "store/pruning.h"
#include "tune/layers.h"

#include <stdlib.h>

/* What the leader calls the followers to. The kept experts, the text and any sensitivities come after it. */
typedef struct {
    enum { NOTHING, GRADIENTS, TUNING } task;
    int32_t effort; /* its place in BM_EFFORTS */
    bm_dtype products, gradient_products;
    int64_t windows, length, count; /* of the text */
    bm_digest origin;

    /* For tuning. */
    bm_digest plan;
    bm_method measured; /* what the sensitivities are for */
    bool has_sensitivities, gathers;
} summons;

/* ---- Joining ---- */

static bool tunes_in_parts(const bm_call *call) {
    const bm_options *options = call->options;
    return call->command->has_followers && bm_equal(options->part, "auto") &&
           (options->rounding ? bm_equal(options->rounding, "tuned") : options->text != NULL);
}

bool bm_call_join_ranks(bm_call *call, bm_team *team, bm_error *err) {
    bm_rank rank = {0};
    if (tunes_in_parts(call) && !bm_launcher_rank(&rank, err))
        return false;
    if (rank.count <= 1 || rank.in_array)
        return true;
    if (!bm_team_join(team, err))
        return false;
    call->machine.team = team;
    if (team->ranks.count != rank.count)
        return bm_fail(err, BITMILL_ERROR_USAGE,
                       "--part auto: the launcher started %lld ranks, but MPI sees %d; use the mpirun of the MPI that "
                       "bitmill was built with, or srun --mpi=pmix",
                       (long long)rank.count, team->ranks.count);
    if (!call->options->memory)
        call->machine.memory /= team->ranks.neighbours;
    bm_json_put_integer(call->result, "rank", team->ranks.own);
    bm_json_put_integer(call->result, "ranks", team->ranks.count);
    return true;
}

bool bm_call_leave_ranks(bm_call *call, bool ok, bm_error *err) {
    bm_team *team = call->machine.team;
    if (!team)
        return ok;
    ok = bm_shortage_check(err) && ok;
    summons last = {.task = NOTHING};
    ok = ok && (bm_team_follows(team) || bm_team_tell(team, &last, sizeof last, err));
    call->machine.team = NULL;
    return bm_team_leave(team, ok, err);
}

/* ---- What both sides exchange ---- */

static bool digest_plan(const bm_plan *plan, bm_digest *digest, bm_error *err) {
    return bm_digest_job(plan, NULL, &(bm_digest){0}, BITMILL_VERSION, digest, err);
}

static int64_t kept_bytes(const bm_pruning *pruning) {
    return pruning ? (int64_t)pruning->layers * pruning->count * (int64_t)sizeof *pruning->kept : 0;
}

static bool tell_text(bm_team *team, const bm_batch *text, bm_error *err) {
    return bm_team_tell(team, text->ids, text->windows * text->length * (int64_t)sizeof *text->ids, err) &&
           bm_team_tell(team, text->positions, text->count * (int64_t)sizeof *text->positions, err);
}

static bool tell_sensitivities(bm_team *team, const bm_groundwork *ground, bm_error *err) {
    return bm_team_tell(team, ground->measurements.sensitivity,
                        (int64_t)(ground->source->weights.count * sizeof(double)), err);
}

/* ---- The leader ---- */

static bool summon(const bm_call *call, summons *s, const bm_effort *effort, bm_error *err) {
    bm_team *team = call->machine.team;
    const bm_groundwork *ground = call->groundwork;
    const bm_pruning *pruning = ground->source->store->pruning;
    while (BM_EFFORTS[s->effort] != effort)
        s->effort++;
    s->windows = ground->text.windows;
    s->length = ground->text.length;
    s->count = ground->text.count;
    return bm_team_tell(team, s, sizeof *s, err) &&
           bm_team_tell(team, pruning ? pruning->kept : NULL, kept_bytes(pruning), err) &&
           tell_text(team, &ground->text, err) && (!s->has_sensitivities || tell_sensitivities(team, ground, err));
}

bool bm_call_to_gradients(const bm_call *call, const bm_gradient_job *job, bm_error *err) {
    summons s = {GRADIENTS, .products = job->products, .gradient_products = job->products, .origin = job->origin};
    return summon(call, &s, job->effort, err);
}

bool bm_call_to_tuning(const bm_call *call, const bm_tuning_job *job, bool gathers, bm_error *err) {
    const bm_measurements *measurements = &call->groundwork->measurements;
    if (!call->machine.team)
        return true;
    summons s = {TUNING,
                 .products = job->products,
                 .gradient_products = job->gradient_products,
                 .origin = bm_output_origin(job->output),
                 .measured = measurements->method,
                 .has_sensitivities = measurements->sensitivity != NULL,
                 .gathers = gathers};
    return digest_plan(bm_tuned_tiles_plan(job->tuned_tiles), &s.plan, err) && summon(call, &s, job->effort, err);
}

/* ---- A follower ---- */

typedef struct {
    bm_call *call;
    bm_team *team;
    bm_planning planning;
    uint64_t content; /* the hash of its copy of the source; 0 until that is taken */
} following;

/* Which experts stay changes the hash. Otherwise it is taken at once, while the leader takes its own. */
static bool hash_source(following *f, bm_error *err) {
    return f->content || bm_pruning_is_pending(f->call) ||
           bm_copy_hash_all(f->planning.source->store, &f->call->machine, &f->content, err);
}

static bool hear_kept_experts(const following *f, bm_error *err) {
    const int64_t bytes = kept_bytes(f->planning.source->store->pruning);
    int32_t *kept = bm_allocate(bytes, 1, err);
    bool ok = kept && bm_team_tell(f->team, kept, bytes, err) &&
              (!bm_pruning_is_pending(f->call) || bm_pruning_adopt(f->call, kept, err));
    free(kept);
    return ok;
}

static bool hear_text(const following *f, const summons *s, bm_error *err) {
    bm_batch *text = &f->call->groundwork->text;
    bm_batch_free(text);
    *text = (bm_batch){bm_allocate(s->windows * s->length + s->count, sizeof *text->ids, err), .windows = s->windows,
                       s->length, s->count};
    text->positions = text->ids ? text->ids + s->windows * s->length : NULL;
    return text->ids && tell_text(f->team, text, err);
}

static bool hear_sensitivities(following *f, const summons *s, bm_error *err) {
    bm_groundwork *ground = f->call->groundwork;
    bm_plan_options *plan_options = &f->planning.plan_options;
    plan_options->sensitivity_is_tuned = s->measured == BM_TUNED;
    return (plan_options->sensitivity = ground->measurements.sensitivity =
                bm_allocate((int64_t)ground->source->weights.count, sizeof(double), err)) &&
           tell_sensitivities(f->team, ground, err);
}

static bool check_source(following *f, const summons *s, bm_error *err) {
    bm_groundwork *ground = f->call->groundwork;
    return hash_source(f, err) && bm_groundwork_network(f->call, err) &&
           bm_digest_calibration(ground->network, &ground->text, &ground->pass, err) &&
           (bm_equal(bm_digest_more(ground->pass, &f->content, sizeof f->content).text, s->origin.text) ||
            bm_fail(err, BITMILL_ERROR_INPUT, "%s is not the same here as on rank 0; copy it again",
                    ground->source->store->path));
}

static bool check_products(const following *f, bm_dtype products, bm_error *err) {
    const char *obstacle = f->call->machine.accelerator ? NULL : bm_products_load(products);
    return !obstacle || bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "rank 0 takes %s products, but %s; pass --products f32",
                                bm_products_name(products), obstacle);
}

static bool follow_gradients(following *f, const summons *s, bm_error *err) {
    const bm_groundwork *ground = f->call->groundwork;
    bm_gradient_job job = {ground->network, &f->call->machine,   &ground->text, BM_EFFORTS[s->effort],
                           s->products,     .pricing = BM_TUNED, .path = "",    .team = f->team};
    bm_gradients gradients = {0};
    bool ok = (job.prices = bm_allocate_zeroed((int64_t)ground->source->weights.count, sizeof *job.prices, err)) &&
              bm_take_gradients(&job, &gradients, err);
    bm_gradients_close(&gradients);
    free(job.prices);
    return ok;
}

static bool make_same_plan(following *f, const summons *s, bm_error *err) {
    bm_planning *planning = &f->planning;
    bm_digest digest;
    return (planning->plan = bm_plan_make(planning->source, &planning->plan_options, f->call->machine.observer, err)) &&
           digest_plan(planning->plan, &digest, err) &&
           (bm_equal(digest.text, s->plan.text) ||
            bm_fail(err, BITMILL_ERROR_INPUT,
                    "the plan is not the same here as on rank 0; give each rank the same bitmill, options and recipe"));
}

static bool follow_tuning(following *f, const summons *s, bm_error *err) {
    const bm_machine *machine = &f->call->machine;
    const bm_groundwork *ground = f->call->groundwork;
    bm_tuning_job job = {ground->network,       machine,     &ground->text,
                         BM_EFFORTS[s->effort], s->products, .gradient_products = s->gradient_products};
    bm_expert_use use;
    bm_gatherer *gatherer = NULL;
    bool ok = make_same_plan(f, s, err) &&
              (job.tuned_tiles = bm_tuned_tiles_new(f->planning.plan, machine, NULL, err)) &&
              (!s->gathers || (gatherer = bm_gatherer_new(job.network, machine, 0, NULL, &use, err))) &&
              bm_tune(&job, gatherer, err);
    bm_gatherer_free(gatherer);
    bm_tuned_tiles_free(job.tuned_tiles);
    return ok;
}

static bool answer(following *f, const summons *s, bm_error *err) {
    return hear_kept_experts(f, err) && hear_text(f, s, err) &&
           (!s->has_sensitivities || hear_sensitivities(f, s, err)) && check_source(f, s, err) &&
           check_products(f, s->products, err) && check_products(f, s->gradient_products, err) &&
           (s->task == GRADIENTS ? follow_gradients : follow_tuning)(f, s, err);
}

/* The leader says all that there is to say. */
bool bm_call_follow(bm_call *call, bm_error *err) {
    following f = {call, .team = call->machine.team};
    bm_observer *observer = call->machine.observer;
    bitmill_listener *listener = observer->listener;
    bm_arena arena = {0};
    summons s = {.task = TUNING};
    observer->listener = NULL;
    bool ok = bm_open_scratch_file(&f.team->post, "what this rank has for rank 0 (set TMPDIR to move it)", err) &&
              bm_planning_open(&f.planning, call, err) &&
              bm_lone_file_name(call, &f.planning.plan_options, &arena, err) &&
              bm_planning_prepare(&f.planning, call, err) && hash_source(&f, err);
    while (ok && s.task != NOTHING)
        ok = bm_team_tell(f.team, &s, sizeof s, err) && (s.task == NOTHING || answer(&f, &s, err));
    observer->listener = listener;
    bm_planning_free(&f.planning);
    bm_arena_free(&arena);
    bm_json_put_boolean(call->result, "complete", false);
    return ok;
}
