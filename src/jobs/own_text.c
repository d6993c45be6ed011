#include "jobs/own_text.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "engine/generate.h"
#include "jobs/forward.h"
#include "jobs/groundwork.h"
#include "matrix/int8.h"
#include "output/copies.h"
#include "output/digest.h"
#include "output/folder.h"
#include "output/output.h"
#include "text/chat.h"
#include "text/stops.h"

#include <stdlib.h>

/* ---- Writing ---- */

/* The first edition had no prompts and no 8-bit products, and a folder is known by the tokens that began it. */
static bool is_of_first_edition(const bm_call *call) {
    return !bm_equal(call->options->own_text, "answers") && bm_call_edition(call) == 1;
}

bool bm_own_text_is_exact(const bm_call *call) {
    return bm_int8_best() == BM_INT8_NONE || bm_equal(call->options->products, "f32") || is_of_first_edition(call);
}

static bool render_prompts(const bm_call *call, const bm_network *network, bm_tokenizer *tokenizer, bm_prompts *prompts,
                           bm_error *err) {
    const bm_source *source = network->source;
    const int64_t longest = bm_sample_length(bm_window_length(call)) * 3 / 4;
    return (tokenizer ||
            bm_fail(err, BITMILL_ERROR_INPUT, "%s has no tokenizer that bitmill reads", source->store->path)) &&
           bm_add_stops(source->store, source->text_config, &prompts->stops, err) &&
           bm_prompts_render(prompts, source->store, tokenizer, network->vocabulary, longest,
                             bm_machine_room(&call->machine) / 2, err) &&
           (prompts->list.count ||
            bm_fail(err, BITMILL_ERROR_INPUT, "its template makes every prompt longer than %lld tokens",
                    (long long)longest));
}

/* Leaves `prompts` empty for free text. Answers that nobody asked for are no reason to fail. */
static bool get_prompts(const bm_call *call, const bm_network *network, bm_tokenizer *tokenizer, bm_prompts *prompts,
                        bm_error *err) {
    const char *wish = call->options->own_text;
    if (wish ? !bm_equal(wish, "answers") : is_of_first_edition(call) || !bm_has_chat_template(network->source->store))
        return true;
    if (render_prompts(call, network, tokenizer, prompts, err))
        return true;
    if (wish || (err->status != BITMILL_ERROR_INPUT && err->status != BITMILL_ERROR_UNSUPPORTED))
        return bm_fail_within(err, "--own-text answers");
    bm_note(call->machine.observer, "the model cannot answer prompts, so it writes free text: %s", err->message);
    bm_prompts_free(prompts);
    return true;
}

static bool write_text(const bm_call *call, const bm_network *network, bm_sampling sampling, bm_windows *windows,
                       bm_error *err) {
    bm_error unread; /* it only keeps special tokens from starting a sample */
    bm_tokenizer *tokenizer = bm_tokenizer_load(network->source->store, &unread);
    bm_prompts prompts = {0};
    bool ok = get_prompts(call, network, tokenizer, &prompts, err);
    if (ok)
        bm_note(call->machine.observer, "with no --text, the model writes its own: %s tokens%s",
                bm_show_count(sampling.count * sampling.length).text,
                prompts.list.count ? ", half of them in answer to prompts" : "");
    ok = ok && bm_sample_windows(network, &call->machine, tokenizer, &prompts, sampling, windows, err);
    bm_prompts_free(&prompts);
    bm_tokenizer_free(tokenizer);
    return ok;
}

/* ---- The copy: the tokens, and then a digest of them and the key. It is not flushed. ---- */

/* A ladder's sizes share it, as they do their gradients. */
static const char *path_of(const bm_call *call, bm_arena *arena, bm_error *err) {
    const char *shared = call->groundwork->gradients;
    const char *folder = shared ? bm_path_parent(arena, shared, err) : call->output;
    return folder ? bm_path_join(arena, folder, BM_TEXT_FILE, err) : NULL;
}

