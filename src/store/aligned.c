/* The aligned container: manifest.json lists tensors at offsets within one file that has no header. */
#include "store/opening.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "base/sort.h"

static const char MANIFEST[] = "manifest.json", WEIGHTS[] = "weights.bin";

/* The page size of Apple silicon, so that Metal can map each tensor. */
enum { DEFAULT_ALIGNMENT = 16384 };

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

static bool open_manifest(const bm_opening *opening, bm_error *err) {
    bm_store *store = opening->store;
    bm_input input = {0};
    bm_text text = {0};
    manifest found = {0};
    bool ok = bm_input_open(&input, &store->place, MANIFEST, err) &&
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

static bool detect(const bm_store *store) {
    return bm_place_has(&store->place, MANIFEST) && !BM_CONTAINER_GGUF.detect(store) &&
           (!store->place.only || bm_equal(store->place.only, WEIGHTS));
}

/* Quantized modules by name, each with its parts in turn; then every other tensor by name. */
static int compare_places(const void *left, const void *right) {
    const bm_placing *a = left, *b = right;
    bool a_packed = a->part_count > 1, b_packed = b->part_count > 1;
    if (a_packed != b_packed)
        return b_packed - a_packed;
    int order = a_packed ? strcmp(a->module, b->module) : strcmp(a->tensor.name, b->tensor.name);
    return order ? order : a->part - b->part;
}

static bool lay_out(bm_placement *layout, bm_error *err) {
    bm_placing *placings = layout->placings.items;
    bm_planned_file *file = BM_PUSH(layout->files, err);
    if (!file || !bm_sort_under_cap(placings, layout->placings.count, sizeof *placings, compare_places, err))
        return false;
    file->name = WEIGHTS;
    layout->alignment = layout->alignment ? layout->alignment : DEFAULT_ALIGNMENT;
    for (size_t i = 0; i < layout->placings.count; i++) {
        placings[i].tensor.offset = file->bytes;
        file->bytes = bm_round_up(file->bytes + placings[i].tensor.bytes, layout->alignment);
    }
    return true;
}

const bm_container BM_CONTAINER_ALIGNED = {
    .name = "the aligned container",
    .manifest = MANIFEST,
    .own_model_code = true,
    .detect = detect,
    .open = open_manifest,
    .lay_out = lay_out,
};
