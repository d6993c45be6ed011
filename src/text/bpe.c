#include "text/bpe.h"

#include "base/sizes.h"

#include <stdio.h>

/* ---- Reading ---- */

typedef struct {
    bm_bpe *bpe;
    bm_span rest;
    bm_text scratch, pair;
} reader;

static bool read_token(reader *r, bm_error *err) {
    bm_span token = {0};
    int64_t id = 0;
    if (!bm_cursor_string(&r->rest, &r->scratch, &token) || !bm_cursor_take(&r->rest, ':') ||
        !bm_cursor_natural(&r->rest, BM_MOST_TOKENS - 1, &id))
        return bm_fail(err, BITMILL_ERROR_INPUT, "expected a token and its id, from 0 to %d", BM_MOST_TOKENS - 1);
    return bm_vocabulary_add(&r->bpe->vocabulary, token, (int32_t)id, err);
}

static bool append_string(reader *r) {
    bm_span string = {0};
    if (!bm_cursor_string(&r->rest, &r->scratch, &string))
        return false;
    bm_text_append_bytes(&r->pair, string.data, string.length);
    return true;
}

/* Leaves both tokens of "left right" or ["left", "right"] end to end in `pair`, and gives the length of the first. */
static bool read_pair(reader *r, size_t *middle) {
    bm_text_clear(&r->pair);
    if (bm_cursor_take(&r->rest, '[')) {
        bool ok = append_string(r);
        *middle = r->pair.length;
        return ok && bm_cursor_take(&r->rest, ',') && append_string(r) && bm_cursor_take(&r->rest, ']');
    }
    bm_span both = {0};
    const char *space = bm_cursor_string(&r->rest, &r->scratch, &both) ? memchr(both.data, ' ', both.length) : NULL;
    if (!space)
        return false;
    *middle = (size_t)(space - both.data);
    bm_text_append_bytes(&r->pair, both.data, *middle);
    bm_text_append_bytes(&r->pair, space + 1, both.length - *middle - 1);
    return true;
}

static bool read_merge(reader *r, bm_error *err) {
    size_t middle = 0;
    if (!read_pair(r, &middle) || !middle || middle >= r->pair.length)
        return bm_text_check(&r->pair, err) && bm_fail(err, BITMILL_ERROR_INPUT, "expected a pair of tokens");
    bm_span merged = bm_span_of(&r->pair);
    bm_span tokens[] = {bm_span_between(merged, 0, middle), bm_span_from(merged, middle), merged};
    int32_t ids[BM_COUNT(tokens)];
    for (size_t i = 0; i < BM_COUNT(tokens); i++)
        if ((ids[i] = bm_vocabulary_id(&r->bpe->vocabulary, tokens[i])) < 0)
            return bm_fail(err, BITMILL_ERROR_INPUT, "the token '%.*s' is not in the vocabulary", (int)tokens[i].length,
                           tokens[i].data);
    r->bpe->joins[(unsigned char)merged.data[middle - 1]][(unsigned char)merged.data[middle]] = true;
    return bm_merges_add(&r->bpe->merges, ids[0], ids[1], ids[2], err);
}

typedef struct {
    const char *key;
    char opening, closing;
    bool (*read_item)(reader *r, bm_error *err);
} table;

static const table VOCAB = {"vocab", '{', '}', read_token}, MERGES = {"merges", '[', ']', read_merge};

static bool read_items(reader *r, const table *kind, bm_error *err) {
    if (!bm_cursor_take(&r->rest, kind->opening))
        return bm_fail(err, BITMILL_ERROR_INPUT, "expected '%c'", kind->opening);
    for (bool first = true; !bm_cursor_take(&r->rest, kind->closing); first = false) {
        if (!first && !bm_cursor_take(&r->rest, ','))
            return bm_fail(err, BITMILL_ERROR_INPUT, "expected ',' or '%c'", kind->closing);
        if (!kind->read_item(r, err))
            return false;
    }
    return true;
}

