/* OptiQ's static allocator (mlx-optiq 0.7.7), step for step, so that it derives the same maps.
 * docs/reference/allocators.md has the method. It works on mlx-lm's modules, in the reverse of their order of
 * definition, and scores them by name alone. */
#include "plan/optiq.h"
#include "base/sizes.h"
#include "plan/steps.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>

enum { FLOOR_PICKS = 2, ATTENTION_QUORUM = 4, RUN_LIMIT = 3, PROTECTION = 100 };

typedef struct candidate {
    const char *path; /* borrowed; a stack's experts share the pointer */
    bm_name lower;    /* "." + the path in lower case + "." */
    int64_t parameters;
    int32_t block; /* -1 outside the layers */
    double priority, boost;
    size_t level; /* an index into the widths */
} candidate;

typedef struct allocation {
    BM_LIST(candidate) modules;
    bm_map by_path;
    const bm_scheme *widths; /* ascending */
    size_t width_count;
    int32_t blocks;
} allocation;

static int bits_at(const allocation *work, size_t level) {
    return bm_scheme_is_quantized(work->widths[level]) ? work->widths[level].bits : 16;
}

static bool is_quantizable(const bm_plan *plan, const bm_weight *weight, const allocation *work) {
    bm_error ignored;
    return weight->module.is_matrix && bm_plan_naming_of(plan, weight) &&
           !(weight == plan->source->head && plan->source->tied) &&
           bm_plan_can_store(plan, weight, work->widths[0], &ignored);
}

static bool list_modules(const bm_plan *plan, allocation *work, bm_error *err) {
    for (size_t i = plan->source->weights.count; i-- > 0;) {
        const bm_weight *weight = &plan->source->weights.items[i];
        const bm_module *module = &weight->module;
        if (module->role == BM_ROLE_EMBEDDING || module->paths[BM_CONVENTION_MLX][1] ||
            !is_quantizable(plan, weight, work))
            continue;
        int64_t index = work->modules.items ? bm_map_get(&work->by_path, module->paths[BM_CONVENTION_MLX][0]) : -1;
        if (index < 0) {
            index = (int64_t)work->modules.count;
            candidate *added = BM_PUSH(&work->modules, err);
            if (!added || !bm_map_put(&work->by_path, module->paths[BM_CONVENTION_MLX][0], index, err))
                return false;
            *added = (candidate){module->paths[BM_CONVENTION_MLX][0],
                                 bm_name_of(".%s.", module->paths[BM_CONVENTION_MLX][0]), .block = -1};
            for (char *at = added->lower.text; *at; at++)
                *at = (char)tolower((unsigned char)*at);
            added->block = strstr(added->lower.text, ".layers.") ? module->layer : -1;
            work->blocks = (int32_t)bm_max(work->blocks, added->block + 1);
        }
        work->modules.items[index].parameters += bm_module_parameters(module);
    }
    return true;
}

#define HAS_ANY(text, ...) bm_contains_any(text, (const char *const[]){__VA_ARGS__, NULL})

static double priority_of(const candidate *module, int32_t blocks) {
    bm_name path = bm_name_of("%.*s", (int)strlen(module->path), module->lower.text + 1);
    int64_t depth = bm_min(module->block, blocks - 1 - module->block);
    if (HAS_ANY(path.text, "embed", "lm_head"))
        return 1.0;
    double priority = module->block < 0 || blocks <= 1 ? 0.30
                      : depth == 0                     ? 0.90
                      : depth == 1                     ? 0.65
                                                       : 0.30 + 0.15 * (1 - (double)depth / fmax(blocks / 2.0, 1));
    priority += HAS_ANY(path.text, "self_attn", ".attn") ? 0.30 : 0;
    priority += HAS_ANY(path.text, "router", "gate.weight", ".gate.") ? 0.40 : 0;
    priority -= HAS_ANY(path.text, "experts", "switch") ? 0.10 : 0;
    return fmin(1.0, fmax(0.05, priority));
}

static bool is_protected(const candidate *module, int32_t blocks) {
    const char *path = module->lower.text;
    return module->block <= 0 || module->block == blocks - 1 ||
           HAS_ANY(bm_after_last(module->path, '.'), "head", "embed_tokens", "wte", "wpe", "output_proj",
                   "embed_out") ||
           bm_ends_with(path, ".mlp.gate.") || bm_ends_with(path, ".router.") || bm_ends_with(path, ".router.proj.") ||
           HAS_ANY(path, ".shared_experts.", ".shared_expert.");
}

static double score_at(const allocation *work, const candidate *module, size_t level) {
    int widest = bits_at(work, work->width_count - 1);
    return module->priority * (widest - bits_at(work, level)) / (double)bm_max(widest - bits_at(work, 0), 1);
}

static bool is_attention(const candidate *module) {
    return bm_has_word(
        "q_proj k_proj v_proj o_proj qkv_proj wqkv Wqkv attn_qkv in_proj_qkv in_proj_a in_proj_b in_proj_z out_proj",
        bm_after_last(module->path, '.'));
}

