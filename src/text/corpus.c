#include "text/corpus.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "text/chat.h"
#include "text/conversation.h"
#include "text/files.h"
#include "text/records.h"
#include "text/sentencepiece.h"

#include <stdlib.h>
#include <sys/stat.h>

typedef struct {
    bm_corpus *corpus;
    const bm_store *model;
    const bm_corpus_request *request;
    const char *path;        /* of the file being read */
    bm_tokenizer *tokenizer; /* loaded when first needed */
    bm_chat *chat;           /* likewise */
    int64_t vocabulary;
} reading;

static bool has_other_tokenizer(const bm_store *model) {
    return !bm_tokenizer_file(model) && bm_store_has_file(model, "tokenizer_config.json");
}

/* `records` is NULL for plain text. */
static bool need_tokenizer(reading *r, const bm_records *records, bm_error *err) {
    if (!r->tokenizer && has_other_tokenizer(r->model))
        return bm_refuse_other_tokenizer(r->path, records, r->model->path, err);
    if (r->tokenizer)
        return true;
    r->tokenizer = bm_tokenizer_load(r->model, err);
    if (!r->tokenizer && err->status == BITMILL_ERROR_UNSUPPORTED &&
        bm_equal(bm_tokenizer_file(r->model), BM_SENTENCEPIECE_FILE) &&
        bm_store_has_file(r->model, "tokenizer_config.json"))
        return bm_refuse_other_tokenizer(r->path, records, r->model->path, err);
    return r->tokenizer != NULL;
}

static bool add_text(reading *r, bm_span text, bm_error *err) {
    bm_tokens *tokens = &r->corpus->tokens;
    size_t start = tokens->count;
    if (!bm_tokenizer_encode(r->tokenizer, text.data, text.length, tokens, err))
        return false;
    for (size_t i = start; i < tokens->count; i++)
        if (tokens->items[i] >= r->vocabulary)
            return bm_fail(err, BITMILL_ERROR_INPUT,
                           "the tokenizer gives the id %d, but the embedding of %s has only %s rows; is its "
                           "tokenizer that of another model?",
                           tokens->items[i], r->model->path, bm_show_count(r->vocabulary).text);
    return true;
}

/* A list of ids, or a batch of such lists. Padding, where `mask` has 0, is left out. */
static bool add_ids(reading *r, const bm_json *ids, const bm_json *mask, bm_error *err) {
    if (bm_json_type_of(ids) != BM_JSON_ARRAY)
        return bm_fail(err, BITMILL_ERROR_INPUT, "`input_ids` must be a list of whole numbers");
    if (mask && (bm_json_type_of(mask) != BM_JSON_ARRAY || bm_json_count(mask) != bm_json_count(ids)))
        return bm_fail(err, BITMILL_ERROR_INPUT, "`attention_mask` must be a list as long as `input_ids`");
    for (size_t i = 0; i < bm_json_count(ids); i++) {
        const bm_json *item = bm_json_at(ids, i), *kept = bm_json_at(mask, i);
        int64_t id = bm_json_integer(item, -1);
        if (bm_json_type_of(item) == BM_JSON_ARRAY) {
            if (!add_ids(r, item, kept, err))
                return false;
        } else if (bm_json_integer(kept, bm_json_boolean(kept, true))) {
            if (id < 0 || id >= r->vocabulary)
                return bm_fail(err, BITMILL_ERROR_INPUT,
                               "item %zu of `input_ids` is not a whole number from 0 to %lld, as the ids of %s are",
                               i + 1, (long long)r->vocabulary - 1, r->model->path);
            if (!bm_tokens_append(&r->corpus->tokens, (int32_t)id, err))
                return false;
        }
    }
    return true;
}

static bool refuse_keys(const bm_json *record, const char *column, bm_error *err) {
    bm_text keys = {0};
    for (bm_json_member m = bm_json_first(record); m.key && keys.length < 200; m = bm_json_next(m))
        bm_text_format(&keys, "%s`%.40s`", keys.length ? ", " : "", m.key);
    const char *known = keys.length ? keys.data : "none";
    if (column)
        bm_error_set(err, BITMILL_ERROR_INPUT,
                     "the record has no string or list under `%.60s`, which --column names (its keys: %s)", column,
                     known);
    else if (bm_json_has(record, "role") || bm_json_has(record, "from"))
        bm_error_set(err, BITMILL_ERROR_INPUT,
                     "the record is a single message; write each conversation as {\"messages\": [...]}");
    else
        bm_error_set(err, BITMILL_ERROR_INPUT,
                     "the record has neither a string under `text` nor `input_ids` nor a conversation (its keys: %s); "
                     "name the key to read with --column, or name a file of plain text *.txt",
                     known);
    bm_text_free(&keys);
    return false;
}

static bool add_conversation(reading *r, const bm_records *records, const char *key, int64_t memory, bm_error *err) {
    bm_json *conversation = bm_conversation_of(records->json, key, err);
    bm_chat_request request = {conversation, false, BM_FIXED_DAY, memory / 2}; /* the rest is for its tokens */
    bm_text text = {0};
    bool rendered = conversation && (r->chat || (r->chat = bm_chat_load(r->model, err))) &&
                    bm_chat_render(r->chat, &request, &text, err);
    if (!rendered && err->status == BITMILL_ERROR_UNSUPPORTED && bm_equal(key, "messages") &&
        bm_path_kind_of(r->path) == BM_PATH_FILE)
        bm_records_advise_rendering(records, r->model->path, err);
    bool ok = rendered && add_text(r, bm_span_of(&text), err);
    bm_text_free(&text);
    bm_json_free(conversation);
    return ok;
}

