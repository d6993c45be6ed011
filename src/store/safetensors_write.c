#include "store/safetensors.h"

#include "base/sizes.h"
#include "base/sort.h"

#include <inttypes.h>
#include <stdlib.h>

static void write_entry(const bm_tensor *tensor, int64_t offset, bm_text *out) {
    bm_json_write_string(tensor->name, out);
    bm_text_format(out, ":{\"dtype\":\"%s\",\"shape\":[", bm_dtype_name(tensor->dtype));
    for (int i = 0; i < tensor->rank; i++)
        bm_text_format(out, "%s%" PRId64, i ? "," : "", tensor->shape[i]);
    bm_text_format(out, "],\"data_offsets\":[%" PRId64 ",%" PRId64 "]}", offset, offset + tensor->bytes);
}

void bm_safetensors_header_of(const bm_tensor *first, size_t stride, size_t count, const bm_json *metadata,
                              bm_text *out) {
    uint64_t length = 0;
    size_t start = out->length;
    bm_text_append_bytes(out, &length, sizeof length);
    bm_text_append(out, metadata ? "{\"__metadata__\":" : "{");
    bm_error ignored;
    if (metadata && !bm_json_write(metadata, (bm_json_style){0}, out, &ignored))
        out->failed = true;
    int64_t offset = 0;
    for (size_t i = 0; i < count; i++) {
        const bm_tensor *tensor = (const bm_tensor *)(const void *)((const char *)first + i * stride);
        if (i || metadata)
            bm_text_append(out, ",");
        write_entry(tensor, offset, out);
        offset += tensor->bytes;
    }
    bm_text_append(out, "}");
    bm_text_repeat(out, ' ', (8 - (out->length - start) % 8) % 8);
    if (!out->failed) {
        length = out->length - start - sizeof length;
        memcpy(out->data + start, &length, sizeof length);
    }
}

void bm_safetensors_header(const bm_tensor *tensors, size_t count, const bm_json *metadata, bm_text *out) {
    bm_safetensors_header_of(tensors, sizeof *tensors, count, metadata, out);
}

void bm_safetensors_index(const bm_tensor *tensors, size_t count, const char *const *file_names, int64_t parameters,
                          bm_text *out) {
    bm_error ignored;
    struct {
        const char *name, *file; /* the name is first, for bm_compare_strings */
    } *rows = bm_allocate((int64_t)count, sizeof *rows, &ignored);
    if (!rows) {
        out->failed = true;
        return;
    }
    int64_t total = 0;
    for (size_t i = 0; i < count; i++) {
        rows[i].name = tensors[i].name;
        rows[i].file = file_names[tensors[i].file];
        total += tensors[i].bytes;
    }
    bm_sort(rows, count, sizeof *rows, bm_compare_strings);
    bm_text_append(out, "{\n  \"metadata\": {\n");
    if (parameters > 0)
        bm_text_format(out, "    \"total_parameters\": %" PRId64 ",\n", parameters);
    bm_text_format(out, "    \"total_size\": %" PRId64 "\n  },\n  \"weight_map\": {", total);
    for (size_t i = 0; i < count; i++) {
        bm_text_append(out, i ? ",\n    " : "\n    ");
        bm_json_write_string(rows[i].name, out);
        bm_text_append(out, ": ");
        bm_json_write_string(rows[i].file, out);
    }
    bm_text_append(out, count ? "\n  }\n}\n" : "}\n}\n");
    free(rows);
}
