/* Tensor and input scales, which the members of a fused set must share, and the magnitudes that scales imply. */
#include "check/steps.h"

#include "scheme/plausible.h"

#include <math.h>
#include <stdlib.h>

#define LARGEST_USUAL_PEAK 4096.0
#define SMALLEST_USUAL_PEAK 1e-12

size_t *bm_scale_leaders(const bm_audit *audit, bm_error *err) {
    size_t *leaders = bm_allocate((int64_t)audit->entries.count, sizeof *leaders, err);
    bm_map firsts = {0};
    bm_arena arena = {0};
    bool ok = leaders;
    for (size_t i = 0; ok && i < audit->entries.count; i++) {
        const bm_module *module = audit->entries.items[i].module;
        const char *set = bm_entry_stored(audit, i)->encoding.grid.tensor_scale ? module->fused : NULL;
        if (set && module->block && module->projection != BM_GATE && module->projection != BM_UP)
            set = NULL;
        else if (set && module->block)
            ok = (set = bm_arena_format(&arena, err, "%s.%d", module->block, module->expert));
        int64_t first = set ? bm_map_get(&firsts, set) : -1;
        leaders[i] = first < 0 ? i : (size_t)first;
        ok = ok && (!set || first >= 0 || bm_map_put(&firsts, set, (int64_t)i, err));
    }
    bm_map_free(&firsts);
    bm_arena_free(&arena);
    if (!ok)
        free(leaders);
    return ok ? leaders : NULL;
}

static float ratio_of(float a, float b) {
    return bm_scale_is_invertible(a) && bm_scale_is_invertible(b) ? fmaxf(a / b, b / a) : 1;
}

static void check_input_scale(bm_audit *audit, size_t entry) {
    const bm_stored *stored = bm_entry_stored(audit, entry);
    const bm_tensor *tensor = bm_stored_part(stored, BM_INPUT_SCALE);
    const bm_grid *grid = &stored->encoding.grid;
    float scale = bm_measured_of(audit, stored)->input_scale;
    if (!tensor)
        return;
    double reach = grid->tensor_scale ? bm_grid_reach(grid, BM_E4M3_MAX, scale) : bm_grid_reach(grid, scale, 1);
    if (!bm_scale_is_invertible(scale))
        bm_report(&audit->findings, audit->entries.items[entry].module->block ? BM_NO_INPUT_SCALE : BM_BAD_SCALE,
                  BM_ERROR, tensor->name, "it is %g, and must be above zero, with a reciprocal that F32 holds", scale);
    else if (reach > BM_LARGEST_WEIGHT || reach < SMALLEST_USUAL_PEAK)
        bm_report(&audit->findings, BM_ABSURD_INPUT_SCALE, BM_WARNING, tensor->name,
                  "it is %g, which stands for inputs of up to %.3g", scale, reach);
}

/* With a source, the comparison says more. A matrix of zeros gets a scale of 1 from several tools, which no bound here
 * reaches. */
static void check_magnitude(bm_audit *audit, const bm_stored *stored) {
    const bm_measured *measured = bm_measured_of(audit, stored);
    if (!stored->format || measured->damaged || audit->original)
        return;
    double reach = bm_grid_reach(&stored->encoding.grid, measured->peaks[0], measured->tensor_scale);
    reach = fmax(reach, measured->peaks[1]);
    if (reach > LARGEST_USUAL_PEAK || (reach > 0 && reach < SMALLEST_USUAL_PEAK))
        bm_report(&audit->findings, BM_ABSURD_WEIGHTS, reach > BM_LARGEST_WEIGHT ? BM_ERROR : BM_WARNING, stored->name,
                  "its scales stand for weights of up to %.3g, where trained ones are near 1", reach);
}

/* Marlin first doubles a matrix's block scales while the largest fits, so only those that were full lose any. */
static void note_flushed_scales(bm_audit *audit) {
    const bm_source *model = audit->model;
    int64_t flushed = 0, all = 0;
    const char *first = NULL;
    for (size_t i = 0; audit->loader && bm_runtime_fuses_units(audit->loader) && i < model->stored.count; i++) {
        const bm_stored *stored = &model->stored.items[i];
        if (!stored->format || !stored->encoding.grid.tensor_scale)
            continue;
        all += bm_stored_part(stored, BM_SCALES)->bytes;
        flushed += audit->measured[i].peaks[0] > BM_E4M3_MAX / 2 ? audit->measured[i].flushed_scales : 0;
        first = first || !flushed ? first : stored->name;
    }
    if (flushed)
        bm_report(&audit->findings, BM_FLUSHED_SCALES, flushed > all / 100 ? BM_WARNING : BM_NOTE, first,
                  "%lld of the model's %lld block scales are under 2^-6, and Marlin's kernels set those to zero",
                  (long long)flushed, (long long)all);
}

bool bm_check_scalars(bm_audit *audit, bm_error *err) {
    size_t *leaders = bm_scale_leaders(audit, err);
    uint8_t *marks =
        leaders ? bm_allocate_zeroed((int64_t)audit->entries.count, 1, err) : NULL; /* 1: a set; 2: unequal */
    bool fused = audit->loader && bm_runtime_fuses_units(audit->loader);
    int64_t sets = 0, unequal = 0;
    float largest = 1;
    for (size_t i = 0; marks && i < audit->entries.count; i++) {
        check_input_scale(audit, i);
        if (!i || bm_entry_stored(audit, i) != bm_entry_stored(audit, i - 1))
            check_magnitude(audit, bm_entry_stored(audit, i));
        if (leaders[i] == i || !fused)
            continue;
        const bm_stored *stored = bm_entry_stored(audit, i), *leader = bm_entry_stored(audit, leaders[i]);
        const bm_measured *own = bm_measured_of(audit, stored), *first = bm_measured_of(audit, leader);
        bool differs = bm_scale_is_invertible(own->tensor_scale) && bm_scale_is_invertible(first->tensor_scale) &&
                       own->tensor_scale != first->tensor_scale;
        sets += !marks[leaders[i]];
        unequal += differs && marks[leaders[i]] < 2;
        marks[leaders[i]] |= 1 | differs << 1;
        largest = fmaxf(largest, ratio_of(own->tensor_scale, first->tensor_scale));
        if (differs)
            bm_report(&audit->findings, BM_UNIT_TENSOR_SCALES, BM_ERROR, bm_stored_part(stored, BM_TENSOR_SCALE)->name,
                      "it is %.9g, but that of %s is %.9g, and they must be equal", own->tensor_scale, leader->name,
                      first->tensor_scale);
        if (ratio_of(own->input_scale, first->input_scale) > 1)
            bm_report(&audit->findings, BM_UNIT_INPUT_SCALES, BM_WARNING, bm_stored_part(stored, BM_INPUT_SCALE)->name,
                      "it is %.9g, but that of %s is %.9g, though they have the same input", own->input_scale,
                      leader->name, first->input_scale);
    }
    if (unequal)
        bm_text_format(&audit->findings.found[BM_UNIT_TENSOR_SCALES][BM_ERROR].message,
                       "; %lld of %lld sets differ, by a factor of up to %.3g", (long long)unequal, (long long)sets,
                       largest);
    note_flushed_scales(audit);
    bool ok = marks;
    free(marks);
    free(leaders);
    return ok;
}
