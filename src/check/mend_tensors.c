#include "check/mending.h"

#include "base/sizes.h"
#include "format/manifest/reader.h"
#include "scheme/plausible.h"

#include <math.h>
#include <stdlib.h>

static bm_patch *patch_of(const bm_mending *mending, const bm_tensor *tensor) {
    return &mending->patches.items[tensor - mending->audit->model->store->tensors.items];
}

/* The patch for a tensor of this name, which is added if the model has none. */
static bm_patch *put_patch(bm_mending *mending, const char *name, int32_t file, const bm_store *store,
                           const bm_tensor *from, bm_error *err) {
    const bm_tensor *existing = bm_store_find(mending->audit->model->store, name);
    bm_patch *patch = existing ? patch_of(mending, existing) : BM_PUSH(&mending->patches, err);
    if (!patch)
        return NULL;
    *patch = (bm_patch){.tensor = *from, .store = store, .from = from};
    patch->tensor.file = existing ? existing->file : file;
    return (patch->tensor.name = bm_arena_copy(&mending->plan.arena, name, err)) ? patch : NULL;
}

/* A tensor or input scale as the factor that it stands for, so that the largest is the widest; 0 if it is unusable. */
static double as_factor(const bm_stored *stored, float scale) {
    if (!bm_scale_is_invertible(scale))
        return 0;
    return stored->encoding.grid.tensor_scale == BM_TENSOR_SCALE_DIVIDES ? 1 / (double)scale : scale;
}

static double tensor_factor(const bm_audit *audit, size_t entry) {
    return as_factor(bm_entry_stored(audit, entry), bm_measured_of(audit, bm_entry_stored(audit, entry))->tensor_scale);
}

static double input_factor(const bm_audit *audit, size_t entry) {
    return as_factor(bm_entry_stored(audit, entry), bm_measured_of(audit, bm_entry_stored(audit, entry))->input_scale);
}

/* Every member takes the set's largest factor, and its block scales shrink to make up for that. */
static bool unite_tensor_scales(bm_mending *mending, bm_error *err) {
    const bm_audit *audit = mending->audit;
    size_t *leaders = bm_scale_leaders(audit, err);
    size_t *widest = leaders ? bm_allocate((int64_t)audit->entries.count, sizeof *widest, err) : NULL;
    for (size_t i = 0; widest && i < audit->entries.count; i++)
        if (leaders[i] == i || tensor_factor(audit, i) > tensor_factor(audit, widest[leaders[i]]))
            widest[leaders[i]] = i;
    for (size_t i = 0; widest && i < audit->entries.count; i++) {
        const bm_stored *stored = bm_entry_stored(audit, i), *model = bm_entry_stored(audit, widest[leaders[i]]);
        double own = tensor_factor(audit, i), largest = tensor_factor(audit, widest[leaders[i]]);
        if (own == 0 || own == largest || stored->encoding.grid.tensor_scale != model->encoding.grid.tensor_scale)
            continue;
        patch_of(mending, bm_stored_part(stored, BM_TENSOR_SCALE))->from = bm_stored_part(model, BM_TENSOR_SCALE);
        bm_patch *scales = patch_of(mending, bm_stored_part(stored, BM_SCALES));
        scales->treatment = BM_RESCALE;
        scales->ratio = (float)(own / largest);
    }
    bool ok = widest;
    free(widest);
    free(leaders);
    return ok;
}

/* Among the experts from `first` to `end` that have the same input as `entry`: its place, or `end`. */
static size_t widest_sibling(const bm_audit *audit, size_t entry, size_t first, size_t end) {
    const bm_entry *entries = audit->entries.items;
    size_t widest = end;
    for (size_t i = first; i < end; i++) {
        bool alike = entries[i].module->block && bm_scheme_same_values(entries[i].scheme, entries[entry].scheme) &&
                     (entries[i].module->projection == BM_DOWN) == (entries[entry].module->projection == BM_DOWN);
        if (alike && input_factor(audit, i) > (widest == end ? 0 : input_factor(audit, widest)))
            widest = i;
    }
    return widest;
}

/* A layer's experts lie together among the entries. */
static size_t find_donor(const bm_audit *audit, size_t entry) {
    const bm_entry *entries = audit->entries.items;
    size_t first = entry, end = entry;
    while (first && bm_equal(entries[first - 1].module->block, entries[entry].module->block))
        first--;
    while (end < audit->entries.count && bm_equal(entries[end].module->block, entries[entry].module->block))
        end++;
    size_t donor = widest_sibling(audit, entry, first, end);
    return donor < end ? donor : widest_sibling(audit, entry, 0, audit->entries.count);
}

