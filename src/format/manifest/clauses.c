#include "format/manifest/clauses.h"

#include "base/sizes.h"

#include <stdlib.h>

enum { EXPRESSION = BM_MATCH_SEARCH | BM_MATCH_START };

static bool add_pattern(bm_clauses *clauses, bm_clause *clause, bm_error *err) {
    size_t id = (size_t)(clause - clauses->list.items);
    if (clause->matching & EXPRESSION)
        return (clause->regex = bm_regex_compile(clause->text, err)) &&
               bm_sieve_add_regex(&clauses->patterns, clause->text, id, err);
    return (!(clause->matching & BM_MATCH_GLOB) || bm_sieve_add_glob(&clauses->patterns, clause->text, id, err)) &&
           (!(clause->matching & BM_MATCH_SUBSTRING) || bm_sieve_add_text(&clauses->patterns, clause->text, id, err));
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
    bm_sieve_free(&clauses->patterns);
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

static bool outranks(const bm_clauses *clauses, const bm_clause *clause, const bm_clause *best) {
    bool by_key = clauses->alphabetical && !(clauses->habits & BM_IN_FILE_ORDER);
    return !best || (by_key ? strcmp(clause->key, best->key) < 0 : clause < best);
}

static bm_clause *prefer(const bm_clauses *clauses, bm_clause *best, bm_clause *clause) {
    clause->matched = true;
    return outranks(clauses, clause, best) ? clause : best;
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

typedef struct {
    bm_clauses *clauses;
    const char *name;
    bm_clause *best;
} contest;

static void try_pattern(size_t id, void *context) {
    contest *state = context;
    bm_clause *clause = &state->clauses->list.items[id];
    bool idle = clause->retired || (clause->matched && !outranks(state->clauses, clause, state->best));
    if (!idle && pattern_matches(clause, state->clauses->habits, state->name))
        state->best = prefer(state->clauses, state->best, clause);
}

bm_clause *bm_clauses_find(bm_clauses *clauses, const char *name) {
    if (!name || !clauses->list.count)
        return NULL;
    contest state = {clauses, name, clauses->has_segments ? find_segments(clauses, name) : NULL};
    bm_sieve_sift(&clauses->patterns, name, try_pattern, &state);
    bm_clause *best = state.best;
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
    offer(state, module->renamed, false);
    offer(state, module->renamed_by_transformers, false);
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
        offer(&state, module->renamed, false);
        offer(&state, module->renamed_by_transformers, false);
        offer(&state, module->role == BM_ROLE_HEAD ? "lm_head" : NULL, false);
    }
    return state.found;
}
