/* One safetensors file: eight bytes of length, that much JSON, then the tensors with no gaps. */
#include "store/opening.h"

#include "base/quantity.h"

#include <stdio.h>
#include <stdlib.h>

enum { PREFIX_BYTES = 8 };

/* What else people find under this name, by its first bytes. */
static const struct {
    const char *magic, *advice;
} IMPOSTORS[] = {
    {"GGUF", "a GGUF file, which bitmill does not read; start from the model's safetensors release"},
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
    bm_scan scan = {.text = text, .length = length, .path = path, .err = err};
    int metadata_count = 0;
    for (bm_scan_open(&scan, '{'); bm_scan_member(&scan);) {
        if (!bm_scan_key_is(&scan, "__metadata__"))
            bm_opening_scan_tensor(opening, &scan, (int32_t)opening->store->files.count - 1);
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

bool bm_read_safetensors(const bm_opening *opening, const char *name, bm_error *err) {
    const bm_input *file = bm_opening_add_file(opening, name, err);
    if (!file)
        return false;
    if (file->size < PREFIX_BYTES)
        return report_cut_header(opening, file, err);
    char prefix[PREFIX_BYTES + 1] = {0};
    if (!bm_input_read(file, 0, prefix, PREFIX_BYTES, err))
        return false;
    uint64_t length = 0;
    memcpy(&length, prefix, sizeof length);
    if (length < 2 || length > BM_JSON_MAX_BYTES)
        return refuse_prefix(file, prefix, length, err);
    if ((int64_t)length > file->size - PREFIX_BYTES)
        return report_cut_header(opening, file, err);

    char *text = bm_allocate((int64_t)length + 1, 1, err);
    if (!text)
        return false;
    text[length] = '\0';
    size_t first = opening->store->tensors.count;
    bool ok =
        bm_input_read(file, PREFIX_BYTES, text, (int64_t)length, err) && scan_header(opening, file, text, length, err);
    free(text);
    return ok && bm_opening_check_spans(opening, first, PREFIX_BYTES + (int64_t)length, err);
}
