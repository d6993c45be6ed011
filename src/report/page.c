#include "report/page.h"

#include "base/sizes.h"
#include "plan/damage.h"
#include "source/label.h"

#include <math.h>
#include <stdlib.h>

enum { VERSION = 1, CURVE_POINTS = 150, BYTES_PER_GROUP = 4096, BYTES_PER_MATRIX = 320 };

static const char BY_RULE[] =
    "From each matrix's role and depth, without running the model: good for comparing, and no estimate of KL.";
static const char BY_MEASUREMENT[] =
    "From each unit's measured effect on the model's output. Tuned rounding usually does better.";

/* Five digits are plenty, and keep the page small. */
static bm_json *new_figure(double value) {
    return bm_json_new_real(strtod(bm_name_of("%.4e", value).text, NULL));
}

bm_json *bm_page_new(const char *command, const char *reproduce) {
    bm_json *page = bm_json_new_object();
    bm_json_put_integer(page, "bitmill_report", VERSION);
    bm_json_put_string(page, "version", BITMILL_VERSION);
    bm_json_put_string(page, "command", command);
    bm_json_put_string(page, "reproduce", reproduce);
    bm_json *roles = bm_json_put(page, "roles", bm_json_new_array());
    for (bm_role role = 0; role < BM_ROLE_COUNT; role++)
        bm_json_append(roles, bm_json_new_string(BM_ROLE_NAMES[role]));
    bm_json_put(page, "models", bm_json_new_array());
    return page;
}

int64_t bm_page_bytes(const bm_source *source) {
    int64_t bytes = BM_MIB;
    for (size_t i = 0; i < source->weights.count; i++) {
        const bm_module *module = &source->weights.items[i].module;
        bytes += bm_max(module->stack, 1) * BYTES_PER_MATRIX + (module->expert > 0 ? 0 : BYTES_PER_GROUP);
    }
    return bytes;
}

/* ---- Groups ---- */

/* A model's groups on their way into the page. */
typedef struct listing {
    bm_groups groups;
    const bm_plan *plan; /* or NULL */
    bm_json *entries;
    int64_t *first;                    /* for each weight, the place of its first matrix in `differences` */
    const bm_difference **differences; /* NULL where none was measured */
} listing;

/* The groups are of the pairs' model, or of their source. A tied head is paired with the embedding a second time. */
static bool index_differences(listing *l, const bm_pairs *compared, bm_error *err) {
    const bm_source *listed = l->groups.source;
    if (!(l->first = bm_arena_allocate(&l->groups.arena, listed->weights.count + 1, sizeof *l->first, err)))
        return false;
    for (size_t i = 0; i < listed->weights.count; i++)
        l->first[i + 1] = l->first[i] + bm_max(listed->weights.items[i].module.stack, 1);
    size_t matrices = (size_t)l->first[listed->weights.count];
    if (!(l->differences = bm_arena_allocate(&l->groups.arena, matrices, sizeof(void *), err)))
        return false;
    for (size_t i = 0; compared && i < compared->list.count; i++) {
        const bm_pair *pair = &compared->list.items[i];
        const bm_weight *weight = listed == compared->model ? pair->weight : pair->source;
        int64_t expert = pair->weight->module.stack ? pair->index : bm_max(pair->weight->module.expert, 0);
        const bm_difference **place =
            &l->differences[l->first[weight - listed->weights.items] + (weight->module.stack ? expert : 0)];
        *place = *place ? *place : &pair->difference;
    }
    return true;
}

static void start_entry(const bm_group *group, bm_json *entry) {
    bm_json_put_string(entry, "name", group->name);
    bm_json_put_string(entry, "kind", group->kind);
    bm_json_put_string(entry, "role", BM_ROLE_NAMES[group->module->role]);
    bm_json_put_integer(entry, "layer", group->layer);
    bm_json_put_boolean(entry, "matrix", group->module->is_matrix);
    if (group->dropped)
        bm_json_put_boolean(entry, "dropped", true);
    else
        bm_json_put_string(entry, "scheme", bm_scheme_show(group->scheme).text);
    if (group->reason && group->module->is_matrix)
        bm_json_put_string(entry, "reason", group->reason);
    bm_json_put_integer(entry, "count", group->count);
    bm_json_put_integer(entry, "parameters", group->parameters);
    bm_json_put_integer(entry, "bytes", group->bytes);
}

