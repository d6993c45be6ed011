/* A tokenizer.json from GGUF's keys. */
#include "format/formats/gguf/gguf.h"

#include "base/sizes.h"
#include "base/sort.h"
#include "format/formats/gguf/splitters.h"
#include "text/streamed_json.h"
#include "text/vocabulary.h"

#include <stdlib.h>

#define MARK "\xE2\x96\x81"

enum { MOST_STOPS = 64 };

typedef struct reading {
    const bm_metadata *metadata;
    const bm_metadata_list *tokens, *types;
    bm_vocabulary vocabulary; /* of two tokens with one spelling, the first */
    bool as_phi3;             /* see gguf.h */
    bm_text *out;
} reading;

static int32_t type_at(const reading *r, int32_t id) {
    int32_t type = BM_TOKEN_NORMAL;
    if (r->types && id < r->types->count)
        memcpy(&type, r->types->bytes.data + (size_t)id * sizeof type, sizeof type);
    return type;
}

static bool index_tokens(reading *r, bm_error *err) {
    bm_span rest = bm_span_of(&r->tokens->bytes);
    for (int32_t id = 0; id < r->tokens->count; id++) {
        bm_span token = bm_metadata_take_string(&rest);
        if (type_at(r, id) != BM_TOKEN_UNUSED && bm_vocabulary_id(&r->vocabulary, token) < 0 &&
            !bm_vocabulary_add(&r->vocabulary, token, id, err))
            return false;
    }
    return true;
}

static bool strips(const reading *r, bm_span token) {
    bm_name text = bm_name_of("%.*s", (int)bm_min((int64_t)token.length, 100), token.data);
    return r->as_phi3 && !bm_has_word(BM_UNSTRIPPED_TOKENS, text.text);
}

static void put_tokens(const reading *r, bool added) {
    for (int32_t id = 0; id < r->tokens->count; id++) {
        bm_span token = bm_vocabulary_token(&r->vocabulary, id);
        int32_t type = type_at(r, id);
        if (!token.data || (added && (type == BM_TOKEN_NORMAL || type == BM_TOKEN_BYTE)))
            continue;
        bm_put_comma(r->out);
        bm_text_append(r->out, added ? "{\"content\":" : "");
        bm_put_quoted(r->out, token);
        if (added)
            bm_text_format(
                r->out,
                ",\"id\":%d,\"single_word\":false,\"lstrip\":false,\"rstrip\":%s,\"normalized\":false,\"special\":%s}",
                id, strips(r, token) ? "true" : "false", type == BM_TOKEN_USER ? "false" : "true");
        else
            bm_text_format(r->out, ":%d", id);
    }
}

static void put_merges(const reading *r, const bm_metadata_list *merges) {
    bm_span rest = bm_span_of(&merges->bytes);
    for (int64_t i = 0; i < merges->count; i++) {
        bm_put_comma(r->out);
        bm_put_quoted(r->out, bm_metadata_take_string(&rest));
    }
}

typedef struct scored {
    float score;
    int32_t id;
} scored;

static int compare_scores(const void *left, const void *right) {
    const scored *a = left, *b = right;
    return a->score != b->score ? (a->score < b->score) - (a->score > b->score) : a->id - b->id;
}

/* SentencePiece's merges are all the pairs of tokens that make a token, from the best score down. */
static bool put_merges_by_score(const reading *r, const bm_metadata_list *scores, bm_error *err) {
    scored *order = bm_allocate(scores->count, sizeof *order, err);
    for (int32_t id = 0; order && id < scores->count; id++) {
        memcpy(&order[id].score, scores->bytes.data + (size_t)id * sizeof(float), sizeof(float));
        order[id] = (scored){order[id].score == order[id].score ? order[id].score : 0, id};
    }
    bool ok = order && bm_sort_under_cap(order, (size_t)scores->count, sizeof *order, compare_scores, err);
    for (int64_t i = 0; ok && i < scores->count; i++) {
        bm_span token = bm_vocabulary_token(&r->vocabulary, order[i].id);
        for (size_t cut = 1;
             type_at(r, order[i].id) == BM_TOKEN_NORMAL && cut < token.length && token.length <= BM_LONGEST_PIECE;
             cut++) {
            bm_span left = bm_span_between(token, 0, cut), right = bm_span_from(token, cut);
            if (bm_vocabulary_id(&r->vocabulary, left) < 0 || bm_vocabulary_id(&r->vocabulary, right) < 0)
                continue;
            bm_put_comma(r->out);
            bm_text_append(r->out, "[");
            bm_put_quoted(r->out, left);
            bm_put_comma(r->out);
            bm_put_quoted(r->out, right);
            bm_text_append(r->out, "]");
        }
    }
    free(order);
    return ok;
}

