#include "engine/simulation.h"

#include "base/sizes.h"

#include <math.h>
#include <stdlib.h>

/* ---- What is simulated ---- */

enum { SERVED_ACTIVATIONS = 1, SERVED_CACHE = 2 };

typedef enum { FLOATS, SIMULATED, UNSIMULATED } treatment;

static const bm_declared *facts_of(const bm_source *source) {
    static const bm_declared NOTHING = {0};
    return source->declaration ? bm_declaration_facts(source->declaration) : &NOTHING;
}

/* Tensors alone can mislead: integers stored one a byte may have float inputs, and packed ones quantized inputs. */
static treatment treatment_of(const bm_source *source, const bm_weight *weight) {
    bm_scheme stored = bm_weight_scheme(weight), declared = stored;
    if (!weight->module.is_matrix || !bm_scheme_is_quantized(stored) || bm_role_is_tower(weight->module.role))
        return FLOATS;
    if (source->declaration)
        declared = bm_declaration_resolve(source->declaration, &weight->module).scheme;
    if (declared.kind == stored.kind && !declared.activations && bm_scheme_is_integer(stored))
        return FLOATS;
    if (!stored.activations)
        return declared.kind == stored.kind && declared.activations ? UNSIMULATED : FLOATS;
    return facts_of(source)->other_activations ? UNSIMULATED : SIMULATED;
}

/* Which of a layer's caches the weight is the scale of; 0 if it is no such scale. */
static unsigned cache_scaled_by(const bm_source *source, const bm_weight *weight) {
    const bm_module *module = &weight->module;
    const char *leaf = bm_after_last(module->name, '.');
    if (module->layer < 0 || module->layer >= source->layer_count || bm_role_is_tower(module->role))
        return 0;
    return (bm_has_word("k_scale kv_scale", leaf) ? BM_CACHED_KEYS : 0) |
           (bm_has_word("v_scale kv_scale", leaf) ? BM_CACHED_VALUES : 0);
}

/* Each is a set of SERVED_ACTIVATIONS and SERVED_CACHE. They may overlap, where modules differ. */
typedef struct {
    unsigned simulated, unsimulated;
} serving_sets;

static serving_sets serving_of(const bm_source *source) {
    const bm_declared *facts = facts_of(source);
    serving_sets serving = {.unsimulated = facts->other_activations ? SERVED_ACTIVATIONS : 0};
    bool by_head = false;
    for (const bm_weight *weight = source->weights.items; weight < source->weights.items + source->weights.count;
         weight++) {
        treatment inputs = treatment_of(source, weight);
        serving.simulated |= inputs == SIMULATED ? SERVED_ACTIVATIONS : 0;
        serving.unsimulated |= inputs == UNSIMULATED ? SERVED_ACTIVATIONS : 0;
        by_head |= cache_scaled_by(source, weight) && bm_tensor_elements(weight->stored->parts[0]) != 1;
    }
    if (facts->other_kv_cache || (facts->fp8_kv_cache && by_head))
        serving.unsimulated |= SERVED_CACHE;
    else if (facts->fp8_kv_cache)
        serving.simulated |= SERVED_CACHE;
    return serving;
}

bool bm_tell_of_simulation(const bm_source *source, bm_observer *observer) {
    static const char *const THINGS[] = {NULL, "activations", "KV cache", "activations and its KV cache"};
    serving_sets serving = serving_of(source);
    if (serving.simulated)
        bm_note(observer, "%s: runtimes quantize its %s, and so does this pass", source->store->path,
                THINGS[serving.simulated]);
    if (serving.unsimulated)
        bm_warn(observer,
                "%s: runtimes quantize its %s in a way that is not simulated, so it does worse there than here",
                source->store->path, THINGS[serving.unsimulated]);
    return serving.unsimulated;
}

/* ---- Static scales ---- */

/* The largest, where a stack has one for each expert. */
static bool read_scale(const bm_source *source, const bm_tensor *tensor, const bm_kernels *kernels, float *scale,
                       bm_error *err) {
    int64_t count = bm_dtype_is_plain_float(tensor->dtype) ? bm_tensor_elements(tensor) : 0;
    float *values = bm_allocate(2 * count + 1, sizeof *values, err);
    bool ok = values && (!count || bm_store_read(source->store, tensor, 0, values + count, tensor->bytes, err));
    *scale = ok && count ? kernels->widen[tensor->dtype](values + count, values, (size_t)count) : 0;
    ok = ok && ((isnormal(*scale) && values[0] > 0) ||
                bm_fail(err, BITMILL_ERROR_INPUT, "%s: %s is no usable scale, a float above zero; try bitmill check",
                        bm_store_file_of(source->store, tensor), tensor->name));
    free(values);
    return ok;
}

