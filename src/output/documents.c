#include "output/documents.h"

#include "base/sizes.h"
#include "base/unicode.h"
#include "output/folder.h"
#include "store/file_kinds.h"
#include "store/overlay.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>

enum { COPY_BYTES = 256 * 1024, FETCH_BYTES = 4 << 20, LISTED_BYTES_PER_TENSOR = 256, CONFIG_BYTES = 256 * 1024 };

bool bm_documents_side_files(const bm_plan *plan, const bm_store *source, bm_arena *arena, bm_side_files *side_files,
                             bm_error *err) {
    size_t own = plan ? plan->side_files.count : 0;
    bm_names names = {0};
    bool ok = own || bm_store_side_files(source, arena, &names, err);
    bool self_describing = plan && plan->format->container->self_describing;
    for (size_t i = 0; ok && i < own + names.count; i++) {
        bm_side_file wanted =
            own ? plan->side_files.items[i] : (bm_side_file){bm_store_place_of(source, names.items[i]), names.items[i]};
        if (self_describing &&
            (plan->options->lone_file || strchr(wanted.name, '/') || bm_file_kind_of(wanted.name) != BM_FILE_ABOUT))
            continue;
        bm_side_file *file = BM_PUSH(side_files, err);
        if ((ok = file != NULL))
            *file = wanted;
    }
    free(names.items);
    return ok;
}

bool bm_documents_bytes(const bm_plan *plan, const bm_side_files *side_files, int64_t *bytes, bm_error *err) {
    *bytes = (int64_t)plan->tensors.count * LISTED_BYTES_PER_TENSOR + CONFIG_BYTES;
    bool ok = true;
    for (size_t i = 0; ok && i < side_files->count; i++) {
        bm_input input = {0};
        ok = bm_input_open(&input, side_files->items[i].place, side_files->items[i].name, err);
        *bytes += input.size;
        bm_input_close(&input);
    }
    return ok;
}

/* The path for a file of the output, whose subfolder is made if it has one. */
static const char *prepare(bm_arena *arena, const char *folder, const char *name, bm_error *err) {
    const char *path = bm_path_join(arena, folder, name, err), *parent = path ? bm_path_parent(arena, path, err) : NULL;
    return parent && bm_make_folder(parent, err) ? path : NULL;
}

/* The caller makes the top folder's entries durable. */
static bool sync_subfolder(bm_arena *arena, const char *name, const char *path, bm_error *err) {
    const char *parent = bm_path_parent(arena, path, err);
    return parent && (!strchr(name, '/') || bm_sync_folder(parent, err));
}

/* By way of a draft: a run that completes a folder for the second time may find config.json already there. */
static bool copy_file(bm_arena *arena, const bm_place *place, const char *name, const char *path, bm_error *err) {
    bm_input from = {0};
    bm_file to = {0};
    const char *draft = path ? bm_arena_format(arena, err, "%s" BM_PARTIAL, path) : NULL;
    bool ok = draft && bm_input_open(&from, place, name, err) && bm_file_create(&to, draft, 0, err);
    int64_t step = from.remote ? FETCH_BYTES : COPY_BYTES;
    void *buffer = ok ? bm_allocate(step, 1, err) : NULL;
    ok = buffer != NULL;
    for (int64_t done = 0; ok && done < from.size; done += step) {
        int64_t bytes = bm_min(step, from.size - done);
        ok = bm_input_read(&from, done, buffer, bytes, err) && bm_file_write(&to, done, buffer, bytes, err);
    }
    ok = ok && bm_file_sync(&to, err) &&
         (rename(draft, path) == 0 || bm_fail_system(err, errno, "%s: cannot rename", draft));
    free(buffer);
    bm_file_close(&to);
    bm_input_close(&from);
    return ok && sync_subfolder(arena, name, path, err);
}

static bool write_card(const bm_text *card, const char *folder, bm_error *err) {
    bm_arena arena = {0};
    const char *path = bm_path_join(&arena, folder, BM_CARD_FILE, err);
    bool ok = path && (!card->length || bm_replace_file_by_way_of(path, BM_PARTIAL, card->data, card->length, err));
    bm_arena_free(&arena);
    return ok;
}

bool bm_documents_copy_side_files(const bm_side_files *side_files, const bm_text *card, const char *folder,
                                  bm_error *err) {
    bm_arena arena = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < side_files->count; i++) {
        const bm_side_file *file = &side_files->items[i];
        ok = (card->length && bm_equal(file->name, BM_CARD_FILE)) ||
             copy_file(&arena, file->place, file->name, prepare(&arena, folder, file->name, err), err);
    }
    bm_arena_free(&arena);
    return ok && write_card(card, folder, err);
}

