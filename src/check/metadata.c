/* A self-describing container's header: against its own tensors, and against what the source would give. */
#include "check/steps.h"

#include "base/pattern.h"
#include "base/sizes.h"
#include "engine/header.h"
#include "model/arithmetic.h"
#include "store/gguf.h"

#include <math.h>

static void check_tensors(bm_audit *audit) {
    const bm_source *model = audit->model;
    for (const bm_stored *stored = model->stored.items; stored < model->stored.items + model->stored.count; stored++) {
        const bm_tensor *tensor = stored->parts[0];
        if (stored->fault)
            bm_report(&audit->findings, BM_UNDECODABLE, BM_ERROR, tensor->name, "%s", stored->fault);
        else if (tensor->rank == 1 && audit->format->convention->f32_vectors &&
                 (tensor->dtype == BM_F16 || tensor->dtype == BM_BF16))
            bm_report(&audit->findings, BM_NO_KERNEL, BM_ERROR, tensor->name,
                      "it is %s, and %s takes vectors only as F32", bm_dtype_name(tensor->dtype),
                      audit->format->convention->runtime);
    }
    const bm_metadata_list *tokens =
        bm_metadata_find_list(&model->store->metadata, "tokenizer.ggml.tokens", BM_META_STRING);
    if (bm_equal(bm_json_get_string(model->store->metadata.values, "tokenizer.ggml.model"), "none"))
        return;
    if (!tokens)
        bm_report(&audit->findings, BM_SIDE_FILE_LOST, BM_ERROR, "tokenizer", "the file holds none");
    else if (model->embedding && tokens->count != model->embedding->module.rows)
        bm_report(&audit->findings, BM_WRONG_SHAPE, BM_ERROR, model->embedding->stored->name,
                  "it has %lld rows, and the file has %lld tokens", (long long)model->embedding->module.rows,
                  (long long)tokens->count);
}

static void need_key(bm_audit *audit, bool present, const char *key) {
    if (!present)
        bm_report(&audit->findings, bm_starts_with(key, "tokenizer.") ? BM_SIDE_FILE_CHANGED : BM_CONFIG_DRIFT,
                  BM_ERROR, key, "it is absent, and %s does not load a file without it",
                  audit->format->convention->runtime);
}

/* What stops a file from loading. A count of another type is amended to itself, which is written as a u32. */
static void check_keys(bm_audit *audit) {
    const bm_metadata *metadata = &audit->model->store->metadata;
    const bm_json *values = metadata->values;
    bm_name prefix = bm_name_of("%.100s.", bm_json_get_string(values, "general.architecture"));
    if (audit->model->as_stored)
        return;
    for (size_t i = 0; i < metadata->as_read.count; i++) {
        const bm_metadata_entry *entry = &metadata->as_read.items[i];
        int64_t count = bm_json_get_integer(values, entry->key, -1);
        if (entry->type == BM_META_U32 || count < 0 || count > UINT32_MAX || !bm_starts_with(entry->key, prefix.text) ||
            !(bm_ends_with(entry->key, "_count") || bm_ends_with(entry->key, "_length")))
            continue;
        bm_report(&audit->findings, BM_CONFIG_DRIFT, BM_ERROR, entry->key,
                  "it is not a u32, and %s takes no other type", audit->format->convention->runtime);
        bm_json_put_integer(audit->amendments.values, entry->key, count);
    }
    bm_name length = bm_name_of("%scontext_length", prefix.text);
    bm_name epsilon = bm_name_of("%sattention.layer_norm_rms_epsilon", prefix.text);
    need_key(audit, bm_json_has(values, length.text), length.text);
    need_key(audit,
             bm_json_has(values, epsilon.text) ||
                 bm_json_has(values, bm_name_of("%sattention.layer_norm_epsilon", prefix.text).text),
             epsilon.text);
    need_key(audit, !bm_gguf_lacks_merges(metadata), "tokenizer.ggml.merges");
}

/* Files hold reals as F32. */
static bool agree(const bm_json *stored, const bm_json *expected) {
    return bm_json_type_of(expected) == BM_JSON_REAL
               ? (float)bm_json_real(stored, NAN) == (float)bm_json_real(expected, 0)
               : bm_json_equal(stored, expected);
}

static bm_name show(const bm_json *value) {
    bm_text text = {0};
    bm_error ignored;
    if (value)
        bm_json_write(value, (bm_json_style){0}, &text, &ignored);
    bm_name shown = text.length > 100 ? bm_name_of("a text of %zu bytes", bm_json_string_length(value))
                                      : bm_name_of("%s", value ? bm_text_string(&text) : "absent");
    bm_text_free(&text);
    return shown;
}

