#include "format/manifest/writing.h"

#include "format/packing/blocks.h"
#include <ctype.h>
#include <stdio.h>

bool bm_cannot_store(const char *format, const bm_request *request, const char *why, bm_error *err) {
    return bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "%s cannot store %s: %s", format,
                   bm_scheme_show(request->scheme).text, why);
}

bool bm_require_whole_blocks(const bm_request *request, bm_error *err) {
    const bm_block_type *type = bm_block_type_of(request->scheme);
    return request->cols % type->weights == 0 ||
           bm_fail(err, BITMILL_ERROR_INPUT, "the blocks of %d weights of %s do not divide its width of %lld%s",
                   type->weights, bm_scheme_show(request->scheme).text, (long long)request->cols,
                   request->cols % 32 ? "" : "; those of iq4_nl, q5_0 and q8_0 do");
}

bool bm_require_whole_groups(const bm_request *request, bm_error *err) {
    int32_t group = request->scheme.group;
    if (request->scheme.in_blocks)
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "only GGUF stores %s; pass --format gguf",
                       bm_scheme_show(request->scheme).text);
    if (!group || request->cols % group == 0 || request->scheme.kind == BM_FP8)
        return true;
    int32_t smaller = 128;
    while (smaller >= 32 && request->cols % smaller)
        smaller /= 2;
    bm_scheme fitting = request->scheme;
    fitting.group = smaller;
    const bm_name advice = smaller >= 32 && bm_scheme_is_integer(fitting)
                               ? bm_name_of("; that of %s does", bm_scheme_show(fitting).text)
                               : (bm_name){""};
    return bm_fail(err, BITMILL_ERROR_INPUT, "the group size %d of %s does not divide its width of %lld%s", group,
                   bm_scheme_show(request->scheme).text, (long long)request->cols, advice.text);
}

bool bm_require_linear(const char *format, const bm_request *request, bm_error *err) {
    return bm_is_linear(request->module) ||
           bm_cannot_store(format, request, "its loaders quantize only linear layers, and this is none", err);
}

bool bm_require_qweight(const char *format, const bm_request *request, unsigned widths, int side, bm_error *err) {
    bm_scheme scheme = request->scheme;
    bool integer = scheme.kind == BM_INT || scheme.kind == BM_UINT;
    if (!integer || !(widths & BM_WIDTH(scheme.bits)) || scheme.block_rows != 1 || scheme.activations)
        return bm_cannot_store(format, request,
                               widths == BM_WIDTH(4)
                                   ? "it holds uint4 and int4, by group or channel"
                                   : "it holds int and uint of 2, 3, 4 or 8 bits, by group or channel",
                               err);
    if (scheme.f32_scales)
        return bm_cannot_store(format, request, "its scales are F16", err);
    if (!bm_require_linear(format, request, err) || !bm_require_whole_groups(request, err))
        return false;
    return (request->rows % side == 0 && request->cols % side == 0) ||
           bm_fail(err, BITMILL_ERROR_INPUT, "%s packs only matrices whose sides are multiples of %d, not [%lld, %lld]",
                   format, side, (long long)request->rows, (long long)request->cols);
}

bool bm_encode_decoded(const bm_request *request, bm_encoding *encoding, bm_error *err) {
    bm_scheme scheme = request->scheme;
    bm_encoding blocks;
    if (scheme.in_blocks && bm_layout_gguf(scheme, &blocks)) {
        *encoding = bm_encoding_plain(BM_BF16, ".weight");
        encoding->grid = blocks.grid;
        return bm_require_whole_blocks(request, err);
    }
    bool grouped_integer = (scheme.kind == BM_INT || scheme.kind == BM_UINT) && scheme.block_rows == 1;
    bm_dtype floats = scheme.f32_scales ? BM_F32 : request->dtype;
    bm_encoding packed = scheme.kind == BM_AFFINE ? bm_layout_mlx(scheme, floats)
                         : grouped_integer        ? bm_layout_int4_map(scheme)
                                                  : bm_layout_compressed_tensors(scheme, floats);
    *encoding = bm_encoding_plain(BM_BF16, ".weight");
    encoding->grid = packed.grid;
    if (!grouped_integer)
        encoding->grid.input_type = floats;
    if (scheme.kind == BM_AFFINE && !scheme.block_rows)
        return bm_cannot_store("bitmill", request, "affine schemes go by group or channel", err);
    return bm_require_whole_groups(request, err);
}

bm_scheme bm_adapt_integer(bm_scheme scheme, bm_scheme base, bm_kind kind, unsigned widths) {
    int bits = scheme.bits;
    while (bits < 8 && !(widths & BM_WIDTH(bits)))
        bits++;
    while (!(widths & BM_WIDTH(bits)))
        bits--;
    int32_t group = scheme.group;
    if (scheme.kind == BM_FP8 && group)
        group = bm_scheme_is_integer(base) ? base.group : 128;
    else if (!bm_scheme_is_integer(scheme) && group)
        group = 32;
    return bm_scheme_integer(kind, bits, group);
}

