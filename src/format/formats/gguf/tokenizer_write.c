/* tokenizer.json and the files around it, as the keys from which llama.cpp builds a tokenizer of its own. */
#include "format/formats/gguf/formulas.h"

#include "base/schema.h"
#include "base/sizes.h"
#include "format/formats/gguf/splitters.h"
#include "text/chat.h"
#include "text/tokenizer.h"

#include <ctype.h>
#include <stdlib.h>
#include <strings.h>

enum { LARGEST_TEMPLATE = 16 << 20, MEMORY_TO_RENDER = 16 << 20 };

/* U+2581, which stands for a space in SentencePiece. */
#define MARK "\xE2\x96\x81"

typedef struct writing {
    const bm_describing *model;
    bm_metadata *metadata;
    bm_tokenizer *tokenizer;
    bm_json *settings, *specials, *generation; /* tokenizer_config.json and so on; each may be NULL */
    bool pieces;                               /* it is in SentencePiece's style, not byte-level */
    bool prefixed;                             /* such a one puts a mark before a text */
    bm_error *err;
} writing;

static bool unsound(const writing *w, const char *what) {
    return bm_unsound(w->model->observer, w->err, BITMILL_ERROR_UNSUPPORTED, "%s: %s", w->model->store->path, what);
}

/* ---- How text is cut ---- */

static bool has_type(const bm_json *part, const char *type) {
    return bm_equal(bm_json_get_string(part, "type"), type);
}

/* A lone part counts as a Sequence of one. */
static const bm_json *part_at(const bm_json *parts, const char *key, size_t index) {
    return has_type(parts, "Sequence") ? bm_json_at(bm_json_get(parts, key), index) : index ? NULL : parts;
}

static const bm_json *family_setting(const writing *w, const char *key) {
    return bm_lineage_setting(bm_gguf_naming(w->model->family), key);
}

/* Taking a word that is a token whole matters only where the merges would not have made that token of it. */
static bool check_whole_words(const writing *w, const bm_splitter *splitter) {
    int64_t count = 0;
    return bm_tokenizer_count_unmerged(w->tokenizer, &count, w->err) &&
           (!count || unsound(w, bm_name_of("its tokenizer and llama.cpp's rule '%.*s' differ in ignore_merges, so "
                                            "llama.cpp would cut %lld of its words into other tokens; choose another "
                                            "format",
                                            (int)strcspn(splitter->names, " "), splitter->names, (long long)count)
                                     .text));
}

static bool write_byte_rules(const writing *w, const bm_json *outline) {
    bm_json *values = w->metadata->values;
    const bm_json *normalizers = bm_json_get(outline, "normalizer"),
                  *normalizer = part_at(normalizers, "normalizers", 0);
    const char *stated = bm_json_string(family_setting(w, "pre_tokenizer"));
    bool ignore_merges = bm_json_get_boolean(bm_json_get(outline, "model"), "ignore_merges", false);
    const bm_splitter *splitter = bm_splitter_named(stated);
    if (!stated && !bm_splitter_find(bm_json_get(outline, "pre_tokenizer"), ignore_merges, &splitter, w->err))
        return false;
    const char *names = stated ? stated : splitter ? splitter->names : "default";
    bm_json_put_string(values, BM_GGUF_TOKENIZER "model", "gpt2");
    bm_json_put_string(values, BM_GGUF_TOKENIZER "pre", bm_name_of("%.*s", (int)strcspn(names, " "), names).text);
    if (has_type(normalizer, "NFC"))
        bm_json_put_boolean(values, BM_GGUF_TOKENIZER "normalizer.nfc", true);
    if (normalizer && (!has_type(normalizer, "NFC") || part_at(normalizers, "normalizers", 1)) &&
        !unsound(w, "its tokenizer has a normalizer other than NFC, which GGUF cannot state; choose another format"))
        return false;
    if (splitter)
        return splitter->ignore_merges == ignore_merges || check_whole_words(w, splitter);
    return stated ||
           unsound(w,
                   "its tokenizer's pre_tokenizer is none that bitmill knows llama.cpp to have, so text would be cut "
                   "into other tokens; if llama.cpp has it, give its name as \"pre_tokenizer\" in a --family file "
                   "(docs/gguf-models.md)");
}