/* A card that is newer than config.json would pass for one that the user has edited: see older.c. */
bool bm_documents_write_card(const bm_text *card, const char *folder, bm_error *err) {
    bm_arena arena = {0};
    const char *config = bm_path_join(&arena, folder, "config.json", err);
    const char *modelfile = config ? bm_path_join(&arena, folder, BM_MODELFILE, err) : NULL;
    bool ok = modelfile && write_card(card, folder, err);
    if (ok && utimensat(AT_FDCWD, config, NULL, 0) != 0)
        utimensat(AT_FDCWD, modelfile, NULL, 0);
    bm_arena_free(&arena);
    return ok;
}

static bool is_as_written(bm_arena *arena, const char *folder, const bm_text *card, struct timespec time) {
    bm_error ignored;
    struct stat last;
    const char *config = bm_path_join(arena, folder, "config.json", &ignored);
    const char *modelfile = bm_path_join(arena, folder, BM_MODELFILE, &ignored);
    return config && modelfile && strstr(bm_text_string(card), BM_CARD_OPENING) &&
           (stat(config, &last) == 0 || stat(modelfile, &last) == 0) &&
           (time.tv_sec != last.st_mtim.tv_sec ? time.tv_sec < last.st_mtim.tv_sec
                                               : time.tv_nsec <= last.st_mtim.tv_nsec);
}

/* A card that the user has not edited must not come to look so. Its time goes back a second, which still tells programs
 * that copy folders of the change; that of config.json vouches for other files too, and stays. */
bool bm_documents_edit_card(const char *folder, bm_card_editor *edit, const void *context, bm_error *err) {
    bm_arena arena = {0};
    bm_text old = {0}, card = {0};
    struct stat before;
    const char *path = bm_path_join(&arena, folder, BM_CARD_FILE, err);
    bool exists = path && stat(path, &before) == 0;
    bool ok = path && (!exists || bm_read_file(path, BM_JSON_MAX_BYTES, &old, err));
    if (ok && memchr(bm_text_string(&old), 0, old.length))
        ok = bm_decode_text(&old, path, err);
    ok = ok && edit(context, &old, &card, err);
    bool changed = ok && (card.length != old.length || memcmp(card.data, old.data, card.length) != 0);
    ok = ok && (!changed || write_card(&card, folder, err));
    if (ok && changed && exists && is_as_written(&arena, folder, &old, before.st_mtim)) {
        before.st_mtim.tv_sec--;
        utimensat(AT_FDCWD, path, (struct timespec[]){{.tv_nsec = UTIME_OMIT}, before.st_mtim}, 0);
    }
    bm_text_free(&old);
    bm_text_free(&card);
    bm_arena_free(&arena);
    return ok;
}

/* Leaves `text` empty. */
static bool save(bm_arena *arena, const char *folder, const char *name, bm_text *text, bm_error *err) {
    const char *path = bm_text_check(text, err) ? prepare(arena, folder, name, err) : NULL;
    bool ok = path && bm_replace_file_by_way_of(path, BM_PARTIAL, text->data, text->length, err) &&
              sync_subfolder(arena, name, path, err);
    bm_text_clear(text);
    return ok;
}

static bool save_document(bm_arena *arena, const char *folder, const bm_document *document, bm_text *text,
                          bm_error *err) {
    return bm_json_write(document->json, document->style, text, err) && save(arena, folder, document->path, text, err);
}

static bool save_index(const bm_plan *plan, bm_arena *arena, const char *folder, bm_text *text, bm_error *err) {
    const char **names = bm_arena_allocate(arena, plan->files.count, sizeof *names, err);
    if (!names)
        return false;
    for (size_t i = 0; i < plan->files.count; i++)
        names[i] = plan->files.items[i].name;
    plan->format->container->write_index(plan->tensors.items, plan->tensors.count, names, plan->parameters, text);
    bm_text_append(text, bm_text_string(&plan->index_tail));
    return save(arena, folder, plan->format->container->index, text, err);
}

bool bm_documents_write(const bm_plan *plan, const char *folder, bm_error *err) {
    bm_arena arena = {0};
    bm_text text = {0};
    bool ok = true;
    for (int i = 1; ok && i < plan->documents.count; i++)
        ok = save_document(&arena, folder, &plan->documents.items[i], &text, err);
    ok = ok && (!plan->format->container->index || save_index(plan, &arena, folder, &text, err)) &&
         bm_sync_folder(folder, err) &&
         (!plan->documents.count || save_document(&arena, folder, &plan->documents.items[0], &text, err));
    bm_text_free(&text);
    bm_arena_free(&arena);
    return ok;
}
