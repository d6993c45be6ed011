#include "format/packing/guess.h"

#include "base/sizes.h"
#include "format/packing/layout.h"

static const char NO_SCALES[] = "holds %s codes, but the scales that go with them are missing";

static int64_t last_size(const bm_tensor *tensor) {
    return tensor->rank ? tensor->shape[tensor->rank - 1] : 1;
}

static bool is_kind(const bm_recognition *state, const char *kind) {
    return state->declaration && bm_equal(state->declaration->facts.kind, kind);
}

/* Roles are not known yet, but manifests may know a module by its class, its block or its usual fused name. */
static void guess_module(const char *name, bm_module *module, bm_name *unit) {
    const char *leaf = bm_after_last(name, '.'), *experts = strstr(name, ".experts.");
    bool embedding = strstr(leaf, "embed") == leaf || bm_has_word("word_embeddings tok_embeddings wte wpe", leaf);
    *module = (bm_module){.suffix = ".weight",
                          .role = embedding ? BM_ROLE_EMBEDDING : BM_ROLE_MLP,
                          .is_matrix = true,
                          .is_linear = !embedding};
    bm_module_name_everywhere(module, name);
    const char *end = experts ? experts + 1 : leaf, *ending = experts ? "experts" : NULL;
    if (!experts && bm_has_word("q_proj k_proj v_proj gate_proj up_proj", leaf))
        ending = leaf[1] == '_' ? "qkv_proj" : "gate_up_proj";
    if (!ending)
        return;
    memcpy(unit->text, name, (size_t)(end - name));
    memcpy(unit->text + (end - name), ending, strlen(ending) + 1);
    module->fused = unit->text;
    module->block = experts ? unit->text : NULL;
}

/* What is declared for the item; the general setting where that is nothing quantized. */
static bm_scheme declared(const bm_recognition *state) {
    if (!state->declaration)
        return (bm_scheme){0};
    bm_module module;
    bm_name unit;
    guess_module(state->item->name, &module, &unit);
    bm_scheme scheme = state->declaration->dialect->resolve(state->declaration, &module).verdict.scheme;
    return bm_scheme_is_quantized(scheme) ? scheme : state->declaration->facts.base;
}

/* The group size that gives this many groups a row: the declared one if it does. -1 if none does. */
static int32_t group_for(int64_t cols, int64_t groups, bm_scheme hint) {
    if (bm_scheme_is_quantized(hint) && bm_scheme_groups(hint, cols) == groups)
        return hint.group;
    return groups == 1 ? 0 : cols % groups == 0 && cols / groups <= BM_LARGEST_GROUP ? (int32_t)(cols / groups) : -1;
}

static bool settle(bm_recognition *state, const char *format, bm_encoding encoding, int64_t cols) {
    state->item->format = format;
    state->item->encoding = encoding;
    state->item->cols = cols;
    return encoding.grid.scheme.group >= 0 ||
           bm_fault(state, "has a number of scales that does not divide its %lld columns", (long long)cols);
}

/* ---- GPTQ, AWQ and AutoRound ---- */

static bool guess_qweight(bm_recognition *state) {
    const bm_tensor *codes = state->codes, *scales = state->beside[BM_HAS_SCALES],
                    *zeros = state->beside[BM_HAS_QZEROS];
    if (!scales || !zeros)
        return bm_fault(state, "has no \"%s\" beside it", scales ? "qzeros" : "scales");
    if (codes->rank != 2 || scales->rank != 2 || zeros->rank != 2)
        return bm_fault(state, "is not a matrix, or its \"scales\" or \"qzeros\" is not");
    int64_t rows = state->item->rows = scales->shape[1];
    bool awq = codes->shape[1] != rows;
    if (!awq && !is_kind(state, "gptq") && !is_kind(state, "autoround"))
        return bm_fault(state,
                        "has GPTQ's layout, but no GPTQ or AutoRound config says how its zero points are stored");
    bm_scheme hint = state->declared;
    bool fits = bm_scheme_is_integer(hint) && bm_ceil_div(rows * hint.bits, 32) == zeros->shape[1];
    int64_t bits = awq ? 4 : fits ? hint.bits : zeros->shape[1] * 32 / rows;
    if (bits < 2 || bits > 8 || (!awq && codes->shape[0] * 32 % bits))
        return bm_fault(state, "has shapes that fit no width from 2 to 8 bits");
    int64_t cols = awq ? codes->shape[0] : codes->shape[0] * 32 / bits;
    bm_scheme scheme =
        bm_scheme_integer(hint.kind == BM_INT ? BM_INT : BM_UINT, (int)bits, group_for(cols, scales->shape[0], hint));
    const char *format = is_kind(state, "autoround") ? "autoround" : awq ? "awq" : "gptq";
    if (awq)
        return settle(state, format, bm_layout_awq(scheme), cols);
    bool indexed = state->beside[BM_HAS_G_IDX];
    state->item->reordered = state->declaration->reordered && scheme.group;
    if (state->item->reordered && !indexed)
        return bm_fault(state, "has no \"g_idx\" beside it, which desc_act needs");
    return settle(state, format, bm_layout_gptq(scheme, state->declaration->zeros_less_one, indexed), cols);
}

