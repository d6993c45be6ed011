/* What a repair cannot do. It is refused before the work where the findings tell, and otherwise withdrawn after it. */
#include "check/repair.h"

#include "base/sizes.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

/* The list need not be whole, since the copy is checked. It saves writing one in vain. */
static const struct {
    bm_fault_id fault;
    bool source_helps;
} UNMENDABLE[] = {
    {BM_NAMED_FILE_MISSING, false}, /* the copy's config names no main file, so only this shows it */
    {BM_WRONG_WIDTH, false},        {BM_EXPERT_NAMES, false}, {BM_BAD_GROUP, false},      {BM_CANNOT_CUT, false},
    {BM_BAD_GROUP_INDEX, false},    {BM_ERASED_GROUP, false}, {BM_ABSURD_WEIGHTS, false}, {BM_BAD_SCALE, true},
    {BM_BAD_WEIGHT, true},          {BM_PART_MISSING, true},  {BM_NO_EXPERT, true},       {BM_NO_MTP, true},
    {BM_SIDE_FILE_LOST, true},      {BM_WRONG_SHAPE, true},   {BM_STRAY_TENSOR, true},    {BM_FOREIGN_PREFIX, false}};

const bm_finding *bm_unmendable_error(const bm_audit *audit) {
    for (int fault = 0; audit->findings.header_only && fault < BM_FAULT_COUNT; fault++)
        if (audit->findings.found[fault][BM_ERROR].count && !bm_is_header_fault((bm_fault_id)fault))
            return &audit->findings.found[fault][BM_ERROR];
    for (size_t i = 0; i < BM_COUNT(UNMENDABLE); i++) {
        const bm_finding *finding = &audit->findings.found[UNMENDABLE[i].fault][BM_ERROR];
        if (finding->count && !(UNMENDABLE[i].source_helps && audit->original))
            return finding;
    }
    return NULL;
}

/* An index may name what is no part of the model: a tied head, or something that belongs to no module. */
static bool is_dispensable(const bm_source *model, const bm_flaw *absent) {
    return absent->count == 1 &&
           (!bm_parent_length(absent->subject) || (model->tied && bm_ends_with(absent->subject, "lm_head.weight")));
}

/* The copy is checked, but shows nothing of these losses. With a source, the comparison does. */
static bool refuse_hidden_losses(const bm_audit *audit, bm_error *err) {
    const bm_store *store = audit->model->store;
    const bm_flaw *absent = &store->flaws[BM_FLAW_MISSING_TENSOR];
    const bm_finding *unfinished = &audit->findings.found[BM_FILE_UNFINISHED][BM_ERROR];
    if (audit->original)
        return true;
    return (!unfinished->count ||
            bm_unsound(audit->machine->observer, err, BITMILL_ERROR_INPUT, "%s; --fix cannot make up for it",
                       bm_text_string(&unfinished->message))) &&
           (!absent->count || is_dispensable(audit->model, absent) ||
            bm_unsound(
                audit->machine->observer, err, BITMILL_ERROR_INPUT,
                "%s: the index names %s, which no shard holds, and a new index would hide the loss; pass --source "
                "to restore what the model needs",
                store->path, bm_tally_show(&(bm_tally){absent->subject, absent->count}).text));
}

bool bm_repair_may_start(const bm_audit *audit, bm_error *err) {
    const bm_store *store = audit->model->store;
    const bm_flaw *missing = &store->flaws[BM_FLAW_MISSING_FILE], *cut = &store->flaws[BM_FLAW_SHORT_FILE];
    if (!store->container->mendable)
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "%s: --fix mends safetensors checkpoints and GGUF, not %s",
                       store->path, store->container->name);
    /* A fresh index would hide the loss. */
    bool lacks_shard = missing->count && store->flaws[BM_FLAW_MISPLACED_TENSOR].count == 0 &&
                       bm_glob_match("*-of-*", missing->subject);
    if (cut->count || (lacks_shard && (!audit->original || audit->lost.count)))
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s; --fix cannot make up for it",
                       cut->count ? cut->message : missing->message);
    if (!store->tensors.count)
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s holds no tensors; --fix cannot make up for it", store->path);
    const bm_flaw *unused = &store->flaws[BM_FLAW_UNUSED_FILE], *absent = &store->flaws[BM_FLAW_MISSING_TENSOR];
    if (absent->count && unused->count)
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "%s: no indexed shard holds %s, and %s is not indexed; move the index away if that file belongs "
                       "to the model, and the file if it does not",
                       store->path, absent->subject, unused->subject);
    return refuse_hidden_losses(audit, err);
}

/* Each folder that this leaves empty goes too. */
static bool remove_all(const bm_names *names, const char *folder, bm_arena *arena, bm_error *err) {
    for (size_t i = 0; i < names->count; i++) {
        char *path = bm_path_join(arena, folder, names->items[i], err);
        if (!path || (unlink(path) != 0 && errno != ENOENT && !bm_fail_system(err, errno, "%s: cannot remove", path)))
            return false;
        const char *name = path + strlen(path) - strlen(names->items[i]);
        for (char *slash; (slash = strrchr(name, '/'));) {
            *slash = 0;
            rmdir(path);
        }
    }
    return true;
}

bool bm_withdraw(bm_written *written, const char *folder, bool force, bm_error *err) {
    return remove_all(&written->model, folder, &written->arena, err) &&
           (force || remove_all(&written->side_files, folder, &written->arena, err));
}

void bm_written_free(bm_written *written) {
    free(written->model.items);
    free(written->side_files.items);
    bm_arena_free(&written->arena);
}