static bool put_byte_rules(const reading *r, const bm_splitter *splitter, bm_error *err) {
    if (bm_json_get_boolean(r->metadata->values, BM_GGUF_TOKENIZER "normalizer.nfc", false))
        bm_text_append(r->out, "\"normalizer\":{\"type\":\"NFC\"},");
    bm_text_append(r->out, "\"decoder\":{\"type\":\"ByteLevel\",\"add_prefix_space\":false,\"trim_offsets\":false,"
                           "\"use_regex\":false},\"pre_tokenizer\":");
    bm_json *json = bm_splitter_as_json(splitter);
    bool ok = bm_json_write(json, (bm_json_style){0}, r->out, err);
    bm_json_free(json);
    bm_text_format(r->out, ",\"model\":{\"ignore_merges\":%s,", splitter->ignore_merges ? "true" : "false");
    return ok;
}

static void put_piece_rules(const reading *r, bool by_score) {
    const bm_json *values = r->metadata->values;
    bool prefixed = by_score && bm_json_get_boolean(values, BM_GGUF_TOKENIZER "add_space_prefix", true);
    int64_t id = bm_json_get_integer(values, BM_GGUF_TOKENIZER "unknown_token_id", 0);
    bm_span unknown =
        id >= 0 && id < r->tokens->count ? bm_vocabulary_token(&r->vocabulary, (int32_t)id) : (bm_span){0};
    bm_text_format(r->out,
                   "\"normalizer\":{\"type\":\"Sequence\",\"normalizers\":[%s"
                   "{\"type\":\"Replace\",\"pattern\":{\"String\":\" \"},\"content\":\"" MARK "\"}]},"
                   "\"decoder\":{\"type\":\"Sequence\",\"decoders\":["
                   "{\"type\":\"Replace\",\"pattern\":{\"String\":\"" MARK "\"},\"content\":\" \"},"
                   "{\"type\":\"ByteFallback\"},{\"type\":\"Fuse\"},{\"type\":\"Strip\",\"content\":\" "
                   "\",\"start\":%d,\"stop\":0}]},"
                   "\"model\":{\"byte_fallback\":true,",
                   prefixed ? "{\"type\":\"Prepend\",\"prepend\":\"" MARK "\"}," : "", prefixed);
    if (!unknown.data)
        return;
    bm_text_append(r->out, "\"fuse_unk\":true,\"unk_token\":");
    bm_put_quoted(r->out, unknown);
    bm_text_append(r->out, ",");
}

static void put_beginning(const reading *r, int32_t id) {
    static const char BEGIN[] = "{\"SpecialToken\":{\"id\":\"bos\",\"type_id\":0}},",
                      FIRST[] = "{\"Sequence\":{\"id\":\"A\",\"type_id\":0}}";
    bm_text_format(r->out,
                   "\"post_processor\":{\"type\":\"TemplateProcessing\",\"single\":[%s%s],\"pair\":[%s%s,%s"
                   "{\"Sequence\":{\"id\":\"B\",\"type_id\":1}}],"
                   "\"special_tokens\":{\"bos\":{\"id\":\"bos\",\"ids\":[%d],\"tokens\":[",
                   BEGIN, FIRST, BEGIN, FIRST, BEGIN, id);
    bm_put_quoted(r->out, bm_vocabulary_token(&r->vocabulary, id));
    bm_text_append(r->out, "]}}},");
}

/* `splitter` is NULL for SentencePiece's kind. `rules` are merges, or for that kind they may be scores. */
static bool put_file(reading *r, const bm_splitter *splitter, const bm_metadata_list *rules, bm_error *err) {
    const bm_json *values = r->metadata->values;
    int64_t begin = bm_json_get_integer(values, BM_GGUF_TOKENIZER "bos_token_id", -1);
    if (!index_tokens(r, err))
        return false;
    bm_text_append(r->out, "{\"added_tokens\":[");
    put_tokens(r, true);
    bm_text_append(r->out, "],");
    if (begin >= 0 && begin < r->tokens->count &&
        bm_json_get_boolean(values, BM_GGUF_TOKENIZER "add_bos_token", !splitter || splitter->ignore_merges))
        put_beginning(r, (int32_t)begin);
    bool by_score = rules->type == BM_META_F32;
    if (!splitter)
        put_piece_rules(r, by_score);
    else if (!put_byte_rules(r, splitter, err))
        return false;
    bm_text_append(r->out, "\"type\":\"BPE\",\"vocab\":{");
    put_tokens(r, false);
    bm_text_append(r->out, "},\"merges\":[");
    if (!by_score)
        put_merges(r, rules);
    bool ok = !by_score || put_merges_by_score(r, rules, err);
    bm_text_append(r->out, "]}}");
    return ok && bm_text_check(r->out, err);
}