/* ---- MLX ---- */

static bool is_model_size(const bm_json *config, int64_t size) {
    for (bm_json_member m = bm_json_first(config); m.key; m = bm_json_next(m))
        if (bm_ends_with(m.key, "_size") ? bm_json_integer(m.value, 0) == size && !bm_equal(m.key, "group_size")
                                         : bm_ends_with(m.key, "_config") && is_model_size(m.value, size))
            return true;
    return false;
}

/* Shapes fix only bits times group. Where the config's word does not fit them, the one reading is taken whose width is
 * a size of the model; of several, that with the declared group. */
static bm_scheme infer_affine(const bm_recognition *state, int64_t group_bits, int64_t groups, bm_scheme hint) {
    bm_scheme best = {0};
    int best_score = -1;
    for (int group = 32; group <= 128; group *= 2) {
        int64_t bits = group_bits / group;
        int score = 2 * is_model_size(state->store->config, groups * group) + (group == hint.group);
        if (group_bits % group || bits < 2 || bits > 8 || bits == 7 || score < best_score)
            continue;
        best = score == best_score ? (bm_scheme){0} : bm_scheme_integer(BM_AFFINE, (int)bits, group);
        best_score = score;
    }
    return best;
}

static bool guess_mlx(bm_recognition *state) {
    const bm_tensor *scales = state->beside[BM_HAS_SCALES];
    int64_t groups = last_size(scales), group_bits = last_size(state->codes) * 32 / groups;
    bm_scheme scheme = state->declared;
    if (scales->dtype == BM_U8)
        scheme = bm_scheme_named(group_bits == 64 ? "nvfp4" : group_bits == 128 ? "mxfp4" : "mxfp8");
    else if (scheme.kind != BM_AFFINE || scheme.bits * scheme.group != group_bits)
        scheme = infer_affine(state, group_bits, groups, scheme);
    if (!scheme.kind)
        return bm_fault(state,
                        "has %lld bits a group, and the config does not say how they divide into bits and "
                        "group size",
                        (long long)group_bits);
    scheme.f32_scales = false;
    return settle(state, is_kind(state, "aligned") ? "aligned" : "mlx", bm_layout_mlx(scheme, BM_BF16),
                  groups * scheme.group);
}

/* ---- compressed-tensors ---- */

/* 0 if "weight_shape" does not tell, as in a checkpoint of headers only. */
static int64_t read_width(bm_recognition *state, bm_known_width like) {
    for (size_t i = 0; i < state->widths.count; i++) {
        like.cols = state->widths.items[i].cols;
        if (!memcmp(&like, &state->widths.items[i], sizeof like))
            return like.cols;
    }
    const bm_tensor *shape = state->beside[BM_HAS_WEIGHT_SHAPE];
    union {
        int64_t wide[2];
        int32_t narrow[2];
    } sizes = {{0}};
    if (!shape || bm_tensor_elements(shape) != 2 || (shape->dtype != BM_I64 && shape->dtype != BM_I32))
        return 0;
    bm_known_width *known = NULL;
    if (!bm_store_read(state->store, shape, 0, &sizes, shape->bytes, state->err) ||
        !(known = BM_PUSH(&state->widths, state->err))) {
        state->failed = true;
        return 0;
    }
    *known = like;
    return known->cols = shape->dtype == BM_I64 ? sizes.wide[1] : sizes.narrow[1];
}