/* Spaces become marks and the text may get one in front, by a normalizer or by Metaspace. Nothing else may happen. */
static bool write_piece_rules(writing *w, const bm_json *outline) {
    const bm_json *normalizers = bm_json_get(outline, "normalizer"), *first = part_at(normalizers, "normalizers", 0);
    const bm_json *metaspace = bm_json_get(outline, "pre_tokenizer");
    bool prepends = has_type(first, "Prepend") && bm_equal(bm_json_get_string(first, "prepend"), MARK);
    const bm_json *replace = part_at(normalizers, "normalizers", prepends);
    bool idle = has_type(metaspace, "Split") && /* Gemma's, at spaces, of which none is left */
                bm_equal(bm_json_get_string(bm_json_get(metaspace, "pattern"), "String"), " ") &&
                !bm_json_get_boolean(metaspace, "invert", false);
    bool by_normalizer = (!metaspace || idle) && !part_at(normalizers, "normalizers", prepends + 1U) &&
                         bm_equal(bm_json_get_string(replace, "content"), MARK) &&
                         bm_equal(bm_json_get_string(bm_json_get(replace, "pattern"), "String"), " ");
    bool by_metaspace = !first && has_type(metaspace, "Metaspace") && !bm_json_get_boolean(metaspace, "split", true) &&
                        bm_equal(bm_json_get_string(metaspace, "replacement"), MARK);
    bm_json_put_string(w->metadata->values, BM_GGUF_TOKENIZER "model", "llama");
    bm_json_put_string(w->metadata->values, BM_GGUF_TOKENIZER "pre", "default");
    w->prefixed = prepends || (by_metaspace && !bm_equal(bm_json_get_string(metaspace, "prepend_scheme"), "never"));
    bm_json_put_boolean(w->metadata->values, BM_GGUF_TOKENIZER "add_space_prefix", w->prefixed);
    return by_normalizer || by_metaspace ||
           unsound(w, "its tokenizer does more to text than SentencePiece does, which GGUF cannot state; choose "
                      "another format");
}

/* ---- Tokens that take the spaces beside them ---- */

static bool strips_as_phi3(const bm_json *added) {
    int required = 0;
    for (size_t i = 0; i < bm_json_count(added); i++) {
        const bm_json *token = bm_json_at(added, i);
        const char *text = bm_json_get_string(token, "content");
        bool spared = text && bm_has_word(BM_UNSTRIPPED_TOKENS, text);
        required += spared || bm_equal(text, "</s>");
        if (bm_json_get_boolean(token, "rstrip", false) == spared || bm_json_get_boolean(token, "lstrip", false))
            return false;
    }
    return required == 4;
}

const char *bm_gguf_phi3_mark(const char *name) {
    for (; name && *name; name++)
        if (!strncasecmp(name, "phi3", strlen("phi3")) || !strncasecmp(name, "phi-3", strlen("phi-3")))
            return strchr(name, '3');
    return NULL;
}

static void name_for_stripping(const writing *w, bool strips) {
    bm_name name =
        bm_name_of("%.200s%s", w->model->name, strips && !bm_gguf_phi3_mark(w->model->name) ? " (phi3)" : "");
    for (const char *three; !strips && (three = bm_gguf_phi3_mark(name.text));)
        name = bm_name_of("%.*s_%s", (int)(three - name.text) - (three[-1] == '-'), name.text, three);
    bm_json_put_string(w->metadata->values, "general.name", name.text);
}

/* Stays empty if the model has no template that takes a plain conversation. */
static void render_sample(const writing *w, bm_text *text) {
    static const char SAMPLE[] = "{\"messages\":[{\"role\":\"user\",\"content\":\"a\"},"
                                 "{\"role\":\"assistant\",\"content\":\"b\"},{\"role\":\"user\",\"content\":\"c\"}]}";
    bm_error ignored;
    bm_json *conversation = bm_json_parse(SAMPLE, strlen(SAMPLE), "a conversation", &ignored);
    bm_chat *chat =
        conversation && bm_has_chat_template(w->model->store) ? bm_chat_load(w->model->store, &ignored) : NULL;
    if (chat &&
        !bm_chat_render(chat, &(bm_chat_request){conversation, true, BM_FIXED_DAY, MEMORY_TO_RENDER}, text, &ignored))
        bm_text_clear(text);
    bm_chat_free(chat);
    bm_json_free(conversation);
}

static bool strips_in(const char *text, const char *token, bool left, bool right) {
    for (const char *at = text; *token && (at = strstr(at, token)); at++)
        if ((left && at > text && isspace((unsigned char)at[-1])) ||
            (right && isspace((unsigned char)at[strlen(token)])))
            return true;
    return false;
}