static bool read_inputs(bm_simulation *simulation, const bm_kernels *kernels, bm_error *err) {
    const bm_source *source = simulation->source;
    for (size_t i = 0; i < source->weights.count; i++) {
        const bm_stored *stored = source->weights.items[i].stored;
        int part = bm_encoding_find(&stored->encoding, BM_INPUT_SCALE);
        float scale = 1;
        if (treatment_of(source, &source->weights.items[i]) != SIMULATED)
            continue;
        if (part >= 0 && !read_scale(source, stored->parts[part], kernels, &scale, err))
            return false;
        simulation->inputs[i] = bm_coarsening_of_inputs(&stored->encoding.grid, scale);
    }
    return true;
}

/* The matrices that read one quantized copy of their inputs: a fused unit; or of a layer's experts, all the gate and up
 * projections, or all the down projections. */
static bm_name sharers_of(const bm_module *module) {
    return bm_name_of("%s%s", module->fused ? module->fused : module->name,
                      module->block && module->projection == BM_DOWN ? " inner" : "");
}

/* vLLM keeps the largest of their scales. Only in a linear layer does it take that before inverting a factor, which
 * then gives the narrowest range. */
static float shared_peak(const bm_weight *weight, float one, float other) {
    bool factor = weight->stored->encoding.grid.tensor_scale == BM_TENSOR_SCALE_DIVIDES;
    return factor && !weight->module.block ? fminf(one, other) : fmaxf(one, other);
}

/* The first round gathers each set's peak in its first member, and the second hands it out. */
static bool share_peaks(bm_simulation *simulation, bm_error *err) {
    const bm_source *source = simulation->source;
    bm_map firsts = {0};
    bm_arena names = {0};
    bool ok = true;
    for (int round = 0; round < 2; round++)
        for (size_t i = 0; ok && i < source->weights.count; i++) {
            float *peak = &simulation->inputs[i].peak;
            if (*peak == 0)
                continue;
            bm_name set = sharers_of(&source->weights.items[i].module);
            int64_t first = bm_map_get(&firsts, set.text);
            if (first < 0) {
                const char *name = bm_arena_copy(&names, set.text, err);
                ok = name && bm_map_put(&firsts, name, (int64_t)i, err);
                continue;
            }
            float *shared = &simulation->inputs[first].peak;
            *peak = *shared = shared_peak(&source->weights.items[i], *peak, *shared);
        }
    bm_map_free(&firsts);
    bm_arena_free(&names);
    return ok;
}

/* As in vLLM, a lone scale serves both keys and values, and a layer with none has 1.0. */
static bool read_caches(bm_simulation *simulation, const bm_kernels *kernels, bm_error *err) {
    const bm_source *source = simulation->source;
    for (const bm_weight *weight = source->weights.items; weight < source->weights.items + source->weights.count;
         weight++) {
        unsigned scaled = cache_scaled_by(source, weight);
        float scale = 1;
        if (scaled && !read_scale(source, weight->stored->parts[0], kernels, &scale, err))
            return false;
        for (unsigned side = 0; scaled && side < 2; side++) {
            bm_coarsening *cache = &simulation->caches[2 * (int64_t)weight->module.layer + side];
            if (scaled >> side & 1 || !bm_coarsens(cache))
                *cache = bm_coarsening_of_cache(scale);
        }
    }
    for (int64_t i = 0; i < 2 * (int64_t)source->layer_count; i++)
        if (!bm_coarsens(&simulation->caches[i]))
            simulation->caches[i] = bm_coarsening_of_cache(1);
    return true;
}

bool bm_simulation_open(bm_simulation *simulation, const bm_source *source, const bm_kernels *kernels, bm_error *err) {
    unsigned simulated = serving_of(source).simulated;
    *simulation = (bm_simulation){.source = source};
    return (!(simulated & SERVED_ACTIVATIONS) ||
            ((simulation->inputs = bm_allocate_zeroed((int64_t)source->weights.count, sizeof(bm_coarsening), err)) &&
             read_inputs(simulation, kernels, err) && share_peaks(simulation, err))) &&
           (!(simulated & SERVED_CACHE) ||
            ((simulation->caches = bm_allocate_zeroed(2 * (int64_t)source->layer_count, sizeof(bm_coarsening), err)) &&
             read_caches(simulation, kernels, err)));
}

void bm_simulation_close(bm_simulation *simulation) {
    free(simulation->inputs);
    free(simulation->caches);
    *simulation = (bm_simulation){0};
}

/* ---- Looking up ---- */

const bm_coarsening *bm_simulated_inputs(const bm_simulation *simulation, const bm_operand *matrix) {
    if (!simulation || !simulation->inputs)
        return NULL;
    const bm_coarsening *how = &simulation->inputs[matrix->weight - simulation->source->weights.items];
    return bm_coarsens(how) ? how : NULL;
}

/* What serves as both keys and values, as in latent attention, is stored once, under the keys' scale. */
const bm_coarsening *bm_simulated_cache(const bm_simulation *simulation, int32_t layer, const bm_step *step) {
    if (!simulation || !simulation->caches || !step->cached)
        return NULL;
    return &simulation->caches[2 * (int64_t)layer + !(step->cached & BM_CACHED_KEYS)];
}
