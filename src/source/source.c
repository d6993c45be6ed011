#include "source/source.h"

#include "base/sizes.h"
#include "model/lineage.h"
#include "runtime/runtime.h"
#include "source/folding.h"
#include "source/survey.h"

#include <stdlib.h>

const bm_promise BM_PROMISES[BM_PROMISE_COUNT] = {{BM_ROLE_MTP, "num_nextn_predict_layers"},
                                                  {BM_ROLE_MTP, "mtp_num_hidden_layers"},
                                                  {BM_ROLE_VISION, "vision_config"},
                                                  {BM_ROLE_AUDIO, "audio_config"}};

int64_t bm_source_setting(const bm_source *source, const char *keys, int64_t otherwise) {
    while (*keys) {
        int length = (int)strcspn(keys, " ");
        int64_t value = bm_json_get_integer(source->text_config, bm_name_of("%.*s", length, keys).text, 0);
        if (value > 0 && value <= INT32_MAX)
            return value;
        keys += length + (keys[length] != 0);
    }
    return otherwise;
}

static const bm_naming *find_naming(const bm_source *source) {
    for (int i = 0; !source->store->container->own_model_code && i < BM_CONVENTION_COUNT; i++)
        if (bm_equal(source->format, BM_CONVENTIONS[i].framework) ||
            bm_equal(source->store->framework, BM_CONVENTIONS[i].framework))
            return &source->family->namings[i];
    return NULL;
}

/* Finds the source's format and float type, and refuses what cannot be decoded. */
static bool take_stock(bm_source *source, bool tolerant, bm_error *err) {
    int64_t bytes[BM_F32 + 1] = {0};
    const char *format = NULL;
    for (size_t i = 0; i < source->stored.count; i++) {
        const bm_stored *stored = &source->stored.items[i];
        if (stored->fault && !tolerant)
            return bm_fail(err, BITMILL_ERROR_INPUT, "%s: %s: %s", bm_store_file_of(source->store, stored->parts[0]),
                           stored->name, stored->fault);
        if (!stored->fault && !stored->format && bm_dtype_is_plain_float(stored->parts[0]->dtype))
            bytes[stored->parts[0]->dtype] += stored->parts[0]->bytes;
        format = format ? format : stored->format;
    }
    if (format && (bytes[BM_BF16] || bytes[BM_F16]))
        bytes[BM_F32] = 0; /* with the matrices packed, a few F32 routers can outweigh the model's own type */
    for (int dtype = BM_BF16; dtype <= BM_F32; dtype++)
        if (bytes[dtype] > bytes[source->dtype])
            source->dtype = (bm_dtype)dtype;
    const char *declared = source->declaration ? bm_declaration_facts(source->declaration)->kind : NULL;
    source->format = declared                                    ? declared
                     : source->store->container->self_describing ? source->store->framework
                     : format                                    ? format
                                                                 : "dense";
    source->naming = find_naming(source);
    return !source->store->container->self_describing || bm_lineage_setting(source->naming, "architecture") ||
           bm_survey_forget_naming(source, err);
}

bool bm_stored_is_aside(const bm_source *source, const bm_stored *stored) {
    return source->naming &&
           bm_equal(source->store->files.items[stored->parts[0]->file].name, source->naming->convention->aside_file);
}

static bool publish_names(bm_survey *survey, bm_error *err) {
    bm_source *source = survey->source;
    if (!(survey->tensors = bm_allocate((int64_t)source->stored.count, sizeof *survey->tensors, err)))
        return false;
    for (size_t i = 0; i < source->stored.count; i++) {
        const bm_stored *stored = &source->stored.items[i];
        bool plain = !stored->fault && !stored->format;
        bm_name tensor = plain ? bm_name_of("%s", stored->parts[0]->name) : bm_name_of("%s.weight", stored->name);
        bm_text_clear(&survey->scratch);
        bm_naming_undo(bm_stored_is_aside(source, stored) ? NULL : source->naming, tensor.text, &survey->scratch);
        const char *name = bm_text_string(&survey->scratch);
        if (!bm_text_check(&survey->scratch, err) || !(survey->tensors[i] = bm_arena_copy(&source->arena, name, err)))
            return false;
        int64_t other = bm_map_get(&survey->by_tensor, name);
        if (other >= 0 && !stored->fault && !source->stored.items[other].fault)
            return bm_fail(err, BITMILL_ERROR_INPUT, "%s: %s and %s both hold %s; remove one of them",
                           source->store->path, source->stored.items[other].parts[0]->name, stored->parts[0]->name,
                           name);
        if (!bm_map_put(&survey->by_tensor, survey->tensors[i], (int64_t)i, err))
            return false;
    }
    return true;
}