/* A special token that strips does no harm where the chat template puts no space beside it. */
static bool check_added_tokens(const writing *w, const bm_json *added) {
    bool as_phi3 = strips_as_phi3(added), rendered = false;
    const char *fault = NULL;
    bm_text sample = {0};
    name_for_stripping(w, as_phi3);
    for (size_t i = 0; !fault && i < bm_json_count(added); i++) {
        const bm_json *token = bm_json_at(added, i);
        const char *text = bm_json_string(bm_json_get(token, "content")) ? bm_json_get_string(token, "content") : "";
        bool left = bm_json_get_boolean(token, "lstrip", false), right = bm_json_get_boolean(token, "rstrip", false);
        bool strips = (left || right) && !as_phi3;
        if (strips && !rendered)
            render_sample(w, &sample);
        rendered |= strips;
        if (bm_json_get_boolean(token, "single_word", false) ||
            (strips && (!sample.length || strips_in(sample.data, text, left, right) ||
                        !(bm_json_get_boolean(token, "special", false) || bm_glob_match("<|*|>", text)))))
            fault = text;
    }
    bm_text_free(&sample);
    if (rendered && !fault)
        bm_note(w->model->observer, "llama.cpp keeps spaces beside its special tokens, which its own tokenizer strips; "
                                    "its chat template writes none there");
    return !fault ||
           unsound(w, bm_name_of("its token '%.100s' has lstrip, rstrip or single_word set, which GGUF cannot "
                                 "state; choose another format",
                                 fault)
                          .text);
}

/* ---- The vocabulary ---- */

/* Control tokens are never printed, so "<think>" must not be one. */
static bm_token_type type_of(const writing *w, int32_t id, bm_span token) {
    bm_name text = bm_name_of("%.*s", (int)bm_min((int64_t)token.length, 100), token.data);
    if (w->pieces &&
        bm_equal(text.text, bm_json_get_string(bm_json_get(bm_tokenizer_outline(w->tokenizer), "model"), "unk_token")))
        return BM_TOKEN_UNKNOWN;
    if (!bm_tokenizer_is_added(w->tokenizer, id))
        return w->pieces && bm_glob_match("<0x[0-9A-F][0-9A-F]>", text.text) ? BM_TOKEN_BYTE : BM_TOKEN_NORMAL;
    bool barred = bm_glob_match("<|*|>", text.text) || bm_glob_match("<\xEF\xBD\x9C*\xEF\xBD\x9C>", text.text);
    if (bm_json_lists(family_setting(w, "shown_tokens"), text.text))
        return BM_TOKEN_USER;
    if (barred || bm_tokenizer_is_special(w->tokenizer, id))
        return BM_TOKEN_CONTROL;
    return w->pieces && strstr(text.text, MARK) ? BM_TOKEN_NORMAL : BM_TOKEN_USER; /* a user's is printed as it is */
}

/* llama.cpp needs one distinct token for each of the embedding's rows. */
static bool write_tokens(const writing *w) {
    bm_metadata_list *types =
        bm_metadata_add_list(w->metadata, BM_GGUF_TOKENIZER "tokens", BM_META_STRING, w->err)
            ? bm_metadata_add_list(w->metadata, BM_GGUF_TOKENIZER "token_type", BM_META_I32, w->err)
            : NULL;
    if (!types)
        return false;
    bm_metadata_list *tokens = types - 1;
    tokens->count = types->count = w->model->vocabulary;
    for (int32_t id = 0; id < tokens->count; id++) {
        bm_span token = bm_tokenizer_spelling(w->tokenizer, id);
        int32_t type = token.data ? (int32_t)type_of(w, id, token) : BM_TOKEN_UNUSED;
        bm_name filler = token.data ? (bm_name){""} : bm_name_of("[PAD%d]", id);
        while (!token.data && strlen(filler.text) < 100 &&
               bm_tokenizer_find(w->tokenizer, (bm_span){filler.text, strlen(filler.text)}) >= 0)
            filler = bm_name_of("%s_", filler.text);
        bm_metadata_append_string(&tokens->bytes, token.data ? token : (bm_span){filler.text, strlen(filler.text)});
        bm_text_append_bytes(&types->bytes, &type, sizeof type);
    }
    return bm_text_check(&tokens->bytes, w->err) && bm_text_check(&types->bytes, w->err);
}