static void add_stop(bm_json *stops, int64_t id) {
    bool passes = id < 0 || bm_json_count(stops) == MOST_STOPS;
    for (size_t i = 0; i < bm_json_count(stops); i++)
        passes |= bm_json_integer(bm_json_at(stops, i), -1) == id;
    if (!passes)
        bm_json_append(stops, bm_json_new_integer(id));
}

/* Files rely on these, and name only one end. Beside gpt-oss's <|return|>, <|end|> closes a message and no answer. */
static void add_built_in_stops(const reading *r, bm_json *stops) {
    bm_span rest = bm_span_of(&r->tokens->bytes);
    int32_t end = -1;
    bool returns = false;
    for (int32_t id = 0; id < bm_min(r->tokens->count, BM_MOST_TOKENS); id++) {
        bm_span token = bm_metadata_take_string(&rest);
        if (!token.length || token.length > BM_LONGEST_PIECE || (*token.data != '<' && *token.data != '['))
            continue;
        bm_name text = bm_name_of("%.*s", (int)token.length, token.data);
        returns |= bm_equal(text.text, "<|return|>");
        if (bm_equal(text.text, "<|end|>"))
            end = id;
        else if (bm_has_word(BM_BUILT_IN_STOPS, text.text))
            add_stop(stops, id);
    }
    add_stop(stops, returns ? -1 : end);
}

static void put_special_ids(const reading *r, bm_json *config) {
    static const char *const ENDS[] = {BM_GGUF_TOKENIZER "eos_token_id", BM_GGUF_TOKENIZER "eot_token_id",
                                       BM_GGUF_TOKENIZER "eom_token_id"};
    const bm_json *values = r->metadata->values, *begin = bm_json_get(values, BM_GGUF_TOKENIZER "bos_token_id");
    const bm_metadata_list *listed = bm_metadata_find_list(r->metadata, BM_GGUF_TOKENIZER "eos_token_ids", BM_META_I32);
    bm_json *stops = bm_json_put(config, "eos_token_id", bm_json_new_array());
    for (size_t i = 0; i < BM_COUNT(ENDS); i++)
        add_stop(stops, bm_json_get_integer(values, ENDS[i], -1));
    for (int64_t i = 0; listed && i < bm_min(listed->count, MOST_STOPS); i++) {
        int32_t id = 0;
        memcpy(&id, listed->bytes.data + (size_t)i * sizeof id, sizeof id);
        add_stop(stops, id);
    }
    if (r->tokens)
        add_built_in_stops(r, stops);
    if (begin)
        bm_json_put_copy(config, "bos_token_id", begin);
}

bool bm_gguf_read_tokenizer(bm_store *store, bm_observer *observer, bm_error *err) {
    const bm_metadata *metadata = &store->metadata;
    const char *model = bm_json_get_string(metadata->values, BM_GGUF_TOKENIZER "model");
    const char *name = bm_json_get_string(metadata->values, BM_GGUF_TOKENIZER "pre");
    const bm_splitter *splitter = bm_splitter_named(name);
    bool pieces = bm_equal(model, "llama") || bm_equal(model, "gemma4");
    const bm_metadata_list *rules = bm_equal(model, "llama")
                                        ? bm_metadata_find_list(metadata, BM_GGUF_TOKENIZER "scores", BM_META_F32)
                                        : bm_metadata_find_list(metadata, BM_GGUF_TOKENIZER "merges", BM_META_STRING);
    reading r = {metadata, bm_metadata_find_list(metadata, BM_GGUF_TOKENIZER "tokens", BM_META_STRING),
                 .types = bm_metadata_find_list(metadata, BM_GGUF_TOKENIZER "token_type", BM_META_I32)};
    r.as_phi3 = bm_gguf_phi3_mark(bm_json_get_string(metadata->values, "general.name")) != NULL;
    put_special_ids(&r, store->config);
    if (!r.tokens || r.tokens->count > BM_MOST_TOKENS || !rules || !(pieces || (bm_equal(model, "gpt2") && splitter))) {
        bm_note(observer,
                "%s: bitmill cannot rebuild its tokenizer, of the kind '%.40s' with the rule '%.40s', so text must "
                "come as `input_ids`",
                store->path, model ? model : "", name ? name : "");
        return bm_json_check(store->config, err);
    }
    bool ok = (r.out = bm_place_embed(&store->place, "tokenizer.json", err)) &&
              put_file(&r, pieces ? NULL : splitter, rules, err);
    bm_vocabulary_free(&r.vocabulary);
    return ok && bm_json_check(store->config, err);
}