/* Gives a module its released name, where transformers saves it under that of another kind of layer. */
static bool respell(bm_survey *survey, const bm_json *rule, bm_error *err) {
    for (size_t i = 0; i < survey->source->stored.count; i++) {
        const char *tensor = survey->tensors[i];
        bm_name module = bm_name_of("%.*s", bm_parent_length(tensor), tensor);
        bm_name released = bm_name_of("%.*s.%s.%s", bm_parent_length(module.text), tensor,
                                      bm_json_get_string(rule, "released"), bm_after_last(tensor, '.'));
        if (!bm_equal(bm_after_last(module.text, '.'), bm_json_get_string(rule, "saved")) ||
            !bm_survey_beside(survey, module.text, bm_json_get_string(rule, "beside")) ||
            bm_map_get(&survey->by_tensor, released.text) >= 0)
            continue;
        survey->tensors[i] = bm_arena_copy(&survey->source->arena, released.text, err);
        if (!survey->tensors[i] || !bm_map_put(&survey->by_tensor, survey->tensors[i], (int64_t)i, err))
            return false;
    }
    return true;
}

/* The layers are the numbered list, outside the towers, that holds the most bytes. Names are sorted, so each list is
 * one run of them. */
static bool find_layers(bm_survey *survey, bm_error *err) {
    bm_source *source = survey->source;
    const char *current = "", *best = NULL;
    size_t current_length = SIZE_MAX, best_length = 0;
    int64_t bytes = 0, most = -1;
    bool tower = false;
    for (size_t i = 0; i < source->stored.count; i++) {
        const char *name = survey->tensors[i], *start = NULL, *end = NULL;
        if (bm_first_number(name, &start, &end) < 0)
            continue;
        if ((size_t)(start - name) != current_length || strncmp(name, current, current_length) != 0) {
            current = name;
            current_length = (size_t)(start - name);
            bytes = 0;
            tower = bm_survey_role(survey, name, true) != BM_ROLE_OTHER;
        }
        bytes += source->stored.items[i].parts[0]->bytes;
        if (!tower && bytes > most) {
            most = bytes;
            best = current;
            best_length = current_length;
        }
    }
    survey->layer_limit = bm_source_setting(source, BM_LAYER_KEYS, INT32_MAX);
    return !best || (source->layer_prefix = bm_arena_copy_prefix(&source->arena, best, best_length, err));
}

static bool find_weights(bm_source *source, bm_observer *observer, bm_error *err) {
    bm_survey survey = {.source = source};
    bool ok = publish_names(&survey, err) && find_layers(&survey, err);
    for (size_t i = 0; ok && i < bm_json_count(source->family->respellings); i++)
        ok = respell(&survey, bm_json_at(source->family->respellings, i), err);
    for (size_t i = 0; ok && i < source->stored.count; i++)
        ok = source->stored.items[i].fault || (source->as_stored && source->stored.items[i].parts[0]->in_header) ||
             (source->as_stored ? bm_survey_take_as_stored : bm_survey_arrange)(&survey, i, err);
    ok = ok &&
         (source->as_stored || (bm_survey_guess(&survey, err) && bm_survey_drop_idle_biases(&survey, observer, err)));
    free(survey.tensors);
    bm_map_free(&survey.by_tensor);
    bm_text_free(&survey.scratch);
    return ok && bm_survey_order(source, err);
}

static bool load(bm_source *source, const bm_names *family_files, bool tolerant, bm_observer *observer, bm_error *err) {
    if (!bm_format_interpret(source->store, family_files, observer, err))
        return false;
    source->config = source->store->config;
    source->text_config = bm_text_config(source->config);
    if (!(source->family = bm_family_for(source->config, family_files, err)) ||
        !bm_family_check_targets(source->family, err))
        return false;
    if (source->family->unused_file &&
        !bm_unsound(observer, err, BITMILL_ERROR_INPUT,
                    "%s does not apply, so it was not used: its \"model_types\" do not include this model's type; add "
                    "the type there, or leave the file out",
                    source->family->unused_file))
        return false;
    return bm_declaration_of_store(source->store, &source->declaration, err) &&
           bm_recognise(source->store, source->declaration, &source->arena, &source->stored, err) &&
           take_stock(source, tolerant, err) && find_weights(source, observer, err) &&
           bm_source_take_as_folded(source, err);
}

