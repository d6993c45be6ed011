#include "engine/generate.h"
#include "engine/simulation.h"
#include "jobs/forward.h"
#include "report/forward.h"

#include <stdlib.h>

enum { TOKENS = 32 };

/* `eos_token_id` is one number or a list. */
static bool add_stops(bm_tokens *stops, const bm_json *config, bm_error *err) {
    const bm_json *ids = bm_json_get(config, "eos_token_id");
    bool listed = bm_json_type_of(ids) == BM_JSON_ARRAY;
    for (size_t i = 0; i < (listed ? bm_json_count(ids) : 1); i++) {
        int64_t id = bm_json_integer(listed ? bm_json_at(ids, i) : ids, -1);
        if (id >= 0 && id <= INT32_MAX && !bm_tokens_append(stops, (int32_t)id, err))
            return false;
    }
    return true;
}

static bool read_stops(bm_tokens *stops, const bm_source *source, bm_error *err) {
    bm_json *generation = NULL;
    bool ok = bm_store_load_json(source->store, "generation_config.json", &generation, err) &&
              add_stops(stops, generation, err) && add_stops(stops, source->text_config, err) &&
              add_stops(stops, source->config, err);
    bm_json_free(generation);
    return ok;
}

/* Starts with the tokenizer's first token, if it has one and the prompt does not. */
static bool encode_prompt(const char *prompt, const bm_network *network, bm_tokenizer *tokenizer, bm_tokens *tokens,
                          bm_error *err) {
    int32_t begin = bm_tokenizer_begin(tokenizer);
    if ((begin >= 0 && !bm_tokens_append(tokens, begin, err)) ||
        !bm_tokenizer_encode(tokenizer, prompt, strlen(prompt), tokens, err))
        return false;
    if (tokens->count > 1 && tokens->items[0] == begin && tokens->items[1] == begin)
        memmove(tokens->items, tokens->items + 1, --tokens->count * sizeof *tokens->items);
    for (size_t i = 0; i < tokens->count; i++)
        if (tokens->items[i] >= network->vocabulary)
            return bm_fail(err, BITMILL_ERROR_INPUT,
                           "%s: its tokenizer gives token %d, but its embedding has %lld rows",
                           network->source->store->path, tokens->items[i], (long long)network->vocabulary);
    return tokens->count || bm_fail(err, BITMILL_ERROR_USAGE, "--prompt holds no token of this model's");
}

/* The continuation is what the whole text has beyond the prompt's: alone, its first token might lose a space. */
static bool describe(bm_call *call, bm_tokenizer *tokenizer, const bm_tokens *tokens, size_t prompt, bm_error *err) {
    bm_text before = {0}, whole = {0};
    bool ok = bm_tokenizer_decode(tokenizer, tokens->items, prompt, &before, err) &&
              bm_tokenizer_decode(tokenizer, tokens->items, tokens->count, &whole, err);
    const char *text = bm_text_string(&whole);
    bm_json_put_string(call->result, "prompt", call->options->prompt);
    bm_json_put_string(call->result, "text",
                       bm_starts_with(text, bm_text_string(&before)) ? text + strlen(bm_text_string(&before)) : text);
    bm_json *prompt_ids = bm_json_put(call->result, "prompt_ids", bm_json_new_array());
    bm_json *ids = bm_json_put(call->result, "ids", bm_json_new_array());
    for (size_t i = 0; i < tokens->count; i++)
        bm_json_append(i < prompt ? prompt_ids : ids, bm_json_new_integer(tokens->items[i]));
    bm_text_free(&before);
    bm_text_free(&whole);
    return ok;
}

static bool run(bm_call *call, bm_error *err) {
    const bm_options *options = call->options;
    if (!options->prompt)
        return bm_fail(err, BITMILL_ERROR_USAGE, "run needs text to continue: --prompt TEXT");
    bm_runnable model;
    bm_tokenizer *tokenizer = NULL;
    bm_tokens tokens = {0}, stops = {0};
    bool ok = bm_runnable_open(&model, call, call->models[0], call->options->adapter, err) &&
              (tokenizer = bm_tokenizer_load(model.source->store, err)) && read_stops(&stops, model.source, err) &&
              encode_prompt(options->prompt, model.network, tokenizer, &tokens, err);
    size_t prompt = tokens.count;
    if (ok)
        bm_tell_of_simulation(model.source, call->machine.observer);
    ok = ok &&
         bm_continue(model.network, &call->machine, &tokens, options->tokens ? options->tokens : TOKENS, &stops, err) &&
         describe(call, tokenizer, &tokens, prompt, err);
    free(tokens.items);
    free(stops.items);
    bm_tokenizer_free(tokenizer);
    bm_runnable_close(&model);
    return ok;
}

bitmill_status bitmill_run(bitmill_job *job, const char *model) {
    static const bm_command COMMAND = {.name = "run", .forward_pass = true, .run = run, .summarise = bm_report_run};
    return bm_job_run(job, &COMMAND, &model, 1, NULL);
}
