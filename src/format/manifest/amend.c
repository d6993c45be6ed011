#include "format/manifest/amend.h"

#include <stdlib.h>

/* As the manifest's own tool reads it. If that is right and the runtime asks by fused names, then as the runtime does:
 * it finds a member's setting under no name, and its exclusion only under the exact one. */
static bm_ruling resolve(const bm_contents *contents, bm_declaration *declaration, const bm_entry *entry) {
    bm_ruling ruling = bm_resolve_entry(declaration, entry);
    if (!contents->by_fused_names || !entry->module->fused || !bm_ruling_holds(declaration, &ruling, entry))
        return ruling;
    declaration->settings.habits = BM_NO_MEMBERS;
    declaration->exclusions.habits = BM_NO_MEMBER_PATTERNS;
    bm_ruling fused = bm_resolve_entry(declaration, entry);
    declaration->settings.habits = declaration->exclusions.habits = 0;
    return bm_ruling_holds(declaration, &fused, entry) ? ruling : fused;
}

/* Marks the entries that need a clause. Gives whether it retired one, which may have served an entry already passed. */
static bool audit(const bm_amendment *amendment, bool fresh, bool *open) {
    bool retired = false;
    for (size_t i = 0; i < amendment->contents->entry_count; i++) {
        const bm_entry *entry = &amendment->contents->entries[i];
        bm_ruling ruling = resolve(amendment->contents, amendment->draft, entry);
        while (ruling.clause && !bm_ruling_holds(amendment->draft, &ruling, entry)) {
            ruling.clause->retired = retired = true;
            ruling = resolve(amendment->contents, amendment->draft, entry);
        }
        bool unnamed_float = !ruling.clause && !bm_scheme_is_packed(entry->scheme);
        open[i] = !bm_ruling_holds(amendment->draft, &ruling, entry) || ruling.doubtful || (unnamed_float && fresh);
    }
    return retired;
}

static bool prove(const bm_dialect *dialect, const bm_contents *contents, const bm_json *manifest, bm_error *err) {
    bm_declaration *written = bm_declaration_new(dialect, bm_json_copy(manifest), err);
    bool ok = written;
    for (size_t i = 0; ok && i < contents->entry_count; i++) {
        const bm_entry *entry = &contents->entries[i];
        bm_ruling ruling = resolve(contents, written, entry);
        if (!bm_ruling_holds(written, &ruling, entry))
            ok = bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                         "%s cannot declare %s as %s: its loaders would take it for %s, by \"%s\"; give it the scheme "
                         "of its neighbours with --set, or choose another format",
                         dialect->kind, entry->name, bm_scheme_show(entry->scheme).text,
                         bm_scheme_show(ruling.verdict.scheme).text,
                         ruling.verdict.entry ? ruling.verdict.entry : "the general setting");
    }
    bm_declaration_free(written);
    return ok;
}

bool bm_amend(const bm_amender *amender, const bm_contents *contents, bm_json *manifest, void *context, bm_error *err) {
    bm_amendment amendment = {.contents = contents, .manifest = manifest, .context = context, .err = err};
    bool *open = bm_allocate_zeroed((int64_t)contents->entry_count, sizeof *open, err);
    amendment.draft = open ? bm_declaration_new(amender->dialect, bm_json_copy(manifest), err) : NULL;
    bool ok = amendment.draft, changed = false;
    while (ok && audit(&amendment, !bm_recipe_manifest(contents, amender->dialect), open))
        changed = true;
    if (ok)
        amender->prune(&amendment);
    for (size_t i = 0; ok && i < contents->entry_count; i++) {
        changed |= open[i];
        ok = !open[i] || amender->declare(&amendment, &contents->entries[i]);
    }
    ok = ok && (!changed || prove(amender->dialect, contents, manifest, err));
    bm_declaration_free(amendment.draft);
    bm_map_free(&amendment.added);
    bm_arena_free(&amendment.arena);
    free(open);
    return ok;
}

bool bm_covers_packed(const bm_dialect *dialect, const bm_contents *contents, const bm_json *manifest) {
    bm_error ignored; /* amending reads it again */
    bm_declaration *declaration = bm_declaration_new(dialect, bm_json_share(manifest), &ignored);
    bool covers = declaration;
    for (size_t i = 0; covers && i < contents->entry_count; i++)
        covers = !bm_scheme_is_packed(contents->entries[i].scheme) ||
                 bm_scheme_is_packed(bm_resolve_entry(declaration, &contents->entries[i]).verdict.scheme);
    bm_declaration_free(declaration);
    return covers;
}

static bool is_obsolete(const bm_clauses *clauses, const char *key) {
    int64_t index = key ? bm_map_get(&clauses->by_text, key) : -1;
    const bm_clause *clause = index < 0 ? NULL : &clauses->list.items[index];
    return clause && (clause->retired || (!clause->matched && bm_scheme_is_quantized(clause->scheme)));
}

void bm_prune_keys(const bm_amendment *amendment, bm_json *object) {
    for (bm_json_member m = bm_json_first(object); m.key; m = bm_json_next(m))
        if (is_obsolete(&amendment->draft->settings, m.key) || is_obsolete(&amendment->draft->exclusions, m.key))
            bm_json_remove(object, m.key);
}

void bm_prune_list(const bm_clauses *clauses, bm_json *object, const char *key) {
    const bm_json *list = bm_json_get(object, key);
    if (!list)
        return;
    bm_json *kept = bm_json_new_array();
    for (size_t i = 0; i < bm_json_count(list); i++)
        if (!is_obsolete(clauses, bm_json_string(bm_json_at(list, i))))
            bm_json_append(kept, bm_json_share(bm_json_at(list, i)));
    bm_json_put(object, key, kept);
}

bool bm_append_once(bm_amendment *amendment, bm_json *list, const char *text) {
    if (!text || bm_map_get(&amendment->added, text) >= 0)
        return true;
    const char *key = bm_arena_copy(&amendment->arena, text, amendment->err);
    bm_json_append(list, bm_json_new_string(text));
    return key && bm_map_put(&amendment->added, key, 0, amendment->err);
}
