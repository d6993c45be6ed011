#include "prune/prune.h"

#include "base/sizes.h"
#include "engine/architecture.h"
#include "model/forward.h"

#include <stdlib.h>

/* What becomes of one of the store's tensors. */
typedef struct fate {
    bm_pick pick;
    int axis;         /* that is cut, if the pick has slabs */
    bm_scheme scheme; /* of the module that it is part of */
} fate;

typedef struct pruner {
    const bm_source *source;
    bm_pruning *pruning;
    bm_routers routers;
    bm_expert_counts counts;
    const int32_t *firsts; /* [count]: the first of each group */
    fate *fates;           /* by position in the store's tensors */
    bm_map blocks;         /* "….experts." of those stored one by one, to their layer; one past the last for MTP */
} pruner;

static const int32_t *kept_in(const pruner *p, int64_t layer) {
    return layer >= 0 && layer < p->pruning->layers ? bm_pruning_kept(p->pruning, (int32_t)layer) : p->firsts;
}

static fate *fate_of(const pruner *p, const bm_tensor *tensor) {
    return &p->fates[tensor - p->source->store->tensors.items];
}

/* ---- Tensors with an axis of experts ---- */

static bool refuse_layout(const pruner *p, const bm_tensor *tensor, bm_error *err) {
    return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                   "%s: %s is not stored expert by expert, so none can be taken out of it; prune the model in floats, "
                   "which `bitmill convert --format dense` gives",
                   bm_store_file_of(p->source->store, tensor), tensor->name);
}

static void cut(const pruner *p, const bm_tensor *tensor, int axis, const int32_t *kept) {
    int64_t slabs = 1;
    for (int i = 0; i <= axis; i++)
        slabs *= tensor->shape[i];
    fate *f = fate_of(p, tensor);
    f->pick =
        (bm_pick){tensor, kept, .slab_bytes = tensor->bytes / slabs, .tail = tensor->shape[axis] - p->counts.experts};
    f->axis = axis;
}

/* A router's entries for experts with no weights follow the others, and all stay. */
static int64_t entries_of(const pruner *p, const bm_weight *weight) {
    return p->counts.experts + (weight->module.stack ? 0 : p->routers.items->idle);
}

static bool is_shared_by_all(const bm_part *part, const bm_tensor *tensor) {
    return part->content != BM_CODES && bm_tensor_elements(tensor) == 1;
}

/* A stack's experts come first in each of its parts, and so do the rows of a router that is packed row by row. */
static bool cut_parts(const pruner *p, const bm_weight *weight, const int32_t *kept, bm_error *err) {
    const bm_stored *stored = weight->stored;
    for (int i = 0; i < stored->encoding.part_count; i++) {
        const bm_part *part = &stored->encoding.parts[i];
        const bm_tensor *tensor = stored->parts[i];
        bool by_rows = part->arrangement <= BM_BY_ROWS_SIGNED && stored->encoding.grid.scheme.block_rows <= 1;
        if (is_shared_by_all(part, tensor))
            continue;
        if (!tensor->rank || tensor->shape[0] != entries_of(p, weight) || tensor->bytes % tensor->shape[0] ||
            !(weight->module.stack || by_rows))
            return refuse_layout(p, tensor, err);
        cut(p, tensor, 0, kept);
    }
    return true;
}

/* A router's matrix, or a vector of any rank. */
static bool cut_by_expert(const pruner *p, const bm_weight *weight, const int32_t *kept, bm_error *err) {
    const bm_tensor *tensor = weight->stored->parts[0];
    if (bm_stored_is_quantized(weight->stored))
        return cut_parts(p, weight, kept, err);
    int axis = weight->matrix.transposed;
    while (axis < tensor->rank - 1 && tensor->shape[axis] == 1)
        axis++;
    if (axis >= tensor->rank || tensor->shape[axis] != entries_of(p, weight) || !weight->matrix.stored)
        return refuse_layout(p, tensor, err);
    cut(p, tensor, axis, kept);
    return true;
}

static bool renumber_table(const pruner *p, const bm_weight *table, int64_t width, const int32_t *kept, bm_error *err) {
    const bm_tensor *tensor = table->stored->parts[0];
    const bm_dtype type = tensor->dtype;
    if (type != BM_I64 && type != BM_I32 && type != BM_U64 && type != BM_U32 && type != BM_I16 && type != BM_U16)
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "%s: %s is %s, where a table of integers was expected",
                       bm_store_file_of(p->source->store, tensor), tensor->name, bm_dtype_name(type));
    fate_of(p, tensor)->pick = (bm_pick){tensor, kept, .table_width = width};
    return true;
}