bm_scheme bm_main_scheme(const bm_contents *contents) {
    bm_scheme first = {0};
    for (size_t i = 0; i < contents->entry_count; i++) {
        bm_scheme scheme = contents->entries[i].scheme;
        if (!bm_scheme_is_packed(scheme))
            continue;
        if (bm_scheme_equal(scheme, contents->base))
            return scheme;
        first = first.kind ? first : scheme;
    }
    return first;
}

bool bm_is_uniform(const bm_contents *contents, bm_scheme scheme) {
    for (size_t i = 0; i < contents->entry_count; i++) {
        bm_scheme other = contents->entries[i].scheme;
        if (bm_scheme_is_packed(other) && !bm_scheme_declared_alike(other, scheme))
            return false;
    }
    return true;
}

bool bm_has_packed_head(const bm_contents *contents) {
    for (size_t i = 0; i < contents->entry_count; i++)
        if (contents->entries[i].module->role == BM_ROLE_HEAD && bm_scheme_is_packed(contents->entries[i].scheme))
            return true;
    return false;
}

const char *bm_name_in_layer(const bm_entry *entry) {
    char number[16];
    snprintf(number, sizeof number, ".%d.", entry->module->layer);
    const char *found = strstr(entry->name, number);
    return found ? found + strlen(number) : NULL;
}

void bm_exclude_tied_head(const bm_contents *contents, bm_json *exclusions) {
    for (size_t i = 0; i < contents->entry_count; i++)
        if (contents->entries[i].module->role == BM_ROLE_HEAD)
            return;
    for (size_t i = 0; i < bm_json_count(exclusions); i++) {
        const char *entry = bm_json_string(bm_json_at(exclusions, i));
        if (entry && strstr(entry, "lm_head"))
            return;
    }
    bm_json_append(exclusions, bm_json_new_string("lm_head"));
}

const bm_json *bm_recipe_manifest(const bm_contents *contents, const bm_dialect *dialect) {
    return contents->recipe && contents->recipe->dialect == dialect ? contents->recipe->facts.manifest : NULL;
}

bm_json *bm_config_document(bm_documents *documents, int indent) {
    documents->items[0].style = (bm_json_style){.indent = indent, .ascii = true, .final_newline = true};
    documents->manifest = documents->items[0].json;
    return documents->items[0].json;
}

bool bm_add_manifest(bm_documents *documents, const char *path, bm_json *json, int indent, bm_error *err) {
    documents->items[documents->count++] = (bm_document){path, json, {.indent = indent, .ascii = true}};
    documents->manifest = json;
    return bm_json_check(json, err) && bm_json_check(documents->items[0].json, err);
}

void bm_remove_run_settings(bm_json *manifest) {
    static const char SETTINGS[] =
        "amp batch_size cache_block_outputs damp_auto_increment damp_percent dataset disable_exllama "
        "enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input exllama_config gradient_accumulate_steps "
        "low_gpu_mem_usage lr max_input_length minmax_lr model_file_base_name model_free model_name_or_path "
        "model_seqlen module_name_preceding_first_block nsamples pad_token_id scale_dtype seqlen static_groups "
        "tokenizer true_sequential use_cuda_fp16 use_exllama backend";
    for (bm_json_member m = bm_json_first(manifest); m.key; m = bm_json_next(m))
        if (bm_has_word(SETTINGS, m.key))
            bm_json_remove(manifest, m.key);
    if (bm_json_has(manifest, "iters"))
        bm_json_put_integer(manifest, "iters", 0);
    if (bm_json_has(manifest, "autoround_version"))
        bm_json_put_string(manifest, "autoround_version", BM_WRITER);
    if (bm_json_has(manifest, "provider"))
        bm_json_put_string(manifest, "provider", "bitmill");
}

bm_json *bm_member(bm_json *object, const char *key, bm_json *(*make)(void)) {
    bm_json *member = bm_json_get(object, key);
    return member ? member : bm_json_put(object, key, make());
}

void bm_append_expression(bm_text *out, const char *name, bool below) {
    const char *layers = strstr(name, "model.layers.");
    bool movable = layers && (layers == name || strstr(name, "language_model."));
    bm_text_append(out, movable ? ".*" : "");
    for (const char *at = movable ? layers : name; *at; at++) {
        if (ispunct((unsigned char)*at) && *at != '_')
            bm_text_append(out, "\\");
        bm_text_append_bytes(out, at, 1);
    }
    bm_text_append(out, below ? "(\\..*)?$" : "$");
}
