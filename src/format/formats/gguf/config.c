/* From GGUF's keys to a config, by the family that has the architecture: see formulas.h. */
#include "format/formats/gguf/formulas.h"

#include "base/schema.h"
#include "base/sizes.h"

#include <stdlib.h>

enum { LONGEST_LIST = 4096 };

/* Tensors that say no more than keys would. */
static const char *const VECTORS[] = {"rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"};

static const bm_convention *const CONVENTION = &BM_CONVENTIONS[BM_CONVENTION_GGUF];

/* A key with dots leads into objects, where a null is left out. */
static void put_nested(bm_json *config, const char *key, const bm_json *value) {
    for (const char *dot; (dot = strchr(key, '.')); key = dot + 1) {
        bm_name step = bm_name_of("%.*s", (int)(dot - key), key);
        if (!value)
            return;
        config = bm_json_type_of(bm_json_get(config, step.text)) == BM_JSON_OBJECT
                     ? bm_json_get(config, step.text)
                     : bm_json_put(config, step.text, bm_json_new_object());
    }
    bm_json_put_copy(config, key, value);
}

static bool make_config(bm_gguf_reading *r, bm_error *err) {
    bm_json *values = bm_formulas_values(&r->formulas, "config", err);
    for (bm_json_member m = bm_json_first(values); m.key; m = bm_json_next(m))
        put_nested(r->config, m.key, m.value);
    bool ok = values && bm_json_check(r->config, err) && bm_formulas_needs(&r->formulas, &r->unmet, err);
    bm_json_free(values);
    return ok;
}

void bm_gguf_reading_close(bm_gguf_reading *r) {
    bm_json_free(r->formulas.terms);
    bm_json_free(r->config);
    bm_family_free(r->family);
    r->formulas.terms = r->config = NULL;
    r->family = NULL;
}

/* Leaves no family if the section's "when" rules it out. */
static bool try_type(bm_gguf_reading *r, const char *type, int64_t layers, bm_error *err) {
    bm_json_put_string(r->config = bm_json_new_object(), "model_type", type);
    if (!bm_json_check(r->config, err) || !(r->family = bm_family_for(r->config, r->family_files, err)))
        return false;
    r->formulas = (bm_formulas){bm_gguf_naming(r->family), r->keys, r->scope, NULL};
    const bm_json *when = bm_json_get(r->formulas.naming->sections.items[0], "when");
    bm_json *holds = NULL;
    bool ok = bm_formulas_open(&r->formulas, layers, err) && bm_formulas_value(&r->formulas, when, &holds, err);
    if (ok && when && !bm_formula_is_true(holds))
        bm_gguf_reading_close(r);
    bm_json_free(holds);
    return ok && (!r->family || make_config(r, err));
}

/* `any` holds only outlines of the built-in files, so each candidate is loaded anew. */
bool bm_gguf_reading_open(bm_gguf_reading *r, bm_error *err) {
    double layers = bm_json_get_real(r->keys, "block_count", 0) - bm_json_get_real(r->keys, "nextn_predict_layers", 0);
    bm_family *any = bm_family_for(NULL, r->family_files, err);
    bool ok = any != NULL;
    for (size_t i = 0; ok && !r->family && layers >= 1 && layers <= BM_GGUF_MOST_LAYERS && bm_json_at(any->data, i);
         i++) {
        const bm_json *file = bm_json_at(any->data, i);
        const char *names = bm_json_get_string(bm_section_for(file, CONVENTION), "architecture");
        const char *type = bm_json_string(bm_json_at(bm_section_types(file, CONVENTION), 0));
        ok = !names || !type || !bm_has_word(names, r->architecture) || try_type(r, type, (int64_t)layers, err);
    }
    bm_family_free(any);
    return ok;
}

/* ---- A store's ---- */

/* NULL for a long one, or one of other things than flags and 32-bit numbers. */
static bm_json *numbers_of(bm_metadata_type type, int64_t count, const char *bytes) {
    if (count > LONGEST_LIST || type < BM_META_U32 || type > BM_META_BOOL)
        return NULL;
    bm_json *list = bm_json_new_array();
    for (int64_t i = 0; i < count; i++) {
        union {
            int32_t whole;
            float real;
        } item = {0};
        if (type != BM_META_BOOL)
            memcpy(&item, bytes + i * (int64_t)sizeof item, sizeof item);
        bm_json_append(list, type == BM_META_BOOL  ? bm_json_new_boolean(bytes[i] != 0)
                             : type == BM_META_F32 ? bm_json_new_real(item.real)
                                                   : bm_json_new_integer(item.whole));
    }
    return list;
}

static bool add_vector(const bm_store *store, const bm_tensor *tensor, bm_json *keys, bm_error *err) {
    float numbers[LONGEST_LIST];
    if (tensor->dtype != BM_F32 || tensor->rank != 1 || tensor->shape[0] > LONGEST_LIST)
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s: %s is not a short vector of F32", store->path, tensor->name);
    if (!bm_store_read(store, tensor, 0, numbers, tensor->bytes, err))
        return false;
    bm_json_put(keys, tensor->name, numbers_of(BM_META_F32, tensor->shape[0], (const char *)numbers));
    return true;
}

