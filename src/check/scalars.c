/* Tensor and input scales, which the members of a fused set must share. */
#include "check/steps.h"

#include <math.h>
#include <stdlib.h>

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

static bool is_usable(float scale) {
    return isfinite(scale) && scale > 0;
}

static float ratio_of(float a, float b) {
    return is_usable(a) && is_usable(b) ? fmaxf(a / b, b / a) : 1;
}

static void check_input_scale(bm_audit *audit, size_t entry) {
    const bm_stored *stored = bm_entry_stored(audit, entry);
    const bm_tensor *tensor = bm_stored_part(stored, BM_INPUT_SCALE);
    if (tensor && bm_measured_of(audit, stored)->input_scale == 0)
        bm_report(&audit->findings, audit->entries.items[entry].module->block ? BM_NO_INPUT_SCALE : BM_BAD_SCALE,
                  BM_ERROR, tensor->name, "it is 0, and must be above zero");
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
        if (leaders[i] == i || !fused)
            continue;
        const bm_stored *stored = bm_entry_stored(audit, i), *leader = bm_entry_stored(audit, leaders[i]);
        const bm_measured *own = bm_measured_of(audit, stored), *first = bm_measured_of(audit, leader);
        bool differs =
            is_usable(own->tensor_scale) && is_usable(first->tensor_scale) && own->tensor_scale != first->tensor_scale;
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
    bool ok = marks;
    free(marks);
    free(leaders);
    return ok;
}
