#include "plan/selector.h"

#include "base/sizes.h"
#include "plan/numbers.h"

#include <ctype.h>
#include <stdlib.h>

static bool append_numbers(const char *text, size_t length, bm_text *regex, bm_error *err) {
    bm_numbers numbers = {0};
    bool ok = bm_numbers_parse(text, length, &numbers, err);
    for (size_t i = 0; ok && i < numbers.count; i++)
        bm_text_format(regex, "%s%d", i ? "|" : "(?<![0-9])(?:", numbers.items[i]);
    bm_text_append(regex, ")(?![0-9])");
    free(numbers.items);
    return ok;
}

static bool translate_glob(const char *glob, bm_text *regex, bm_error *err) {
    bm_text_append(regex, "(?s)^");
    for (const char *at = glob; *at; at++) {
        const char *close = *at == '{' ? strchr(at, '}') : *at == '[' && at[1] ? strchr(at + 2, ']') : NULL;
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
    *selector = (bm_selector){0};
    for (; selector->role < BM_ROLE_COUNT; selector->role++)
        if (bm_equal(text, BM_ROLE_NAMES[selector->role]))
            return true;
    bm_text translated = {0};
    if (bm_starts_with(text, "re:"))
        selector->regex = bm_regex_compile(text + strlen("re:"), err);
    else if (translate_glob(text, &translated, err))
        selector->regex = bm_regex_compile(translated.data, err);
    bm_text_free(&translated);
    return selector->regex != NULL;
}

void bm_selector_free(bm_selector *selector) {
    bm_regex_free(selector->regex);
    selector->regex = NULL;
}

static bool matches_name(const char *name, void *regex) {
    return bm_regex_search(regex, name);
}

static bool matches_shared(bm_selector *selector, const char *name) {
    if (!name)
        return false;
    size_t slot = (size_t)(((uint64_t)(uintptr_t)name * 0x9E3779B97F4A7C15U) >> 32) % BM_COUNT(selector->seen);
    if (selector->seen[slot].name != name) {
        selector->seen[slot].name = name;
        selector->seen[slot].matches = bm_regex_search(selector->regex, name);
    }
    return selector->seen[slot].matches;
}

bool bm_selector_matches(bm_selector *selector, const bm_module *module) {
    if (!selector->regex)
        return module->role == selector->role;
    const char *shared[] = {module->is_matrix ? module->stacked : NULL, module->fused, module->fused_alias,
                            module->mlx_paths[0], module->mlx_paths[1]};
    for (size_t i = 0; i < BM_COUNT(shared); i++)
        if (matches_shared(selector, shared[i]))
            return true;
    return matches_name(module->name, selector->regex) ||
           (*module->suffix && matches_name(bm_module_tensor(module).text, selector->regex)) ||
           (module->stack && module->is_matrix && bm_module_any_name(module, matches_name, selector->regex));
}

bool bm_selector_matches_owner(bm_selector *selector, const bm_module *module) {
    if (!selector->regex || !(bm_ends_with(module->name, ".bias") || bm_ends_with(module->name, "_bias")))
        return false;
    int length = (int)(strlen(module->name) - strlen(".bias"));
    return matches_name(bm_name_of("%.*s", length, module->name).text, selector->regex);
}

void bm_selector_escape(const char *text, size_t length, bm_text *out) {
    for (size_t i = 0; i < length; i++)
        bm_text_format(out, strchr("*?[{\\:", text[i]) ? "\\%c" : "%c", text[i]);
}