static bool guess_packed_integers(bm_recognition *state) {
    const bm_tensor *scales = state->beside[BM_HAS_WEIGHT_SCALE];
    bm_scheme hint = state->declared;
    int64_t words = last_size(state->codes), groups = scales->rank < 2 ? 1 : last_size(scales);
    int64_t cols = read_width(state, (bm_known_width){state->item->rows, words, groups, hint.bits, 0});
    if (!cols && bm_scheme_is_integer(hint))
        cols = words * 32 / hint.bits;
    bool fits =
        bm_scheme_is_integer(hint) && cols > 0 && cols <= words * 32 && bm_ceil_div(cols * hint.bits, 32) == words;
    int64_t bits = fits ? hint.bits : cols > 0 ? words * 32 / cols : 0;
    if (bits < 2 || bits > 8)
        return bm_fault(state, "has a \"weight_shape\" that is missing or fits no width from 2 to 8 bits");
    bm_scheme scheme = bm_scheme_integer(state->beside[BM_HAS_WEIGHT_ZERO_POINT] ? BM_UINT : BM_INT, (int)bits,
                                         group_for(cols, groups, hint));
    if (hint.kind == BM_UINT && scheme.kind == BM_INT && is_kind(state, "compressed-tensors"))
        return bm_fault(state, "is declared asymmetric, but has no \"weight_zero_point\" beside it");
    bm_encoding encoding = bm_layout_compressed_tensors(scheme, BM_BF16);
    if (state->beside[BM_HAS_WEIGHT_G_IDX]) {
        state->item->reordered = true;
        encoding.parts[encoding.part_count++] =
            (bm_part){.suffix = ".weight_g_idx", .content = BM_GROUP_INDEX, .dtype = BM_I32, .arrangement = BM_WHOLE};
    }
    return settle(state, "compressed-tensors", encoding, cols);
}

/* A stored input scale makes activations static; only the config tells dynamic ones from none. */
static bm_scheme with_activations(const bm_recognition *state, const char *name) {
    bm_scheme scheme = bm_scheme_named(name), hint = state->declared;
    if (state->beside[BM_HAS_INPUT_SCALE] || state->beside[BM_HAS_INPUT_GLOBAL_SCALE])
        scheme.activations = BM_ACTIVATIONS_STATIC;
    else if (hint.kind == scheme.kind && hint.activations != BM_ACTIVATIONS_STATIC)
        scheme.activations = hint.activations;
    return scheme;
}

static bool guess_weight_packed(bm_recognition *state) {
    const bm_tensor *scales = state->beside[BM_HAS_WEIGHT_SCALE];
    if (!scales)
        return bm_fault(state, NO_SCALES, "packed");
    if (state->codes->dtype == BM_I32)
        return guess_packed_integers(state);
    bm_scheme scheme = with_activations(state, scales->dtype == BM_F8_E4M3 ? "nvfp4" : "mxfp4");
    return settle(state, "compressed-tensors", bm_layout_compressed_tensors(scheme, BM_BF16),
                  last_size(state->codes) * 2);
}

/* ---- Codes in ".weight" ---- */

/* The side of a block that gives `count` of them over `size`: the declared one, the usual one, or an even share. */
static int32_t block_side(int64_t size, int64_t count, int32_t hint) {
    if (hint > 0 && bm_ceil_div(size, hint) == count)
        return hint;
    if (bm_ceil_div(size, 128) == count)
        return 128;
    return size % count == 0 && size / count <= BM_LARGEST_GROUP ? (int32_t)(size / count) : -1;
}

static bm_scheme fp8_scheme(const bm_recognition *state, const bm_tensor *scales) {
    int64_t rows = state->item->rows, cols = last_size(state->codes);
    int64_t count = bm_tensor_elements(scales) / bm_max(state->item->stack, 1);
    int64_t across = scales->rank == 4 ? scales->shape[2] : scales->rank == state->codes->rank ? last_size(scales) : 1;
    int64_t down = bm_max(count / across, 1);
    if (bm_dtype_bits(scales->dtype) == 8 && down == rows && across * 32 == cols)
        return with_activations(state, "mxfp8");
    bm_scheme scheme = with_activations(state, "fp8-block"), hint = state->declared;
    bool as_declared = hint.kind == BM_FP8 && hint.group && bm_scheme_groups(hint, cols) == across &&
                       bm_ceil_div(rows, hint.block_rows) == down;
    if (as_declared || scales->rank == 4 || across > 1 || (down != 1 && down != rows)) {
        scheme.block_rows = block_side(rows, down, hint.kind == BM_FP8 ? hint.block_rows : 0);
        scheme.group = scheme.block_rows < 0 ? -1 : block_side(cols, across, hint.kind == BM_FP8 ? hint.group : 0);
    } else {
        scheme.block_rows = down == rows && (rows > 1 || hint.block_rows);
        scheme.group = 0;
    }
    return scheme;
}