typedef enum content { NO_CONTENT, IDS, TEXT, CONVERSATION } content;

/* What is to be read of the record, and under which key. */
static content content_of(const bm_json *record, const char *column, const char **key) {
    if (column) {
        const bm_json *value = bm_json_get(record, *key = column);
        if (bm_json_type_of(value) != BM_JSON_ARRAY)
            return bm_json_string(value) ? TEXT : NO_CONTENT;
        return bm_json_type_of(bm_json_at(value, 0)) >= BM_JSON_STRING &&
                       bm_json_type_of(bm_json_at(value, 0)) != BM_JSON_ARRAY
                   ? CONVERSATION
                   : IDS;
    }
    if (bm_json_get(record, *key = "input_ids"))
        return IDS;
    if (bm_json_get_string(record, *key = "text"))
        return TEXT;
    return (*key = bm_conversation_key(record)) ? CONVERSATION : NO_CONTENT;
}

static bool add_record(reading *r, const bm_records *records, int64_t memory, bm_error *err) {
    const bm_json *record = records->json;
    const char *key = NULL;
    content kind = content_of(record, r->request->column, &key);
    if (kind >= TEXT && !need_tokenizer(r, records, err))
        return false;
    bool ok = false;
    if (kind == IDS)
        ok = add_ids(r, bm_json_get(record, key),
                     bm_equal(key, "input_ids") ? bm_json_get(record, "attention_mask") : NULL, err);
    else if (kind == TEXT)
        ok = add_text(r, bm_span_of_json(bm_json_get(record, key)), err);
    else if (kind == CONVERSATION)
        ok = add_conversation(r, records, key, memory, err);
    else
        ok = refuse_keys(record, r->request->column, err);
    return ok || bm_records_locate(records, err);
}

static bool add_records(reading *r, bm_span file, int64_t memory, bm_error *err) {
    bm_records records = bm_records_start(r->path, file);
    bool ok = bm_records_next(&records, memory, err);
    while (ok && records.json)
        ok = add_record(r, &records, memory, err) && bm_progress_add(r->request->observer, 0, err) &&
             bm_records_next(&records, memory, err);
    bm_json_free(records.json);
    return ok;
}

static bool add_file(reading *r, bm_error *err) {
    int64_t memory = r->request->memory - (int64_t)(r->corpus->tokens.count * sizeof(int32_t));
    bm_text file = {0};
    bool ok = bm_read_text_file(r->path, memory, r->request->observer, &file, err);
    if (ok && bm_holds_records(r->path, bm_span_of(&file), r->request->column))
        ok = add_records(r, bm_span_of(&file), memory - 3 * (int64_t)file.length, err); /* the file and its ids */
    else if (ok && r->request->column)
        ok = bm_fail(err, BITMILL_ERROR_INPUT, "%s: --column is for JSON records, and this file holds none", r->path);
    else if (ok)
        ok =
            need_tokenizer(r, NULL, err) && (add_text(r, bm_span_of(&file), err) || bm_fail_within(err, "%s", r->path));
    if (ok && !file.length && bm_holds_records(r->path, bm_span_of(&file), NULL))
        bm_warn(r->request->observer, "%s is empty", r->path);
    bm_text_free(&file);
    return ok && bm_progress_add(r->request->observer, 0, err);
}

/* A file that came twice would let held-out windows repeat the others. It may come by two paths, so its key is its
 * inode, if it is on this machine. */
static bool add_file_once(reading *r, bm_map *seen, bm_arena *arena, bm_error *err) {
    struct stat status;
    const char *key = stat(r->path, &status) == 0
                          ? bm_arena_format(arena, err, "%ju %ju", (uintmax_t)status.st_dev, (uintmax_t)status.st_ino)
                          : r->path;
    return key && (bm_map_get(seen, key) >= 0 || (bm_map_put(seen, key, 0, err) && add_file(r, err)));
}

static bool add_part(reading *r, const char *path, const bm_names *files, bm_map *seen, bm_arena *arena,
                     bm_error *err) {
    for (size_t i = 0; i < files->count; i++) {
        r->path = files->items[i];
        if (!add_file_once(r, seen, arena, err))
            return false;
    }
    bm_corpus_part *part = BM_PUSH(&r->corpus->parts, err);
    if (part)
        *part = (bm_corpus_part){path, (int64_t)r->corpus->tokens.count};
    return part != NULL;
}

bool bm_corpus_read(bm_corpus *corpus, const bm_corpus_request *request, const bm_store *model, int64_t vocabulary,
                    bm_error *err) {
    *corpus = (bm_corpus){.path = request->more.count ? "--text" : request->path, .observer = request->observer};
    reading r = {.corpus = corpus, .model = model, .request = request, .vocabulary = vocabulary};
    bm_arena arena = {0};
    bm_names files = {0};
    bm_map seen = {0};
    bool ok = true;
    for (size_t i = 0; ok && i <= request->more.count; i++) {
        const char *path = i ? request->more.items[i - 1] : request->path;
        files.count = 0;
        ok = bm_list_text_files(path, &arena, &files, err) && add_part(&r, path, &files, &seen, &arena, err);
    }
    bm_map_free(&seen);
    free(files.items);
    bm_arena_free(&arena);
    bm_tokenizer_free(r.tokenizer);
    bm_chat_free(r.chat);
    if (!ok)
        bm_corpus_free(corpus);
    return ok;
}

void bm_corpus_free(bm_corpus *corpus) {
    free(corpus->tokens.items);
    free(corpus->parts.items);
    *corpus = (bm_corpus){.path = corpus->path};
}
