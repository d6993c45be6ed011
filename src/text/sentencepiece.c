#include "text/sentencepiece.h"

#include "base/json_cursor.h"
#include "base/sort.h"
#include "text/characters.h"
#include "text/streamed_json.h"
#include "text/vocabulary.h"

#include <math.h>
#include <stdlib.h>

#define MARK "\xE2\x96\x81"

enum { LONGEST_PIECE = 256 }; /* in bytes, of those that merges make; trainers stop at 16 characters */

/* The numbers of sentencepiece_model.proto. */
enum { PIECES = 1, TRAINER = 2, NORMALIZER = 3 };
enum { TEXT = 1, SCORE = 2, TYPE = 3 };
enum { ALGORITHM = 3, MARK_ENDS_WORDS = 24, BYTE_FALLBACK = 35, BEGIN_ID = 41 };
enum { CHARACTER_MAP = 2, DUMMY_PREFIX = 3, SQUEEZES_SPACES = 4, ESCAPES_SPACES = 5 };
enum { NORMAL = 1, UNKNOWN = 2, CONTROL = 3, USER_DEFINED = 4 };
enum { UNIGRAM = 1, BPE = 2 };

/* ---- Protocol buffers ---- */

typedef struct field {
    uint64_t number;
    uint64_t integer; /* of a varint */
    bm_span bytes;    /* of any other */
} field;

static bool take_varint(bm_span *rest, uint64_t *value) {
    *value = 0;
    for (int shift = 0; shift < 64 && rest->length; shift += 7) {
        unsigned char byte = (unsigned char)*rest->data;
        *rest = bm_span_from(*rest, 1);
        *value |= (uint64_t)(byte & 0x7F) << shift;
        if (byte < 0x80)
            return true;
    }
    return false;
}

/* False at the end, and at a field that is malformed, which stays in `rest`. */
static bool take_field(bm_span *rest, field *out) {
    enum { VARINT = 0, FIXED64 = 1, COUNTED = 2, FIXED32 = 5 };
    bm_span after = *rest;
    uint64_t key = 0, length = 0;
    if (!take_varint(&after, &key))
        return false;
    *out = (field){.number = key >> 3};
    key &= 7;
    length = key == FIXED64 ? 8 : key == FIXED32 ? 4 : 0;
    if (!(length || (key == VARINT && take_varint(&after, &out->integer)) ||
          (key == COUNTED && take_varint(&after, &length))) ||
        length > after.length)
        return false;
    out->bytes = bm_span_between(after, 0, (size_t)length);
    *rest = bm_span_from(after, (size_t)length);
    return true;
}

static field field_of(bm_span message, uint64_t number, uint64_t otherwise) {
    field found = {.integer = otherwise};
    for (field next; take_field(&message, &next);)
        found = next.number == number ? next : found;
    return found;
}

/* ---- Pieces ---- */

typedef struct piece {
    bm_span text;
    float score;
    int32_t id;
    uint64_t type;
    const bm_json *settings; /* of a token that the config adds, or NULL */
} piece;

typedef BM_LIST(piece) pieces;

static bool read_pieces(bm_span file, pieces *list, bm_vocabulary *vocabulary, bm_error *err) {
    for (field next; list->count < BM_MOST_TOKENS && take_field(&file, &next);) {
        if (next.number != PIECES)
            continue;
        piece *added = BM_PUSH(list, err);
        if (!added)
            return false;
        *added = (piece){field_of(next.bytes, TEXT, 0).bytes, 0, (int32_t)list->count - 1,
                         field_of(next.bytes, TYPE, NORMAL).integer, NULL};
        const bm_span score = field_of(next.bytes, SCORE, 0).bytes;
        if (score.length == sizeof added->score)
            memcpy(&added->score, score.data, score.length);
        if (!added->text.length || !bm_is_utf8(added->text) || isnan(added->score) ||
            bm_vocabulary_id(vocabulary, added->text) >= 0)
            return bm_fail(err, BITMILL_ERROR_INPUT, "piece %d is empty, repeated or damaged; fetch the file again",
                           added->id);
        if (!bm_vocabulary_add(vocabulary, added->text, added->id, err))
            return false;
    }
    return (list->count && !file.length) ||
           bm_fail(err, BITMILL_ERROR_INPUT,
                   "it is no SentencePiece model, or is cut short; fetch it again, or copy a tokenizer.json beside it");
}

