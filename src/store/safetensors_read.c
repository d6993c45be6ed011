/* One safetensors file: eight bytes of length, that much JSON, then the tensors with no gaps. */
#include "store/opening.h"

#include "base/cap.h"
#include "base/pool.h"
#include "base/quantity.h"
#include "base/sizes.h"

#include <stdio.h>
#include <stdlib.h>

enum { PREFIX_BYTES = 8, HEADERS_AT_ONCE = 8 };

/* A byte of a header costs a job at most this many, through the source, the plan, its manifest and the result. */
enum { COST_PER_BYTE = 40 };

/* What else people find under this name, by its first bytes. */
static const struct {
    const char *magic, *advice;
} IMPOSTORS[] = {
    {"GGUF", "a GGUF file; give it a name that ends in .gguf"},
    {"PK\x03\x04", "a PyTorch pickle, which bitmill does not read because loading one can run code; "
                   "save the model as safetensors"},
    {"<!", "a web page; download the file itself"},
    {"<html", "a web page; download the file itself"},
};

static bool refuse_prefix(const bm_input *file, const char *prefix, uint64_t length, bm_error *err) {
    for (size_t i = 0; i < sizeof IMPOSTORS / sizeof *IMPOSTORS; i++)
        if (bm_starts_with(prefix, IMPOSTORS[i].magic))
            return bm_fail(err, BITMILL_ERROR_INPUT, "%s: not safetensors but %s", file->path, IMPOSTORS[i].advice);
    return bm_fail(err, BITMILL_ERROR_INPUT,
                   "%s: not a safetensors file, or damaged: its header claims %llu bytes, and must have from 2 to %s",
                   file->path, (unsigned long long)length, bm_show_count(BM_JSON_MAX_BYTES).text);
}

static void scan_metadata(bm_store *store, bm_scan *scan) {
    bm_json *metadata = bm_scan_value(scan);
    if (metadata && bm_json_type_of(metadata) != BM_JSON_OBJECT)
        bm_scan_fail(scan, "expected \"__metadata__\" to be an object of strings");
    for (bm_json_member m = bm_json_first(metadata); m.key; m = bm_json_next(m))
        if (!bm_json_string(m.value))
            bm_scan_fail(scan, "expected \"%.200s\" in \"__metadata__\" to be a string", m.key);
    const char *framework = bm_json_get_string(metadata, "format");
    if (framework && !store->framework && !scan->failed) {
        store->framework = bm_arena_copy(&store->arena, framework, scan->err);
        scan->failed = !store->framework;
    }
    bm_json_free(metadata);
}

static bool scan_header(const bm_opening *opening, const bm_input *file, const char *text, size_t length,
                        bm_error *err) {
    char path[1024];
    snprintf(path, sizeof path, "%s: bad header", file->path);
    bm_scan scan = bm_scan_start((bm_span){text, length}, path, err);
    int metadata_count = 0;
    for (bm_scan_open(&scan, '{'); bm_scan_member(&scan);) {
        if (!bm_scan_key_is(&scan, "__metadata__"))
            bm_opening_scan_tensor(opening, &scan, (int32_t)(file - opening->store->files.items));
        else if (metadata_count++)
            bm_scan_fail(&scan, "it has \"__metadata__\" twice");
        else
            scan_metadata(opening->store, &scan);
    }
    return bm_scan_finish(&scan);
}

static bool report_cut_header(const bm_opening *opening, const bm_input *file, bm_error *err) {
    return bm_opening_flaw(opening, BM_FLAW_SHORT_FILE, file->name, err,
                           "%s: truncated: its %s bytes end within the header; download or copy it again", file->path,
                           bm_show_count(file->size).text);
}

typedef struct {
    const bm_input *file;
    char *text; /* NULL if the file ends before the header does */
    int64_t length;
    int64_t siblings; /* how many files the model has */
} header;

static bool fetch_header(void *headers, int64_t index, int worker, bm_error *err) {
    (void)worker;
    header *h = (header *)headers + index;
    if (h->file->size < PREFIX_BYTES)
        return true;
    char prefix[PREFIX_BYTES + 1] = {0};
    if (!bm_input_read(h->file, 0, prefix, PREFIX_BYTES, err))
        return false;
    memcpy(&h->length, prefix, sizeof h->length);
    if (h->length < 2 || h->length > BM_JSON_MAX_BYTES)
        return refuse_prefix(h->file, prefix, (uint64_t)h->length, err);
    if (h->length > h->file->size - PREFIX_BYTES)
        return true;
    bm_cap_foresee(h->length * h->siblings * COST_PER_BYTE);
    h->text = bm_allocate(h->length + 1, 1, err);
    if (h->text)
        h->text[h->length] = '\0';
    return h->text && bm_input_read(h->file, PREFIX_BYTES, h->text, h->length, err);
}

static bool take_header(const bm_opening *opening, const header *h, bm_error *err) {
    if (!h->text)
        return report_cut_header(opening, h->file, err);
    size_t first = opening->store->tensors.count;
    return scan_header(opening, h->file, h->text, (size_t)h->length, err) &&
           bm_opening_check_spans(opening, h->file, first, PREFIX_BYTES + h->length, err);
}

/* As many files as the pool has threads. */
static bool read_batch(const bm_opening *opening, bm_pool *pool, const bm_input *files, int64_t count, bm_error *err) {
    header headers[HEADERS_AT_ONCE] = {0};
    for (int64_t i = 0; i < count; i++)
        headers[i] = (header){.file = &files[i], .siblings = (int64_t)opening->store->files.count};
    bool ok = bm_pool_run(pool, count, fetch_header, headers, err);
    for (int64_t i = 0; i < count; i++) {
        ok = ok && take_header(opening, &headers[i], err);
        free(headers[i].text);
    }
    return ok;
}

bool bm_read_safetensors(const bm_opening *opening, const char *const *names, size_t count, bm_error *err) {
    const bm_store *store = opening->store;
    size_t first = store->files.count;
    int64_t remote = 0;
    for (size_t i = 0; i < count; i++) {
        const bm_input *file = bm_opening_add_file(opening, names[i], err);
        if (!file)
            return false;
        remote += file->remote != NULL;
    }
    bm_pool *pool = bm_pool_new((int)bm_max(1, bm_min(remote, HEADERS_AT_ONCE)), err);
    bm_observer *observer = remote > HEADERS_AT_ONCE ? opening->observer : NULL;
    bm_progress_start(observer, "fetching headers", "files", (int64_t)count);
    bool ok = pool != NULL;
    for (int64_t done = 0, step = 0; ok && done < (int64_t)count; done += step) {
        step = bm_min(bm_pool_size(pool), (int64_t)count - done);
        ok = read_batch(opening, pool, store->files.items + first + done, step, err) &&
             bm_progress_add(observer, step, err);
    }
    bm_pool_free(pool);
    return ok;
}
