/* Making a manifest true of an output. The draft, a recipe's manifest or a bare general setting, is resolved as its
 * loaders would: clauses that decide wrongly are taken out, modules that are left wrong get clauses of their own, and
 * the result is resolved again as proof. So a recipe that holds is kept as it is, and no manifest goes out unchecked.
 */
#pragma once

#include "format/manifest/writing.h"

typedef struct bm_amendment {
    const bm_contents *contents;
    bm_json *manifest;
    bm_declaration *draft; /* as it was read, with the wrong clauses retired */
    bm_map added;          /* keys, so that a unit's are added once */
    bm_arena arena;
    void *context;
    bm_error *err;
} bm_amendment;

typedef struct bm_amender {
    const bm_dialect *dialect;
    void (*prune)(bm_amendment *amendment); /* removes the retired clauses' keys, through the two functions below */
    bool (*declare)(bm_amendment *amendment, const bm_entry *entry);
} bm_amender;

/* Changes `manifest` in place. Unless it comes from a recipe, every matrix in float is offered to `declare`, even one
 * that is no linear layer, since runtimes disagree on which are. */
bool bm_amend(const bm_amender *amender, const bm_contents *contents, bm_json *manifest, void *context, bm_error *err);

/* Whether the manifest takes every packed entry for quantized, at whatever scheme. */
bool bm_covers_packed(const bm_dialect *dialect, const bm_contents *contents, const bm_json *manifest);

/* From the object, or the list under `key`. Exclusions that match nothing are harmless, and stay. */
void bm_prune_keys(const bm_amendment *amendment, bm_json *object);
void bm_prune_list(const bm_clauses *clauses, bm_json *object, const char *key);

/* Appends `text` to the list, unless it was added before or is NULL. */
bool bm_append_once(bm_amendment *amendment, bm_json *list, const char *text);
