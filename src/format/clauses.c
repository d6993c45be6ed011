#include "format/clauses.h"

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

static bool add_pattern(bm_clauses *clauses, bm_clause *clause, bm_error *err) {
    if (clause->matching & EXPRESSION && !(clause->regex = bm_regex_compile(clause->text, err)))
        return false;
    bm_pattern *pattern = BM_PUSH(&clauses->patterns, err);
    if (pattern)
        *pattern = (bm_pattern){clause->regex ? expression_needs(clause->text) : glob_needs(clause->text),
                                (size_t)(clause - clauses->list.items)};
    return pattern;
}

bm_clause *bm_clauses_add(bm_clauses *clauses, const char *key, size_t marker, unsigned matching, bm_scheme scheme,
                          bm_error *err) {
    int64_t earlier = bm_map_get(&clauses->by_text, key);
    bm_clause *clause = earlier >= 0 ? &clauses->list.items[earlier] : BM_PUSH(&clauses->list, err);
    if (!clause)
        return NULL;
    clause->scheme = scheme;
    if (earlier >= 0)
        return clause;
    if (!strpbrk(key, "*?["))
        matching &= ~(unsigned)BM_MATCH_GLOB;
    *clause = (bm_clause){.key = key, .text = key + marker, .matching = matching, .scheme = scheme};
    clauses->has_segments |= (matching & BM_MATCH_SEGMENTS) != 0;
    bool ok = bm_map_put(&clauses->by_text, key, (int64_t)clauses->list.count - 1, err) &&
              (matching <= BM_MATCH_SEGMENTS || add_pattern(clauses, clause, err));
    return ok ? clause : NULL;
}

void bm_clauses_free(bm_clauses *clauses) {
    for (size_t i = 0; i < clauses->list.count; i++)
        bm_regex_free(clauses->list.items[i].regex);
    free(clauses->list.items);
    free(clauses->patterns.items);
    bm_map_free(&clauses->by_text);
}

static bm_clause *spelled(bm_clauses *clauses, const char *text, size_t length) {
    int64_t index = bm_map_get_prefix(&clauses->by_text, text, length);
    return index >= 0 && !clauses->list.items[index].retired ? &clauses->list.items[index] : NULL;
}

bm_clause *bm_clauses_named(bm_clauses *clauses, const char *name) {
    bm_clause *clause = name ? spelled(clauses, name, strlen(name)) : NULL;
    if (clause)
        clause->matched = true;
    return clause;
}

static bm_clause *prefer(const bm_clauses *clauses, bm_clause *best, bm_clause *clause) {
    clause->matched = true;
    bool by_key = clauses->alphabetical && !(clauses->habits & BM_IN_FILE_ORDER);
    return !best || (by_key ? strcmp(clause->key, best->key) < 0 : clause < best) ? clause : best;
}

static bm_clause *find_segments(bm_clauses *clauses, const char *name) {
    bm_clause *best = NULL;
    for (const char *start = name; *start; start += strcspn(start, "."), start += *start != 0) {
        for (const char *end = start; *end; end += *end != 0) {
            end += strcspn(end, ".");
            bm_clause *clause = spelled(clauses, start, (size_t)(end - start));
            if (clause && clause->matching & BM_MATCH_SEGMENTS && !(*end && clauses->habits & BM_LITERAL_ENDINGS))
                best = prefer(clauses, best, clause);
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

static bool pattern_matches(const bm_clause *clause, unsigned habits, const char *name) {
    if (habits & BM_LITERAL_ENDINGS && !strpbrk(clause->text, BM_REGEX_SPECIALS))
        return holds_segments(name, clause->text, true);
    if (clause->regex)
        return clause->matching & BM_MATCH_START ? bm_regex_match(clause->regex, name)
                                                 : bm_regex_search(clause->regex, name);
    if (clause->matching & BM_MATCH_SUBSTRING &&
        (habits & BM_WHOLE_SEGMENTS ? holds_segments(name, clause->text, false) : strstr(name, clause->text) != NULL))
        return true;
    return clause->matching & BM_MATCH_GLOB && bm_glob_match(clause->text, name);
}

bm_clause *bm_clauses_find(bm_clauses *clauses, const char *name) {
    if (!name || !clauses->list.count)
        return NULL;
    bm_clause *best = clauses->has_segments ? find_segments(clauses, name) : NULL;
    bm_trigrams has = {{0}};
    add_trigrams(&has, name, clauses->patterns.count ? strlen(name) : 0);
    for (size_t i = 0; i < clauses->patterns.count; i++) {
        const bm_pattern *pattern = &clauses->patterns.items[i];
        bm_clause *clause = &clauses->list.items[pattern->clause];
        if (covers(&has, &pattern->needs) && !clause->retired && pattern_matches(clause, clauses->habits, name))
            best = prefer(clauses, best, clause);
    }
    bm_clause *named = bm_clauses_named(clauses, name);
    return !named ? best : clauses->habits & BM_IN_FILE_ORDER ? prefer(clauses, best, named) : named;
}

typedef struct {
    bm_clauses *clauses;
    bool turn; /* also try the multimodal prefix as vLLM's models hold it, or the reverse */
    bm_clause *found;
} search;

static bm_clause *find_spelling(const search *state, const char *name, bool exactly) {
    static const char *const PREFIXES[] = {"model.language_model.", "language_model.model."};
    bm_clause *(*find)(bm_clauses *, const char *) = exactly ? bm_clauses_named : bm_clauses_find;
    bm_clause *clause = find(state->clauses, name);
    for (int i = 0; name && state->turn && i < 2; i++) {
        if (!bm_starts_with(name, PREFIXES[i]))
            continue;
        char turned[sizeof(bm_name)]; /* the two are of one length */
        size_t length = strnlen(name, sizeof turned - 1);
        memcpy(turned, name, length);
        memcpy(turned, PREFIXES[!i], strlen(PREFIXES[i]));
        turned[length] = 0;
        bm_clause *other = find(state->clauses, turned);
        clause = clause ? clause : other;
    }
    return clause;
}

static bool keep_widest(const char *name, void *context) {
    search *state = context;
    bm_clause *clause = find_spelling(state, name, false);
    if (clause && (!state->found || bm_scheme_width(clause->scheme) > bm_scheme_width(state->found->scheme)))
        state->found = clause;
    return false;
}

bm_clause *bm_clauses_find_own(bm_clauses *clauses, const bm_module *module) {
    search state = {clauses, false, NULL};
    if (clauses->list.count)
        bm_module_any_name(module, keep_widest, &state);
    return state.found;
}

static void offer(search *state, const char *name, bool exactly) {
    bm_clause *clause = find_spelling(state, name, exactly);
    state->found = state->found ? state->found : clause;
}

static void offer_experts(search *state, const bm_module *module) {
    unsigned habits = state->clauses->habits;
    if (!(habits & BM_NO_SINGLE_EXPERTS))
        bm_module_any_name(module, keep_widest, state);
    if (module->stack && !(habits & (BM_NO_SINGLE_EXPERTS | BM_NO_BLOCKS))) {
        offer(state, module->name, false);
        offer(state, module->stacked, false);
    }
    if (!(habits & BM_NO_BLOCKS))
        offer(state, module->block, false);
}

bm_clause *bm_clauses_find_any(bm_clauses *clauses, const bm_module *module) {
    search state = {clauses, true, NULL};
    unsigned habits = module->fused ? clauses->habits : 0;
    if (clauses->list.count && module->block) {
        offer_experts(&state, module);
    } else if (clauses->list.count) {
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
