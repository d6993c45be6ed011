#include "plan/selector.h"

#include "base/sizes.h"
#include "plan/numbers.h"

#include <ctype.h>
#include <stdlib.h>

enum { MOST_SPELLINGS = 16 };

static bool append_numbers(const char *text, size_t length, bm_text *regex, bm_error *err) {
    bm_numbers numbers = {0};
    bool ok = bm_numbers_parse(text, length, &numbers, err);
    for (size_t i = 0; ok && i < numbers.count; i++)
        bm_text_format(regex, "%s%d", i ? "|" : "(?<![0-9])(?:", numbers.items[i]);
    bm_text_append(regex, ")(?![0-9])");
    free(numbers.items);
    return ok;
}

/* Where the list of numbers or the set that opens at `at` closes; NULL if none opens there. */
static const char *closer_of(const char *at) {
    return *at == '{' ? strchr(at, '}') : *at == '[' && at[1] ? strchr(at + 2, ']') : NULL;
}

static bool translate_glob(const char *glob, bm_text *regex, bm_error *err) {
    bm_text_append(regex, "(?s)^");
    for (const char *at = glob; *at; at++) {
        const char *close = closer_of(at);
        if (close && *at == '{') {
            if (!append_numbers(at + 1, (size_t)(close - at - 1), regex, err))
                return false;
        } else if (close) {
            bm_text_format(regex, "[%c%.*s]", at[1] == '!' ? '^' : at[1], (int)(close - at - 2), at + 2);
        } else if (*at == '*' || *at == '?') {
            bm_text_append(regex, *at == '*' ? ".*" : ".");
        } else {
            at += *at == '\\' && at[1];
            bm_text_format(regex, ispunct((unsigned char)*at) ? "\\%c" : "%c", *at);
        }
        at = close ? close : at;
    }
    bm_text_append(regex, "\\z");
    return bm_text_check(regex, err);
}

bool bm_selector_parse(const char *text, bm_selector *selector, bm_error *err) {
    *selector = (bm_selector){.kind = BM_SELECT_ROLE, .text = text};
    for (; selector->role < BM_ROLE_COUNT; selector->role++)
        if (bm_equal(text, BM_ROLE_NAMES[selector->role]))
            return true;
    if (bm_starts_with(text, "re:")) {
        *selector = (bm_selector){.kind = BM_SELECT_REGEX, .text = text + strlen("re:")};
        return (selector->regex = bm_regex_compile(selector->text, err)) != NULL;
    }
    selector->kind = strpbrk(text, "*?[{\\") ? BM_SELECT_GLOB : BM_SELECT_NAME;
    bm_text translated = {0};
    bool ok = selector->kind == BM_SELECT_NAME ||
              (translate_glob(text, &translated, err) && (selector->regex = bm_regex_compile(translated.data, err)));
    bm_text_free(&translated);
    return ok;
}

void bm_selector_free(bm_selector *selector) {
    bm_regex_free(selector->regex);
    selector->regex = NULL;
}

/* Adds shell globs that together cover `start`, which is one, followed by `rest`, which is ours. A list of numbers is
 * spelled out if that makes at most `spellings` globs, and is otherwise a star. */
static bool index_glob(bm_sieve *sieve, const char *start, const char *rest, size_t spellings, size_t id,
                       bm_error *err) {
    bm_text glob = {0};
    bm_numbers numbers = {0};
    bool ok = true;
    bm_text_append(&glob, start);
    for (; ok && *rest && !numbers.count; rest++) {
        const char *close = closer_of(rest);
        bool escaped = *rest == '\\' && rest[1];
        if (close && *rest == '{')
            ok = bm_numbers_parse(rest + 1, (size_t)(close - rest - 1), &numbers, err);
        numbers.count = numbers.count > spellings ? 0 : numbers.count;
        rest = close ? close : rest + escaped;
        if (numbers.count == 1)
            bm_text_format(&glob, "%d", numbers.items[--numbers.count]);
        else if (!numbers.count)
            bm_text_append_bytes(&glob, close || *rest == '[' ? "*" : rest, 1);
    }
    ok = ok && bm_text_check(&glob, err) && (numbers.count || bm_sieve_add_glob(sieve, bm_text_string(&glob), id, err));
    for (size_t i = 0; ok && i < numbers.count; i++) {
        bm_text spelled = {0};
        bm_text_format(&spelled, "%s%d", bm_text_string(&glob), numbers.items[i]);
        ok = bm_text_check(&spelled, err) && index_glob(sieve, spelled.data, rest, spellings / numbers.count, id, err);
        bm_text_free(&spelled);
    }
    bm_text_free(&glob);
    free(numbers.items);
    return ok;
}

