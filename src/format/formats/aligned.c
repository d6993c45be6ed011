/* The aligned container's manifest: MLX's affine tensors under the source's names, and the place of every tensor. */
#include "format/formats/mlx.h"

#include "base/sort.h"

#include <stdio.h>
#include <stdlib.h>

static bool detect(const bm_json *manifest) {
    return bm_json_has(manifest, "quantizedLinears");
}

static bool dtype_of(const bm_json *tensor, bm_dtype *dtype) {
    return bm_dtype_from_name(bm_json_get_string(tensor, "dtype"), dtype);
}

static bool read_linear(bm_declaration *declaration, const char *name, const bm_json *setting, bm_error *err) {
    bm_scheme scheme = bm_scheme_integer(BM_AFFINE, 0, 0);
    if (!bm_read_number(setting, "bits", 2, 8, &scheme.bits, err) ||
        !bm_read_number(setting, "groupSize", 1, 1024, &scheme.group, err))
        return false;
    if (!scheme.bits || !scheme.group)
        return bm_fail(err, BITMILL_ERROR_INPUT, "it must be an object with \"bits\" and \"groupSize\"");
    char scales[1024];
    snprintf(scales, sizeof scales, "%s.scales", name);
    bm_dtype dtype = BM_BF16;
    scheme.f32_scales =
        dtype_of(bm_json_get(bm_json_get(declaration->facts.manifest, "tensors"), scales), &dtype) && dtype == BM_F32;
    return bm_clauses_add(&declaration->settings, name, 0, BM_MATCH_NAME, scheme, err);
}

/* Any tensor but the parts of a quantized module is a clause that states its type. */
static bool read_tensor(bm_declaration *declaration, const char *name, const bm_json *tensor, bm_error *err) {
    const char *leaf = bm_after_last(name, '.');
    if (leaf != name && bm_has_word("weight scales biases", leaf) &&
        bm_map_get_prefix(&declaration->settings.by_text, name, (size_t)(leaf - name) - 1) >= 0)
        return true;
    bm_dtype dtype = BM_BF16;
    if (!dtype_of(tensor, &dtype))
        return bm_fail(err, BITMILL_ERROR_INPUT, "it must be an object with a \"dtype\" such as \"bfloat16\"");
    bm_scheme scheme = bm_dtype_is_plain_float(dtype) ? bm_scheme_plain(dtype) : (bm_scheme){0};
    return bm_clauses_add(&declaration->exclusions, name, 0, BM_MATCH_NAME, scheme, err);
}

static bool read_manifest(bm_declaration *declaration, bm_error *err) {
    const bm_json *manifest = declaration->facts.manifest;
    int32_t alignment = 0;
    if (bm_json_get_integer(manifest, "schemaVersion", 1) != 1)
        return bm_refuse_feature(err, "a \"schemaVersion\" other than 1");
    if (!bm_expect(manifest, "quantizedLinears", BM_JSON_OBJECT, err) ||
        !bm_expect(manifest, "tensors", BM_JSON_OBJECT, err) ||
        !bm_read_number(manifest, "alignment", 1, 1 << 30, &alignment, err))
        return false;
    for (bm_json_member m = bm_json_first(bm_json_get(manifest, "quantizedLinears")); m.key; m = bm_json_next(m))
        if (!read_linear(declaration, m.key, m.value, err))
            return bm_fail_within(err, "\"%s\"", m.key);
    for (bm_json_member m = bm_json_first(bm_json_get(manifest, "tensors")); m.key; m = bm_json_next(m))
        if (!read_tensor(declaration, m.key, m.value, err))
            return bm_fail_within(err, "\"%s\"", m.key);
    declaration->facts.alignment = alignment;
    declaration->facts.base = bm_commonest_scheme(&declaration->settings);
    declaration->facts.entries = (int64_t)declaration->settings.list.count;
    return true;
}

static bm_ruling resolve(bm_declaration *declaration, const bm_module *module) {
    const char *name = module->block && module->stacked ? module->stacked : module->name;
    bm_clause *clause = module->is_matrix ? bm_clauses_named(&declaration->settings, name) : NULL;
    const char *spellings[][2] = {{name, !module->block      ? module->suffix
                                         : module->is_matrix ? ".weight"
                                                             : ".bias"},
                                  {name, ""},
                                  {module->name, module->suffix}};
    for (size_t i = 0; !clause && i < BM_COUNT(spellings); i++) {
        char tensor[1024];
        snprintf(tensor, sizeof tensor, "%s%s", spellings[i][0], spellings[i][1] ? spellings[i][1] : "");
        clause = bm_clauses_named(&declaration->exclusions, tensor);
    }
    if (!clause)
        return (bm_ruling){.verdict = {.dropped = bm_json_count(bm_json_get(declaration->facts.manifest, "tensors"))}};
    bm_ruling ruling = bm_ruling_by(clause);
    ruling.verdict.casts = clause->scheme.kind == BM_PLAIN;
    return ruling;
}

