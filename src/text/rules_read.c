/* Each type of normalizer and pre-tokenizer, as the rules that it amounts to. */
#include "base/sizes.h"
#include "text/parts.h"
#include "text/rules.h"

enum { MOST_STEPS = 64 }; /* each is a level of recursion */

static const bm_span SPACE = {" ", 1}, NOTHING = {"", 0};

/* Takes the rule's matcher, whether or not it succeeds. */
static bool add(bm_text_rules *rules, bm_text_rule rule, bm_span text, bm_error *err) {
    bm_text_rule *added = rules->count < MOST_STEPS ? BM_PUSH(rules, err) : NULL;
    if (!added) {
        bm_matcher_free(rule.matcher);
        return rules->count == MOST_STEPS &&
               bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "more than %d steps are not supported", MOST_STEPS);
    }
    *added = rule;
    bm_text_append_bytes(&added->text, text.data, text.length);
    return bm_text_check(&added->text, err);
}

static bool add_replace(bm_text_rules *rules, bm_matcher *matcher, bm_span replacement, bm_error *err) {
    return matcher && add(rules, (bm_text_rule){.kind = BM_TEXT_RULE_REPLACE, .matcher = matcher}, replacement, err);
}

static bool add_prefix(bm_text_rules *rules, bm_span prefix, bm_prefix_behavior behavior, bm_error *err) {
    return add(rules, (bm_text_rule){.kind = BM_TEXT_RULE_PREFIX, .prefix = behavior}, prefix, err);
}

static bool add_split(bm_text_rules *rules, bm_matcher *matcher, bm_split_behavior behavior, bool inverted,
                      bm_error *err) {
    bm_text_rule rule = {.kind = BM_TEXT_RULE_SPLIT, .matcher = matcher, .split = behavior, .inverted = inverted};
    return matcher && add(rules, rule, NOTHING, err);
}

/* ---- Normalizers ---- */

static bool read_normal_form(void *rules, const bm_json *part, bm_error *err) {
    const char *form = bm_json_get_string(part, "type");
    bm_text_rule rule = {.kind = BM_TEXT_RULE_NORMALIZE,
                         .composed = bm_ends_with(form, "C"),
                         .compatibility = bm_starts_with(form, "NFK")};
    return add(rules, rule, NOTHING, err);
}

static bool read_prepend(void *rules, const bm_json *part, bm_error *err) {
    return add_prefix(rules, bm_span_of_json(bm_json_get(part, "prepend")), BM_PREFIX_ALWAYS, err);
}

static bool read_replace(void *rules, const bm_json *part, bm_error *err) {
    bm_span content = bm_span_of_json(bm_json_get(part, "content"));
    return add_replace(rules, bm_matcher_read(bm_json_get(part, "pattern"), err), content, err);
}

bool bm_normalizer_read(bm_text_rules *rules, const bm_json *json, bm_error *err) {
    static const bm_part_type TYPES[] = {
        {"NFC", read_normal_form},  {"NFD", read_normal_form}, {"NFKC", read_normal_form},
        {"NFKD", read_normal_form}, {"Prepend", read_prepend}, {"Replace", read_replace},
    };
    return bm_parts_read(&(bm_part_kind){"normalizer", "normalizers", TYPES, BM_COUNT(TYPES)}, json, rules, err);
}

/* ---- Pre-tokenizers ---- */

static bool read_behavior(const bm_json *part, bm_split_behavior *behavior, bm_error *err) {
    static const char *const NAMES[] = {
        [BM_SPLIT_REMOVED] = "Removed",       [BM_SPLIT_WITH_PREVIOUS] = "MergedWithPrevious",
        [BM_SPLIT_ISOLATED] = "Isolated",     [BM_SPLIT_WITH_NEXT] = "MergedWithNext",
        [BM_SPLIT_CONTIGUOUS] = "Contiguous",
    };
    const char *name = bm_json_get_string(part, "behavior");
    *behavior = BM_SPLIT_ISOLATED;
    for (size_t i = 0; name && i < BM_COUNT(NAMES); i++) {
        *behavior = (bm_split_behavior)i;
        if (bm_equal(name, NAMES[i]))
            return true;
    }
    return !name || bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "the behavior '%s' is not supported", name);
}