static bool cut_routers(const pruner *p, bm_error *err) {
    bool ok = true;
    for (const bm_router *router = p->routers.items; ok && router < p->routers.items + p->routers.count; router++) {
        const int32_t *kept = kept_in(p, router->layer);
        for (int i = 0; ok && i < BM_ROUTER_TENSORS; i++)
            ok = !router->by_expert[i] || cut_by_expert(p, router->by_expert[i], kept, err);
        ok = ok && (!router->table || renumber_table(p, router->table, router->chosen, kept, err));
    }
    return ok;
}

/* ---- MTP layers. They take their count from the same key of the config, but no pass runs them. ---- */

/* Their routers stand beside their experts as the last layer's do. */
static bool cut_draft_router(const pruner *p, const char *block, bm_error *err) {
    const bm_source *source = p->source;
    const bm_router *last = &p->routers.items[p->routers.count - 1];
    const bm_weight *expert = bm_source_expert(source, last->layer, 0, BM_DOWN, false, &(bm_matrix){0});
    const size_t parent = (size_t)bm_parent_length(expert->module.block);
    for (int i = 0; i < BM_ROUTER_TENSORS; i++) {
        const bm_name like = last->by_expert[i] ? bm_module_tensor(&last->by_expert[i]->module) : (bm_name){""};
        const bm_weight *weight =
            *like.text && !strncmp(like.text, expert->module.block, parent)
                ? bm_source_find(source, bm_name_of("%.*s%s", bm_parent_length(block), block, like.text + parent).text)
                : NULL;
        if (weight ? !cut_by_expert(p, weight, p->firsts, err) : !i)
            return weight
                       ? false
                       : bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                                 "%s: no router was found beside %s, so those experts cannot be pruned with the rest",
                                 source->store->path, block);
    }
    p->pruning->drafts++;
    return true;
}

/* ---- Experts ---- */

/* The last segment of a name that is a number, as the length of what precedes it; 0 if there is none. */
static size_t find_number(const char *name, int64_t *number, const char **rest) {
    size_t start = 0;
    for (const char *dot = strchr(name, '.'); dot; dot = strchr(dot + 1, '.')) {
        size_t digits = strspn(dot + 1, "0123456789");
        if (digits && digits < 10 && dot[1 + digits] == '.') {
            start = (size_t)(dot + 1 - name);
            *number = strtol(dot + 1, NULL, 10);
            *rest = dot + 1 + digits;
        }
    }
    return start;
}

static bool add_block(pruner *p, const bm_weight *weight, bm_error *err) {
    const bm_tensor *tensor = weight->stored->parts[0];
    int64_t number = -1;
    const char *rest = NULL;
    const size_t length = find_number(tensor->name, &number, &rest);
    if (number != weight->module.expert)
        return refuse_layout(p, tensor, err);
    if (bm_map_get_prefix(&p->blocks, tensor->name, length) >= 0)
        return true;
    const char *prefix = bm_arena_copy_prefix(&p->pruning->arena, tensor->name, length, err);
    return prefix &&
           bm_map_put(&p->blocks, prefix, weight->module.layer < 0 ? p->pruning->layers : weight->module.layer, err);
}

static bool find_experts(pruner *p, bm_error *err) {
    const char *draft = NULL;
    bool ok = true;
    for (size_t i = 0; ok && i < p->source->weights.count; i++) {
        const bm_weight *weight = &p->source->weights.items[i];
        const bm_module *module = &weight->module;
        for (int part = 0; part < weight->stored->encoding.part_count; part++)
            fate_of(p, weight->stored->parts[part])->scheme = bm_weight_scheme(weight);
        if (!module->block || (module->layer < 0 && module->role != BM_ROLE_MTP))
            continue;
        if (module->layer < 0 && !bm_equal(module->block, draft))
            ok = cut_draft_router(p, draft = module->block, err);
        ok = ok && (module->stack ? cut_parts(p, weight, kept_in(p, module->layer), err) : add_block(p, weight, err));
    }
    return ok;
}

