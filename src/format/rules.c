#include "format/rules.h"

#include "base/sizes.h"

#include <ctype.h>

#include <stdlib.h>

enum { EXPRESSION = BM_MATCH_SEARCH | BM_MATCH_START };

static void add_trigrams(bm_trigrams *set, const char *text, size_t length) {
    uint32_t window = 0;
    for (size_t i = 0; i < length; i++) {
        window = (window << 8 | (unsigned char)text[i]) & 0xffffff;
        uint32_t bit = window * 0x9e3779b1U >> 24;
        set->bits[bit / 64] |= (uint64_t)(i >= 2) << bit % 64;
    }
}

static bool covers(const bm_trigrams *has, const bm_trigrams *needs) {
    return !((needs->bits[0] & ~has->bits[0]) | (needs->bits[1] & ~has->bits[1]) | (needs->bits[2] & ~has->bits[2]) |
             (needs->bits[3] & ~has->bits[3]));
}

static bm_trigrams glob_needs(const char *glob) {
    bm_trigrams needs = {{0}};
    for (const char *at = glob;; at++) {
        size_t length = strcspn(at, "*?[");
        add_trigrams(&needs, at, length);
        at += length;
        if (!*at || *at == '[')
            return needs;
    }
}

/* From the literal text before the expression's first group, set or count. Any alternative could bypass that text. */
static bm_trigrams expression_needs(const char *expression) {
    bm_trigrams needs = {{0}};
    char run[256];
    size_t length = 0;
    for (const char *at = strchr(expression, '|') ? "" : expression;; at++) {
        bool escaped = *at == '\\' && ispunct((unsigned char)at[1]);
        at += escaped;
        if (length < sizeof run && (escaped || isalnum((unsigned char)*at) || *at == '_')) {
            run[length++] = *at;
            continue;
        }
        bool optional = *at && strchr("*?{(\\", *at); /* a comment or an empty quotation may precede a count */
        add_trigrams(&needs, run, length - (optional && length));
        length = 0;
        if (!*at || strchr("([{\\", *at))
            return needs;
    }
}

static bool add_pattern(bm_rules *rules, bm_rule *rule, bm_error *err) {
    if (rule->matching & EXPRESSION && !(rule->regex = bm_regex_compile(rule->text, err)))
        return false;
    bm_pattern *pattern = BM_PUSH(&rules->patterns, err);
    if (pattern)
        *pattern = (bm_pattern){rule->regex ? expression_needs(rule->text) : glob_needs(rule->text),
                                (size_t)(rule - rules->list.items)};
    return pattern;
}

bm_rule *bm_rules_add(bm_rules *rules, const char *key, size_t marker, unsigned matching, bm_scheme scheme,
                      bm_error *err) {
    int64_t earlier = bm_map_get(&rules->by_text, key);
    bm_rule *rule = earlier >= 0 ? &rules->list.items[earlier] : BM_PUSH(&rules->list, err);
    if (!rule)
        return NULL;
    rule->scheme = scheme;
    if (earlier >= 0)
        return rule;
    if (!strpbrk(key, "*?["))
        matching &= ~(unsigned)BM_MATCH_GLOB;
    *rule = (bm_rule){.key = key, .text = key + marker, .matching = matching, .scheme = scheme};
    rules->has_segments |= (matching & BM_MATCH_SEGMENTS) != 0;
    bool ok = bm_map_put(&rules->by_text, key, (int64_t)rules->list.count - 1, err) &&
              (matching <= BM_MATCH_SEGMENTS || add_pattern(rules, rule, err));
    return ok ? rule : NULL;
}

void bm_rules_free(bm_rules *rules) {
    for (size_t i = 0; i < rules->list.count; i++)
        bm_regex_free(rules->list.items[i].regex);
    free(rules->list.items);
    free(rules->patterns.items);
    bm_map_free(&rules->by_text);
}

static bm_rule *spelled(bm_rules *rules, const char *text, size_t length) {
    int64_t index = bm_map_get_prefix(&rules->by_text, text, length);
    return index >= 0 && !rules->list.items[index].retired ? &rules->list.items[index] : NULL;
}

bm_rule *bm_rules_named(bm_rules *rules, const char *name) {
    bm_rule *rule = name ? spelled(rules, name, strlen(name)) : NULL;
    if (rule)
        rule->matched = true;
    return rule;
}

static bm_rule *prefer(const bm_rules *rules, bm_rule *best, bm_rule *rule) {
    rule->matched = true;
    bool by_key = rules->alphabetical && !(rules->habits & BM_IN_FILE_ORDER);
    return !best || (by_key ? strcmp(rule->key, best->key) < 0 : rule < best) ? rule : best;
}

static bm_rule *find_segments(bm_rules *rules, const char *name) {
    bm_rule *best = NULL;
    for (const char *start = name; *start; start += strcspn(start, "."), start += *start != 0) {
        for (const char *end = start; *end; end += *end != 0) {
            end += strcspn(end, ".");
            bm_rule *rule = spelled(rules, start, (size_t)(end - start));
            if (rule && rule->matching & BM_MATCH_SEGMENTS && !(*end && rules->habits & BM_LITERAL_ENDINGS))
                best = prefer(rules, best, rule);
        }
    }
    return best;
}