static bool fill_input_scales(bm_mending *mending, bm_error *err) {
    const bm_audit *audit = mending->audit;
    int64_t filled = 0;
    for (size_t i = 0; i < audit->entries.count; i++) {
        const bm_entry *entry = &audit->entries.items[i];
        const bm_stored *stored = bm_entry_stored(audit, i);
        bool unusable = entry->module->block && bm_stored_part(stored, BM_INPUT_SCALE) && input_factor(audit, i) == 0;
        size_t donor = unusable || bm_lacks_input_scale(audit, entry) ? find_donor(audit, i) : audit->entries.count;
        if (donor == audit->entries.count)
            continue;
        const bm_stored *sibling = bm_entry_stored(audit, donor);
        const bm_tensor *scale = bm_stored_part(sibling, BM_INPUT_SCALE);
        if (!put_patch(mending, bm_name_of("%s%s", stored->name, scale->name + strlen(sibling->name)).text,
                       stored->parts[0]->file, audit->model->store, scale, err))
            return false;
        mending->entries.items[i].scheme.activations = BM_ACTIVATIONS_STATIC;
        filled++;
    }
    if (filled)
        bm_note_repair(mending, BM_NO_INPUT_SCALE, filled, false,
                       "input scales are estimates: the widest range among each expert's siblings");
    return true;
}

/* The label changes where that mends the asymmetric weights, whose zero points cannot be written anew, or where it
 * gives symmetric ones the first layout, which every runtime reads. */
static bool should_relabel(const bm_mending *mending) {
    const bm_audit *audit = mending->audit;
    int mended = mending->zeros_less_one ? 1 : -1;
    int64_t counts[2] = {0}, agreeing[2] = {0}; /* symmetric, asymmetric */
    for (size_t i = 0; i < audit->entries.count; i++) {
        const bm_stored *stored = bm_entry_stored(audit, i);
        bool asymmetric = bm_scheme_has_zero_points(stored->encoding.grid.scheme);
        if (stored->encoding.parts[0].arrangement != BM_WORDS_BY_COLUMNS)
            continue;
        counts[asymmetric]++;
        agreeing[asymmetric] += bm_measured_of(audit, stored)->zero_shift == mended;
    }
    return counts[1] ? 2 * agreeing[1] > counts[1] : !mending->zeros_less_one && 2 * agreeing[0] > counts[0];
}

static void mend_zeros(bm_mending *mending) {
    const bm_audit *audit = mending->audit;
    int relabelled = !should_relabel(mending) ? 0 : mending->zeros_less_one ? 1 : -1;
    int64_t rewritten = 0;
    if (relabelled) {
        mending->zeros_less_one = !mending->zeros_less_one;
        bm_note_repair(mending, BM_ZEROS_OFF_BY_ONE, 1, true, "the config now says that zero points are stored %s",
                       mending->zeros_less_one ? "less one" : "as they are");
    }
    for (size_t i = 0; i < audit->entries.count; i++) {
        const bm_stored *stored = bm_entry_stored(audit, i);
        bm_scheme scheme = stored->encoding.grid.scheme;
        if (!bm_scheme_is_symmetric(scheme) || !bm_stored_part(stored, BM_OFFSETS) ||
            bm_measured_of(audit, stored)->uneven_zeros || bm_measured_of(audit, stored)->zero_shift == relabelled)
            continue;
        bm_patch *zeros = patch_of(mending, bm_stored_part(stored, BM_OFFSETS));
        zeros->treatment = BM_MIDDLE_ZEROS;
        zeros->bits = scheme.bits;
        zeros->field = (1 << (scheme.bits - 1)) -
                       (mending->zeros_less_one && stored->encoding.parts[0].arrangement == BM_WORDS_BY_COLUMNS);
        rewritten++;
    }
    if (rewritten)
        bm_note_repair(mending, BM_ZEROS_OFF_BY_ONE, rewritten, true,
                       "zero points of symmetric weights were written anew, as the config labels them");
}

/* ---- From the original ---- */

/* The tensor's name in the model; empty if the model's format would also change its layout. */
static bm_name restored_name(const bm_audit *audit, const bm_weight *weight) {
    const bm_module *module = &weight->module;
    const bm_naming *naming = audit->model->naming, *before = audit->original->naming;
    bm_name published = bm_module_tensor(module), none = bm_name_of("%s", "");
    if (weight->stored->format && (module->stack || !bm_matrix_is_direct(&weight->matrix)))
        return none;
    if ((naming ? naming->convention : NULL) == (before ? before->convention : NULL))
        return weight->stored->format ? bm_name_of("%s.weight", weight->stored->name)
                                      : bm_name_of("%s", weight->stored->parts[0]->name);
    if (module->block || weight->matrix.transposed || before || bm_naming_transforms(naming, published.text))
        return none;
    bm_text renamed = {0};
    bm_naming_rename(naming, published.text, &renamed);
    bm_name name = renamed.failed ? none : bm_name_of("%s", bm_text_string(&renamed));
    bm_text_free(&renamed);
    return name;
}