static bool write_merges(const writing *w) {
    const bm_merges *merges = bm_tokenizer_merges(w->tokenizer);
    bm_metadata_list *list = bm_metadata_add_list(w->metadata, BM_GGUF_TOKENIZER "merges", BM_META_STRING, w->err);
    for (; list && (size_t)list->count < merges->rules.count; list->count++) {
        bm_span left = bm_tokenizer_spelling(w->tokenizer, merges->rules.items[list->count].left);
        bm_span right = bm_tokenizer_spelling(w->tokenizer, merges->rules.items[list->count].right);
        uint64_t length = left.length + 1 + right.length;
        bm_text_append_bytes(&list->bytes, &length, sizeof length);
        bm_text_append_bytes(&list->bytes, left.data, left.length);
        bm_text_append(&list->bytes, " ");
        bm_text_append_bytes(&list->bytes, right.data, right.length);
    }
    return list && bm_text_check(&list->bytes, w->err);
}

/* How many pairs of tokens make this one. */
static size_t count_pairs(const writing *w, int32_t id) {
    bm_span token = bm_tokenizer_spelling(w->tokenizer, id);
    size_t pairs = 0;
    for (size_t cut = 1; cut < token.length && token.length <= BM_LONGEST_PIECE; cut++)
        pairs += bm_tokenizer_find(w->tokenizer, bm_span_between(token, 0, cut)) >= 0 &&
                 bm_tokenizer_find(w->tokenizer, bm_span_from(token, cut)) >= 0;
    return pairs;
}

/* llama.cpp's "gemma4" cuts text at the ends of lines before it merges. */
static bool merges_across_lines(const writing *w) {
    const bm_merges *merges = bm_tokenizer_merges(w->tokenizer);
    for (size_t rank = 0; rank < merges->rules.count; rank++) {
        bm_span left = bm_tokenizer_spelling(w->tokenizer, merges->rules.items[rank].left);
        bm_span right = bm_tokenizer_spelling(w->tokenizer, merges->rules.items[rank].right);
        if (left.length && right.length && (left.data[left.length - 1] == '\n') != (right.data[0] == '\n'))
            return true;
    }
    return false;
}

/* SentencePiece joins the pair that makes the token of the best score. tokenizer.json lists the same pairs in the order
 * of those scores, so a token's first merge gives its score back. */
static bool write_scores(const writing *w) {
    const bm_merges *merges = bm_tokenizer_merges(w->tokenizer);
    bm_metadata_list *list = bm_metadata_add_list(w->metadata, BM_GGUF_TOKENIZER "scores", BM_META_F32, w->err);
    float *scores = list ? bm_allocate_zeroed(w->model->vocabulary, sizeof *scores, w->err) : NULL;
    if (!scores)
        return false;
    for (size_t rank = merges->rules.count; rank-- > 0;)
        if (merges->rules.items[rank].merged < w->model->vocabulary)
            scores[merges->rules.items[rank].merged] = -(float)(rank + 1);
    size_t pairs = 0;
    for (int32_t id = 0; id < w->model->vocabulary; id++)
        pairs += scores[id] < 0 ? count_pairs(w, id) : 0;
    bool by_merges = bm_json_boolean(family_setting(w, "merges_pieces"), false) && !w->prefixed &&
                     bm_tokenizer_begin(w->tokenizer) >= 0 && !merges_across_lines(w);
    list->count = w->model->vocabulary;
    bm_text_append_bytes(&list->bytes, scores, (size_t)list->count * sizeof *scores);
    free(scores);
    if (!bm_text_check(&list->bytes, w->err))
        return false;
    if (by_merges) /* which always starts a text with its first token */
        bm_json_put_string(w->metadata->values, BM_GGUF_TOKENIZER "model", "gemma4");
    return by_merges
               ? write_merges(w)
               : (pairs <= merges->rules.count ||
                  unsound(w, "its tokenizer falls back on bytes, but its merges are not a SentencePiece model's, so "
                             "llama.cpp would cut text otherwise; choose another format"));
}

/* ---- Special tokens ---- */

static int64_t valid_id(const writing *w, int64_t id) {
    return id >= 0 && id < w->model->vocabulary ? id : -1;
}

static const bm_json *listed(const bm_json *one_or_list, size_t index) {
    return bm_json_type_of(one_or_list) == BM_JSON_ARRAY ? bm_json_at(one_or_list, index) : index ? NULL : one_or_list;
}