const bm_dialect BM_DIALECT_ALIGNED = {
    .kind = "aligned",
    .format = &BM_FORMAT_ALIGNED,
    .traits = BM_APART_FROM_CONFIG | BM_LISTS_EVERY_TENSOR,
    .detect = detect,
    .read = read_manifest,
    .resolve = resolve,
};

static bool encode(const bm_request *request, bm_encoding *encoding, bm_error *err) {
    if (request->scheme.decoded)
        return bm_encode_decoded(request, encoding, err);
    return request->scheme.kind == BM_AFFINE ? bm_mlx_encode("aligned", request, encoding, err)
                                             : bm_cannot_store("aligned", request, "it holds affineB-gG", err);
}

static int compare_names(const void *a, const void *b) {
    return strcmp(((const bm_entry *)a)->name, ((const bm_entry *)b)->name);
}

static bool put_linears(const bm_contents *contents, bm_json *linears, bm_error *err) {
    bm_entry *sorted = bm_allocate((int64_t)contents->entry_count, sizeof *sorted, err);
    if (!sorted)
        return false;
    size_t count = 0;
    for (size_t i = 0; i < contents->entry_count; i++)
        if (bm_scheme_is_packed(contents->entries[i].scheme))
            sorted[count++] = contents->entries[i];
    bm_sort(sorted, count, sizeof *sorted, compare_names);
    for (size_t i = 0; i < count; i++) {
        bm_json *setting = bm_json_put(linears, sorted[i].name, bm_json_new_object());
        bm_json_put_integer(setting, "bits", sorted[i].scheme.bits);
        bm_json_put_integer(setting, "groupSize", sorted[i].scheme.group);
    }
    free(sorted);
    return true;
}

static void put_tensors(const bm_contents *contents, bm_json *tensors) {
    for (size_t i = 0; i < contents->tensor_count; i++) {
        const bm_tensor *tensor = &contents->tensors[i];
        bm_json *record = bm_json_put(tensors, tensor->name, bm_json_new_object());
        bm_json_put_integer(record, "offset", tensor->offset);
        bm_json_put_integer(record, "bytes", tensor->bytes);
        bm_json *shape = bm_json_put(record, "shape", bm_json_new_array());
        for (int axis = 0; axis < tensor->rank; axis++)
            bm_json_append(shape, bm_json_new_integer(tensor->shape[axis]));
        bm_json_put_string(record, "dtype", bm_dtype_long_name(tensor->dtype));
    }
}

static bool compose(const bm_contents *contents, bm_documents *documents, bm_error *err) {
    bm_config_document(documents, 2);
    const bm_json *recipe = bm_recipe_manifest(contents, &BM_DIALECT_ALIGNED);
    bm_json *manifest = recipe ? bm_json_copy(recipe) : bm_json_new_object();
    bm_json_put_integer(manifest, "schemaVersion", 1);
    if (!bm_json_has(manifest, "modelFamily"))
        bm_json_put_string(manifest, "modelFamily", contents->family);
    bm_json_put_integer(manifest, "alignment", contents->alignment);
    bm_json_put_string(manifest, "file", "weights.bin");
    bool ok = put_linears(contents, bm_json_put(manifest, "quantizedLinears", bm_json_new_object()), err);
    put_tensors(contents, bm_json_put(manifest, "tensors", bm_json_new_object()));
    return bm_add_manifest(documents, "manifest.json", manifest, 2, err) && ok;
}

const bm_format BM_FORMAT_ALIGNED = {
    .name = "aligned",
    .default_scheme = "affine4-g64",
    .bits_kind = BM_AFFINE,
    .container = &BM_CONTAINER_ALIGNED,
    .experts = BM_EXPERTS_STACKED,
    .quantizes_ends = true,
    .metadata = "mlx",
    .encode = encode,
    .adapt = bm_mlx_adapt_affine,
    .compose = compose,
};
