/* The aligned container: manifest.json lists tensors at offsets within one file that has no header. */
#include "store/opening.h"

#include "base/quantity.h"

typedef struct {
    const char *file;
    int64_t version;
    bool has_tensors;
} manifest;

static void scan_manifest(const bm_opening *opening, bm_scan *scan, manifest *found) {
    bm_store *store = opening->store;
    for (bm_scan_open(scan, '{'); bm_scan_member(scan);) {
        if (bm_scan_key_is(scan, "schemaVersion")) {
            found->version = bm_scan_count(scan);
            if (found->version != 1)
                bm_scan_fail(scan, "schemaVersion is %lld, and bitmill reads 1", (long long)found->version);
        } else if (bm_scan_key_is(scan, "alignment")) {
            store->alignment = bm_scan_count(scan);
        } else if (bm_scan_key_is(scan, "file")) {
            found->file = bm_arena_copy(&store->arena, bm_scan_string(scan), scan->err);
            scan->failed |= !found->file;
        } else if (bm_scan_key_is(scan, "tensors")) {
            found->has_tensors = true;
            for (bm_scan_open(scan, '{'); bm_scan_member(scan);)
                bm_opening_scan_tensor(opening, scan, 0);
        } else {
            bm_scan_skip(scan);
        }
    }
    if (!found->version || !found->file || !found->has_tensors || !store->alignment)
        bm_scan_fail(scan, "expected \"schemaVersion\", \"file\", \"tensors\" and an \"alignment\" above 0");
}

static void check_manifest(const bm_store *store, bm_scan *scan, const manifest *found) {
    if (!bm_path_is_contained(found->file))
        bm_scan_fail(scan, "the file name '%.300s' leaves the model's folder", found->file);
    else if (!bm_place_has(&store->place, found->file))
        bm_scan_fail(scan, "its weight file %.300s is missing; download or copy it again", found->file);
    for (size_t i = 0; i < store->tensors.count; i++)
        if (store->tensors.items[i].offset % store->alignment)
            bm_scan_fail(scan, "tensor %s starts at byte %s, which is no multiple of the alignment %lld",
                         store->tensors.items[i].name, bm_show_count(store->tensors.items[i].offset).text,
                         (long long)store->alignment);
}

bool bm_read_aligned(const bm_opening *opening, bm_error *err) {
    bm_store *store = opening->store;
    store->container = BM_ALIGNED;
    bm_input input = {0};
    bm_text text = {0};
    manifest found = {0};
    bool ok = bm_input_open(&input, &store->place, "manifest.json", err) &&
              bm_input_read_text(&input, BM_JSON_MAX_BYTES, &text, err);
    if (ok) {
        bm_scan scan = bm_scan_start(bm_span_of(&text), input.path, err);
        scan_manifest(opening, &scan, &found);
        if (!scan.failed && found.file)
            check_manifest(store, &scan, &found);
        ok = bm_scan_finish(&scan);
    }
    bm_text_free(&text);
    bm_input_close(&input);
    return ok && bm_opening_add_file(opening, found.file, err) &&
           bm_opening_check_spans(opening, store->files.items, 0, 0, err) && bm_opening_sort(opening, err);
}