/* `role` is "bos", "eos", "unk" or "pad". -1 if no file names one. */
static int64_t special_id(const writing *w, const char *role) {
    const bm_json *by_text[] = {w->settings, w->specials}, *config = w->model->store->config;
    const bm_json *by_id[] = {config, bm_text_config(config), w->generation};
    int64_t id = -1;
    for (size_t i = 0; id < 0 && i < BM_COUNT(by_text); i++) {
        const bm_json *token = bm_json_get(by_text[i], bm_name_of("%s_token", role).text);
        token = bm_json_get(token, "content") ? bm_json_get(token, "content") : token;
        id = bm_json_string(token) ? valid_id(w, bm_tokenizer_find(w->tokenizer, bm_span_of_json(token))) : -1;
    }
    for (size_t i = 0; id < 0 && i < BM_COUNT(by_id); i++)
        id = valid_id(w, bm_json_integer(listed(bm_json_get(by_id[i], bm_name_of("%s_token_id", role).text), 0), -1));
    return id;
}

static void put_id(const writing *w, const char *role, int64_t id) {
    if (id >= 0)
        bm_json_put_integer(w->metadata->values, bm_name_of(BM_GGUF_TOKENIZER "%s_token_id", role).text, id);
}

static bool list_stop(const writing *w, int32_t id) {
    static const char KEY[] = BM_GGUF_TOKENIZER "eos_token_ids";
    bm_metadata_list *list = (bm_metadata_list *)bm_metadata_find_list(w->metadata, KEY, BM_META_I32);
    if (!list && !(list = bm_metadata_add_list(w->metadata, KEY, BM_META_I32, w->err)))
        return false;
    bm_text_append_bytes(&list->bytes, &id, sizeof id);
    list->count++;
    return bm_text_check(&list->bytes, w->err);
}

/* A model may end its answers with any of several tokens. llama.cpp has two more places for them. Ollama's own engine
 * has a list, and knows neither those places nor llama.cpp's spellings. */
static bool write_stops(const writing *w, int64_t end) {
    const bm_json *ids = bm_json_get(w->generation, "eos_token_id");
    ids = ids ? ids : bm_json_get(w->model->store->config, "eos_token_id");
    ids = ids ? ids : bm_json_get(bm_text_config(w->model->store->config), "eos_token_id");
    int64_t others[2] = {-1, -1};
    for (size_t i = 0, count = 0; listed(ids, i); i++) {
        int64_t id = valid_id(w, bm_json_integer(listed(ids, i), -1));
        bm_span token = bm_tokenizer_spelling(w->tokenizer, (int32_t)id);
        if (!token.data || id == end || id == others[0] || id == others[1])
            continue;
        if (!list_stop(w, (int32_t)id))
            return false;
        if (bm_has_word(BM_BUILT_IN_STOPS,
                        bm_name_of("%.*s", (int)bm_min((int64_t)token.length, 100), token.data).text))
            continue;
        if (count == BM_COUNT(others))
            return unsound(w, "it has more tokens that end an answer than GGUF has places for; shorten eos_token_id in "
                              "generation_config.json");
        put_id(w, count ? "eom" : "eot", others[count] = id);
        count++;
    }
    return true;
}

/* llama.cpp takes token 11 for a BOS or an EOS that is not stated. */
static bool write_specials(const writing *w) {
    int64_t first = valid_id(w, bm_tokenizer_begin(w->tokenizer)), end = special_id(w, "eos");
    int64_t begin = first >= 0 ? first : special_id(w, "bos");
    put_id(w, "bos", begin >= 0 ? begin : end);
    put_id(w, "eos", end);
    put_id(w, "unknown", special_id(w, "unk"));
    put_id(w, "padding", special_id(w, "pad"));
    bm_json_put_boolean(w->metadata->values, BM_GGUF_TOKENIZER "add_bos_token", first >= 0);
    bm_json_put_boolean(w->metadata->values, BM_GGUF_TOKENIZER "clean_spaces",
                        bm_json_get_boolean(w->settings, "clean_up_tokenization_spaces", false));
    return (end >= 0 || unsound(w, "no file names the token that ends a text, so answers would not end; set "
                                   "eos_token_id in config.json")) &&
           write_stops(w, end);
}

/* ---- Chat templates ---- */

