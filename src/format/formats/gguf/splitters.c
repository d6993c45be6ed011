/* Publishers spell one rule in many ways, so rules are compared by what they do to a text that is made to tell them
 * apart. */
#include "format/formats/gguf/splitters.h"

#include "base/sizes.h"
#include "text/rules.h"

#define ENDINGS "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define SIGNS "| ?[^\\s\\p{L}\\p{N}]+"
#define LAST_SPACES "|\\s+(?!\\S)|\\s+"
#define SPACES "|\\s*[\\r\\n]+" LAST_SPACES
#define GPT2 "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+" SIGNS LAST_SPACES
#define LETTERS(digits) ENDINGS "|" LEAD "\\p{L}+|" digits SIGNS "[\\r\\n]*" SPACES

/* Words end where the case changes. `also` narrows both classes of letters. */
#define UPPER(also) "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}" also "]"
#define LOWER(also) "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}" also "]"
#define CASED(also, end) LEAD UPPER(also) "*" LOWER(also) "+" end "|" LEAD UPPER(also) "+" LOWER(also) "*" end
#define O200K CASED("", ENDINGS "?") "|\\p{N}{1,3}" SIGNS "[\\r\\n/]*" SPACES

#define HAN_AND_KANA "\\x{4E00}-\\x{9FA5}\\x{3040}-\\x{30FF}"
#define OTHER_ASIAN                                                                                                    \
    "\\x{9FA6}-\\x{9FFF}\\x{3400}-\\x{4DBF}\\x{F900}-\\x{FAFF}\\x{FF65}-\\x{FF9F}\\x{2F00}-\\x{2FDF}\\x{E40}-\\x{EFF}" \
    "\\x{1780}-\\x{17FF}\\x{1000}-\\x{109F}\\x{AA60}-\\x{AA7F}\\x{A9E0}-\\x{A9FF}\\x{AC00}-\\x{D7AF}\\x{1100}-\\x{"    \
    "11FF}"
#define DEEPSEEK_V3 \
    "[!-/:-@\\[-`{-~][A-Za-z]+|[^\\r\\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\\r\\n]*" SPACES
#define WIDE_SIGNS                                                                               \
    "\\x{FF01}\\x{2026}\\x{201C}\\x{201D}\\x{2018}\\x{2019}\\x{2014}\\x{FF1A}\\x{FF1B}\\x{FF0C}" \
    "\\x{3001}-\\x{303F}\\x{FE30}-\\x{FE4F}"
#define ASIAN_RUNS "[\\x{800}-\\x{9FA5}\\x{AC00}-\\x{D7FF}]+"

static const bm_splitter SPLITTERS[] = {
    {"gpt-2 mpt olmo exaone4 phi-2 mellum trillion granite-docling", {GPT2}, false},
    {"smollm refact starcoder command-r exaone", {"\\p{N}", GPT2}, false},
    {"llama-bpe llama3 llama-v3 lfm2 falcon3 falcon-h1 glm5", {LETTERS("\\p{N}{1,3}")}, true},
    {"dbrx smaug-bpe glm4 chatglm-bpe", {LETTERS("\\p{N}{1,3}")}, false},
    {"qwen2 deepseek-r1-qwen stablelm2 hunyuan solar-open bailingmoe2 bailingmoe llada-moe",
     {LETTERS("\\p{N}")},
     false},
    {"qwen35", {ENDINGS "|" LEAD "[\\p{L}\\p{M}]+|\\p{N}| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*" SPACES}, false},
    {"tekken pixtral", {CASED("", "") "|\\p{N}" SIGNS "[\\r\\n/]*" SPACES}, true},
    {"gpt-4o llama4 minimax-m2", {O200K}, false},
    {"kimi-k2", {"\\p{Han}+|" CASED("&&[^\\p{Han}]", ENDINGS "?") "|\\p{N}{1,3}" SIGNS "[\\r\\n]*" SPACES}, false},
    {"deepseek-v3 hunyuan-dense joyai-llm", {"\\p{N}{1,3}", "[" HAN_AND_KANA "]+", DEEPSEEK_V3}, false},
    {"afmoe",
     {"\\p{N}+", "\\A\\p{N}{1,2}(?=(?:\\p{N}{3})+\\z)", "\\p{N}{3}", "[" HAN_AND_KANA OTHER_ASIAN "]+", DEEPSEEK_V3},
     false},
    {"deepseek-llm",
     {"[\\r\\n]", "\\s?[\\p{Lu}\\p{Ll}\\p{Lt}]+",
      "\\s?[!-/:-~\\x{FF01}-\\x{FF0F}\\x{FF1A}-\\x{FF5E}\\x{2018}-\\x{201F}\\x{3000}-\\x{3002}]+", "\\s+$", ASIAN_RUNS,
      "\\p{N}"},
     false},
    {"deepseek-coder", {"[\\r\\n]", "\\s?\\p{L}+", "\\s?\\p{P}+", ASIAN_RUNS, "\\p{N}"}, false},
    {"seed-coder", {ENDINGS "|" LEAD "\\p{L}+|\\p{N}" SIGNS SPACES}, false},
    {"exaone-moe",
     {ENDINGS "|" LEAD "(?:\\p{L}\\p{M}*(?: \\p{L}\\p{M}*)*)+|\\p{N}" SIGNS "[\\r\\n/]?|\\s*[\\r\\n]" LAST_SPACES},
     false},
    {"youtu",
     {"[\\x{AC00}-\\x{D7A3}\\x{3131}-\\x{318E}]+|[" WIDE_SIGNS "]+|[\\x{3105}-\\x{312F}]+|[" HAN_AND_KANA "]+",
      CASED("", ENDINGS "?") "|\\p{N}" SIGNS "[\\r\\n/]*" SPACES},
     true},
    {"falcon", {"[\\p{P}$+<=>^~|`]+", GPT2, "[0-9][0-9][0-9]"}, false},
};