/* Other writers leave out keys that llama.cpp can infer. Of these it would take another value than the source's. */
static bool is_needed(const char *key, const bm_json *expected) {
    static const char *const GLOBS[] = {"*.rope.scaling.*", "*scale",          "*.freq_base", "*.sliding_window",
                                        "*_softcapping",    "*.chat_template", "*.pre",       "*.eo[stm]_token_id",
                                        "*.context_length", "*_epsilon"};
    bool needed = bm_ends_with(key, ".expert_weights_norm") && bm_json_boolean(expected, false);
    for (size_t i = 0; i < BM_COUNT(GLOBS); i++)
        needed |= bm_glob_match(GLOBS[i], key);
    return needed;
}

/* Other writers also have other names for one tokenizer's rules. */
static void compare_value(bm_audit *audit, const char *key, const bm_json *expected) {
    const bm_json *value = bm_json_get(audit->model->store->metadata.values, key);
    bool of_file = bm_starts_with(key, "general.") || bm_starts_with(key, "split.") || bm_starts_with(key, "quantize.");
    bool of_tokenizer = bm_starts_with(key, "tokenizer.");
    bool may_be_meant = bm_ends_with(key, ".context_length") || bm_ends_with(key, ".feed_forward_length");
    if (of_file || (value ? agree(value, expected) : !is_needed(key, expected)))
        return;
    bm_report(&audit->findings, of_tokenizer ? BM_SIDE_FILE_CHANGED : BM_CONFIG_DRIFT,
              of_tokenizer || !value || may_be_meant ? BM_WARNING : BM_ERROR, key, "it is %s, and by the source %s",
              show(value).text, show(expected).text);
    if (!may_be_meant || !value)
        bm_json_put_copy(audit->amendments.values, key, expected);
}

/* RoPE's factors, for which another writer may have keys that say the same. */
static void compare_vectors(bm_audit *audit, const bm_json *expected) {
    const bm_metadata *own = &audit->model->store->metadata;
    const char *architecture = bm_json_get_string(own->values, "general.architecture");
    bool by_keys = bm_json_has(own->values, bm_name_of("%.100s.rope.scaling.factor", architecture).text);
    for (bm_json_member m = bm_json_first(expected); m.key && !audit->model->as_stored; m = bm_json_next(m)) {
        const bm_json *vector = bm_json_get(own->vectors, m.key);
        if (vector ? bm_arithmetic_agrees(vector, m.value) : by_keys)
            continue;
        bm_report(&audit->findings, BM_CONFIG_DRIFT, BM_ERROR, m.key, "it %s, so positions are turned otherwise",
                  vector ? "differs from what the source's RoPE scaling gives"
                         : "is absent, though the source scales its RoPE");
        if (!audit->amendments.vectors)
            audit->amendments.vectors = bm_json_copy(expected);
    }
}

/* A tokenizer's lists belong together, so if one differs, all are amended. */
static bool compare(bm_audit *audit, const bm_metadata *expected, bm_error *err) {
    const bm_metadata_list *lists = expected->lists.items, *end = lists + expected->lists.count;
    bool differs = false, ok = true;
    for (bm_json_member m = bm_json_first(expected->values); m.key; m = bm_json_next(m))
        compare_value(audit, m.key, m.value);
    compare_vectors(audit, expected->vectors);
    for (const bm_metadata_list *list = lists; list < end; list++) {
        const bm_metadata_list *own = bm_metadata_find_list(&audit->model->store->metadata, list->key, list->type);
        if (list->type != BM_META_STRING || !bm_starts_with(list->key, "tokenizer.") ||
            (own && bm_span_equal(bm_span_of(&own->bytes), bm_span_of(&list->bytes))))
            continue;
        bm_report(&audit->findings, BM_SIDE_FILE_CHANGED, BM_WARNING, list->key, "it differs from the source's");
        differs = true;
    }
    for (const bm_metadata_list *list = lists; ok && differs && list < end; list++)
        ok = !bm_starts_with(list->key, "tokenizer.") || bm_metadata_copy_list(&audit->amendments, list, err);
    return ok && bm_json_check(audit->amendments.values, err);
}

bool bm_check_metadata(bm_audit *audit, bm_error *err) {
    const bm_source *original = audit->original;
    audit->findings.header_only = true;
    audit->amendments.values = bm_json_new_object();
    check_tensors(audit);
    check_keys(audit);
    if (!original || !audit->format || !audit->format->describe)
        return bm_json_check(audit->amendments.values, err);
    if (original->store->container == audit->model->store->container)
        return compare(audit, &original->store->metadata, err);
    bm_metadata expected = {0};
    bm_error cause;
    bool known = bm_describe_in_format(audit->format, original, "", NULL, &expected, &cause);
    bool ok = known ? compare(audit, &expected, err) : cause.status != BITMILL_ERROR_MEMORY || bm_fail_memory(err);
    if (!known)
        bm_report_skipped(&audit->findings, "its settings and tokenizer against the source's: T2 P2",
                          "bitmill would not write this source in this format");
    bm_metadata_free(&expected);
    return ok;
}
