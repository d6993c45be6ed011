#include "text/corpus.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "base/unicode.h"
#include "text/records.h"

#include <stdlib.h>
#include <sys/stat.h>

/* At worst a byte of the file is there once as read, three times in the normalizer, and as a token of four. */
enum { MEMORY_PER_BYTE = 8 };

typedef struct {
    bm_corpus *corpus;
    const bm_store *model;
    bm_tokenizer *tokenizer; /* loaded when first needed */
    int64_t vocabulary;
} reading;

/* ---- The file ---- */

static bool check_size(const char *path, int64_t memory, bm_error *err) {
    struct stat status;
    if (stat(path, &status) != 0 || !S_ISREG(status.st_mode) || status.st_size <= memory / MEMORY_PER_BYTE)
        return true;
    return bm_fail(err, BITMILL_ERROR_MEMORY,
                   "%s: %s of text does not fit in memory; pass a part of at most %s, or raise --memory by %s", path,
                   bm_show_size(status.st_size).text, bm_show_size(bm_max(memory, 0) / MEMORY_PER_BYTE).text,
                   bm_show_memory(status.st_size * MEMORY_PER_BYTE - memory).text);
}

/* The forms in which data sets are published. */
static bool refuse_packed(bm_span file, const char *path, bm_error *err) {
    static const struct {
        const char *start, *kind, *advice;
    } PACKED[] = {
        {"\x1F\x8B", "a gzip file", "unpack it first"},
        {"\x28\xB5\x2F\xFD", "a Zstandard file", "unpack it first"},
        {"PK\x03\x04", "a zip archive", "unpack it or save it as plain text"},
        {"PAR1\x15", "a Parquet file", "export it as JSON Lines"},
        {"\xFF\xFF\xFF\xFF", "an Arrow file", "export it as JSON Lines"},
        {"%PDF-", "a PDF file", "save it as plain text"},
    };
    for (size_t i = 0; i < BM_COUNT(PACKED); i++)
        if (bm_span_starts_with(file, (bm_span){PACKED[i].start, strlen(PACKED[i].start)}))
            return bm_fail(err, BITMILL_ERROR_INPUT, "%s: this is %s, not text; %s", path, PACKED[i].kind,
                           PACKED[i].advice);
    return true;
}

/* CR LF and CR become LF, as when Python reads text, so that a file scores the same whichever system saved it. */
static void unify_line_ends(bm_text *text) {
    size_t kept = 0;
    for (size_t at = 0; at < text->length; at++) {
        char c = text->data[at];
        at += c == '\r' && text->data[at + 1] == '\n';
        text->data[kept++] = c == '\r' ? '\n' : c;
    }
    if (text->data)
        text->data[text->length = kept] = '\0';
}

static bool read_file(const char *path, int64_t memory, bm_text *file, bm_error *err) {
    if (!check_size(path, memory, err) || !bm_read_file(path, bm_max(memory, 0) / MEMORY_PER_BYTE, file, err) ||
        !refuse_packed(bm_span_of(file), path, err) || !bm_refuse_lfs_pointer(file->data, file->length, path, err) ||
        !bm_decode_text(file, path, err))
        return false;
    unify_line_ends(file);
    return true;
}

/* ---- Its tokens ---- */

static bool has_other_tokenizer(const bm_store *model) {
    return !bm_store_has_file(model, "tokenizer.json") && bm_store_has_file(model, "tokenizer_config.json");
}

/* `records` is NULL for plain text. */
static bool need_tokenizer(reading *r, const bm_records *records, bm_error *err) {
    if (!r->tokenizer && has_other_tokenizer(r->model))
        return bm_refuse_other_tokenizer(r->corpus->path, records, r->model->path, err);
    if (!r->tokenizer)
        r->tokenizer = bm_tokenizer_load(r->model, err);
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
                           "tokenizer.json that of another model?",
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

static bool refuse_keys(const bm_json *record, bm_error *err) {
    bm_text keys = {0};
    for (bm_json_member m = bm_json_first(record); m.key && keys.length < 200; m = bm_json_next(m))
        bm_text_format(&keys, "%s`%.40s`", keys.length ? ", " : "", m.key);
    bm_error_set(err, BITMILL_ERROR_INPUT,
                 "the record has neither a string under `text` nor `input_ids` (its keys: %s); put the text under "
                 "`text`, or name a file of plain text *.txt",
                 keys.length ? keys.data : "none");
    bm_text_free(&keys);
    return false;
}

static bool add_record(reading *r, const bm_records *records, bm_error *err) {
    const bm_json *record = records->json, *ids = bm_json_get(record, "input_ids"), *text = bm_json_get(record, "text");
    bool chat = bm_json_get(record, "messages") != NULL, ok = false;
    if (ids)
        ok = add_ids(r, ids, bm_json_get(record, "attention_mask"), err);
    else if ((bm_json_string(text) || (chat && has_other_tokenizer(r->model))) && !need_tokenizer(r, records, err))
        return false;
    else if (bm_json_string(text))
        ok = add_text(r, bm_span_of_json(text), err);
    else if (chat)
        ok = bm_records_refuse_messages(records, r->model->path, err);
    else
        ok = refuse_keys(record, err);
    return ok || bm_records_locate(records, err);
}

static bool add_records(reading *r, bm_span file, int64_t memory, bm_error *err) {
    bm_records records = bm_records_start(r->corpus->path, file);
    bool ok = bm_records_next(&records, memory, err);
    while (ok && records.json)
        ok = add_record(r, &records, err) && bm_records_next(&records, memory, err);
    bm_json_free(records.json);
    return ok;
}

bool bm_corpus_read(bm_corpus *corpus, const char *path, const bm_store *model, int64_t vocabulary, int64_t memory,
                    bm_error *err) {
    *corpus = (bm_corpus){.path = path};
    reading r = {.corpus = corpus, .model = model, .vocabulary = vocabulary};
    bm_text file = {0};
    bool ok = read_file(path, memory, &file, err);
    if (ok && bm_holds_records(path, bm_span_of(&file)))
        ok = add_records(&r, bm_span_of(&file), memory - 3 * (int64_t)file.length, err); /* the file and its ids */
    else if (ok)
        ok = need_tokenizer(&r, NULL, err) && (add_text(&r, bm_span_of(&file), err) || bm_fail_within(err, "%s", path));
    bm_text_free(&file);
    bm_tokenizer_free(r.tokenizer);
    if (!ok)
        bm_corpus_free(corpus);
    return ok;
}

void bm_corpus_free(bm_corpus *corpus) {
    free(corpus->tokens.items);
    corpus->tokens = (bm_tokens){0};
}