bm_source *bm_source_of_store(bm_store *store, const bm_names *family_files, bm_observer *observer, bm_error *err) {
    bm_source *source = bm_allocate_zeroed(1, sizeof *source, err);
    if (!source) {
        bm_store_close(store);
        return NULL;
    }
    source->store = store;
    if (load(source, family_files, store->tolerant, observer, err))
        return source;
    bm_source_close(source);
    return NULL;
}

bm_source *bm_source_open_with(const char *path, const bm_names *family_files, bm_store_options options,
                               bm_observer *observer, bm_error *err) {
    bm_store *store = bm_store_open_with(path, options, observer, err);
    return store ? bm_source_of_store(store, family_files, observer, err) : NULL;
}

bm_source *bm_source_open(const char *path, const bm_names *family_files, bm_observer *observer, bm_error *err) {
    return bm_source_open_with(path, family_files, (bm_store_options){0}, observer, err);
}

static void unload(bm_source *source) {
    free(source->experts);
    bm_map_free(&source->by_name);
    bm_map_free(&source->by_alias);
    free(source->weights.items);
    free(source->stored.items);
    bm_arena_free(&source->arena);
    bm_declaration_free(source->declaration);
    bm_family_free(source->family);
    *source = (bm_source){.store = source->store};
}

bool bm_source_reload(bm_source *source, const bm_names *family_files, bm_error *err) {
    unload(source);
    return load(source, family_files, source->store->tolerant, NULL, err);
}

static bool is_renamed_whole(const bm_source *source) {
    for (size_t i = 0; i < source->weights.count; i++) {
        const bm_weight *weight = &source->weights.items[i];
        bool recut = weight->matrix.pieces || (i && weight[-1].stored == weight->stored);
        if (recut || bm_role_is_tower(weight->module.role) || bm_equal(weight->module.name, weight->stored->name))
            return false;
    }
    return true;
}

bool bm_source_keep_all(bm_source *source, bm_error *err) {
    return source->as_stored || is_renamed_whole(source) || bm_source_take_as_stored(source, err);
}

bool bm_source_take_as_stored(bm_source *source, bm_error *err) {
    free(source->experts);
    bm_map_free(&source->by_name);
    source->by_name = (bm_map){0};
    source->experts = NULL;
    source->embedding = source->head = NULL;
    source->doubtful = (bm_tally){0};
    source->weights.count = 0;
    source->layer_count = source->expert_count = 0;
    return bm_survey_forget_naming(source, err) && find_weights(source, NULL, err);
}

void bm_source_close(bm_source *source) {
    if (!source)
        return;
    unload(source);
    bm_store_close(source->store);
    free(source);
}

bm_matrix bm_weight_matrix(const bm_weight *weight, int32_t index_in_stack) {
    bm_matrix matrix = weight->matrix;
    matrix.first_row += index_in_stack * weight->stack_stride;
    return matrix;
}

int64_t bm_weight_share(const bm_weight *weight, int64_t parameters) {
    const bm_stored *stored = weight->stored;
    int64_t bytes = 0, whole = bm_stored_rows(stored) * stored->cols;
    for (int part = 0; part < stored->encoding.part_count; part++)
        bytes += stored->parts[part]->bytes;
    return parameters == whole || !whole ? bytes : (int64_t)((double)bytes * (double)parameters / (double)whole);
}

const bm_weight *bm_source_find(const bm_source *source, const char *name) {
    int64_t index = bm_map_get(&source->by_name, name);
    return index < 0 ? NULL : &source->weights.items[index];
}

const bm_weight *bm_source_in_layer(const bm_source *source, int32_t layer, const char *name) {
    return source->layer_prefix ? bm_source_find(source, bm_name_of("%s%d.%s", source->layer_prefix, layer, name).text)
                                : NULL;
}

bm_name bm_source_trunk(const bm_source *source) {
    const char *prefix = source->layer_prefix ? source->layer_prefix : "";
    int parent = *prefix ? bm_parent_length(bm_name_of("%.*s", (int)strlen(prefix) - 1, prefix).text) : 0;
    return bm_name_of("%.*s", parent ? parent + 1 : 0, prefix);
}

const bm_weight *bm_source_embedding(const bm_source *source) {
    return source->embedding;
}

const bm_weight *bm_source_head(const bm_source *source) {
    return source->tied ? source->embedding : source->head;
}