/* Gives a tensor of an expert that is stored on its own the expert's new number, or no name if it is dropped. */
static bool rename_tensor(const pruner *p, bm_tensor *tensor, bm_error *err) {
    int64_t number = 0;
    const char *rest = NULL, *name = tensor->name;
    const size_t length = find_number(name, &number, &rest);
    const int64_t layer = length ? bm_map_get_prefix(&p->blocks, name, length) : -1;
    if (layer < 0)
        return true;
    const int32_t *kept = kept_in(p, layer);
    tensor->name = NULL;
    for (int32_t i = (int32_t)bm_min(number, p->pruning->count - 1); i >= 0 && kept[i] >= number; i--)
        if (kept[i] == number)
            return (tensor->name = bm_arena_format(&p->pruning->arena, err, "%.*s%d%s", (int)length, name, i, rest));
    return true;
}

/* Numbers keep their order, so the names keep theirs. */
static bool list_tensors(const pruner *p, bm_tensors *tensors, bm_error *err) {
    const bm_tensors *whole = &p->source->store->tensors;
    bm_pruning *pruning = p->pruning;
    if (!(pruning->picks = bm_arena_allocate(&pruning->arena, whole->count, sizeof(bm_pick), err)))
        return false;
    for (size_t i = 0; i < whole->count; i++) {
        bm_tensor tensor = whole->items[i], *listed = NULL;
        if (!rename_tensor(p, &tensor, err) || (tensor.name && !(listed = BM_PUSH(tensors, err))))
            return false;
        if (!listed)
            continue;
        if (p->fates[i].pick.slab_bytes) {
            int64_t *extent = &tensor.shape[p->fates[i].axis];
            tensor.bytes /= *extent;
            *extent -= pruning->experts - pruning->count;
            tensor.bytes *= *extent;
        }
        *listed = tensor;
        pruning->picks[tensors->count - 1] = p->fates[i].pick;
        pruning->picks[tensors->count - 1].whole = &whole->items[i];
    }
    return true;
}

/* ---- The config ---- */

/* A dot leads into an object. Gives whether the key was there. */
static bool lower_key(const pruner *p, bm_json *object, const char *key, bool add) {
    for (const char *dot = strchr(key, '.'); dot; key = dot + 1, dot = strchr(key, '.'))
        object = bm_json_get(object, bm_name_of("%.*s", (int)(dot - key), key).text);
    bool there = bm_json_get_integer(object, key, 0) == p->counts.experts;
    if (there || (add && bm_json_type_of(object) == BM_JSON_OBJECT))
        bm_json_put_integer(object, key, p->pruning->count);
    return there;
}

/* The keys that the description reads, of which the first is added if a default stood for them; and the usual ones. */
static bool lower_count(const pruner *p, bm_json *config, bm_error *err) {
    bm_json *text = (bm_json *)bm_text_config(config);
    bm_forward forward;
    bool ok = bm_forward_find(p->source->family, config, &forward, err);
    const bm_json *sublayers = ok ? bm_json_get(forward.section, "sublayers") : NULL;
    for (bm_json_member m = bm_json_first(sublayers); m.key; m = bm_json_next(m)) {
        const bm_json *keys = bm_json_has(m.value, "router") ? bm_json_get(bm_json_get(m.value, "count"), "key") : NULL;
        const char *first = bm_json_string(keys) ? bm_json_string(keys) : bm_json_string(bm_json_at(keys, 0));
        bool stated = false;
        for (size_t i = 0; first && i < (size_t)bm_max((int64_t)bm_json_count(keys), 1); i++) {
            const char *key = i ? bm_json_string(bm_json_at(keys, i)) : first;
            stated |= lower_key(p, (bm_json *)text, key, false) || bm_json_has(text, key);
        }
        if (first && !stated)
            lower_key(p, text, first, true);
    }
    for (const char *keys = BM_EXPERT_KEYS; *keys; keys += strspn(keys, " ")) {
        const bm_name key = bm_name_of("%.*s", (int)strcspn(keys, " "), keys);
        lower_key(p, text, key.text, false);
        lower_key(p, config, key.text, false);
        keys += strlen(key.text);
    }
    bm_forward_free(&forward);
    return ok && bm_json_check(config, err);
}

/* ---- The whole ---- */