static void append_to(bm_json *entry, const char *key, bm_json *value) {
    bm_json *list = bm_json_get(entry, key);
    bm_json_append(list ? list : bm_json_put(entry, key, bm_json_new_array()), value);
}

typedef struct sums {
    double damage, error_squares, source_squares;
    int64_t measured;
} sums;

static void add_weight(const listing *l, size_t index, sums *all) {
    const bm_weight *weight = &l->groups.source->weights.items[index];
    bm_json *entry = bm_json_at(l->entries, (size_t)l->groups.of_weight[index]);
    sums *sum = &all[l->groups.of_weight[index]];
    sum->damage += l->plan ? bm_plan_weight_damage(l->plan, weight) : 0;
    for (int32_t i = 0; i < bm_max(weight->module.stack, 1); i++) {
        const bm_difference *d = l->differences[l->first[index] + i];
        if (weight->module.block)
            append_to(entry, "experts", bm_json_new_integer(weight->module.stack ? i : weight->module.expert));
        if (!d)
            continue;
        /* Any error on a matrix of zeros counts as 100%. */
        double whole = d->source_squares > 0 ? d->source_squares : d->error_squares;
        append_to(entry, "errors", new_figure(d->error_squares > 0 ? sqrt(d->error_squares / whole) : 0));
        sum->error_squares += d->error_squares;
        sum->source_squares += d->source_squares;
        sum->measured++;
    }
}

static void finish_entry(const bm_group *group, const sums *sum, bm_json *entry) {
    if (sum->damage > 0)
        bm_json_put(entry, "damage", new_figure(sum->damage));
    if (!sum->measured || sum->measured < group->count || !isfinite(sum->error_squares + sum->source_squares)) {
        bm_json_remove(entry, "errors");
        return;
    }
    bm_json_put(entry, "error_squares", new_figure(sum->error_squares));
    bm_json_put(entry, "source_squares", new_figure(sum->source_squares));
}

static bool put_groups(listing *l, const bm_pairs *compared, bm_json *model, bm_error *err) {
    const bm_source *source = l->groups.source;
    size_t count = l->groups.list.count;
    sums *all = bm_arena_allocate(&l->groups.arena, count, sizeof *all, err);
    if (!all || !index_differences(l, compared, err))
        return false;
    l->entries = bm_json_put(model, "groups", bm_json_new_array());
    for (size_t i = 0; i < count; i++)
        start_entry(&l->groups.list.items[i], bm_json_append(l->entries, bm_json_new_object()));
    for (size_t i = 0; i < source->weights.count; i++)
        if (source->weights.items[i].module.is_matrix)
            add_weight(l, i, all);
    for (size_t i = 0; i < count; i++)
        finish_entry(&l->groups.list.items[i], &all[i], bm_json_at(l->entries, i));
    return true;
}

/* ---- Models ---- */

static bm_json *add_model(bm_json *page, listing *l, const bm_pairs *compared, bm_error *err) {
    const bm_source *source = l->groups.source;
    const bm_plan *plan = l->plan;
    int64_t parameters = 0, bytes = 0;
    for (size_t i = 0; i < l->groups.list.count; i++) {
        parameters += l->groups.list.items[i].parameters;
        bytes += l->groups.list.items[i].bytes;
    }
    parameters = plan ? plan->parameters : parameters;
    bm_json *model = bm_json_append(bm_json_get(page, "models"), bm_json_new_object());
    bm_json_put_string(model, "name", bm_source_label(source).text);
    bm_json_put_string(model, "format", plan ? plan->format->name : source->format);
    bm_json_put_integer(model, "layers", source->layer_count);
    bm_json_put_integer(model, "parameters", parameters);
    bm_json_put_integer(model, "file_bytes", plan ? plan->file_bytes : bm_store_bytes(source->store));
    bm_json_put_real(model, "bits_per_weight",
                     8.0 * (double)(plan ? plan->bytes : bytes) / (double)bm_max(parameters, 1));
    if (plan || compared)
        bm_json_put_integer(page, "source_bytes", bm_store_bytes((plan ? source : compared->source)->store));
    return bm_json_check(model, err) && put_groups(l, compared, model, err) ? model : NULL;
}

