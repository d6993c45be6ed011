/* Decodes the checkpoint and its source side by side, and judges each tensor's difference. */
#include "check/steps.h"

#include "base/sizes.h"
#include "runtime/loader.h"

#include <math.h>
#include <stdlib.h>

/* Of plain rounding on a trained matrix. Error feedback doubles it at most, and outliers under wide scales do more. */
static double usual_error(bm_scheme scheme) {
    double error = bm_scheme_is_integer(scheme) ? 1.8 / (1 << scheme.bits) : scheme.bits == 4 ? 0.11 : 0.03;
    return bm_scheme_is_integer(scheme) && !scheme.group ? error * (scheme.block_rows ? 3 : 10) : error;
}

/* AWQ, and methods like it, scale a matrix's columns and undo that in the tensor before it. */
static bm_severity unless_rescaled(const bm_audit *audit) {
    const bm_declaration *declaration = audit->model->declaration;
    return declaration && declaration->facts.method && bm_starts_with(declaration->facts.method, "AWQ") ? BM_WARNING
                                                                                                        : BM_ERROR;
}

/* A norm that has moved, and as little as training moves it. Some families store gains less 1, which lie near 0. */
static bool is_nudged(const bm_pair *p) {
    const bm_difference *d = &p->difference;
    const bm_dtype dtype = p->weight->stored->parts[0]->dtype;
    const bool exact = (dtype == BM_F32 || dtype == p->source->stored->parts[0]->dtype) &&
                       p->weight->matrix.addend == p->source->matrix.addend;
    return p->weight->module.role == BM_ROLE_NORM && (exact ? d->unequal : d->beyond_rounding) &&
           (bm_relative_error(d) < 0.25 || sqrt(d->error_squares / d->count) < 0.05);
}

/* What a tensor's difference is judged beside. */
typedef struct {
    double coarsest; /* the largest usual error of any matrix; 0 if none is quantized */
    bool trained;    /* training to make up for that nudges most norms of a layer, and a slip changes one */
} surroundings;

static surroundings surroundings_of(const bm_pairs *pairs) {
    const bm_pair *const end = pairs->list.items + pairs->list.count;
    double coarsest = 0;
    int64_t nudged = 0, gains = 0, of_layer = 0;
    bool whole_layer = false;
    for (const bm_pair *p = pairs->list.items; p < end; p++) {
        const bm_module *module = &p->weight->module;
        const bm_stored *stored = p->weight->stored;
        coarsest = stored->format ? fmax(coarsest, usual_error(stored->encoding.grid.scheme)) : coarsest;
        gains += module->role == BM_ROLE_NORM && *module->suffix;
        nudged += is_nudged(p);
        of_layer += is_nudged(p);
        if (p + 1 < end && p[1].weight->module.layer == module->layer)
            continue;
        whole_layer |= module->layer >= 0 && 2 * of_layer > gains;
        gains = of_layer = 0;
    }
    return (surroundings){coarsest, .trained = coarsest > 0 && nudged >= 2 && whole_layer};
}

static void judge_copy(bm_audit *audit, const bm_pair *p, bool trained) {
    const bm_difference *d = &p->difference;
    const bm_module *module = &p->weight->module;
    const char *name = p->weight->stored->parts[0]->name;
    bool cast = p->weight->stored->parts[0]->dtype != p->source->stored->parts[0]->dtype ||
                p->weight->matrix.addend != 0 || p->source->matrix.addend != 0 || p->weight->matrix.function ||
                p->source->matrix.function || p->source->matrix.factor != 0 || p->source->matrix.pieces;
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
    if (decoded && bm_relative_error(d) < 0.5)
        return;
    /* A matrix in float may have been quantized once and decoded again, which moves nearly every value a little. */
    bool rounded = module->is_matrix && bm_relative_error(d) < 0.6 && (double)d->unequal > d->count / 2;
    if (trained && is_nudged(p)) {
        bm_report(&audit->findings, BM_NORMS_TRAINED, BM_WARNING, name,
                  "it has a relative error of %.3g, and other norms differ from the source's as little",
                  bm_relative_error(d));
        return;
    }
    bm_severity severity = rounded && !declaration ? BM_WARNING : unless_rescaled(audit);
    bool misread = bm_weight_scheme(p->source).kind == BM_FP8 && bm_relative_error(d) >= 0.6;
    bm_measured_of(audit, p->weight->stored)->damaged |= severity == BM_ERROR;
    bm_report(&audit->findings, misread ? BM_SOURCE_MISREAD : BM_TENSOR_ALTERED, severity, name,
              "%lld of its %.0f values differ from the source's, first at element %lld, with a relative error of %.3g; "
              "it should be a copy",
              (long long)d->unequal, d->count, (long long)d->first_unequal, bm_relative_error(d));
}

/* A matrix that adds to the residual stream cancels what has built up there, which may be much beside its own output.
 * That adds to its weights, by at most twice their length. Damage takes the place of some, and so lowers `gain`. */
static bool may_be_cancelling(const bm_pair *p, double error, double gain) {
    return p->weight->module.writes_residual && error < 2.5 && 1 - gain < error * error / 4 &&
           p->difference.wild_group < 0 && p->difference.erased_group < 0;
}

