#include "format/manifest/writing.h"

#include <strings.h>

#define FORMAT(id, name) &BM_FORMAT_##id,
static const bm_format *const FORMATS[] = {BM_EACH_FORMAT(FORMAT)};

const char *const BM_QUANTIZATION_KEYS[] = {"quantization", "quantization_config", "compression_config", NULL};

const bm_format *bm_format_at(size_t index) {
    return index < BM_COUNT(FORMATS) ? FORMATS[index] : NULL;
}

const bm_format *bm_format_find(const char *name, bm_error *err) {
    const char *names[BM_COUNT(FORMATS)];
    for (size_t i = 0; i < BM_COUNT(FORMATS); i++)
        names[i] = FORMATS[i]->name;
    int index = bm_choose("format", name, names, BM_COUNT(FORMATS), err);
    return index < 0 ? NULL : FORMATS[index];
}

const bm_preset *bm_preset_find(const bm_format *format, const char *name) {
    for (size_t f = 0; f < BM_COUNT(FORMATS); f++)
        for (size_t i = 0; (!format || format == FORMATS[f]) && FORMATS[f]->preset_at && FORMATS[f]->preset_at(i); i++)
            if (!strcasecmp(FORMATS[f]->preset_at(i)->name, name))
                return FORMATS[f]->preset_at(i);
    return NULL;
}

const bm_format *bm_format_of_file(const char *path) {
    for (size_t i = 0; path && i < BM_COUNT(FORMATS); i++)
        if (FORMATS[i]->container->ending && bm_ends_with(path, FORMATS[i]->container->ending))
            return FORMATS[i];
    return NULL;
}

const bm_format *bm_format_of_container(const bm_container *container) {
    for (size_t i = 0; container->self_describing && i < BM_COUNT(FORMATS); i++)
        if (FORMATS[i]->container == container)
            return FORMATS[i];
    return NULL;
}

const bm_preset *bm_preset_of_store(const bm_store *store) {
    const bm_format *format = bm_format_of_container(store->container);
    for (size_t i = 0; format && format->preset_at(i); i++)
        if (format->preset_at(i)->number == bm_json_get_integer(store->metadata.values, "general.file_type", -1))
            return format->preset_at(i);
    return NULL;
}

bool bm_format_interpret(bm_store *store, const bm_names *family_files, bm_observer *observer, bm_error *err) {
    const bm_format *format = bm_format_of_container(store->container);
    return !format || format->interpret(store, family_files, observer, err);
}

const bm_format *bm_format_of_floats(void) {
    return &BM_FORMAT_DENSE;
}

bool bm_format_suits(const bm_format *format, const bm_family *family) {
    for (size_t i = 0; i < family->stacks.count; i++)
        if (family->stacks.items[i].published && family->stacks.items[i].interleaved)
            return true;
    return format->experts != BM_EXPERTS_INTERLEAVED;
}

void bm_strip_quantization(bm_json *config) {
    for (const char *const *key = BM_QUANTIZATION_KEYS; *key; key++)
        bm_json_remove(config, *key);
    bm_json_remove(config, "expert_dtype");
    for (const char *const *key = BM_TEXT_SECTIONS; config && *key; key++)
        bm_strip_quantization(bm_json_get(config, *key));
}
