#include "text/tokenizer.h"

#include "base/sizes.h"
#include "base/sort.h"
#include "store/overlay.h"
#include "text/added.h"
#include "text/bpe.h"
#include "text/characters.h"
#include "text/detokenizer.h"
#include "text/ranked.h"
#include "text/sentencepiece.h"

#include <stdlib.h>

static const char FILE_NAME[] = "tokenizer.json";
static const char WITHOUT_TOKENIZER[] = "give --text as JSON Lines with `input_ids`, which need no tokenizer";

/* In the order that text passes through. */
struct bm_tokenizer {
    bm_added raw_tokens;
    bm_text_rules normalizer;
    bm_added normalized_tokens;
    bm_text_rules pre_tokenizer;
    bm_bpe bpe; /* its vocabulary has no added tokens: a word must not be taken for one */
    bm_vocabulary added;
    bm_vocabulary normalized; /* added tokens as the normalizer spells them, which is how they decode */
    bm_tokens special;        /* sorted */
    bm_detokenizer decoder;
    int32_t begin;
    bm_json *outline;
};

/* ---- Encoding ---- */

typedef struct {
    bm_tokenizer *tokenizer;
    bm_tokens *tokens;
} encoding;

static bool encode_word(void *context, bm_segment piece, bm_error *err) {
    encoding *e = context;
    return bm_bpe_encode(&e->tokenizer->bpe, piece.text, e->tokens, err);
}

static bool split_into_words(void *context, bm_segment piece, bm_error *err) {
    encoding *e = context;
    return bm_text_rules_run(&e->tokenizer->pre_tokenizer, piece, encode_word, e, err);
}

static bool find_normalized_tokens(void *context, bm_segment piece, bm_error *err) {
    encoding *e = context;
    return bm_added_split(&e->tokenizer->normalized_tokens, piece, e->tokens, split_into_words, e, err);
}

static bool normalize(void *context, bm_segment piece, bm_error *err) {
    encoding *e = context;
    return bm_text_rules_run(&e->tokenizer->normalizer, piece, find_normalized_tokens, e, err);
}

bool bm_tokenizer_encode(bm_tokenizer *tokenizer, const char *text, size_t length, bm_tokens *tokens, bm_error *err) {
    bm_segment whole = {{text, length}, true};
    if (!bm_is_utf8(whole.text))
        return bm_fail(err, BITMILL_ERROR_INPUT, "the text is not valid UTF-8");
    encoding e = {tokenizer, tokens};
    return bm_added_split(&tokenizer->raw_tokens, whole, tokens, normalize, &e, err);
}

/* ---- Decoding ---- */

static bm_span token_of(const bm_tokenizer *tokenizer, int32_t id) {
    const bm_vocabulary *const places[] = {&tokenizer->normalized, &tokenizer->added, &tokenizer->bpe.vocabulary};
    bm_span token = {0};
    for (size_t i = 0; !token.data && i < BM_COUNT(places); i++)
        token = bm_vocabulary_token(places[i], id);
    return token;
}

bool bm_tokenizer_decode(bm_tokenizer *tokenizer, const int32_t *ids, size_t count, bm_text *text, bm_error *err) {
    bm_span *tokens = bm_allocate((int64_t)count, sizeof *tokens, err);
    if (!tokens)
        return false;
    size_t found = 0;
    for (size_t i = 0; i < count; i++) {
        tokens[found] = token_of(tokenizer, ids[i]);
        found += tokens[found].data != NULL;
    }
    bool ok = bm_detokenizer_run(&tokenizer->decoder, tokens, found, text, err);
    free(tokens);
    return ok;
}

int32_t bm_tokenizer_size(const bm_tokenizer *tokenizer) {
    return (int32_t)bm_max((int64_t)tokenizer->bpe.vocabulary.entries.count, (int64_t)tokenizer->added.entries.count);
}

static int compare_ids(const void *a, const void *b) {
    int32_t left = *(const int32_t *)a, right = *(const int32_t *)b;
    return (left > right) - (left < right);
}

bool bm_tokenizer_is_special(const bm_tokenizer *tokenizer, int32_t id) {
    const bm_tokens *special = &tokenizer->special;
    return !token_of(tokenizer, id).data ||
           (special->count && bsearch(&id, special->items, special->count, sizeof id, compare_ids));
}

int32_t bm_tokenizer_begin(const bm_tokenizer *tokenizer) {
    return tokenizer->begin;
}

const bm_json *bm_tokenizer_outline(const bm_tokenizer *tokenizer) {
    return tokenizer->outline;
}