/* A large model's curve has thousands of points; those kept are about evenly spaced in the logarithm of size. */
static bool put_prediction(bm_json *page, const bm_plan *plan, bm_error *err) {
    bool measured = plan->options->sensitivity != NULL;
    bm_json *prediction = bm_json_put(page, "prediction", bm_json_new_object());
    bm_json_put_string(prediction, "basis", measured ? BY_MEASUREMENT : BY_RULE);
    bm_json_put_string(prediction, "unit", measured ? "predicted KL, nats a token" : "predicted damage, relative");
    bm_json_put(prediction, "damage", new_figure(bm_plan_damage(plan)));
    bm_json *points = bm_json_put(prediction, "curve", bm_json_new_array());
    bm_curve curve = {0};
    bool ok = bm_plan_curve(plan, &curve, err);
    double next = 0;
    for (size_t i = 0; ok && curve.count > 1 && i < curve.count; i++) {
        const bm_curve_point *at = &curve.items[i], *last = &curve.items[curve.count - 1];
        if ((double)at->file_bytes < next && at != last)
            continue;
        next = (double)at->file_bytes *
               pow((double)last->file_bytes / (double)bm_max(curve.items->file_bytes, 1), 1.0 / CURVE_POINTS);
        bm_json *point = bm_json_append(points, bm_json_new_array());
        bm_json_append(point, bm_json_new_integer(at->file_bytes));
        bm_json_append(point, new_figure(at->damage));
    }
    free(curve.items);
    return ok;
}

bm_json *bm_page_add_plan(bm_json *page, const bm_plan *plan, const bm_pairs *compared, bm_error *err) {
    listing l = {.plan = plan};
    bm_json *model = put_prediction(page, plan, err) && bm_groups_of_plan(&l.groups, plan, err)
                         ? add_model(page, &l, compared, err)
                         : NULL;
    bm_groups_free(&l.groups);
    return model;
}

bm_json *bm_page_add_checkpoint(bm_json *page, const bm_source *model, const bm_pairs *compared, bm_error *err) {
    listing l = {0};
    bm_json *entry = bm_groups_of_source(&l.groups, model, err) ? add_model(page, &l, compared, err) : NULL;
    bm_groups_free(&l.groups);
    return entry;
}

/* A browser's JSON has no NaN, so what is not finite is left out. */
void bm_page_put_quality(bm_json *entry, const bm_json *quality) {
    static const char *const KEYS[] = {
        "tokens", "kl", "kl_standard_error", "top1", "perplexity", "source_perplexity", "weights_only"};
    bm_json *figures = quality ? bm_json_put(entry, "quality", bm_json_new_object()) : NULL;
    for (size_t i = 0; figures && i < BM_COUNT(KEYS); i++)
        if (bm_json_get(quality, KEYS[i]) && isfinite(bm_json_get_real(quality, KEYS[i], 0)))
            bm_json_put_copy(figures, KEYS[i], bm_json_get(quality, KEYS[i]));
    const bm_json *errors = bm_json_get(quality, "layer_errors");
    for (size_t layer = 0; isfinite(bm_json_real(bm_json_at(errors, layer), NAN)); layer++)
        append_to(entry, "layer_errors", new_figure(bm_json_real(bm_json_at(errors, layer), 0)));
}

void bm_page_add_expert_tokens(bm_json *entry, const int64_t *tokens, int32_t experts) {
    bm_json *layer = bm_json_new_array();
    for (int32_t expert = 0; tokens && expert < experts; expert++)
        bm_json_append(layer, bm_json_new_integer(tokens[expert]));
    append_to(entry, "expert_tokens", layer);
}
