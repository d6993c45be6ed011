/* Decodes the checkpoint and its source side by side, and judges each tensor's difference. */
#include "check/difference.h"
#include "check/steps.h"

#include "base/sizes.h"
#include "format/loader.h"

#include <math.h>
#include <stdlib.h>

enum { WINDOW = 2 << 20 };

/* One matrix, or any other tensor, that both have. */
typedef struct pair {
    const bm_weight *weight, *source;
    int32_t index; /* in the model's stack */
    bm_difference difference;
} pair;

typedef struct comparison {
    bm_audit *audit;
    BM_LIST(pair) pairs;
    bm_comparer *comparers;
    bool will_shift;
} comparison;

static bool run_pair(void *context, int64_t index, int worker, bm_error *err) {
    const comparison *state = context;
    pair *p = &state->pairs.items[index];
    bm_matrix model = bm_weight_matrix(p->weight, p->index), source;
    bm_counterpart(state->audit->original, p->weight, p->index, &source);
    bm_scheme scheme = bm_weight_scheme(p->weight);
    bool by_groups =
        scheme.group && bm_matrix_is_direct(&model) && !p->weight->stored->reordered && model.cols % scheme.group == 0;
    int64_t group = !bm_scheme_is_quantized(scheme) ? 0 : by_groups ? scheme.group : model.cols;
    return bm_compare_matrices(&state->comparers[worker], &model, &source, group,
                               state->will_shift && model.addend != 0, state->audit->machine->observer, &p->difference,
                               err);
}

static bool is_readable(const bm_weight *weight) {
    bm_dtype dtype = weight->stored->parts[0]->dtype;
    return weight->stored->format ||
           (weight->stored->parts[0]->bytes && (bm_dtype_is_plain_float(dtype) || dtype >= BM_BOOL));
}

static bool list_pairs(comparison *state, const bm_weight *weight, int64_t *elements, int64_t *bytes, bm_error *err) {
    bm_audit *audit = state->audit;
    for (int32_t index = 0; index < bm_max(weight->module.stack, 1); index++) {
        bm_matrix source, model = bm_weight_matrix(weight, index);
        const bm_weight *other = bm_counterpart(audit->original, weight, index, &source);
        if (!other || !is_readable(other))
            continue;
        if (source.rows != model.rows || source.cols != model.cols) {
            bm_report(&audit->findings, BM_TENSOR_ALTERED, BM_ERROR, weight->stored->parts[0]->name,
                      "it is [%lld, %lld], and the source's "
                      "is [%lld, %lld]",
                      (long long)model.rows, (long long)model.cols, (long long)source.rows, (long long)source.cols);
            return true;
        }
        pair *p = BM_PUSH(&state->pairs, err);
        if (!p)
            return false;
        *p = (pair){.weight = weight, .source = other, .index = index};
        *elements += model.rows * model.cols;
        *bytes = bm_max(*bytes, bm_comparer_bytes(model.cols) + bm_reader_bytes(&model, WINDOW) +
                                    bm_reader_bytes(&source, WINDOW));
    }
    return true;
}

/* ---- Judging ---- */

/* Of plain rounding on a trained matrix. Error feedback doubles it at most, and outliers under wide scales do more. */
static double usual_error(bm_scheme scheme) {
    double error = bm_scheme_is_integer(scheme) ? 1.8 / (1 << scheme.bits) : scheme.bits == 4 ? 0.11 : 0.03;
    return bm_scheme_is_integer(scheme) && !scheme.group ? error * (scheme.block_rows ? 3 : 10) : error;
}

static double relative_error(const bm_difference *d) {
    return d->error_squares == 0 ? 0 : sqrt(d->error_squares / fmax(d->source_squares, 1e-30));
}

/* AWQ, and methods like it, scale a matrix's columns and undo that in the tensor before it. */
static bm_severity unless_rescaled(const bm_audit *audit) {
    const bm_declaration *declaration = audit->model->declaration;
    return declaration && declaration->facts.method && bm_starts_with(declaration->facts.method, "AWQ") ? BM_WARNING
                                                                                                        : BM_ERROR;
}