/* Whether the text of a byte-level token is one word, and so that token where words are taken whole. */
static bool stands_as_word(bm_tokenizer *tokenizer, int32_t id, bm_tokens *tokens, bool *stands, bm_error *err) {
    const bm_span spelling = bm_vocabulary_token(&tokenizer->bpe.vocabulary, id);
    bm_text text = {0};
    for (size_t at = 0; at < spelling.length;)
        bm_text_repeat(&text, (char)bm_spelled_byte(bm_next_character(spelling, &at)), 1);
    tokens->count = 0;
    tokenizer->bpe.ignore_merges = true;
    bool ok = bm_text_check(&text, err) &&
              (!bm_is_utf8(bm_span_of(&text)) || bm_tokenizer_encode(tokenizer, text.data, text.length, tokens, err));
    *stands = ok && tokens->count == 1 && tokens->items[0] == id;
    bm_text_free(&text);
    return ok;
}

bool bm_tokenizer_count_unmerged(bm_tokenizer *tokenizer, int64_t *count, bm_error *err) {
    bm_bpe *bpe = &tokenizer->bpe;
    bm_tokens tokens = {0};
    bool ignores = bpe->ignore_merges, ok = true;
    *count = 0;
    for (int32_t id = 0; ok && (size_t)id < bpe->vocabulary.entries.count; id++) {
        bm_span token = bm_vocabulary_token(&bpe->vocabulary, id);
        bool stands = false;
        tokens.count = 0;
        bpe->ignore_merges = false;
        ok = !token.data || bm_tokenizer_is_added(tokenizer, id) ||
             (bm_bpe_encode(bpe, token, &tokens, err) &&
              (tokens.count < 2 || stands_as_word(tokenizer, id, &tokens, &stands, err)));
        *count += stands;
    }
    bpe->ignore_merges = ignores;
    free(tokens.items);
    return ok;
}

const bm_merges *bm_tokenizer_merges(const bm_tokenizer *tokenizer) {
    return &tokenizer->bpe.merges;
}

bool bm_tokenizer_is_added(const bm_tokenizer *tokenizer, int32_t id) {
    return bm_vocabulary_token(&tokenizer->added, id).data != NULL;
}

bm_span bm_tokenizer_spelling(const bm_tokenizer *tokenizer, int32_t id) {
    return bm_vocabulary_token(bm_tokenizer_is_added(tokenizer, id) ? &tokenizer->added : &tokenizer->bpe.vocabulary,
                               id);
}

int32_t bm_tokenizer_find(const bm_tokenizer *tokenizer, bm_span spelling) {
    int32_t id = bm_vocabulary_id(&tokenizer->added, spelling);
    return id >= 0 ? id : bm_vocabulary_id(&tokenizer->bpe.vocabulary, spelling);
}

/* ---- Reading ---- */

/* `tokenizers` does not trust the id in the file: a token keeps the one it has in the vocabulary, or takes the next. */
static bool number_added_token(bm_tokenizer *tokenizer, bm_span content, int32_t *id, bm_error *err) {
    if ((*id = bm_vocabulary_id(&tokenizer->added, content)) >= 0)
        return true;
    if ((*id = bm_vocabulary_id(&tokenizer->bpe.vocabulary, content)) < 0)
        *id = (int32_t)bm_max((int64_t)tokenizer->bpe.vocabulary.token_count, (int64_t)tokenizer->added.entries.count);
    return bm_vocabulary_add(&tokenizer->added, content, *id, err);
}

typedef struct {
    bm_tokenizer *tokenizer;
    bm_added_token token;
} addition;

static bool put_normalized(void *context, bm_segment content, bm_error *err) {
    addition *a = context;
    bm_vocabulary *spellings = &a->tokenizer->normalized;
    return bm_added_put(&a->tokenizer->normalized_tokens, content.text, a->token, err) &&
           (bm_vocabulary_id(spellings, content.text) >= 0 ||
            bm_vocabulary_add(spellings, content.text, a->token.id, err));
}

static bool read_added_token(bm_tokenizer *tokenizer, const bm_json *json, bm_error *err) {
    bm_span content = bm_span_of_json(bm_json_get(json, "content"));
    if (!content.length)
        return true;
    bool special = bm_json_get_boolean(json, "special", false);
    addition a = {tokenizer,
                  {.single_word = bm_json_get_boolean(json, "single_word", false),
                   .strip_left = bm_json_get_boolean(json, "lstrip", false),
                   .strip_right = bm_json_get_boolean(json, "rstrip", false)}};
    if (!bm_is_utf8(content))
        return bm_fail(err, BITMILL_ERROR_INPUT, "an added token is not valid UTF-8");
    if (!number_added_token(tokenizer, content, &a.token.id, err) ||
        (special && !bm_tokens_append(&tokenizer->special, a.token.id, err)))
        return false;
    if (bm_json_get_boolean(json, "normalized", !special))
        return bm_text_rules_run(&tokenizer->normalizer, (bm_segment){content, true}, put_normalized, &a, err);
    return bm_added_put(&tokenizer->raw_tokens, content, a.token, err);
}

