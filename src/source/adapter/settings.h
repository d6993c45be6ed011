/* What PEFT's adapter_config.json says. */
#pragma once

#include "base/json.h"
#include "base/memory.h"
#include "base/pattern.h"

#define BM_ADAPTER_CONFIG "adapter_config.json"

typedef struct bm_lora_pattern {
    const char *key;
    bm_regex *regex; /* NULL if the key is a plain name */
    double value;
} bm_lora_pattern;

/* A number that modules may have their own of. The first pattern that matches counts. */
typedef struct bm_lora_number {
    double usual;
    BM_LIST(bm_lora_pattern) patterns;
} bm_lora_number;

typedef struct bm_lora_settings {
    const bm_json *config;
    bm_lora_number rank, alpha;
} bm_lora_settings;

/* Refuses all but a plain LoRA. Borrows `config`. Zero-initialise, and free whatever the outcome. */
bool bm_lora_settings_read(bm_lora_settings *settings, const bm_json *config, bm_error *err);
void bm_lora_settings_free(bm_lora_settings *settings);

/* The factor on B A for a module or a parameter. Fails unless its tensors' `rank` is the config's. */
bool bm_lora_scale(const bm_lora_settings *settings, const char *target, int64_t rank, float *scale, bm_error *err);

/* Whether `name` is `tail`, or ends with a dot and `tail`. */
bool bm_lora_names(const char *tail, const char *name);

/* Whether an entry of the list under `key` names it so. */
bool bm_lora_lists(const bm_lora_settings *settings, const char *key, const char *name);
