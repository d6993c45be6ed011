#include "engine/header.h"

#include "engine/summary.h"

#include <stdlib.h>

/* The source's tensors, under another family and config. */
static bm_json *summarise_as(const bm_describing *model, bm_family *family, const bm_json *config, bm_error *err) {
    bm_source other = *(const bm_source *)model->source;
    other.family = family;
    other.config = other.text_config = config;
    return bm_summarise_arithmetic(&other, err);
}

static bool list_tensors(const bm_source *source, const bm_naming *naming, bm_arena *arena, bm_names *names,
                         bm_error *err) {
    bm_text name = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < source->weights.count; i++) {
        const bm_weight *weight = &source->weights.items[i];
        if (weight->module.block || bm_role_is_tower(weight->module.role) || (weight == source->head && source->tied))
            continue;
        bm_text_clear(&name);
        bm_naming_rename(naming, bm_module_tensor(&weight->module).text, &name);
        ok = bm_text_check(&name, err) && bm_names_add(names, bm_arena_copy(arena, name.data, err), err);
    }
    bm_text_free(&name);
    return ok;
}

bool bm_describe_in_format(const bm_format *format, const bm_source *source, const char *name, bm_observer *observer,
                           bm_metadata *metadata, bm_error *err) {
    bm_arena arena = {0};
    bm_names tensors = {0};
    bm_json *arithmetic = NULL;
    bool ok = format->admits(source->store, source->family, err) &&
              (arithmetic = bm_summarise_arithmetic(source, err)) &&
              list_tensors(source, bm_family_naming(source->family, format->convention), &arena, &tensors, err);
    bm_describing model = {.store = source->store,
                           .family = source->family,
                           .name = name,
                           .vocabulary = source->embedding ? source->embedding->module.rows : 0,
                           .arithmetic = arithmetic,
                           .tensors = &tensors,
                           .observer = observer,
                           .source = source,
                           .summarise = summarise_as};
    ok = ok && format->describe(&model, metadata, err);
    bm_json_free(arithmetic);
    free(tensors.items);
    bm_arena_free(&arena);
    return ok;
}