static bool read_table(bm_bpe *bpe, const table *kind, bm_span file, bm_span text, bm_error *err) {
    if (!text.data)
        return bm_fail(err, BITMILL_ERROR_INPUT, "model.%s is missing", kind->key);
    reader r = {.bpe = bpe, .rest = text};
    bool ok = read_items(&r, kind, err) ||
              bm_fail_within(err, "line %lld: model.%s", (long long)bm_line_of(file, r.rest.data), kind->key);
    bm_text_free(&r.scratch);
    bm_text_free(&r.pair);
    return ok;
}

/* Early files name no type, and only BPE has merges. */
static bool check_kind(const bm_json *model, bm_error *err) {
    static const char *const AFFIXES[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    if (bm_json_type_of(model) != BM_JSON_OBJECT)
        return bm_fail(err, BITMILL_ERROR_INPUT, "it has no `model`, so it is not a tokenizer");
    const char *type = bm_json_get_string(model, "type");
    if (!type)
        type = bm_json_has(model, "merges") ? "BPE" : bm_json_has(model, "unk_id") ? "Unigram" : "WordPiece";
    if (!bm_equal(type, "BPE"))
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "the model '%s' is not supported, only BPE", type);
    for (size_t i = 0; i < BM_COUNT(AFFIXES); i++)
        if (bm_json_string_length(bm_json_get(model, AFFIXES[i])))
            return bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "BPE with '%s' is not supported", AFFIXES[i]);
    if (bm_json_get_real(model, "dropout", 0) != 0)
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "BPE with 'dropout' is not supported");
    return true;
}

static bool index_characters(bm_bpe *bpe, bool byte_fallback, bm_error *err) {
    bm_text token = {0};
    for (int32_t character = 0; character < BM_ALPHABET_END; character++) {
        bm_text_clear(&token);
        bm_append_character(&token, character);
        bpe->common[character] = bm_vocabulary_id(&bpe->vocabulary, bm_span_of(&token));
    }
    for (int byte = 0; byte < 256; byte++) {
        char name[sizeof "<0x00>"];
        snprintf(name, sizeof name, "<0x%02X>", byte);
        bpe->bytes[byte] = byte_fallback ? bm_vocabulary_id(&bpe->vocabulary, (bm_span){name, strlen(name)}) : -1;
    }
    bool ok = bm_text_check(&token, err);
    bm_text_free(&token);
    return ok;
}

bool bm_bpe_read(bm_bpe *bpe, const bm_json *model, bm_span file, bm_span vocab, bm_span merges, bm_error *err) {
    if (!check_kind(model, err) || !read_table(bpe, &VOCAB, file, vocab, err) ||
        !read_table(bpe, &MERGES, file, merges, err) || !bm_merges_index(&bpe->merges, err))
        return false;
    const char *unknown = bm_json_get_string(model, "unk_token");
    bpe->unknown = unknown ? bm_vocabulary_id(&bpe->vocabulary, (bm_span){unknown, strlen(unknown)}) : BM_DROP_UNKNOWN;
    bpe->fuse_unknown = bm_json_get_boolean(model, "fuse_unk", false);
    bpe->ignore_merges = bm_json_get_boolean(model, "ignore_merges", false);
    return index_characters(bpe, bm_json_get_boolean(model, "byte_fallback", false), err);
}

static bool add_splits(bm_bpe *bpe, int32_t id, bm_error *err) {
    bm_span token = bm_vocabulary_token(&bpe->vocabulary, id);
    for (size_t middle = 1; middle < token.length; middle++) {
        int32_t left = bm_vocabulary_id(&bpe->vocabulary, bm_span_between(token, 0, middle));
        int32_t right = left < 0 ? -1 : bm_vocabulary_id(&bpe->vocabulary, bm_span_from(token, middle));
        if (right < 0)
            continue;
        bpe->joins[(unsigned char)token.data[middle - 1]][(unsigned char)token.data[middle]] = true;
        if (!bm_merges_add(&bpe->merges, left, right, id, err))
            return false;
    }
    return true;
}