/* A list that cannot be read is a string. */
static bool gather_keys(const bm_store *store, const char *architecture, bm_json *keys, bm_error *err) {
    const bm_metadata *metadata = &store->metadata;
    bm_name prefix = bm_name_of("%.100s.", architecture);
    for (bm_json_member m = bm_json_first(metadata->values); m.key; m = bm_json_next(m))
        if (bm_starts_with(m.key, prefix.text))
            bm_json_put_copy(keys, m.key + strlen(prefix.text), m.value);
    for (size_t i = 0; i < metadata->lists.count; i++) {
        const bm_metadata_list *list = &metadata->lists.items[i];
        if (!bm_starts_with(list->key, prefix.text))
            continue;
        bm_json *numbers = numbers_of(list->type, list->count, list->bytes.data);
        bm_json_put(keys, list->key + strlen(prefix.text), numbers ? numbers : bm_json_new_string("a list"));
    }
    const bm_tensor *embedding = bm_store_find(store, "token_embd.weight");
    if (embedding && !bm_json_has(keys, "vocab_size"))
        bm_json_put_integer(keys, "vocab_size", embedding->shape[0]);
    for (size_t i = 0; i < BM_COUNT(VECTORS); i++)
        if (bm_store_find(store, VECTORS[i]) && !add_vector(store, bm_store_find(store, VECTORS[i]), keys, err))
            return false;
    return bm_json_check(keys, err);
}

/* The first key that is not 0, and that the family neither writes nor ignores; or NULL. */
static const char *strange_key(const bm_naming *naming, const bm_json *keys) {
    bm_json *written = bm_lineage_merged(naming, "keys");
    bm_json_member m = bm_json_first(keys);
    for (; m.key; m = bm_json_next(m)) {
        bool known = bm_json_has(written, m.key) || bm_json_real(m.value, 1) == 0;
        for (size_t i = 0; i < naming->sections.count; i++)
            known |= bm_json_lists(bm_json_get(naming->sections.items[i], "ignores"), m.key);
        if (!known)
            break;
    }
    bm_json_free(written);
    return m.key;
}

/* The first part takes the place of the whole, and the others go last. */
static bool take_apart(bm_store *store, size_t index, bm_error *err) {
    const bm_tensor whole = store->tensors.items[index];
    const bm_rearrangement *rule = bm_rearrangement_of(&store->metadata.rearrangements, whole.name);
    if (!rule || !rule->foreign || !rule->cut_count || whole.rank != 2 || whole.shape[0] != bm_cut_rows(rule, -1))
        return true;
    int64_t offset = whole.offset;
    for (int cut = 0; cut < rule->cut_count; cut++) {
        bm_tensor *part = cut ? BM_PUSH(&store->tensors, err) : &store->tensors.items[index];
        if (!part)
            return false;
        *part = whole;
        part->shape[0] = bm_cut_rows(rule, cut);
        part->bytes = whole.bytes / whole.shape[0] * part->shape[0];
        part->offset = offset;
        offset += part->bytes;
        if (!(part->name = bm_arena_copy(&store->arena, bm_cut_name(whole.name, rule->cuts[cut].leaf).text, err)))
            return false;
    }
    return true;
}

static bool rearrange(bm_store *store, const bm_gguf_reading *r, bm_error *err) {
    bool ok = bm_gguf_add_rearrangements(&r->formulas, &store->metadata, err);
    size_t count = store->tensors.count;
    for (size_t i = 0; ok && i < count; i++)
        ok = take_apart(store, i, err);
    ok = ok && (count == store->tensors.count || bm_store_reindex(store, err));
    for (size_t i = 0; ok && i < store->tensors.count; i++)
        ok = bm_rearrange_tensor(&store->metadata.rearrangements, false, &store->tensors.items[i], err) ||
             bm_fail_within(err, "%s", store->path);
    return ok;
}

static bool adopt(bm_store *store, bm_gguf_reading *r, bm_error *err) {
    bool ok = bm_gguf_read_scalars(store, r->formulas.naming, err);
    store->config = r->config;
    r->config = NULL;
    for (size_t i = 0; ok && i < BM_COUNT(VECTORS); i++) {
        if (!bm_store_find(store, VECTORS[i]))
            continue;
        store->metadata.vectors = store->metadata.vectors ? store->metadata.vectors : bm_json_new_object();
        bm_json_put_copy(store->metadata.vectors, VECTORS[i], bm_json_get(r->keys, VECTORS[i]));
        ok = bm_json_check(store->metadata.vectors, err) &&
             bm_store_forget(store, bm_store_find(store, VECTORS[i]), err);
    }
    return ok;
}

bool bm_gguf_read_settings(bm_store *store, const bm_names *family_files, bm_error *err) {
    const char *architecture = bm_json_get_string(store->metadata.values, "general.architecture");
    if (!architecture)
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "%s: it has no general.architecture, so it is no model; an imatrix goes with --stats",
                       store->path);
    bm_json *keys = bm_json_new_object();
    bm_names tensors = {0};
    bool ok = gather_keys(store, architecture, keys, err);
    for (bm_json_member m = bm_json_first(store->metadata.vectors); m.key; m = bm_json_next(m))
        bm_json_put_copy(keys, m.key, m.value); /* from an earlier reading */
    for (size_t i = 0; ok && i < store->tensors.count; i++)
        ok = bm_names_add(&tensors, store->tensors.items[i].name, err);
    bm_gguf_reading r = {architecture, keys, {.tensors = &tensors}, .family_files = family_files};
    ok = ok && bm_gguf_reading_open(&r, err) && (!r.family || rearrange(store, &r, err));
    const char *strange = ok && r.family ? strange_key(r.formulas.naming, keys) : NULL;
    bm_json_free(store->config);
    store->config = NULL;
    if (ok && r.family && !strange && !*r.unmet.text)
        ok = adopt(store, &r, err);
    else
        bm_json_put_string(store->config = bm_json_new_object(), "model_type",
                           bm_name_of("%.30s in GGUF%s%.58s", architecture,
                                      strange         ? ", with "
                                      : *r.unmet.text ? ", without "
                                                      : "",
                                      strange ? strange : r.unmet.text)
                               .text);
    bm_gguf_reading_close(&r);
    free(tensors.items);
    bm_json_free(keys);
    return ok && bm_json_check(store->config, err);
}
