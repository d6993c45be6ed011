#include "model/module.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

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

const char *const BM_PROJECTION_NAMES[BM_PROJECTION_COUNT] = {"gate_proj", "up_proj", "down_proj"};

bm_name bm_name_of(const char *format, ...) {
    bm_name name;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name.text, sizeof name.text, format, arguments);
    va_end(arguments);
    return name;
}

int bm_parent_length(const char *name) {
    const char *dot = strrchr(name, '.');
    return dot ? (int)(dot - name) : 0;
}

bool bm_module_any_name(const bm_module *module, bool (*visit)(const char *name, void *context), void *context) {
    if (!module->stack)
        return visit(module->name, context);
    for (int32_t expert = 0; expert < module->stack; expert++)
        if (visit(bm_name_of("%s.%d.%s", module->block, expert, module->leaf).text, context))
            return true;
    return false;
}