const bm_splitter *bm_splitter_named(const char *name) {
    for (size_t i = 0; name && i < BM_COUNT(SPLITTERS); i++)
        if (bm_has_word(SPLITTERS[i].names, name))
            return &SPLITTERS[i];
    return NULL;
}

static bm_json *append_part(bm_json *parts, const char *type) {
    bm_json *part = bm_json_append(parts, bm_json_new_object());
    bm_json_put_string(part, "type", type);
    return part;
}

bm_json *bm_splitter_as_json(const bm_splitter *splitter) {
    bm_json *sequence = bm_json_new_object();
    bm_json_put_string(sequence, "type", "Sequence");
    bm_json *parts = bm_json_put(sequence, "pretokenizers", bm_json_new_array());
    for (size_t i = 0; i < BM_COUNT(splitter->patterns) && splitter->patterns[i]; i++) {
        bm_json *split = append_part(parts, "Split");
        bm_json_put_string(bm_json_put(split, "pattern", bm_json_new_object()), "Regex", splitter->patterns[i]);
        bm_json_put_string(split, "behavior", "Isolated");
        bm_json_put_boolean(split, "invert", false);
    }
    bm_json *bytes = append_part(parts, "ByteLevel");
    bm_json_put_boolean(bytes, "add_prefix_space", false);
    bm_json_put_boolean(bytes, "trim_offsets", false);
    bm_json_put_boolean(bytes, "use_regex", false);
    return sequence;
}

/* ---- Comparing ---- */

enum { LINES = 400, RUNS_IN_A_LINE = 12, LONGEST_RUN = 11 };

/* Something of each class that a rule may know. */
static const char *const SAMPLES[] = {
    " ",    " ",   " ",  " ",  "\n", "\n", "\r", "\t", "\u00A0", "\u3000", "a",      "word",  "Q",
    "Word", "é",   "É",  "я",  "Ж",  "ß",  "ǅ",  "ب",  "क",      "\u0301", "\u093F", "中",    "の",
    "カ",   "한",  "เ",  "ｶ",  "7",  "7",  "40", "٣",  "'",      "'s",     "'T",     "'re",   "'VE",
    "'m",   "'ll", "'d", ".",  ",",  "!",  "-",  "_",  "/",      "(",      "\"",     "$",     "+",
    "<",    "|",   "`",  "\\", "@",  "。", "，", "“",  "€",      "—",      "🙂",   "\u200D"};

/* The same on every call. */
static void make_line(uint32_t *seed, bm_text *line) {
    bm_text_clear(line);
    for (int run = 0; run < RUNS_IN_A_LINE; run++) {
        *seed = *seed * 1664525 + 1013904223;
        const char *sample = SAMPLES[(*seed >> 8) % BM_COUNT(SAMPLES)];
        for (uint32_t count = *seed >> 30 ? 1 : 2 + (*seed >> 20) % LONGEST_RUN; count > 0; count--)
            bm_text_append(line, sample);
    }
}

static bool take_word(void *context, bm_segment word, bm_error *err) {
    bm_text_append_bytes(context, word.text.data, word.text.length);
    bm_text_repeat(context, 0, 1);
    return bm_text_check(context, err);
}

/* The last line is `own_text`, in which a pattern finds any words that it spells out. */
static bool cut_alike(bm_text_rules rules[2], const bm_text *own_text, bool *alike, bm_error *err) {
    bm_text line = {0}, words[2] = {{0}};
    uint32_t seed = 1;
    bool ok = *alike = true;
    for (int i = 0; ok && *alike && i <= LINES; i++) {
        make_line(&seed, &line);
        for (size_t side = 0; ok && side < BM_COUNT(words); side++) {
            bm_text_clear(&words[side]);
            bm_segment text = {bm_span_of(i < LINES ? &line : own_text), true};
            ok = bm_text_check(&line, err) && bm_text_rules_run(&rules[side], text, take_word, &words[side], err);
        }
        *alike = bm_span_equal(bm_span_of(&words[0]), bm_span_of(&words[1]));
    }
    bm_text_free(&line);
    bm_text_free(&words[0]);
    bm_text_free(&words[1]);
    return ok;
}

bool bm_splitter_find(const bm_json *pre_tokenizer, bool ignore_merges, const bm_splitter **found, bm_error *err) {
    bm_text_rules rules[2] = {{0}};
    bm_text own_text = {0};
    *found = NULL;
    if (!pre_tokenizer)
        return true;
    bool ok = bm_pre_tokenizer_read(&rules[0], pre_tokenizer, err) &&
              bm_json_write(pre_tokenizer, (bm_json_style){.ascii = true}, &own_text, err);
    for (size_t i = 0; i < own_text.length; i++)
        own_text.data[i] = (char)(strchr("\"|()", own_text.data[i]) ? '\n' : own_text.data[i]);
    for (const bm_splitter *row = SPLITTERS; ok && row < SPLITTERS + BM_COUNT(SPLITTERS); row++) {
        if (*found && ((*found)->ignore_merges == ignore_merges || row->ignore_merges != ignore_merges))
            continue;
        bm_json *json = bm_splitter_as_json(row);
        bool alike = false;
        ok = bm_json_check(json, err) && bm_pre_tokenizer_read(&rules[1], json, err) &&
             cut_alike(rules, &own_text, &alike, err);
        *found = alike ? row : *found;
        bm_text_rules_free(&rules[1]);
        rules[1] = (bm_text_rules){0};
        bm_json_free(json);
    }
    bm_text_rules_free(&rules[0]);
    bm_text_free(&own_text);
    return ok;
}