static void judge_copy(bm_audit *audit, const pair *p) {
    const bm_difference *d = &p->difference;
    const bm_module *module = &p->weight->module;
    const char *name = p->weight->stored->parts[0]->name;
    bool cast = p->weight->stored->parts[0]->dtype != p->source->stored->parts[0]->dtype ||
                p->weight->matrix.addend != 0 || p->source->matrix.addend != 0;
    double mean = d->error_sum / d->count;
    if (!(cast ? d->beyond_rounding : d->unequal) || bm_ends_with(name, "k_scale") || bm_ends_with(name, "v_scale"))
        return;
    if (module->role == BM_ROLE_NORM && fabs(fabs(mean) - 1) < 0.02 && fabs(d->error_squares / d->count - 1) < 0.04) {
        bm_report(&audit->findings, BM_NORMS_SHIFTED, BM_ERROR, name,
                  "as it is loaded, every value is the source's %s 1", mean > 0 ? "plus" : "less");
        return;
    }
    bm_declaration *declaration = audit->model->declaration;
    bool decoded = module->is_matrix && declaration && bm_declaration_resolve(declaration, module).scheme.decoded;
    if (decoded && relative_error(d) < 0.5)
        return;
    /* A matrix in float may have been quantized once and decoded again, which moves nearly every value a little. */
    bool rounded = module->is_matrix && relative_error(d) < 0.6 && (double)d->unequal > d->count / 2;
    bm_severity severity = rounded && !declaration ? BM_WARNING : unless_rescaled(audit);
    bool misread = bm_weight_scheme(p->source).kind == BM_FP8 && relative_error(d) >= 0.6;
    bm_measured_of(audit, p->weight->stored)->damaged |= severity == BM_ERROR;
    bm_report(&audit->findings, misread ? BM_SOURCE_MISREAD : BM_TENSOR_ALTERED, severity, name,
              "%lld of its %.0f values differ from the "
              "source's, first at element %lld, with a relative error of %.3g; it should be a copy",
              (long long)d->unequal, d->count, (long long)d->first_unequal, relative_error(d));
}

static void judge_quantized(bm_audit *audit, const pair *p) {
    const bm_difference *d = &p->difference;
    const bm_stored *stored = p->weight->stored;
    bm_scheme scheme = stored->encoding.grid.scheme;
    double error = relative_error(d), usual = usual_error(scheme), mean = d->error_sum / d->count;
    double gain = d->source_squares > 0 ? d->product / d->source_squares : 1;
    bool scaled = fabs(gain - 1) > 0.1 && 2 * (gain - 1) * (gain - 1) > error * error && fabs(gain - 1) > usual;
    bool shifted = scheme.kind == BM_UINT && 2 * mean * mean > d->error_squares / d->count && error > usual;
    long long cols = p->weight->matrix.cols;
    if (shifted && bm_equal(stored->encoding.parts[1].suffix, ".qzeros")) {
        bm_measured_of(audit, stored)->zero_shift = mean < 0 ? 1 : -1;
        bm_report(&audit->findings, BM_ZEROS_OFF_BY_ONE, BM_ERROR, stored->parts[1]->name,
                  "as labelled, the weights lie %+.3g from the "
                  "source's on average, which is about one step; it should be 0",
                  mean);
    } else if (scaled || shifted || error > fmin(4 * usual + 0.02, 0.95)) {
        bool misread = bm_weight_scheme(p->source).kind == BM_FP8;
        bm_report(&audit->findings, misread ? BM_SOURCE_MISREAD : BM_CONVENTION_LOST, unless_rescaled(audit),
                  stored->name,
                  "its relative "
                  "error is %.3g and its size %.3g times the source's, where %s gives about %.2g and 1",
                  error, sqrt((d->error_squares + 2 * d->product - d->source_squares) / fmax(d->source_squares, 1e-30)),
                  bm_scheme_show(scheme).text, usual);
    } else if (d->erased_group >= 0 && scheme.bits > 2) {
        bm_report(&audit->findings, BM_ERASED_GROUP, BM_ERROR, stored->name,
                  "the group at row %lld, column %lld is all zeros, and the "
                  "source's is not",
                  (long long)d->erased_group / cols, (long long)d->erased_group % cols);
    } else if (d->wild_group >= 0 && scheme.bits > 2) {
        bm_report(&audit->findings, BM_CONVENTION_LOST, unless_rescaled(audit), stored->name,
                  "the group at row %lld, column %lld has an "
                  "error larger than the source's weights there",
                  (long long)d->wild_group / cols, (long long)d->wild_group % cols);
    }
}