/* Raises the block's most sensitive module that is still at the lowest width; the first, among equals. */
static bool raise_best(allocation *work, int32_t block, bool attention_only) {
    candidate *best = NULL;
    for (candidate *module = work->modules.items; module < work->modules.items + work->modules.count; module++)
        if (module->block == block && !module->level && (!attention_only || is_attention(module)) &&
            (!best || module->priority > best->priority))
            best = module;
    if (best)
        best->level = 1;
    return best != NULL;
}

static void raise_floor(allocation *work) {
    for (int32_t block = 0; block < work->blocks; block++) {
        int attention = 0;
        for (size_t i = 0; i < work->modules.count; i++)
            attention += work->modules.items[i].block == block && is_attention(&work->modules.items[i]);
        for (int pick = 0; pick < (attention >= ATTENTION_QUORUM ? FLOOR_PICKS : 1); pick++)
            raise_best(work, block, attention > 0);
    }
}

static double mean_bits(const allocation *work) {
    int64_t bits = 0, parameters = 0;
    for (size_t i = 0; i < work->modules.count; i++) {
        bits += bits_at(work, work->modules.items[i].level) * work->modules.items[i].parameters;
        parameters += work->modules.items[i].parameters;
    }
    return (double)bits / (double)parameters;
}

/* The target is a floor: no step is passed over for being too large. */
static void spend(allocation *work, double target) {
    while (mean_bits(work) < target) {
        candidate *best = NULL;
        double most = 0;
        for (candidate *module = work->modules.items; module < work->modules.items + work->modules.count; module++) {
            size_t level = module->level;
            if (level + 1 == work->width_count)
                continue;
            double gain =
                fabs(score_at(work, module, level) * module->boost - score_at(work, module, level + 1) * module->boost);
            double efficiency =
                gain / (double)bm_max((bits_at(work, level + 1) - bits_at(work, level)) * module->parameters, 1);
            if (efficiency > most || (best && efficiency == most && strcmp(module->path, best->path) < 0)) {
                best = module;
                most = efficiency;
            }
        }
        if (!best)
            return;
        best->level++;
    }
}

static bool is_mostly_lowest(const allocation *work, int32_t block) {
    int balance = 0;
    for (size_t i = 0; i < work->modules.count; i++)
        if (work->modules.items[i].block == block)
            balance += work->modules.items[i].level ? -1 : 1;
    return balance > 0;
}

static void break_runs(allocation *work) {
    for (int32_t first = 0, end = 0; first < work->blocks; first = end + 1) {
        for (end = first; end < work->blocks && is_mostly_lowest(work, end);)
            end++;
        for (int32_t block = first; end - first > RUN_LIMIT && block < end; block += RUN_LIMIT)
            raise_best(work, block, false);
    }
}

/* What can be quantized but is not listed, the embedding above all, gets the highest width in use. */
static void assign(bm_plan *plan, const allocation *work) {
    size_t highest = 0;
    for (size_t i = 0; i < work->modules.count; i++)
        highest = work->modules.items[i].level > highest ? work->modules.items[i].level : highest;
    for (size_t i = 0; i < plan->source->weights.count; i++) {
        const bm_weight *weight = &plan->source->weights.items[i];
        plan->choices[i] = (bm_choice){.reason = "OptiQ's static allocator", .rank = BM_RANK_RECIPE};
        if (!is_quantizable(plan, weight, work))
            continue;
        int64_t index = bm_map_get(&work->by_path, weight->module.paths[BM_CONVENTION_MLX][0]);
        plan->choices[i].wish = work->widths[index < 0 ? highest : work->modules.items[index].level];
    }
}

bool bm_optiq_vet(const bm_plan_options *options, bm_error *err) {
    const bm_scheme *schemes = options->candidates.items;
    for (size_t i = 0; i < options->candidates.count; i++)
        if ((bm_scheme_is_quantized(schemes[i]) ? schemes[i].kind != BM_AFFINE : i == 0) ||
            (i && schemes[i].bits == schemes[i - 1].bits))
            return bm_fail(
                err, BITMILL_ERROR_USAGE,
                "--allocator optiq chooses among affine schemes of different widths, such as --candidates 2,4");
    return true;
}

bool bm_optiq_allocate(bm_plan *plan, bm_observer *observer, bm_error *err) {
    allocation work = {.widths = plan->options->candidates.items, .width_count = plan->options->candidates.count};
    bool ok = list_modules(plan, &work, err) &&
              (work.modules.count ||
               bm_fail(err, BITMILL_ERROR_INPUT, "%s has no linear layer that %s fits; try a smaller --group-size",
                       plan->source->store->path, bm_scheme_show(work.widths[0]).text));
    for (size_t i = 0; ok && i < work.modules.count; i++) {
        candidate *module = &work.modules.items[i];
        module->priority = priority_of(module, work.blocks);
        module->boost = is_protected(module, work.blocks) ? PROTECTION : 1;
    }
    if (ok && work.width_count > 1) {
        raise_floor(&work);
        spend(&work, plan->options->nominal_bpw);
        break_runs(&work);
    }
    if (ok) {
        assign(plan, &work);
        bm_note(observer, "%.3f bits a weight by OptiQ's count, which leaves out scales, biases and the embedding",
                mean_bits(&work));
    }
    free(work.modules.items);
    bm_map_free(&work.by_path);
    return ok;
}