static bool check_kind(bm_span trainer, bm_span normalizer, bm_error *err) {
    if (field_of(trainer, ALGORITHM, UNIGRAM).integer != BPE)
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "of SentencePiece's models only BPE is supported");
    return !(field_of(normalizer, CHARACTER_MAP, 0).bytes.length || field_of(normalizer, SQUEEZES_SPACES, 1).integer ||
             !field_of(normalizer, ESCAPES_SPACES, 1).integer || field_of(trainer, MARK_ENDS_WORDS, 0).integer) ||
           bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "SentencePiece's rules for normalising text are not supported");
}

/* ---- The JSON ---- */

static int by_id(const void *left, const void *right) {
    return ((const piece *)left)->id - ((const piece *)right)->id;
}

static int by_score(const void *left, const void *right) {
    const piece *a = left, *b = right;
    return a->score != b->score ? (a->score < b->score) - (a->score > b->score) : a->id - b->id;
}

static bool add_token(pieces *added, bm_map *seen, piece token, bm_error *err) {
    piece *kept = token.id >= 0 && token.text.length ? BM_PUSH(added, err) : NULL;
    if (kept)
        *kept = token;
    return token.id < 0 || !token.text.length || (kept && bm_map_put(seen, token.text.data, 0, err));
}

/* The config's tokens, or those of the older added_tokens.json; and the pieces that are never cut up. */
static bool list_added(const bm_json *config, const bm_json *older, const pieces *list, pieces *added, bm_error *err) {
    bm_map seen = {0};
    bool ok = true;
    for (bm_json_member m = bm_json_first(bm_json_get(config, "added_tokens_decoder")); ok && m.key;
         m = bm_json_next(m)) {
        int64_t id = -1;
        bm_cursor_natural(&(bm_span){m.key, strlen(m.key)}, BM_MOST_TOKENS, &id);
        ok = add_token(added, &seen,
                       (piece){bm_span_of_json(bm_json_get(m.value, "content")), 0, (int32_t)id, 0, m.value}, err);
    }
    for (bm_json_member m = bm_json_first(older); ok && m.key; m = bm_json_next(m)) {
        int64_t id = bm_json_integer(m.value, -1);
        ok = id > BM_MOST_TOKENS || id < 0 || bm_map_get(&seen, m.key) >= 0 ||
             add_token(added, &seen, (piece){{m.key, strlen(m.key)}, 0, (int32_t)id, USER_DEFINED, NULL}, err);
    }
    bm_text name = {0};
    for (const piece *p = list->items; ok && p < list->items + list->count; p++) {
        bm_text_clear(&name);
        bm_text_append_bytes(&name, p->text.data, p->text.length);
        if (p->type < UNKNOWN || p->type > USER_DEFINED || bm_map_get(&seen, bm_text_string(&name)) >= 0)
            continue;
        piece *kept = BM_PUSH(added, err);
        if ((ok = kept != NULL))
            *kept = *p;
    }
    bm_text_free(&name);
    bm_map_free(&seen);
    return ok && bm_sort_under_cap(added->items, added->count, sizeof *added->items, by_id, err);
}

static bool put_added(const bm_store *store, const bm_json *config, const pieces *list, bm_text *out, bm_error *err) {
    static const char *const FLAGS[] = {"single_word", "lstrip", "rstrip", "normalized", "special", NULL};
    pieces added = {0};
    bm_json *older = NULL;
    bool ok =
        bm_store_load_json(store, "added_tokens.json", &older, err) && list_added(config, older, list, &added, err);
    bm_text_append(out, "\"added_tokens\":[");
    for (size_t i = 0; ok && i < added.count; i++) {
        const piece *p = &added.items[i];
        bm_put_comma(out);
        bm_text_format(out, "{\"id\":%d,\"content\":", p->id);
        bm_put_quoted(out, p->text);
        for (const char *const *flag = FLAGS; *flag; flag++) {
            bool usual = !flag[1] && (p->type == UNKNOWN || p->type == CONTROL);
            bm_text_format(out, ",\"%s\":%s", *flag, bm_json_get_boolean(p->settings, *flag, usual) ? "true" : "false");
        }
        bm_text_append(out, "}");
    }
    bm_text_append(out, "],");
    free(added.items);
    bm_json_free(older);
    return ok;
}

/* SentencePiece puts a mark before each stretch between added tokens. transformers' class for Llama does so only where
 * there is none yet, and unless it is `legacy`, only at the start of the text. */
