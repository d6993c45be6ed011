/* A job's options, checked as they are set. 0 or NULL means not given. */
#pragma once

#include "base/file.h"

typedef struct bm_options {
    const char *format, *scheme, *recipe, *runtime, *allocator, *rounding, *effort, *products, *kv_cache, *dtype;
    int64_t bits, group_size, tp, shard_size;
    double target_bpw;
    int64_t target_size, fit, context, keep_experts;
    const char *sizes, *candidates, *measurements;
    bm_names sets, drops;
    const char *part, *report, *base_model;
    bool markdown, card;
    bool allow_loss, allow_unsound, force, fix, headers;

    const char *source, *adapter, *text, *column, *own_text, *stats, *prompt;
    bm_names more_text;
    bool chat;
    int64_t windows, window, tokens, train_layers;

    bm_names families;
    int64_t threads, memory;
    const char *cpu, *device;

    bm_arena arena; /* owns the strings */
} bm_options;

bool bm_options_set(bm_options *options, const char *name, const char *value, bm_error *err);

/* Fails if an option was given that the command does not read. */
bool bm_options_check_for(const bm_options *options, const char *command, bm_error *err);

/* Sets `value` to the `nth` value, from 0, that the option at `index` was given, as bm_options_set takes it. False if
 * there is none. */
bool bm_options_spell(const bm_options *options, size_t index, size_t nth, bm_text *value);

/* Whether the option at `index` belongs in a command that is to give the same result on another machine. */
bool bm_option_is_reproduced(size_t index);

/* Appends the given options that change an output's bytes without showing in its plan, for the journal's digest. */
void bm_options_spell_unplanned(const bm_options *options, bm_text *out);

void bm_options_free(bm_options *options);

static inline bool bm_options_have_target(const bm_options *options) {
    return options->target_size || options->target_bpw > 0 || options->fit;
}

/* Whether there is a target for the measured allocator, by name or by default. */
static inline bool bm_options_ask_measured(const bm_options *options) {
    bool measured =
        options->allocator ? bm_equal(options->allocator, "measured") : options->text || options->measurements;
    return measured && bm_options_have_target(options);
}