static int64_t bytes_of(const bm_windows *windows) {
    return windows->count * windows->length * (int64_t)sizeof *windows->ids;
}

static bm_digest seal_of(const bm_own_text *text) {
    return bm_digest_more(text->key, text->windows.ids, (size_t)bytes_of(&text->windows));
}

static bool find_key(const bm_call *call, const bm_network *network, bm_own_text *kept, bm_error *err) {
    const bm_store *store = network->source->store;
    const bm_options *options = call->options;
    uint64_t content = 0;
    if (!bm_copy_hash_all(store, &call->machine, &content, err))
        return false;
    const bm_name asked = bm_name_of("%llx %lld %s %d", (unsigned long long)content, (long long)kept->windows.count,
                                     options->own_text ? options->own_text : "", bm_equal(options->products, "f32"));
    return bm_digest_pass(store, asked.text, strlen(asked.text), kept->windows.length, &kept->key, err);
}

static bool read_copy(const bm_call *call, const bm_network *network, const bm_own_text *kept) {
    const int64_t bytes = bytes_of(&kept->windows);
    bm_arena arena = {0};
    bm_error unreadable;
    bm_file file = {0};
    bm_digest seal;
    const char *path = path_of(call, &arena, &unreadable);
    bool found = path && bm_path_kind_of(path) == BM_PATH_FILE && bm_file_open(&file, path, &unreadable) &&
                 file.size == bytes + (int64_t)sizeof seal &&
                 bm_file_read(&file, bytes, &seal, sizeof seal, &unreadable) &&
                 bm_file_read(&file, 0, kept->windows.ids, bytes, &unreadable) &&
                 memcmp(seal.text, seal_of(kept).text, sizeof seal.text) == 0;
    for (int64_t i = 0; found && i < kept->windows.count * kept->windows.length; i++)
        found = kept->windows.ids[i] >= 0 && kept->windows.ids[i] < network->vocabulary;
    bm_file_close(&file);
    bm_arena_free(&arena);
    return found;
}

bool bm_own_text_keep(const bm_call *call, bm_error *err) {
    bm_own_text *kept = &call->groundwork->own_text;
    if (!kept->windows.ids)
        return true;
    const int64_t bytes = bytes_of(&kept->windows);
    const bm_digest seal = seal_of(kept);
    bm_arena arena = {0};
    bm_file file = {0};
    const char *path = path_of(call, &arena, err);
    bool ok = path && bm_file_create(&file, path, bytes + (int64_t)sizeof seal, err) &&
              bm_file_write(&file, 0, kept->windows.ids, bytes, err) &&
              bm_file_write(&file, bytes, &seal, sizeof seal, err);
    bm_file_close(&file);
    bm_arena_free(&arena);
    free(kept->windows.ids);
    *kept = (bm_own_text){0};
    return ok;
}

bool bm_own_text_get(const bm_call *call, const bm_network *network, int64_t count, bm_own_text *kept,
                     bm_windows *windows, bm_error *err) {
    const bm_sampling sampling = {count, bm_window_length(call), bm_own_text_is_exact(call)};
    if (!kept || !call->command->writes_model || call->options->part)
        return write_text(call, network, sampling, windows, err);
    free(kept->windows.ids);
    *kept = (bm_own_text){.windows = {NULL, count, sampling.length}};
    if (!bm_check_sampling(network, &call->machine, sampling, 0, err) || !find_key(call, network, kept, err) ||
        !(kept->windows.ids = bm_allocate(count * sampling.length, sizeof(int32_t), err)))
        return false;
    if (read_copy(call, network, kept)) {
        bm_note(call->machine.observer, "going on with the text that the model wrote in an earlier run");
        *windows = kept->windows;
        *kept = (bm_own_text){0};
        return true;
    }
    return write_text(call, network, sampling, windows, err) &&
           memcpy(kept->windows.ids, windows->ids, (size_t)bytes_of(windows));
}