static bool guess_fp8(bm_recognition *state) {
    const bm_tensor *const *beside = state->beside;
    const bm_tensor *scales = beside[BM_HAS_WEIGHT_SCALE];
    const char *suffix = scales ? ".weight_scale" : beside[BM_HAS_SCALE] ? ".scale" : ".weight_scale_inv";
    scales = scales ? scales : beside[BM_HAS_SCALE] ? beside[BM_HAS_SCALE] : beside[BM_HAS_WEIGHT_SCALE_INV];
    if (!scales)
        return bm_fault(state, NO_SCALES, "FP8");
    bm_scheme scheme = fp8_scheme(state, scales);
    int64_t cols = last_size(state->codes);
    if (state->item->stack > 1 && (!scheme.block_rows || state->item->rows % scheme.block_rows))
        return bm_fault(state, "is a stack of FP8 matrices with scales by matrix or by partial block, which bitmill "
                               "cannot read");
    bool bytes = scales->dtype == BM_U8 || scales->dtype == BM_F8_E8M0;
    if (!beside[BM_HAS_WEIGHT_SCALE] || is_kind(state, "fp8") || (bytes && scheme.kind == BM_FP8))
        return settle(state, "fp8", bm_layout_release(scheme, suffix, bytes ? BM_F8_E8M0 : BM_F32), cols);
    if (is_kind(state, "modelopt") || (!is_kind(state, "compressed-tensors") && scales->rank % 4 == 0))
        return settle(state, "modelopt", bm_layout_modelopt(scheme), cols);
    return settle(state, "compressed-tensors", bm_layout_compressed_tensors(scheme, BM_BF16), cols);
}

static bool guess_bytes(bm_recognition *state) {
    const bm_tensor *own = state->beside[BM_HAS_SCALE], *scales = own ? own : state->beside[BM_HAS_WEIGHT_SCALE];
    int64_t bytes = last_size(state->codes);
    if (!scales)
        return bm_fault(state, NO_SCALES, bm_dtype_name(state->codes->dtype));
    if (scales->dtype == BM_F8_E4M3)
        return settle(state, "modelopt", bm_layout_modelopt(with_activations(state, "nvfp4")), bytes * 2);
    if (!bm_dtype_is_plain_float(scales->dtype))
        return settle(state, "mxfp4",
                      bm_layout_release(bm_scheme_named("mxfp4"), own ? ".scale" : ".weight_scale", BM_F8_E8M0),
                      bytes * 2);
    if (own) {
        bm_scheme scheme = bm_scheme_integer(BM_UINT, 4, group_for(bytes * 2, last_size(scales), state->declared));
        return settle(state, "int4-map", bm_layout_int4_map(scheme), bytes * 2);
    }
    if (state->codes->dtype != BM_I8)
        return bm_fault(state, "holds unsigned bytes with float scales, a layout that bitmill cannot read");
    bm_scheme scheme = with_activations(state, bm_tensor_elements(scales) == 1 ? "int8-tensor" : "int8-channel");
    bool weights_only = scheme.activations == BM_ACTIVATIONS_FLOAT;
    scheme.group = group_for(bytes, scales->rank < 2 ? 1 : last_size(scales), state->declared);
    scheme.activations = weights_only ? BM_ACTIVATIONS_DYNAMIC : scheme.activations;
    return settle(state, "compressed-tensors", bm_layout_compressed_tensors(scheme, BM_BF16), bytes);
}

static bool guess_blocks(bm_recognition *state, const char *suffix) {
    const bm_tensor *codes = state->codes;
    if (codes->rank < 3 || codes->rank > 4)
        return bm_fault(state, "is not a matrix of blocks, nor a stack of them");
    state->item->stack = codes->rank == 4 ? codes->shape[0] : 0;
    state->item->rows = codes->shape[codes->rank - 3];
    return settle(state, "mxfp4",
                  *suffix == '_' ? bm_layout_blocks("_blocks", "_scales") : bm_layout_blocks(".blocks", ".scales"),
                  codes->shape[codes->rank - 2] * 32);
}

bool bm_guess_layout(bm_recognition *state) {
    const bm_tensor *codes = state->codes;
    const char *suffix = codes->name + strlen(state->item->name);
    state->declared = declared(state);
    if (bm_equal(suffix, ".qweight"))
        return guess_qweight(state);
    if (bm_ends_with(suffix, "blocks"))
        return guess_blocks(state, suffix);
    if (!*suffix || codes->rank < 2 || codes->rank > 3)
        return bm_fault(state, "holds %s codes in a layout that bitmill cannot read", bm_dtype_name(codes->dtype));
    state->item->stack = codes->rank == 3 ? codes->shape[0] : 0;
    state->item->rows = codes->shape[codes->rank - 2];
    if (bm_equal(suffix, ".weight_packed"))
        return guess_weight_packed(state);
    if (codes->dtype == BM_F8_E4M3)
        return guess_fp8(state);
    if (codes->dtype == BM_U8 || codes->dtype == BM_I8)
        return guess_bytes(state);
    if (codes->dtype == BM_U32)
        return state->beside[BM_HAS_SCALES] ? guess_mlx(state) : bm_fault(state, NO_SCALES, "packed");
    return bm_fault(state, "holds %s codes, which bitmill cannot decode", bm_dtype_name(codes->dtype));
}
