#include "engine/summary.h"

#include "engine/description.h"

#include <stdlib.h>

/* `in_record` tells words of the config, which count, from the names of tensors. */
static void flatten(const bm_setting *table, const char *values, const char *place, bool in_record, bm_json *out) {
    for (const bm_setting *setting = table; setting->name; setting++) {
        const void *value = values + setting->offset;
        bm_name key = bm_name_of("%s.%s", place, setting->name);
        switch (setting->type) {
        case BM_SETTING_SIZE:
        case BM_SETTING_COUNT:
        case BM_SETTING_WIDTH:
            if (*(const int64_t *)value != (int64_t)setting->otherwise)
                bm_json_put_integer(out, key.text, *(const int64_t *)value);
            break;
        case BM_SETTING_REAL:
            if (*(const double *)value != setting->otherwise && !isnan(*(const double *)value))
                bm_json_put_real(out, key.text, *(const double *)value);
            break;
        case BM_SETTING_FLAG:
            if (*(const bool *)value != (setting->otherwise != 0))
                bm_json_put_boolean(out, key.text, *(const bool *)value);
            break;
        case BM_SETTING_TEXT:
            if (in_record && *(const char *const *)value)
                bm_json_put_string(out, key.text, *(const char *const *)value);
            break;
        case BM_SETTING_WORD: /* it only chooses among sublayers */
            break;
        case BM_SETTING_CHOICE:
            if (*(const int *)value)
                bm_json_put_string(out, key.text, setting->choices[*(const int *)value]);
            break;
        case BM_SETTING_NUMBERS:
            if (*(const bm_json *const *)value)
                bm_json_put_copy(out, key.text, *(const bm_json *const *)value);
            break;
        case BM_SETTING_GROUP:
        case BM_SETTING_RECORD:
            flatten(setting->members, value, key.text, setting->type == BM_SETTING_RECORD, out);
        }
    }
}

static bool is_plainly_joined(const bm_sublayer *sublayer) {
    return !sublayer->lender && sublayer->beside < 0 && sublayer->input_scale == 1 && sublayer->output_scale == 1;
}

static bm_json *summarise_layer(bm_builder *b, const bm_forward *forward) {
    bm_json *out = bm_json_new_object();
    bm_name blocks = {""};
    for (size_t place = 0; !b->failed && place < bm_places_in_layer(forward); place++) {
        bm_sublayer sublayer;
        if (bm_describe_sublayer(b, forward, place, &sublayer) && sublayer.block) {
            flatten(sublayer.block->settings, sublayer.settings, sublayer.block->name, false, out);
            blocks = bm_name_of("%.900s%s%s%s", blocks.text, *blocks.text ? " " : "", sublayer.block->name,
                                !sublayer.norm_before || sublayer.norm_after ? " with other norms"
                                : is_plainly_joined(&sublayer)               ? ""
                                                                             : " joined in another way");
        }
        free(sublayer.settings);
    }
    bm_json_put_string(out, "layer", blocks.text);
    b->failed = b->failed || !bm_json_check(out, b->err);
    return out;
}

static const char *first_difference(const bm_json *a, const bm_json *b) {
    for (bm_json_member m = bm_json_first(a); m.key; m = bm_json_next(m))
        if (!bm_json_equal(m.value, bm_json_get(b, m.key)))
            return m.key;
    return NULL;
}

static bool is_like_first(bm_builder *b, const bm_forward *forward, const bm_json *first) {
    bm_json *other = summarise_layer(b, forward);
    const char *key = first_difference(first, other);
    key = key ? key : first_difference(other, first);
    bool ok =
        !b->failed &&
        (!key ||
         bm_fail(b->err, BITMILL_ERROR_UNSUPPORTED,
                 "%s: layers 0 and %d differ in %s, and the format has one setting for all; choose another format",
                 b->network->source->store->path, b->layer, key));
    bm_json_free(other);
    return ok;
}

bm_json *bm_summarise_arithmetic(const bm_source *source, bm_error *err) {
    bm_network network = {.source = source};
    bm_builder b = {.network = &network, .layer = -1, .err = err};
    bm_forward forward;
    bm_model_settings model;
    bool ok = bm_description_open(source, &forward, err) &&
              (forward.section || bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                                          "%s: its family has no \"forward\" section, from which the format's settings "
                                          "come; a --family file can add one (docs/forward.md)",
                                          source->store->path)) &&
              bm_describe_model(&b, &forward, &model);
    b.layer = 0;
    bm_json *summary = ok ? summarise_layer(&b, &forward) : NULL;
    ok = ok && !b.failed;
    for (b.layer = 1; ok && b.layer < source->layer_count; b.layer++)
        ok = is_like_first(&b, &forward, summary);
    if (ok)
        flatten(BM_MODEL_SETTINGS, (const char *)&model, "model", false, summary);
    bm_forward_free(&forward);
    if (ok && bm_json_check(summary, err))
        return summary;
    bm_json_free(summary);
    return NULL;
}