bool bm_bpe_merge_by_rank(bm_bpe *bpe, bm_error *err) {
    bpe->merges.by_token = bpe->ignore_merges = true;
    bpe->unknown = -1;
    bool ok = index_characters(bpe, false, err);
    for (int32_t character = 0; ok && character < BM_ALPHABET_END; character++)
        if (bm_spelled_byte(character) >= 0 && bpe->common[character] < 0)
            return bm_fail(err, BITMILL_ERROR_INPUT, "the byte 0x%02X has no token", bm_spelled_byte(character));
    for (int32_t id = 0; ok && id < (int32_t)bpe->vocabulary.entries.count; id++)
        ok = add_splits(bpe, id, err);
    return ok && bm_merges_index(&bpe->merges, err);
}

void bm_bpe_free(bm_bpe *bpe) {
    bm_vocabulary_free(&bpe->vocabulary);
    bm_merges_free(&bpe->merges);
}

/* ---- Encoding ---- */

/* A word being appended to `tokens`, one token a character. Those from `start` on have yet to be merged. */
typedef struct {
    bm_bpe *bpe;
    bm_tokens *tokens;
    size_t start;
    unsigned char last_byte; /* of the last token's text */
    bool unknown_waits;      /* as in `tokenizers`, it comes after any fallback bytes that follow it */
} word_state;

static bool push(word_state *w, int32_t id, bm_span text, bm_error *err) {
    if (!w->bpe->joins[w->last_byte][(unsigned char)text.data[0]]) {
        if (!bm_merges_apply(&w->bpe->merges, w->tokens, w->start, err))
            return false;
        w->start = w->tokens->count;
    }
    w->last_byte = (unsigned char)text.data[text.length - 1];
    return bm_tokens_append(w->tokens, id, err);
}

static bool push_waiting_unknown(word_state *w, bm_error *err) {
    if (!w->unknown_waits)
        return true;
    w->unknown_waits = false;
    bm_span text = bm_vocabulary_token(&w->bpe->vocabulary, w->bpe->unknown);
    if (!text.length)
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "a character has no token, and the tokenizer's `unk_token` is not in its vocabulary");
    return push(w, w->bpe->unknown, text, err);
}

static bool push_missing(word_state *w, bm_span character, bm_error *err) {
    const unsigned char *bytes = (const unsigned char *)character.data;
    size_t known = 0;
    while (known < character.length && w->bpe->bytes[bytes[known]] >= 0)
        known++;
    if (known == character.length) {
        for (size_t i = 0; i < known; i++)
            if (!push(w, w->bpe->bytes[bytes[i]], (bm_span){"<>", 2}, err))
                return false;
        return true;
    }
    if (!w->bpe->fuse_unknown && !push_waiting_unknown(w, err))
        return false;
    w->unknown_waits = w->bpe->unknown != BM_DROP_UNKNOWN;
    return true;
}

bool bm_bpe_encode(bm_bpe *bpe, bm_span word, bm_tokens *tokens, bm_error *err) {
    int32_t whole = bpe->ignore_merges ? bm_vocabulary_id(&bpe->vocabulary, word) : -1;
    if (whole >= 0)
        return bm_tokens_append(tokens, whole, err);
    word_state w = {.bpe = bpe, .tokens = tokens, .start = tokens->count};
    for (size_t start = 0, end = 0; end < word.length; start = end) {
        int32_t character = bm_next_character(word, &end);
        bm_span text = bm_span_between(word, start, end);
        bool common = character >= 0 && character < BM_ALPHABET_END;
        int32_t id = common ? bpe->common[character] : bm_vocabulary_id(&bpe->vocabulary, text);
        if (id < 0 ? !push_missing(&w, text, err) : !push_waiting_unknown(&w, err) || !push(&w, id, text, err))
            return false;
    }
    return push_waiting_unknown(&w, err) && bm_merges_apply(&bpe->merges, tokens, w.start, err);
}