bool bm_selectors_add(bm_selectors *selectors, bm_selector *selector, bm_error *err) {
    size_t index = selectors->list.count;
    bm_selector **added = BM_PUSH(&selectors->list, err);
    if (!added)
        return false;
    *added = selector;
    if (selector->kind == BM_SELECT_REGEX)
        return bm_sieve_add_regex(&selectors->by_name, selector->text, index, err);
    if (selector->kind != BM_SELECT_ROLE)
        return index_glob(&selectors->by_name, "", selector->text, MOST_SPELLINGS, index, err);
    size_t *listed = BM_PUSH(&selectors->by_role[selector->role], err);
    if (listed)
        *listed = index;
    return listed != NULL;
}

void bm_selectors_free(bm_selectors *selectors) {
    free(selectors->list.items);
    for (int role = 0; role < BM_ROLE_COUNT; role++)
        free(selectors->by_role[role].items);
    bm_sieve_free(&selectors->by_name);
}

typedef struct {
    bm_selectors *selectors;
    bm_picker picker;
    const char *name;
    bool as_bias;
} picking;

static void try_selector(size_t index, void *context) {
    const picking *state = context;
    const bm_selector *selector = state->selectors->list.items[index];
    if (state->picker.wants(index, state->as_bias, state->picker.context) &&
        (selector->regex ? bm_regex_search(selector->regex, state->name) : bm_equal(selector->text, state->name)))
        state->picker.picked(index, state->picker.context);
}

/* Gives false, so that bm_module_any_name goes through all names. */
static bool try_name(const char *name, void *context) {
    picking *state = context;
    state->name = name;
    if (name)
        bm_sieve_sift(&state->selectors->by_name, name, try_selector, state);
    return false;
}

void bm_selectors_pick(bm_selectors *selectors, const bm_module *module, bm_picker picker) {
    for (size_t i = 0; i < selectors->by_role[module->role].count; i++)
        if (picker.wants(selectors->by_role[module->role].items[i], false, picker.context))
            picker.picked(selectors->by_role[module->role].items[i], picker.context);
    if (!selectors->by_name.entries.count)
        return;
    picking state = {.selectors = selectors, .picker = picker};
    const char *names[] = {module->name, module->is_matrix ? module->stacked : NULL, module->fused,
                           module->fused_alias};
    for (size_t i = 0; i < BM_COUNT(names); i++)
        try_name(names[i], &state);
    for (int i = 0; i < 2 * BM_CONVENTION_COUNT; i++)
        try_name(module->paths[i / 2][i % 2], &state);
    if (*module->suffix)
        try_name(bm_module_tensor(module).text, &state);
    if (module->stack && module->is_matrix)
        bm_module_any_name(module, try_name, &state);
    state.as_bias = true;
    if (bm_ends_with(module->name, ".bias") || bm_ends_with(module->name, "_bias"))
        try_name(bm_name_of("%.*s", (int)(strlen(module->name) - strlen(".bias")), module->name).text, &state);
}

void bm_selector_escape(const char *text, size_t length, bm_text *out) {
    for (size_t i = 0; i < length; i++)
        bm_text_format(out, strchr("*?[{\\:", text[i]) ? "\\%c" : "%c", text[i]);
}