static bool take_choice(pruner *p, int32_t count, const int32_t *kept, bm_error *err) {
    bm_pruning *pruning = p->pruning;
    const int32_t layers = p->source->layer_count, each = count / p->counts.groups;
    const int32_t group = p->counts.experts / p->counts.groups;
    *pruning = (bm_pruning){p->counts.experts, count, layers, .chosen = kept != NULL};
    if (!(pruning->kept =
              bm_arena_allocate(&pruning->arena, (size_t)(layers + 1) * (size_t)count, sizeof(int32_t), err)))
        return false;
    int32_t *firsts = pruning->kept + (int64_t)layers * count;
    memset(pruning->kept, -1, (size_t)layers * (size_t)count * sizeof(int32_t));
    for (int32_t i = 0; i < count; i++)
        firsts[i] = i / each * group + i % each;
    p->firsts = firsts;
    for (const bm_router *router = p->routers.items; router < p->routers.items + p->routers.count; router++) {
        const int32_t *row = kept ? kept + (int64_t)router->layer * count : firsts;
        for (int32_t i = 0; i < count; i++)
            if (row[i] < 0 || row[i] / group != i / each || (i && row[i] <= row[i - 1]))
                return bm_fail(err, BITMILL_ERROR_INPUT,
                               "%s: layer %d must keep %d different experts, numbered below %d%s",
                               p->source->store->path, router->layer, count, p->counts.experts,
                               p->counts.groups > 1 ? bm_name_of(", and %d of each run of %d", each, group).text : "");
        memcpy(pruning->kept + (int64_t)router->layer * count, row, (size_t)count * sizeof *row);
    }
    return true;
}

static bool reload(bm_source *source, const bm_names *family_files, bm_error *err) {
    const bool tied = source->tied; /* its weights may have shown it to be otherwise than its config says */
    if (!bm_source_reload(source, family_files, err))
        return false;
    source->tied = tied;
    return true;
}

/* A manifest may tell the schemes of experts by their numbers, and a description may hold their count as a constant. */
static bool verify(const bm_source *source, const fate *fates, bm_error *err) {
    const bm_store *store = source->store;
    for (const bm_weight *weight = source->weights.items; weight < source->weights.items + source->weights.count;
         weight++) {
        const bm_tensor *whole = store->pruning->picks[weight->stored->parts[0] - store->tensors.items].whole;
        if (weight->module.block &&
            !bm_scheme_equal(bm_weight_scheme(weight), fates[whole - store->pruning->whole.items].scheme))
            return bm_fail(
                err, BITMILL_ERROR_UNSUPPORTED,
                "%s: its manifest knows %s by a number that pruning would change; prune the model in floats, "
                "which `bitmill convert --format dense` gives",
                store->path, whole->name);
    }
    bm_network *network = bm_network_build(source, err);
    const bool built = network != NULL;
    bm_network_free(network);
    return built || bm_fail_within(err, "with %d experts", store->pruning->count);
}

bool bm_source_prune(bm_source *source, int32_t count, const int32_t *kept, const bm_names *family_files,
                     bm_error *err) {
    pruner p = {source, .pruning = bm_allocate_zeroed(1, sizeof(bm_pruning), err)};
    bm_tensors tensors = {0};
    bm_json *config = bm_json_copy(source->config);
    bool ok = p.pruning && bm_find_expert_counts(source, &p.routers, &p.counts, err) &&
              bm_check_expert_count(source, p.counts, count, err) && take_choice(&p, count, kept, err) &&
              (p.fates = bm_allocate_zeroed((int64_t)source->store->tensors.count, sizeof(fate), err)) &&
              cut_routers(&p, err) && find_experts(&p, err) && list_tensors(&p, &tensors, err) &&
              bm_json_check(config, err) && lower_count(&p, config, err);
    free(p.routers.items);
    bm_map_free(&p.blocks);
    if (!ok) {
        bm_pruning_free(p.pruning);
        free(tensors.items);
        bm_json_free(config);
    }
    ok = ok && bm_store_prune(source->store, p.pruning, tensors, config, err) && reload(source, family_files, err) &&
         verify(source, p.fates, err);
    free(p.fates);
    return ok;
}

bool bm_source_restore(bm_source *source, const bm_names *family_files, bm_error *err) {
    return !source->store->pruning || (bm_store_unprune(source->store, err) && reload(source, family_files, err));
}