static bool read_added_tokens(bm_tokenizer *tokenizer, const bm_json *list, bm_error *err) {
    for (size_t i = 0; i < bm_json_count(list); i++)
        if (!read_added_token(tokenizer, bm_json_at(list, i), err))
            return false;
    bm_sort(tokenizer->special.items, tokenizer->special.count, sizeof(int32_t), compare_ids);
    return true;
}

/* Of a Sequence, a template, or BERT's and RoBERTa's [token, id] under `cls`. */
static int64_t first_token_of(const bm_json *processor) {
    const bm_json *sequence = bm_json_get(processor, "processors");
    for (size_t i = bm_json_count(sequence); i-- > 0;) {
        int64_t id = first_token_of(bm_json_at(sequence, i));
        if (id >= 0)
            return id;
    }
    const bm_json *opening = bm_json_get(bm_json_at(bm_json_get(processor, "single"), 0), "SpecialToken");
    const char *name = bm_json_get_string(opening, "id");
    if (!name)
        return bm_json_integer(bm_json_at(bm_json_get(processor, "cls"), 1), -1);
    const bm_json *token = bm_json_get(bm_json_get(processor, "special_tokens"), name);
    return bm_json_integer(bm_json_at(bm_json_get(token, "ids"), 0), -1);
}

/* The file as a tree, but with its two large tables empty. Their line breaks stay, so that errors name the right line.
 */
static bm_json *parse_outline(bm_span file, bm_span vocab, bm_span merges, const char *path, bm_error *err) {
    bool merges_first = merges.data && vocab.data && merges.data < vocab.data;
    const bm_span tables[] = {merges_first ? merges : vocab, merges_first ? vocab : merges};
    const char *done = file.data, *end = file.data + file.length;
    bm_text outline = {0};
    for (size_t i = 0; i < BM_COUNT(tables); i++) {
        if (!tables[i].data)
            continue;
        bm_text_append_bytes(&outline, done, (size_t)(tables[i].data - done));
        done = tables[i].data + tables[i].length;
        bm_text_append(&outline, "[]");
        bm_text_repeat(&outline, '\n', (size_t)bm_line_of(tables[i], done) - 1);
    }
    bm_text_append_bytes(&outline, done, (size_t)(end - done));
    bm_json *json = bm_text_check(&outline, err) ? bm_json_parse(outline.data, outline.length, path, err) : NULL;
    bm_text_free(&outline);
    return json;
}

static bool fail_in(const char *path, bm_error *err) {
    if (err->status == BITMILL_ERROR_UNSUPPORTED) {
        bm_error cause = *err;
        bm_error_set(err, cause.status, "%s; %s", cause.message, WITHOUT_TOKENIZER);
    }
    return bm_fail_within(err, "%s", path);
}

static bool parse(bm_tokenizer *tokenizer, bm_span file, const char *path, bm_error *err) {
    bm_span model = bm_cursor_member(file, "model");
    bm_span vocab = bm_cursor_member(model, "vocab"), merges = bm_cursor_member(model, "merges");
    bm_json *json = tokenizer->outline = parse_outline(file, vocab, merges, path, err);
    if (!json)
        return false;
    bool ok = bm_bpe_read(&tokenizer->bpe, bm_json_get(json, "model"), file, vocab, merges, err) &&
              bm_normalizer_read(&tokenizer->normalizer, bm_json_get(json, "normalizer"), err) &&
              bm_pre_tokenizer_read(&tokenizer->pre_tokenizer, bm_json_get(json, "pre_tokenizer"), err) &&
              bm_detokenizer_read(&tokenizer->decoder, bm_json_get(json, "decoder"), err) &&
              read_added_tokens(tokenizer, bm_json_get(json, "added_tokens"), err);
    int64_t begin = first_token_of(bm_json_get(json, "post_processor"));
    tokenizer->begin = begin >= 0 && begin < bm_tokenizer_size(tokenizer) ? (int32_t)begin : -1;
    return ok || fail_in(path, err);
}