static void put_rules(const bm_json *config, bool prefixed, int64_t begin, bm_text *out) {
    const char *class = bm_json_get_string(config, "tokenizer_class");
    bool llama = class && bm_starts_with(class, "LlamaTokenizer");
    prefixed = bm_json_get_boolean(config, "add_prefix_space", prefixed);
    if (llama && prefixed)
        bm_text_format(out,
                       "\"pre_tokenizer\":{\"type\":\"Metaspace\",\"replacement\":\"" MARK
                       "\",\"prepend_scheme\":\"%s\",\"split\":false},",
                       bm_json_get_boolean(config, "legacy", false) ? "always" : "first");
    else
        bm_text_format(out,
                       "\"normalizer\":{\"type\":\"Sequence\",\"normalizers\":[%s"
                       "{\"type\":\"Replace\",\"pattern\":{\"String\":\" \"},\"content\":\"" MARK "\"}]},",
                       prefixed ? "{\"type\":\"Prepend\",\"prepend\":\"" MARK "\"}," : "");
    bm_text_format(out,
                   "\"decoder\":{\"type\":\"Sequence\",\"decoders\":[{\"type\":\"Replace\",\"pattern\":{\"String\":"
                   "\"" MARK "\"},\"content\":\" \"},{\"type\":\"ByteFallback\"},{\"type\":\"Fuse\"},"
                   "{\"type\":\"Strip\",\"content\":\" \",\"start\":%d,\"stop\":0}]},",
                   prefixed);
    if (begin >= 0 && bm_json_get_boolean(config, "add_bos_token", llama))
        bm_text_format(out,
                       "\"post_processor\":{\"type\":\"TemplateProcessing\",\"single\":[{\"SpecialToken\":{\"id\":"
                       "\"bos\"}}],\"special_tokens\":{\"bos\":{\"ids\":[%lld]}}},",
                       (long long)begin);
}

/* The merges are all the pairs of pieces that make a piece, from the best score down. Sorts `list` so. */
static bool put_model(pieces *list, const bm_vocabulary *vocabulary, bool bytes, bm_text *out, bm_error *err) {
    bm_text_format(out, "\"model\":{\"type\":\"BPE\",\"fuse_unk\":true,\"byte_fallback\":%s,",
                   bytes ? "true" : "false");
    for (size_t i = 0; i < list->count; i++) {
        if (list->items[i].type != UNKNOWN)
            continue;
        bm_text_append(out, "\"unk_token\":");
        bm_put_quoted(out, list->items[i].text);
        bm_text_append(out, ",");
        break;
    }
    bm_text_append(out, "\"vocab\":{");
    for (size_t i = 0; i < list->count; i++) {
        bm_put_comma(out);
        bm_put_quoted(out, list->items[i].text);
        bm_text_format(out, ":%zu", i);
    }
    bm_text_append(out, "},\"merges\":[");
    if (!bm_sort_under_cap(list->items, list->count, sizeof *list->items, by_score, err))
        return false;
    for (const piece *p = list->items; p < list->items + list->count; p++) {
        for (size_t cut = 1; p->type == NORMAL && cut < p->text.length && p->text.length <= LONGEST_PIECE; cut++) {
            const bm_span halves[] = {bm_span_between(p->text, 0, cut), bm_span_from(p->text, cut)};
            if (bm_vocabulary_id(vocabulary, halves[0]) < 0 || bm_vocabulary_id(vocabulary, halves[1]) < 0)
                continue;
            bm_put_comma(out);
            bm_text_append(out, "[");
            bm_put_quoted(out, halves[0]);
            bm_put_comma(out);
            bm_put_quoted(out, halves[1]);
            bm_text_append(out, "]");
        }
    }
    bm_text_append(out, "]}");
    return true;
}

bool bm_sentencepiece_to_json(const bm_store *store, bm_span file, bm_text *out, bm_error *err) {
    const bm_span trainer = field_of(file, TRAINER, 0).bytes, normalizer = field_of(file, NORMALIZER, 0).bytes;
    pieces list = {0};
    bm_vocabulary vocabulary = {0};
    bm_json *config = NULL;
    bm_text_append(out, "{");
    bool ok = read_pieces(file, &list, &vocabulary, err) && check_kind(trainer, normalizer, err) &&
              bm_store_load_json(store, "tokenizer_config.json", &config, err) &&
              put_added(store, config, &list, out, err);
    if (ok)
        put_rules(config, field_of(normalizer, DUMMY_PREFIX, 1).integer,
                  (int64_t)field_of(trainer, BEGIN_ID, 1).integer, out);
    ok = ok && put_model(&list, &vocabulary, field_of(trainer, BYTE_FALLBACK, 0).integer, out, err);
    bm_text_append(out, "}");
    bm_json_free(config);
    bm_vocabulary_free(&vocabulary);
    free(list.items);
    return ok && bm_text_check(out, err);
}
