#include "model/module.h"

#include <stdio.h>

const char *const BM_ROLE_NAMES[BM_ROLE_COUNT] = {
    [BM_ROLE_EMBEDDING] = "embedding",
    [BM_ROLE_ATTENTION] = "attention",
    [BM_ROLE_LINEAR_ATTENTION] = "linear-attention",
    [BM_ROLE_INDEXER] = "indexer",
    [BM_ROLE_GATE] = "gate",
    [BM_ROLE_MLP] = "mlp",
    [BM_ROLE_ROUTER] = "router",
    [BM_ROLE_EXPERT] = "expert",
    [BM_ROLE_SHARED_EXPERT] = "shared-expert",
    [BM_ROLE_HEAD] = "head",
    [BM_ROLE_NORM] = "norm",
    [BM_ROLE_MTP] = "mtp",
    [BM_ROLE_VISION] = "vision",
    [BM_ROLE_AUDIO] = "audio",
    [BM_ROLE_OTHER] = "other",
};

bool bm_module_any_name(const bm_module *module, bool (*visit)(const char *name, void *context), void *context) {
    if (!module->stack)
        return visit(module->name, context);
    for (int32_t expert = 0; expert < module->stack; expert++) {
        char name[1024]; /* twice the longest name that a store takes */
        snprintf(name, sizeof name, "%s.%d.%s", module->block, expert, module->leaf);
        if (visit(name, context))
            return true;
    }
    return false;
}
