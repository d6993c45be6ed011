#include "runtime/loader.h"

#include "base/sizes.h"
#include "format/formats/mlx.h"
#include "format/list.h"
#include "runtime/rules.h"

enum {
    ALL_LINEARS = 1,       /* without a list of blocks, the general setting covers towers too */
    TENSORS_DECIDE = 2,    /* without a list of modules, what is stored in float stays so */
    HEAD_BY_NAME = 4,      /* the class "Linear" does not cover the head */
    EXPERTS_BY_PARENT = 8, /* experts without a key take the first one of their block's parent */
    GENERAL_ONLY = 16,     /* overrides and exclusions are not read at all */
    BY_FUSED_NAME = BM_NO_MEMBERS | BM_NO_SINGLE_EXPERTS | BM_IN_FILE_ORDER,
};

/* vLLM's rows are run on 0.36. SGLang's are from 1.0's source. */
static const struct reading {
    const char *runtimes;
    const bm_dialect *dialect;
    unsigned exclusions, settings; /* bm_habit */
    unsigned traits;
} READINGS[] = {
    {"vllm sglang", &BM_DIALECT_COMPRESSED_TENSORS, BM_NO_FUSED_PATTERNS | BM_NO_BLOCKS,
     BM_FUSED_FIRST | BM_IN_FILE_ORDER | BM_NO_BLOCKS, HEAD_BY_NAME},
    {"vllm", &BM_DIALECT_MODELOPT, BM_NO_MEMBER_PATTERNS | BM_NO_SINGLE_EXPERTS, BM_NO_SINGLE_EXPERTS,
     EXPERTS_BY_PARENT},
    {"sglang", &BM_DIALECT_MODELOPT, BM_WHOLE_SEGMENTS | BM_NO_SINGLE_EXPERTS, BM_NO_SINGLE_EXPERTS, 0},
    {"vllm", &BM_DIALECT_GPTQ, BY_FUSED_NAME, BY_FUSED_NAME, TENSORS_DECIDE},
    {"sglang", &BM_DIALECT_GPTQ, BY_FUSED_NAME, BY_FUSED_NAME, 0},
    {"transformers", &BM_DIALECT_GPTQ, 0, 0, GENERAL_ONLY},
    {"vllm", &BM_DIALECT_AWQ, BM_NO_SINGLE_EXPERTS, 0, ALL_LINEARS | TENSORS_DECIDE},
    {"sglang", &BM_DIALECT_AWQ, BM_NO_SINGLE_EXPERTS, 0, ALL_LINEARS},
    {"vllm", &BM_DIALECT_AUTOROUND, 0, BM_LITERAL_ENDINGS | BM_NO_SINGLE_EXPERTS, ALL_LINEARS},
    {"sglang", &BM_DIALECT_AUTOROUND, 0, BM_LITERAL_ENDINGS, ALL_LINEARS},
};

static const struct reading *reading_of(const bm_declaration *declaration, const bm_runtime *runtime) {
    static const struct reading AS_WRITTEN = {0};
    for (size_t i = 0; runtime && i < BM_COUNT(READINGS); i++)
        if (READINGS[i].dialect == declaration->dialect && bm_has_word(READINGS[i].runtimes, bm_runtime_name(runtime)))
            return &READINGS[i];
    return &AS_WRITTEN;
}

static bm_ruling by_parent(bm_declaration *declaration, const char *block, bm_ruling otherwise) {
    size_t length = (size_t)bm_parent_length(block) + 1;
    for (size_t i = 0; i < declaration->settings.list.count; i++)
        if (strncmp(declaration->settings.list.items[i].key, block, length) == 0)
            return bm_ruling_by(&declaration->settings.list.items[i]);
    return otherwise;
}

bool bm_head_has_general_setting(const bm_target *target) {
    return target->runtime == &BM_RUNTIME_VLLM && target->format == &BM_FORMAT_MODELOPT &&
           bm_targets_unnamed_head(&target->family->targets);
}

const char *bm_lookup_name(const bm_target *target, bm_declaration *declaration, const bm_entry *entry) {
    const bm_module *module = entry->module;
    if (module->role == BM_ROLE_HEAD && bm_head_has_general_setting(target))
        return "";
    if (!target->format || !target->runtime ||
        target->runtime != bm_tower_runtime(target->format, target->family, target->config))
        return entry->name;
    const bm_naming *naming = bm_family_naming(target->family, target->format->convention);
    const char *second = bm_naming_path(naming, module, 1);
    const bm_family_targets *targets = &target->family->targets;
    const char *runtime = bm_runtime_name(target->runtime);
    if (second && bm_targets_flag(targets, runtime, "whole_latent"))
        return entry->name;
    const char *path = module->joined                  ? module->joined
                       : bm_equal(second, entry->name) ? second
                                                       : bm_naming_path(naming, module, 0);
    if (bm_clauses_named(&declaration->settings, path))
        return path;
    if (bm_clauses_named(&declaration->settings, bm_mlx_short_path(path)))
        return bm_mlx_short_path(path);
    return bm_targets_flag(targets, runtime, "renames_overrides") && !module->block ? entry->name : path;
}

bm_ruling bm_resolve_as(bm_declaration *declaration, const bm_runtime *runtime, const bm_entry *entry) {
    const struct reading *reading = reading_of(declaration, runtime);
    const bm_module *module = entry->module;
    if (reading->traits & GENERAL_ONLY)
        return bm_ruling_in_blocks(declaration, module);
    declaration->exclusions.habits = reading->exclusions;
    declaration->settings.habits = reading->settings;
    bm_ruling ruling = bm_resolve_entry(declaration, entry);
    declaration->exclusions.habits = declaration->settings.habits = 0;
    if (ruling.clause)
        return ruling;
    bool packed = bm_scheme_is_packed(entry->scheme);
    bool lists =
        declaration->dialect == &BM_DIALECT_GPTQ ? declaration->leaves.list.count : declaration->exclusions.list.count;
    bool by_tensors = reading->traits & TENSORS_DECIDE && !lists && !module->block && module->role != BM_ROLE_HEAD;
    if (by_tensors)
        return bm_ruling_of(packed ? declaration->facts.base : bm_unquantized());
    if (ruling.doubtful && reading->traits & (ALL_LINEARS | HEAD_BY_NAME))
        return bm_ruling_of(reading->traits & ALL_LINEARS ? declaration->facts.base : bm_unquantized());
    if (module->block && !declaration->general && reading->traits & EXPERTS_BY_PARENT)
        return by_parent(declaration, module->block, ruling);
    if (!reading->dialect && module->block && entry->stack && !packed) /* a parameter to transformers, and no layer */
        return bm_ruling_of(bm_unquantized());
    if (ruling.doubtful && packed)
        ruling.verdict.scheme = declaration->facts.base;
    return ruling;
}
