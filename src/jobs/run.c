#include "engine/generate.h"
#include "engine/simulation.h"
#include "jobs/forward.h"
#include "report/forward.h"
#include "text/conversation.h"
#include "text/stops.h"

#include <stdlib.h>

enum { TOKENS = 32, CHAT_TOKENS = 256 };

/* Starts with the tokenizer's first token, if it has one and the prompt does not. */
static bool encode_prompt(const char *prompt, bm_tokenizer *tokenizer, bm_tokens *tokens, bm_error *err) {
    int32_t begin = bm_tokenizer_begin(tokenizer);
    if ((begin >= 0 && !bm_tokens_append(tokens, begin, err)) ||
        !bm_tokenizer_encode(tokenizer, prompt, strlen(prompt), tokens, err))
        return false;
    if (tokens->count > 1 && tokens->items[0] == begin && tokens->items[1] == begin)
        memmove(tokens->items, tokens->items + 1, --tokens->count * sizeof *tokens->items);
    return true;
}

/* A template writes any first token itself. */
static bool encode_question(bm_call *call, const bm_store *store, bm_tokenizer *tokenizer, bm_tokens *tokens,
                            bm_tokens *stops, bm_error *err) {
    bm_chat *chat = bm_chat_load(store, err);
    bm_json *question = bm_question(call->options->prompt);
    bm_chat_request request = {question, true, BM_FIXED_DAY, bm_machine_room(&call->machine) / 2};
    time_t now = time(NULL);
    localtime_r(&now, &request.today);
    bm_text text = {0};
    bool ok = chat && bm_json_check(question, err) && bm_chat_render(chat, &request, &text, err) &&
              bm_tokenizer_encode(tokenizer, bm_text_string(&text), text.length, tokens, err) &&
              bm_add_end_of_turn(chat, tokenizer, stops, err);
    if (ok)
        bm_json_put_string(call->result, "rendered_prompt", bm_text_string(&text));
    bm_text_free(&text);
    bm_json_free(question);
    bm_chat_free(chat);
    return ok;
}

/* A prompt that holds special tokens was put into the template's form by hand. */
static void hint_at_chat(const bm_call *call, const bm_store *store, const bm_tokenizer *tokenizer,
                         const bm_tokens *tokens) {
    for (size_t i = tokens->items[0] == bm_tokenizer_begin(tokenizer); i < tokens->count; i++)
        if (bm_tokenizer_is_special(tokenizer, tokens->items[i]))
            return;
    if (bm_has_chat_template(store))
        bm_note(call->machine.observer,
                "this model has a chat template, and may end bare text at once; pass --chat to have it answer");
}

static bool check_prompt(const bm_network *network, const bm_tokens *tokens, bm_error *err) {
    for (size_t i = 0; i < tokens->count; i++)
        if (tokens->items[i] >= network->vocabulary)
            return bm_fail(err, BITMILL_ERROR_INPUT,
                           "%s: its tokenizer gives token %d, but its embedding has %lld rows",
                           network->source->store->path, tokens->items[i], (long long)network->vocabulary);
    return tokens->count || bm_fail(err, BITMILL_ERROR_USAGE, "--prompt holds no token of this model's");
}

/* The continuation is what the whole text has beyond the prompt's: alone, its first token might lose a space. An
 * answer's text leaves out the token that ends it. */
static bool describe(bm_call *call, bm_tokenizer *tokenizer, const bm_tokens *tokens, size_t prompt,
                     const bm_tokens *stops, bm_error *err) {
    size_t shown = tokens->count;
    for (size_t i = 0; call->options->chat && tokens->count > prompt && i < stops->count; i++)
        if (stops->items[i] == tokens->items[tokens->count - 1])
            shown = tokens->count - 1;
    bm_text before = {0}, whole = {0};
    bool ok = bm_tokenizer_decode(tokenizer, tokens->items, prompt, &before, err) &&
              bm_tokenizer_decode(tokenizer, tokens->items, shown, &whole, err);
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
              (tokenizer = bm_tokenizer_load(model.source->store, err)) &&
              bm_add_stops(model.source->store, model.source->text_config, &stops, err) &&
              (options->chat ? encode_question(call, model.source->store, tokenizer, &tokens, &stops, err)
                             : encode_prompt(options->prompt, tokenizer, &tokens, err)) &&
              check_prompt(model.network, &tokens, err);
    if (ok && !options->chat)
        hint_at_chat(call, model.source->store, tokenizer, &tokens);
    int64_t most = options->tokens ? options->tokens : options->chat ? CHAT_TOKENS : TOKENS;
    size_t prompt = tokens.count;
    if (ok)
        bm_tell_of_simulation(model.source, call->machine.observer);
    ok = ok && bm_continue(model.network, &call->machine, &tokens, most, &stops, err) &&
         describe(call, tokenizer, &tokens, prompt, &stops, err);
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