static bool put_template(const writing *w, const char *name, const char *text) {
    if (!name || !text)
        return true;
    bm_name key = bm_equal(name, "default") ? bm_name_of("tokenizer.chat_template")
                                            : bm_name_of("tokenizer.chat_template.%.100s", name);
    if (bm_json_has(w->metadata->values, key.text))
        return true;
    bm_json_put_string(w->metadata->values, key.text, text);
    if (bm_equal(name, "default"))
        return true;
    bm_metadata_list *names =
        (bm_metadata_list *)bm_metadata_find_list(w->metadata, "tokenizer.chat_templates", BM_META_STRING);
    if (!names && !(names = bm_metadata_add_list(w->metadata, "tokenizer.chat_templates", BM_META_STRING, w->err)))
        return false;
    bm_metadata_append_string(&names->bytes, (bm_span){name, (size_t)bm_min((int64_t)strlen(name), 100)});
    names->count++;
    return bm_text_check(&names->bytes, w->err);
}

/* One template, an object of them by name, or a list of {"name", "template"}. */
static bool put_templates(const writing *w, const bm_json *value) {
    bool ok = put_template(w, "default", bm_json_string(value));
    for (bm_json_member m = bm_json_first(value); ok && m.key; m = bm_json_next(m))
        ok = put_template(w, m.key, bm_json_string(m.value));
    for (size_t i = 0; ok && bm_json_at(value, i); i++)
        ok = put_template(w, bm_json_get_string(bm_json_at(value, i), "name"),
                          bm_json_get_string(bm_json_at(value, i), "template"));
    return ok;
}

/* In transformers' order of precedence. */
static bool write_templates(const writing *w) {
    static const char *const FILES[][2] = {{"chat_template.jinja", "default"},
                                           {"additional_chat_templates/tool_use.jinja", "tool_use"}};
    const bm_store *store = w->model->store;
    bm_text text = {0};
    bm_json *json = NULL;
    bool ok = true;
    for (size_t i = 0; ok && i < BM_COUNT(FILES); i++) {
        bm_text_clear(&text);
        ok = !bm_store_has_file(store, FILES[i][0]) ||
             (bm_store_load_text(store, FILES[i][0], LARGEST_TEMPLATE, &text, w->err) &&
              put_template(w, FILES[i][1], bm_text_string(&text)));
    }
    ok = ok && put_templates(w, bm_json_get(w->settings, "chat_template")) &&
         bm_store_load_json(store, "chat_template.json", &json, w->err) &&
         put_templates(w, bm_json_get(json, "chat_template"));
    bm_text_free(&text);
    bm_json_free(json);
    return ok;
}

/* ---- The whole ---- */

static bool write_all(writing *w) {
    const bm_json *outline = bm_tokenizer_outline(w->tokenizer);
    int32_t size = bm_tokenizer_size(w->tokenizer);
    while (size > w->model->vocabulary && bm_tokenizer_is_special(w->tokenizer, size - 1))
        size--; /* such as one for images, which the language model alone does not have */
    w->pieces = bm_json_get_boolean(bm_json_get(outline, "model"), "byte_fallback", false);
    if (size > w->model->vocabulary && !unsound(w, bm_name_of("its tokenizer has %d tokens, and its embedding only "
                                                              "%lld rows; use the tokenizer that it was trained with",
                                                              size, (long long)w->model->vocabulary)
                                                       .text))
        return false;
    return (w->pieces ? write_piece_rules(w, outline) : write_byte_rules(w, outline)) &&
           check_added_tokens(w, bm_json_get(outline, "added_tokens")) && write_tokens(w) &&
           (w->pieces ? write_scores : write_merges)(w) && write_specials(w) && write_templates(w);
}

bool bm_gguf_write_tokenizer(const bm_describing *model, bm_metadata *metadata, bm_error *err) {
    const bm_store *store = model->store;
    writing w = {model, metadata, .err = err};
    if (!bm_tokenizer_file(store) || model->vocabulary > BM_MOST_TOKENS) {
        bm_json_put_string(metadata->values, BM_GGUF_TOKENIZER "model", "none");
        return unsound(&w, "it has no tokenizer.json of a usual size, and a GGUF file holds its tokenizer; copy it "
                           "from the original model");
    }
    bool ok = (w.tokenizer = bm_tokenizer_load(store, err)) &&
              bm_store_load_json(store, "tokenizer_config.json", &w.settings, err) &&
              bm_store_load_json(store, "special_tokens_map.json", &w.specials, err) &&
              bm_store_load_json(store, "generation_config.json", &w.generation, err) && write_all(&w);
    bm_tokenizer_free(w.tokenizer);
    bm_json_free(w.settings);
    bm_json_free(w.specials);
    bm_json_free(w.generation);
    return ok;
}
