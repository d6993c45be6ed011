#include "source/adapter/settings.h"

#include "base/sizes.h"

#include <math.h>
#include <stdlib.h>

#define ADVICE "merge it with PEFT's merge_and_unload, and give bitmill the result"

/* Keys that make the adapter something other than W + scale B A. */
static const struct {
    const char *key, *kind;
} VARIANTS[] = {
    {"use_dora", "DoRA"},
    {"use_qalora", "QA-LoRA"},
    {"use_bdlora", "BD-LoRA"},
    {"alora_invocation_tokens", "an activated LoRA"},
    {"arrow_config", "Arrow"},
    {"kasa_config", "KaSA"},
    {"monteclora_config", "MonteCLoRA"},
    {"velora_config", "VeLoRA"},
    {"megatron_config", "a LoRA of Megatron's layers"},
    {"layer_replication", "a LoRA on repeated layers"},
};

/* The others, such as PiSSA's, OLoRA's and LoftQ's, change the base model before training. */
static const char PLAIN_INITIALISATIONS[] = "gaussian Gaussian eva orthogonal nora";

static bool is_set(const bm_json *value) {
    return bm_json_boolean(value, false) || bm_json_count(value);
}

static const char *variant_of(const char *key) {
    for (size_t i = 0; i < BM_COUNT(VARIANTS); i++)
        if (bm_equal(key, VARIANTS[i].key))
            return VARIANTS[i].kind;
    return bm_starts_with(key, "use_") && !bm_equal(key, "use_rslora") ? "a variant of LoRA" : NULL;
}

static bool check_kind(const bm_json *config, bm_error *err) {
    const char *type = bm_json_get_string(config, "peft_type"),
               *start = bm_json_get_string(config, "init_lora_weights");
    if (!type)
        return bm_fail(err, BITMILL_ERROR_INPUT, "has no \"peft_type\"; --adapter takes a LoRA as PEFT saves it");
    if (!bm_equal(type, "LORA"))
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "the adapter is %.100s, and only LORA is merged; " ADVICE, type);
    for (bm_json_member m = bm_json_first(config); m.key; m = bm_json_next(m))
        if (variant_of(m.key) && is_set(m.value))
            return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                           "the adapter is %s (\"%.100s\"), and only a plain LoRA is merged; " ADVICE,
                           variant_of(m.key), m.key);
    return !start || bm_has_word(PLAIN_INITIALISATIONS, start) ||
           bm_fail(
               err, BITMILL_ERROR_UNSUPPORTED,
               "the adapter began as %.100s (\"init_lora_weights\"), which may have changed the base model; " ADVICE,
               start);
}

static bool read_value(const bm_json *json, const char *key, double *value, bm_error *err) {
    *value = bm_json_real(json, NAN);
    return isfinite((float)*value) || bm_fail(err, BITMILL_ERROR_INPUT, "\"%.200s\" must be a number", key);
}

static bool read_number(const bm_json *config, const char *key, const char *patterns_key, bm_lora_number *number,
                        bm_error *err) {
    const bm_json *patterns = bm_json_get(config, patterns_key);
    if (patterns && bm_json_type_of(patterns) != BM_JSON_OBJECT)
        return bm_fail(err, BITMILL_ERROR_INPUT, "\"%s\" must be an object", patterns_key);
    bool ok = read_value(bm_json_get(config, key), key, &number->usual, err);
    for (bm_json_member m = bm_json_first(patterns); ok && m.key; m = bm_json_next(m)) {
        bm_lora_pattern *pattern = BM_PUSH(&number->patterns, err);
        if (!pattern || !read_value(m.value, m.key, &pattern->value, err))
            return false;
        pattern->key = m.key;
        if (!strpbrk(m.key, "\\^$*+?()[]{}|"))
            continue;
        bm_text whole = {0};
        bm_text_format(&whole, "(.*\\.)?(%s)$", m.key);
        ok = bm_text_check(&whole, err) && (pattern->regex = bm_regex_compile(whole.data, err));
        bm_text_free(&whole);
    }
    return ok;
}

bool bm_lora_settings_read(bm_lora_settings *settings, const bm_json *config, bm_error *err) {
    settings->config = config;
    return check_kind(config, err) && read_number(config, "r", "rank_pattern", &settings->rank, err) &&
           read_number(config, "lora_alpha", "alpha_pattern", &settings->alpha, err);
}

static void free_number(bm_lora_number *number) {
    for (size_t i = 0; i < number->patterns.count; i++)
        bm_regex_free(number->patterns.items[i].regex);
    free(number->patterns.items);
}

void bm_lora_settings_free(bm_lora_settings *settings) {
    free_number(&settings->rank);
    free_number(&settings->alpha);
}

/* With `wild`, a dot in `tail` is any character, as in a regular expression. */
static bool has_tail(const char *tail, const char *name, bool wild) {
    size_t length = strlen(tail), whole = strlen(name);
    if (length > whole || (length < whole && name[whole - length - 1] != '.'))
        return false;
    for (name += whole - length; *tail; tail++, name++)
        if (*tail != *name && !(wild && *tail == '.'))
            return false;
    return true;
}

bool bm_lora_names(const char *tail, const char *name) {
    return has_tail(tail, name, false);
}

bool bm_lora_lists(const bm_lora_settings *settings, const char *key, const char *name) {
    const bm_json *list = bm_json_get(settings->config, key);
    for (size_t i = 0; i < bm_json_count(list); i++) {
        const char *entry = bm_json_string(bm_json_at(list, i));
        if (entry && bm_lora_names(entry, name))
            return true;
    }
    return false;
}

static double number_for(const bm_lora_number *number, const char *target) {
    for (size_t i = 0; i < number->patterns.count; i++) {
        const bm_lora_pattern *pattern = &number->patterns.items[i];
        if (pattern->regex ? bm_regex_match(pattern->regex, target) : has_tail(pattern->key, target, true))
            return pattern->value;
    }
    return number->usual;
}

bool bm_lora_scale(const bm_lora_settings *settings, const char *target, int64_t rank, float *scale, bm_error *err) {
    double stated = number_for(&settings->rank, target);
    if (stated != (double)rank)
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "its rank is %lld, and " BM_ADAPTER_CONFIG " says %g; are the two files from one run?",
                       (long long)rank, stated);
    bool stabilised = bm_json_get_boolean(settings->config, "use_rslora", false);
    *scale = (float)(number_for(&settings->alpha, target) / (stabilised ? sqrt(stated) : stated));
    return true;
}