static bool restore(bm_mending *mending, const bm_weight *weight, bool lost, int64_t counts[2], bm_error *err) {
    const bm_audit *audit = mending->audit;
    bm_name name = restored_name(audit, weight);
    const bm_patch *last = mending->patches.count ? &mending->patches.items[mending->patches.count - 1] : NULL;
    if (!*name.text || (lost && bm_store_find(audit->model->store, name.text)) ||
        (lost && last && bm_equal(last->tensor.name, name.text)))
        return true; /* the last case is the second half of a fused stack */
    bm_patch *patch = put_patch(mending, name.text, (int32_t)audit->model->store->files.count - 1,
                                audit->original->store, weight->stored->parts[0], err);
    if (!patch)
        return false;
    if (weight->stored->format) {
        bm_dtype dtype = audit->model->dtype;
        patch->treatment = BM_DECODE;
        patch->weight = weight;
        patch->tensor = (bm_tensor){.name = patch->tensor.name,
                                    .dtype = dtype,
                                    .file = patch->tensor.file,
                                    .rank = 2,
                                    .shape = {weight->matrix.rows, weight->matrix.cols},
                                    .bytes = weight->matrix.rows * weight->matrix.cols * bm_dtype_bytes(dtype)};
    }
    counts[weight->stored->format != NULL]++;
    if (!lost || !weight->module.is_matrix)
        return true;
    bm_entry *entry = BM_PUSH(&mending->entries, err);
    const char *module = entry ? bm_arena_copy_prefix(&mending->plan.arena, name.text,
                                                      strlen(name.text) - strlen(weight->module.suffix), err)
                               : NULL;
    if (module)
        *entry = (bm_entry){module,
                            &weight->module,
                            bm_scheme_plain(patch->tensor.dtype),
                            weight->module.stack,
                            weight->module.rows,
                            weight->module.cols};
    mending->restored_matrices = true;
    return module;
}

/* Smoothing moves factors between norms and matrices, and fine-tuning changes everything. Putting the source's values
 * back into such a model would break it, and leave it looking sound. */
static bool differs_by_design(const bm_audit *audit) {
    int64_t altered = bm_found(&audit->findings, BM_TENSOR_ALTERED) + bm_found(&audit->findings, BM_NORMS_TRAINED);
    bool by_design = altered >= bm_max(2, audit->model->layer_count / 2);
    if (by_design)
        bm_warn(audit->machine->observer,
                "%lld tensors differ from the source's, as after smoothing or fine-tuning, so none is put back",
                (long long)altered);
    return by_design;
}

static bool restore_all(bm_mending *mending, bm_error *err) {
    const bm_audit *audit = mending->audit;
    int64_t counts[2] = {0}; /* copied, decoded */
    bool ok = true, by_design = differs_by_design(audit);
    for (size_t i = 0; ok && i < audit->lost.count; i++)
        ok = restore(mending, audit->lost.items[i], true, counts, err);
    for (size_t i = 0; ok && !by_design && i < audit->model->weights.count; i++) {
        const bm_weight *weight = &audit->model->weights.items[i], *source = NULL;
        bm_matrix matrix;
        if (!weight->stored->format && bm_measured_of(audit, weight->stored)->damaged &&
            (source = bm_counterpart(audit->original, weight, 0, &matrix)) &&
            bm_equal(restored_name(audit, source).text, weight->stored->parts[0]->name))
            ok = restore(mending, source, false, counts, err);
    }
    if (counts[0])
        bm_note_repair(mending, BM_TENSOR_LOST, counts[0], !by_design,
                       "lost or altered tensors were copied from the source%s",
                       by_design ? ", from which this model differs elsewhere" : "");
    if (counts[1])
        bm_note_repair(mending, BM_TENSOR_LOST, counts[1], false,
                       "lost or altered tensors were decoded from the source, and rounded to %s",
                       bm_dtype_name(audit->model->dtype));
    return ok;
}

bool bm_mend_tensors(bm_mending *mending, bm_error *err) {
    const bm_audit *audit = mending->audit;
    const bm_findings *findings = &audit->findings;
    mending->zeros_less_one = audit->model->declaration && audit->model->declaration->zeros_less_one;
    if (findings->found[BM_ZEROS_OFF_BY_ONE][BM_ERROR].count)
        mend_zeros(mending);
    return (!bm_found(findings, BM_UNIT_TENSOR_SCALES) || unite_tensor_scales(mending, err)) &&
           fill_input_scales(mending, err) && (!audit->original || restore_all(mending, err));
}