/* Any tuned matrix cancels some of the error of those before it, which may be far coarser than itself. */
static void judge_quantized(bm_audit *audit, const bm_pair *p, double coarsest) {
    const bm_difference *d = &p->difference;
    const bm_stored *stored = p->weight->stored;
    bm_scheme scheme = stored->encoding.grid.scheme;
    double error = bm_relative_error(d), usual = usual_error(scheme), mean = d->error_sum / d->count;
    double gain = d->source_squares > 0 ? d->product / d->source_squares : 1;
    bool scaled = fabs(gain - 1) > 0.1 && 2 * (gain - 1) * (gain - 1) > error * error && fabs(gain - 1) > usual;
    bool shifted = bm_scheme_has_zero_points(scheme) && 2 * mean * mean > d->error_squares / d->count && error > usual;
    bool far = error > fmin(fmax(4 * usual + 0.02, 2 * coarsest), 0.95);
    long long cols = p->weight->matrix.cols;
    if (shifted && bm_equal(stored->encoding.parts[1].suffix, ".qzeros")) {
        bm_measured_of(audit, stored)->zero_shift = mean < 0 ? 1 : -1;
        bm_report(
            &audit->findings, BM_ZEROS_OFF_BY_ONE, BM_ERROR, stored->parts[1]->name,
            "as labelled, the weights lie %+.3g from the source's on average, which is about one step; it should be 0",
            mean);
    } else if (far && !scaled && !shifted && may_be_cancelling(p, error, gain)) {
        bm_report(&audit->findings, BM_MOVED_FAR, BM_WARNING, stored->name,
                  "its relative error is %.3g, where %s gives about %.2g, but all of the source is still in it", error,
                  bm_scheme_show(scheme).text, usual);
    } else if (scaled || shifted || far) {
        bool misread = bm_weight_scheme(p->source).kind == BM_FP8;
        bm_report(&audit->findings, misread ? BM_SOURCE_MISREAD : BM_CONVENTION_LOST, unless_rescaled(audit),
                  stored->name,
                  "its relative error is %.3g and its size %.3g times the source's, where %s gives about %.2g and 1",
                  error, sqrt((d->error_squares + 2 * d->product - d->source_squares) / fmax(d->source_squares, 1e-30)),
                  bm_scheme_show(scheme).text, usual);
    } else if (d->erased_group >= 0 && scheme.bits > 2) {
        bm_report(&audit->findings, BM_ERASED_GROUP, BM_ERROR, stored->name,
                  "the group at row %lld, column %lld is all zeros, and the source's is not",
                  (long long)d->erased_group / cols, (long long)d->erased_group % cols);
    } else if (d->wild_group >= 0 && scheme.bits > 2) {
        bm_report(&audit->findings, BM_CONVENTION_LOST, unless_rescaled(audit), stored->name,
                  "the group at row %lld, column %lld has an error larger than the source's weights there",
                  (long long)d->wild_group / cols, (long long)d->wild_group % cols);
    }
}

static void judge(bm_audit *audit, const bm_pairs *pairs) {
    bm_difference whole = {0};
    const surroundings around = surroundings_of(pairs);
    audit->errors = bm_json_new_object();
    for (size_t i = 0; i < pairs->list.count; i++) {
        const bm_pair *p = &pairs->list.items[i];
        if (!p->weight->stored->format) {
            judge_copy(audit, p, around.trained);
            continue;
        }
        judge_quantized(audit, p, around.coarsest);
        whole.error_squares += p->difference.error_squares;
        whole.source_squares += p->difference.source_squares;
        if (i + 1 == pairs->list.count || p[1].weight->stored != p->weight->stored) {
            bm_json_put_real(audit->errors, p->weight->stored->name, round(bm_relative_error(&whole) * 1e6) / 1e6);
            whole = (bm_difference){0};
        }
    }
}

static bool list_pairs(bm_audit *audit, bm_pairs *pairs, const bm_weight *weight, bm_error *err) {
    bm_matrix misfit;
    bool ok = bm_pairs_add(pairs, weight, &misfit, err);
    if (misfit.rows)
        bm_report(&audit->findings, BM_TENSOR_ALTERED, BM_ERROR, weight->stored->parts[0]->name,
                  "it is [%lld, %lld], and the source's is [%lld, %lld]", (long long)weight->matrix.rows,
                  (long long)weight->matrix.cols, (long long)misfit.rows, (long long)misfit.cols);
    return ok;
}

bool bm_check_against(bm_audit *audit, bm_error *err) {
    const bm_source *model = audit->model;
    bm_pairs pairs = {.model = model, .source = audit->original, .will_shift = bm_runtime_will_shift(model)};
    bool ok = true, passed_over = false;
    for (size_t i = 0; ok && i < model->weights.count; i++) {
        const bm_weight *weight = &model->weights.items[i];
        bool damaged = bm_measured_of(audit, weight->stored)->damaged;
        for (int piece = 0; piece < weight->matrix.piece_count; piece++)
            damaged |= bm_measured_of(audit, bm_matrix_origin(&weight->matrix.pieces[piece]))->damaged;
        passed_over |= damaged;
        ok = damaged || list_pairs(audit, &pairs, weight, err);
    }
    if (passed_over)
        bm_report_skipped(&audit->findings, "the comparison of tensors that hold unusable values", "see V2");
    ok = ok && bm_pairs_compare(&pairs, audit->machine, err);
    if (ok)
        judge(audit, &pairs);
    free(pairs.list.items);
    return ok;
}