static void judge(const comparison *state) {
    bm_audit *audit = state->audit;
    bm_difference whole = {0};
    audit->errors = bm_json_new_object();
    for (size_t i = 0; i < state->pairs.count; i++) {
        const pair *p = &state->pairs.items[i];
        if (!p->weight->stored->format) {
            judge_copy(audit, p);
            continue;
        }
        judge_quantized(audit, p);
        whole.error_squares += p->difference.error_squares;
        whole.source_squares += p->difference.source_squares;
        if (i + 1 == state->pairs.count || p[1].weight->stored != p->weight->stored) {
            bm_json_put_real(audit->errors, p->weight->stored->name, round(relative_error(&whole) * 1e6) / 1e6);
            whole = (bm_difference){0};
        }
    }
}

static bool run_all(comparison *state, int64_t bytes, bm_error *err) {
    const bm_audit *audit = state->audit;
    const bm_machine *machine = audit->machine;
    if (!bm_machine_require(machine, bytes, "comparing this model with its source", err))
        return false;
    int workers = (int)bm_max(1, bm_min(bm_pool_size(machine->pool), bm_machine_room(machine) / bm_max(bytes, 1)));
    bool ok = (state->comparers = bm_allocate_zeroed(workers, sizeof *state->comparers, err));
    for (int i = 0; ok && i < workers; i++)
        ok = (state->comparers[i].readers[0] = bm_reader_new(audit->model->store, machine->kernels, WINDOW, err)) &&
             (state->comparers[i].readers[1] = bm_reader_new(audit->original->store, machine->kernels, WINDOW, err));
    ok = ok && bm_pool_run_on(machine->pool, workers, (int64_t)state->pairs.count, run_pair, state, err);
    for (int i = 0; state->comparers && i < workers; i++)
        bm_comparer_free(&state->comparers[i]);
    free(state->comparers);
    return ok;
}

bool bm_check_against(bm_audit *audit, bm_error *err) {
    const bm_source *model = audit->model;
    comparison state = {.audit = audit, .will_shift = bm_mlx_will_shift(model)};
    int64_t elements = 0, bytes = 0;
    bool ok = true, passed_over = false;
    for (size_t i = 0; ok && i < model->weights.count; i++) {
        const bm_weight *weight = &model->weights.items[i];
        bool damaged = bm_measured_of(audit, weight->stored)->damaged;
        for (int piece = 0; piece < weight->matrix.piece_count; piece++)
            damaged |= bm_measured_of(audit, bm_matrix_origin(&weight->matrix.pieces[piece]))->damaged;
        passed_over |= damaged;
        ok = damaged || !is_readable(weight) || list_pairs(&state, weight, &elements, &bytes, err);
    }
    if (passed_over)
        bm_report_skipped(&audit->findings, "the comparison of tensors that hold unusable values", "see V2");
    if (ok)
        bm_progress_start(audit->machine->observer, "comparing with the source", "weights", elements);
    ok = ok && run_all(&state, bytes, err);
    if (ok)
        judge(&state);
    free(state.pairs.items);
    return ok;
}
