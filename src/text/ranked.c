#include "text/ranked.h"

#include "base/sizes.h"

#include <stdio.h>

enum { LONGEST_TOKEN = 1024 }; /* in bytes; finding a token's merges takes the square of its length */

static const char KIMI_FILE[] = "tiktoken.model", TEKKEN_FILE[] = "tekken.json";

/* ---- Tokens ---- */

typedef struct {
    bm_bpe *bpe;
    bm_text pattern; /* that cuts text into words */
    bm_text bytes, spelled, scratch;
} reader;

static bool decode_base64(bm_span text, bm_text *bytes) {
    static const char DIGITS[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    while (text.length && text.data[text.length - 1] == '=')
        text.length--;
    uint32_t bits = 0;
    for (size_t i = 0, held = 0; i < text.length; i++) {
        const char *digit = memchr(DIGITS, text.data[i], sizeof DIGITS - 1);
        if (!digit)
            return false;
        bits = (bits & 0xFF) << 6 | (uint32_t)(digit - DIGITS);
        held += 6;
        if (held >= 8) {
            held -= 8;
            bm_text_append_bytes(bytes, &(unsigned char){(unsigned char)(bits >> held)}, 1);
        }
    }
    return text.length % 4 != 1;
}

static bool add_token(reader *r, bm_span base64, int64_t id, bm_error *err) {
    bm_text_clear(&r->bytes);
    bm_text_clear(&r->spelled);
    if (!decode_base64(base64, &r->bytes) || !r->bytes.length || r->bytes.length > LONGEST_TOKEN)
        return bm_text_check(&r->bytes, err) &&
               bm_fail(err, BITMILL_ERROR_INPUT, "expected a token of 1 to %d bytes, in base64", LONGEST_TOKEN);
    bm_append_spelled(&r->spelled, bm_span_of(&r->bytes));
    return bm_text_check(&r->bytes, err) && bm_text_check(&r->spelled, err) &&
           bm_vocabulary_add(&r->bpe->vocabulary, bm_span_of(&r->spelled), (int32_t)id, err);
}

/* One that has no name is called `prefix`, its id and `suffix`. */
static bool add_special(bm_ranked *ranked, bm_span name, const char *prefix, int32_t id, const char *suffix,
                        bm_error *err) {
    char filler[64];
    if (!name.length)
        name = (bm_span){filler, (size_t)snprintf(filler, sizeof filler, "%s%d%s", prefix, id, suffix)};
    return bm_vocabulary_add(ranked->special, name, id, err);
}

/* ---- Kimi. The file holds only ranks; the rest is in the model's code, which is read but never run. ---- */

enum { KIMI_SPECIAL_TOKENS = 256, LONGEST_CODE = 1 << 20 };

#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}&&[^\\p{Han}]]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}&&[^\\p{Han}]]"
#define ENDING "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"

static const char *const KIMI_BRANCHES[] = {
    "[\\p{Han}]+",
    (LEAD UPPER "*" LOWER "+" ENDING),
    (LEAD UPPER "+" LOWER "*" ENDING),
    "\\p{N}{1,3}",
    " ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*",
    "\\s*[\\r\\n]+",
    "\\s+(?!\\S)",
    "\\s+",
};

/* Each branch is a string of its own there, in this order. */
static bool has_kimi_pattern(const char *code) {
    for (size_t i = 0; code && i < BM_COUNT(KIMI_BRANCHES); i++) {
        char quoted[256];
        int length = snprintf(quoted, sizeof quoted, "\"%s\"", KIMI_BRANCHES[i]);
        code = strstr(code, quoted);
        code = code ? code + length : NULL;
    }
    return code != NULL;
}

/* Other models have a file of this name, and another pattern. Without the code, its name must do. */
static bool is_kimi(const bm_store *store) {
    bm_json *config = NULL;
    bm_text file = {0}, code = {0};
    bm_error unread;
    bm_store_load_json(store, "tokenizer_config.json", &config, &unread);
    const bm_json *classes = bm_json_get(bm_json_get(config, "auto_map"), "AutoTokenizer");
    const char *class = bm_json_string(bm_json_at(classes, 0));
    bool found = class && bm_ends_with(class, ".TikTokenTokenizer");
    if (found) {
        const char *module = bm_after_last(class, '-'); /* it may follow "owner/model--" */
        bm_text_format(&file, "%.*spy", (int)(bm_after_last(module, '.') - module), module);
        const char *name = bm_text_string(&file);
        found = bm_store_has_file(store, name) ? bm_store_load_text(store, name, LONGEST_CODE, &code, &unread) &&
                                                     has_kimi_pattern(bm_text_string(&code))
                                               : bm_equal(name, "tokenization_kimi.py");
    }
    bm_text_free(&file);
    bm_text_free(&code);
    bm_json_free(config);
    return found;
}

static bool read_kimi_ranks(reader *r, bm_span file, bm_error *err) {
    for (bm_span rest = file; bm_cursor_peek(&rest) || rest.length;) {
        const char *space = memchr(rest.data, ' ', rest.length), *start = rest.data;
        bm_span token = {start, space ? (size_t)(space - start) : 0};
        int64_t rank = 0;
        rest = bm_span_from(rest, token.length);
        bool ok = space && bm_cursor_natural(&rest, BM_MOST_TOKENS - KIMI_SPECIAL_TOKENS - 1, &rank)
                      ? add_token(r, token, rank, err)
                      : bm_fail(err, BITMILL_ERROR_INPUT, "expected a token in base64, and its rank");
        if (!ok)
            return bm_fail_within(err, "line %lld", (long long)bm_line_of(file, start));
    }
    return true;
}

/* Special tokens follow the ranks. */
static bool read_kimi(bm_ranked *ranked, reader *r, const bm_store *store, bm_span file, bm_error *err) {
    for (size_t i = 0; i < BM_COUNT(KIMI_BRANCHES); i++)
        bm_text_format(&r->pattern, "%s%s", i ? "|" : "", KIMI_BRANCHES[i]);
    bm_json *config = NULL;
    bool ok = read_kimi_ranks(r, file, err) && bm_store_load_json(store, "tokenizer_config.json", &config, err);
    const bm_json *named = bm_json_get(config, "added_tokens_decoder");
    int32_t first = (int32_t)r->bpe->vocabulary.entries.count;
    int64_t stated = bm_json_first(named).key ? INT64_MAX : first;
    for (bm_json_member m = bm_json_first(named); m.key; m = bm_json_next(m)) {
        int64_t id = INT64_MAX;
        bm_cursor_natural(&(bm_span){m.key, strlen(m.key)}, BM_MOST_TOKENS, &id);
        stated = bm_min(stated, id);
    }
    if (ok && ((size_t)first != r->bpe->vocabulary.token_count || stated >= first + KIMI_SPECIAL_TOKENS))
        ok = bm_fail(err, BITMILL_ERROR_INPUT,
                     "its %zu ranks do not reach the special tokens of tokenizer_config.json; fetch it again",
                     r->bpe->vocabulary.token_count);
    for (int32_t id = first; ok && id < first + KIMI_SPECIAL_TOKENS; id++) {
        char key[16];
        snprintf(key, sizeof key, "%d", id);
        bm_span name = bm_span_of_json(bm_json_get(bm_json_get(named, key), "content"));
        ok = add_special(ranked, name, "<|reserved_token_", id, "|>", err);
    }
    bm_json_free(config);
    return ok;
}

/* ---- Tekken. Special tokens come first, and the ranks after them are cut off at the model's vocabulary. ---- */

/* For the early files, which list none. */
static const char *const TEKKEN_SPECIAL_TOKENS[] = {
    "<unk>",
    "<s>",
    "</s>",
    "[INST]",
    "[/INST]",
    "[AVAILABLE_TOOLS]",
    "[/AVAILABLE_TOOLS]",
    "[TOOL_RESULTS]",
    "[/TOOL_RESULTS]",
    "[TOOL_CALLS]",
    "[IMG]",
    "<pad>",
    "[IMG_BREAK]",
    "[IMG_END]",
    "[PREFIX]",
    "[MIDDLE]",
    "[SUFFIX]",
    "[SYSTEM_PROMPT]",
    "[/SYSTEM_PROMPT]",
    "[TOOL_CONTENT]",
};

static bool read_tekken_special(bm_ranked *ranked, const bm_json *list, int32_t count, bm_error *err) {
    for (int32_t id = 0; id < count; id++) {
        const bm_json *entry = bm_json_at(list, (size_t)id);
        bm_span name = bm_span_of_json(bm_json_get(entry, "token_str"));
        if (!list && id < (int32_t)BM_COUNT(TEKKEN_SPECIAL_TOKENS))
            name = (bm_span){TEKKEN_SPECIAL_TOKENS[id], strlen(TEKKEN_SPECIAL_TOKENS[id])};
        if (entry && bm_json_get_integer(entry, "rank", -1) != id)
            return bm_fail(err, BITMILL_ERROR_INPUT, "special_tokens: expected the rank %d next", id);
        if (!add_special(ranked, name, "<SPECIAL_", id, ">", err))
            return false;
    }
    ranked->begin = bm_vocabulary_id(ranked->special, (bm_span){"<s>", strlen("<s>")});
    return true;
}

static bool read_tekken_ranks(reader *r, bm_span file, int64_t first, int64_t end, bm_error *err) {
    bm_span rest = bm_cursor_member(file, "vocab");
    if (!rest.data)
        return bm_fail(err, BITMILL_ERROR_INPUT, "it has no `vocab`");
    for (int64_t id = first; id < end; id++) {
        bool listed = bm_cursor_take(&rest, id == first ? '[' : ',');
        bm_span entry = bm_cursor_value(&rest), token = {0};
        bm_span bytes = bm_cursor_member(entry, "token_bytes"), number = bm_cursor_member(entry, "rank");
        int64_t rank = -1;
        bool ok = listed && bytes.data && number.data && bm_cursor_string(&bytes, &r->scratch, &token) &&
                          bm_cursor_natural(&number, BM_MOST_TOKENS, &rank) && rank == id - first
                      ? add_token(r, token, id, err)
                      : bm_fail(err, BITMILL_ERROR_INPUT, "expected the rank %lld and its token_bytes",
                                (long long)(id - first));
        if (!ok)
            return bm_fail_within(err, "line %lld: vocab", (long long)bm_line_of(file, rest.data));
    }
    return true;
}

/* Succeeds with NULL if there is no such member. */
static bool parse_member(bm_span file, const char *key, bm_json **item, bm_error *err) {
    bm_span value = bm_cursor_member(file, key);
    return !value.data || (*item = bm_json_parse_item(value, key, err));
}

static bool read_tekken(bm_ranked *ranked, reader *r, bm_span file, bm_error *err) {
    bm_json *configs = NULL, *lists = NULL;
    bool ok = parse_member(file, "config", &configs, err) && parse_member(file, "special_tokens", &lists, err);
    const bm_json *config = bm_json_at(configs, 0);
    const char *pattern = bm_json_get_string(config, "pattern");
    int64_t special = bm_json_get_integer(config, "default_num_special_tokens", -1);
    int64_t size = bm_json_get_integer(config, "default_vocab_size", -1);
    if (ok && (!pattern || special < 0 || size < special || size > BM_MOST_TOKENS))
        ok = bm_fail(err, BITMILL_ERROR_INPUT,
                     "expected a `config` with pattern, default_vocab_size and default_num_special_tokens");
    bm_text_append(&r->pattern, ok ? pattern : "");
    ok = ok && read_tekken_special(ranked, bm_json_at(lists, 0), (int32_t)special, err) &&
         read_tekken_ranks(r, file, special, size, err);
    bm_json_free(configs);
    bm_json_free(lists);
    return ok;
}

/* ---- Either ---- */

static bm_json *new_part(const char *type) {
    bm_json *part = bm_json_new_object();
    bm_json_put_string(part, "type", type);
    return part;
}

static bm_json *outline_of(const char *pattern) {
    bm_json *outline = bm_json_new_object(), *model = bm_json_put(outline, "model", new_part("BPE"));
    bm_json_put_boolean(model, "ignore_merges", true);
    bm_json *sequence = bm_json_put(outline, "pre_tokenizer", new_part("Sequence"));
    bm_json *parts = bm_json_put(sequence, "pretokenizers", bm_json_new_array());
    bm_json *split = bm_json_append(parts, new_part("Split")), *spelling = bm_json_append(parts, new_part("ByteLevel"));
    bm_json_put_string(bm_json_put(split, "pattern", bm_json_new_object()), "Regex", pattern);
    bm_json_put_string(split, "behavior", "Isolated");
    bm_json_put_boolean(spelling, "add_prefix_space", false);
    bm_json_put_boolean(spelling, "use_regex", false);
    bm_json_put(outline, "decoder", new_part("ByteLevel"));
    return outline;
}

const char *bm_ranked_file(const bm_store *store) {
    if (bm_store_has_file(store, TEKKEN_FILE))
        return TEKKEN_FILE;
    return bm_store_has_file(store, KIMI_FILE) && is_kimi(store) ? KIMI_FILE : NULL;
}

bool bm_ranked_read(bm_ranked *ranked, bm_bpe *bpe, const bm_store *store, const char *name, bm_span file,
                    bm_error *err) {
    reader r = {.bpe = bpe};
    ranked->begin = -1;
    bool ok =
        (bm_equal(name, TEKKEN_FILE) ? read_tekken(ranked, &r, file, err) : read_kimi(ranked, &r, store, file, err)) &&
        bm_text_check(&r.pattern, err) &&
        bm_json_check(ranked->outline = outline_of(bm_text_string(&r.pattern)), err) && bm_bpe_merge_by_rank(bpe, err);
    bm_text_free(&r.pattern);
    bm_text_free(&r.bytes);
    bm_text_free(&r.spelled);
    bm_text_free(&r.scratch);
    return ok;
}