static bool load_pieces(bm_tokenizer *tokenizer, const bm_store *store, const bm_input *input, bm_error *err) {
    if (input->size > BM_JSON_MAX_BYTES)
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s is too large to be a SentencePiece model", input->path);
    char *file = bm_allocate(input->size, 1, err);
    bm_text json = {0};
    bool ok = file && bm_input_read(input, 0, file, input->size, err) &&
              (bm_sentencepiece_to_json(store, (bm_span){file, (size_t)input->size}, &json, err) ||
               fail_in(input->path, err));
    free(file);
    ok = ok && parse(tokenizer, bm_span_of(&json), input->path, err);
    bm_text_free(&json);
    return ok;
}

static bool add_special_tokens(bm_tokenizer *tokenizer, bm_error *err) {
    for (int32_t id = 0; id < (int32_t)tokenizer->added.entries.count; id++) {
        bm_span name = bm_vocabulary_token(&tokenizer->added, id);
        if (name.data && !bm_is_utf8(name))
            return bm_fail(err, BITMILL_ERROR_INPUT, "a special token is not valid UTF-8");
        if (name.data && !(bm_tokens_append(&tokenizer->special, id, err) &&
                           bm_added_put(&tokenizer->raw_tokens, name, (bm_added_token){.id = id}, err)))
            return false;
    }
    return true;
}

static bool parse_ranked(bm_tokenizer *tokenizer, const bm_store *store, const bm_input *input, bm_span file,
                         bm_error *err) {
    bm_ranked ranked = {.special = &tokenizer->added};
    bool ok = bm_ranked_read(&ranked, &tokenizer->bpe, store, input->name, file, err) &&
              bm_pre_tokenizer_read(&tokenizer->pre_tokenizer, bm_json_get(ranked.outline, "pre_tokenizer"), err) &&
              bm_detokenizer_read(&tokenizer->decoder, bm_json_get(ranked.outline, "decoder"), err) &&
              add_special_tokens(tokenizer, err);
    tokenizer->begin = ranked.begin;
    tokenizer->outline = ranked.outline;
    return ok || bm_fail_within(err, "%s", input->path);
}

static bool load_text(bm_tokenizer *tokenizer, const bm_store *store, const bm_input *input, bm_error *err) {
    bm_text file = {0};
    bool ok = bm_input_read_text(input, BM_JSON_MAX_BYTES, &file, err) &&
              (bm_equal(input->name, FILE_NAME) ? parse(tokenizer, bm_span_of(&file), input->path, err)
                                                : parse_ranked(tokenizer, store, input, bm_span_of(&file), err));
    bm_text_free(&file);
    return ok;
}

const char *bm_tokenizer_file(const bm_store *store) {
    const char *name = bm_store_has_file(store, FILE_NAME) ? FILE_NAME : bm_ranked_file(store);
    return !name && bm_store_has_file(store, BM_SENTENCEPIECE_FILE) ? BM_SENTENCEPIECE_FILE : name;
}

bm_tokenizer *bm_tokenizer_load(const bm_store *store, bm_error *err) {
    const char *name = bm_tokenizer_file(store);
    if (!name) {
        bm_error_set(err, BITMILL_ERROR_INPUT,
                     "%s has no %s; copy it from the original model, have transformers write one (AutoTokenizer's "
                     "save_pretrained does, unless the tokenizer is the model's own Python code), or %s",
                     store->path, FILE_NAME, WITHOUT_TOKENIZER);
        return NULL;
    }
    bm_input input = {0};
    bm_tokenizer *tokenizer = bm_allocate_zeroed(1, sizeof *tokenizer, err);
    bool ok = tokenizer && bm_input_open(&input, bm_store_place_of(store, name), name, err) &&
              bm_input_refuse_pointer(&input, err) &&
              (bm_equal(name, BM_SENTENCEPIECE_FILE) ? load_pieces : load_text)(tokenizer, store, &input, err);
    bm_input_close(&input);
    if (ok)
        return tokenizer;
    bm_tokenizer_free(tokenizer);
    return NULL;
}

void bm_tokenizer_free(bm_tokenizer *tokenizer) {
    if (!tokenizer)
        return;
    bm_added_free(&tokenizer->raw_tokens);
    bm_text_rules_free(&tokenizer->normalizer);
    bm_added_free(&tokenizer->normalized_tokens);
    bm_text_rules_free(&tokenizer->pre_tokenizer);
    bm_bpe_free(&tokenizer->bpe);
    bm_vocabulary_free(&tokenizer->added);
    bm_vocabulary_free(&tokenizer->normalized);
    free(tokenizer->special.items);
    bm_detokenizer_free(&tokenizer->decoder);
    bm_json_free(tokenizer->outline);
    free(tokenizer);
}