static bool read_split(void *rules, const bm_json *part, bm_error *err) {
    bm_split_behavior behavior = BM_SPLIT_ISOLATED;
    return read_behavior(part, &behavior, err) && add_split(rules, bm_matcher_read(bm_json_get(part, "pattern"), err),
                                                            behavior, bm_json_get_boolean(part, "invert", false), err);
}

static bool read_punctuation(void *rules, const bm_json *part, bm_error *err) {
    bm_split_behavior behavior = BM_SPLIT_ISOLATED;
    return read_behavior(part, &behavior, err) &&
           add_split(rules, bm_matcher_regex("[\\p{P}$+<=>^`|~]", err), behavior, false, err);
}

static bool read_digits(void *rules, const bm_json *part, bm_error *err) {
    static const char NUMERIC[] = "[\\p{N}\\x{11DE0}-\\x{11DE9}\\x{16FF4}-\\x{16FF6}]"; /* as of Unicode 17 */
    bool individual = bm_json_get_boolean(part, "individual_digits", false);
    return add_split(rules, bm_matcher_regex(NUMERIC, err), individual ? BM_SPLIT_ISOLATED : BM_SPLIT_CONTIGUOUS, false,
                     err);
}

static bool read_byte_level(void *rules, const bm_json *part, bm_error *err) {
    static const char GPT2[] = "'(?:[stmd]|re|ve|ll)| ?(?:\\p{L}+|\\p{N}+|[^\\s\\p{L}\\p{N}]+)|\\s+(?!\\S)|\\s+";
    if (bm_json_get_boolean(part, "add_prefix_space", true) && !add_prefix(rules, SPACE, BM_PREFIX_IF_ABSENT, err))
        return false;
    if (bm_json_get_boolean(part, "use_regex", true) &&
        !add_split(rules, bm_matcher_regex(GPT2, err), BM_SPLIT_ISOLATED, false, err))
        return false;
    return add(rules, (bm_text_rule){.kind = BM_TEXT_RULE_SPELL_BYTES}, NOTHING, err);
}

bool bm_metaspace_read(bm_metaspace *metaspace, const bm_json *json, bm_error *err) {
    const char *scheme = bm_json_get_string(json, "prepend_scheme");
    *metaspace = (bm_metaspace){
        .mark = bm_span_of_json(bm_json_get(json, "replacement")),
        .prefixed = bm_json_get_boolean(json, "add_prefix_space", true) && !bm_equal(scheme, "never"),
        .first_only = bm_equal(scheme, "first"),
        .split = bm_json_get_boolean(json, "split", true),
    };
    if (scheme && !bm_has_word("always first never", scheme))
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "the prepend_scheme '%s' is not supported", scheme);
    return metaspace->mark.length || bm_fail(err, BITMILL_ERROR_INPUT, "it has no `replacement`");
}

static bool read_metaspace(void *rules, const bm_json *part, bm_error *err) {
    bm_metaspace m;
    if (!bm_metaspace_read(&m, part, err) || !add_replace(rules, bm_matcher_literal(SPACE, err), m.mark, err))
        return false;
    if (m.prefixed && !add_prefix(rules, m.mark, m.first_only ? BM_PREFIX_FIRST_IF_ABSENT : BM_PREFIX_IF_ABSENT, err))
        return false;
    return !m.split || add_split(rules, bm_matcher_literal(m.mark, err), BM_SPLIT_WITH_NEXT, false, err);
}

bool bm_pre_tokenizer_read(bm_text_rules *rules, const bm_json *json, bm_error *err) {
    static const bm_part_type TYPES[] = {
        {"ByteLevel", read_byte_level}, {"Metaspace", read_metaspace},     {"Split", read_split},
        {"Digits", read_digits},        {"Punctuation", read_punctuation},
    };
    return bm_parts_read(&(bm_part_kind){"pre-tokenizer", "pretokenizers", TYPES, BM_COUNT(TYPES)}, json, rules, err);
}