static bool holds_segments(const char *name, const char *text, bool at_end) {
    size_t length = strlen(text);
    for (const char *at = strstr(name, text); at && length; at = strstr(at + 1, text))
        if ((at == name || at[-1] == '.') && (!at[length] || (at[length] == '.' && !at_end)))
            return true;
    return false;
}

static bool pattern_matches(const bm_rule *rule, unsigned habits, const char *name) {
    if (habits & BM_LITERAL_ENDINGS && !strpbrk(rule->text, BM_REGEX_SPECIALS))
        return holds_segments(name, rule->text, true);
    if (rule->regex)
        return rule->matching & BM_MATCH_START ? bm_regex_match(rule->regex, name) : bm_regex_search(rule->regex, name);
    if (rule->matching & BM_MATCH_SUBSTRING &&
        (habits & BM_WHOLE_SEGMENTS ? holds_segments(name, rule->text, false) : strstr(name, rule->text) != NULL))
        return true;
    return rule->matching & BM_MATCH_GLOB && bm_glob_match(rule->text, name);
}

bm_rule *bm_rules_find(bm_rules *rules, const char *name) {
    if (!name || !rules->list.count)
        return NULL;
    bm_rule *best = rules->has_segments ? find_segments(rules, name) : NULL;
    bm_trigrams has = {{0}};
    add_trigrams(&has, name, rules->patterns.count ? strlen(name) : 0);
    for (size_t i = 0; i < rules->patterns.count; i++) {
        const bm_pattern *pattern = &rules->patterns.items[i];
        bm_rule *rule = &rules->list.items[pattern->rule];
        if (covers(&has, &pattern->needs) && !rule->retired && pattern_matches(rule, rules->habits, name))
            best = prefer(rules, best, rule);
    }
    bm_rule *named = bm_rules_named(rules, name);
    return !named ? best : rules->habits & BM_IN_FILE_ORDER ? prefer(rules, best, named) : named;
}

typedef struct {
    bm_rules *rules;
    bool turn; /* also try the multimodal prefix as vLLM's models hold it, or the reverse */
    bm_rule *found;
} search;

static bm_rule *find_spelling(const search *state, const char *name, bool exactly) {
    static const char *const PREFIXES[] = {"model.language_model.", "language_model.model."};
    bm_rule *(*find)(bm_rules *, const char *) = exactly ? bm_rules_named : bm_rules_find;
    bm_rule *rule = find(state->rules, name);
    for (int i = 0; name && state->turn && i < 2; i++) {
        if (!bm_starts_with(name, PREFIXES[i]))
            continue;
        char turned[sizeof(bm_name)]; /* the two are of one length */
        size_t length = strnlen(name, sizeof turned - 1);
        memcpy(turned, name, length);
        memcpy(turned, PREFIXES[!i], strlen(PREFIXES[i]));
        turned[length] = 0;
        bm_rule *other = find(state->rules, turned);
        rule = rule ? rule : other;
    }
    return rule;
}

static bool keep_widest(const char *name, void *context) {
    search *state = context;
    bm_rule *rule = find_spelling(state, name, false);
    if (rule && (!state->found || bm_scheme_width(rule->scheme) > bm_scheme_width(state->found->scheme)))
        state->found = rule;
    return false;
}

bm_rule *bm_rules_find_own(bm_rules *rules, const bm_module *module) {
    search state = {rules, false, NULL};
    if (rules->list.count)
        bm_module_any_name(module, keep_widest, &state);
    return state.found;
}

static void offer(search *state, const char *name, bool exactly) {
    bm_rule *rule = find_spelling(state, name, exactly);
    state->found = state->found ? state->found : rule;
}

static void offer_experts(search *state, const bm_module *module) {
    unsigned habits = state->rules->habits;
    if (!(habits & BM_NO_SINGLE_EXPERTS))
        bm_module_any_name(module, keep_widest, state);
    if (module->stack && !(habits & (BM_NO_SINGLE_EXPERTS | BM_NO_BLOCKS))) {
        offer(state, module->name, false);
        offer(state, module->stacked, false);
    }
    if (!(habits & BM_NO_BLOCKS))
        offer(state, module->block, false);
}

bm_rule *bm_rules_find_any(bm_rules *rules, const bm_module *module) {
    search state = {rules, true, NULL};
    unsigned habits = module->fused ? rules->habits : 0;
    if (rules->list.count && module->block) {
        offer_experts(&state, module);
    } else if (rules->list.count) {
        if (habits & BM_FUSED_FIRST)
            offer(&state, module->fused, false);
        if (!(habits & BM_NO_MEMBERS))
            offer(&state, module->name, habits & BM_NO_MEMBER_PATTERNS);
        offer(&state, module->fused, habits & BM_NO_FUSED_PATTERNS);
        offer(&state, module->fused_alias, false);
        offer(&state, module->role == BM_ROLE_HEAD ? "lm_head" : NULL, false);
    }
    return state.found;
}
