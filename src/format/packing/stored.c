/* Sorts a checkpoint's tensors into modules, and holds each quantized one to the layout that guess.c finds for it. */
#include "format/packing/guess.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "format/packing/blocks.h"
#include "format/packing/packing.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

/* `telling` names are never those of an ordinary parameter, so one without codes is a fault. */
static const struct {
    const char *suffix;
    bool telling;
} COMPANIONS[] = {
    [BM_HAS_SCALES] = {".scales", false},
    [BM_HAS_BIASES] = {".biases", false},
    [BM_HAS_QZEROS] = {".qzeros", true},
    [BM_HAS_G_IDX] = {".g_idx", true},
    [BM_HAS_SCALE] = {".scale", false},
    [BM_HAS_ZERO_POINT] = {".zero_point", false},
    [BM_HAS_WEIGHT_SCALE] = {".weight_scale", true},
    [BM_HAS_WEIGHT_SCALE_INV] = {".weight_scale_inv", true},
    [BM_HAS_WEIGHT_SCALE_2] = {".weight_scale_2", true},
    [BM_HAS_WEIGHT_GLOBAL_SCALE] = {".weight_global_scale", true},
    [BM_HAS_WEIGHT_SHAPE] = {".weight_shape", true},
    [BM_HAS_WEIGHT_ZERO_POINT] = {".weight_zero_point", true},
    [BM_HAS_WEIGHT_G_IDX] = {".weight_g_idx", true},
    [BM_HAS_INPUT_SCALE] = {".input_scale", false},
    [BM_HAS_INPUT_GLOBAL_SCALE] = {".input_global_scale", true},
    [BM_HAS_BLOCK_SCALES] = {"_scales", false},
    /* No layout has these, and each changes what the codes mean. */
    {".pre_quant_scale", true},
    {".input_zero_point", true},
    {".global_scale", false},
    {"_scale_inv", false},
    {"_scale", false},
};

bool bm_fault(bm_recognition *state, const char *format, ...) {
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    state->item->fault = bm_arena_format(state->arena, state->err, "it %s", text);
    state->failed |= !state->item->fault;
    return false;
}

/* Of a scale or zero point: its place in COMPANIONS, or -1. */
static int companion_in(const char *name) {
    for (size_t i = 0; i < BM_COUNT(COMPANIONS); i++)
        if (bm_ends_with(name, COMPANIONS[i].suffix))
            return (int)i;
    return -1;
}

/* What follows the module's name, if the tensor holds codes; otherwise NULL. */
static const char *codes_suffix(const bm_tensor *tensor) {
    const char *name = tensor->name, *leaf = strrchr(name, '.');
    bool integer = tensor->dtype >= BM_U8 && tensor->dtype <= BM_I32;
    if (bm_equal(leaf, ".qweight") || bm_equal(leaf, ".weight_packed"))
        return leaf;
    if (bm_equal(leaf, ".weight"))
        return bm_dtype_is_narrow_float(tensor->dtype) || (integer && tensor->rank >= 2) ? leaf : NULL;
    if (tensor->dtype == BM_U8 && (bm_equal(leaf, ".blocks") || bm_ends_with(name, "_blocks")))
        return name + strlen(name) - strlen("_blocks");
    bool stacked_bytes = tensor->dtype == BM_U8 && tensor->rank == 3 && bm_ends_with(name, "_proj");
    return (bm_dtype_is_narrow_float(tensor->dtype) || stacked_bytes) && companion_in(name) < 0 ? name + strlen(name)
                                                                                                : NULL;
}

static const bm_tensor *find_beside(const bm_store *store, const char *module, size_t length, const char *suffix) {
    char name[BM_MAX_NAME_BYTES + 32];
    memcpy(name, module, length);
    memcpy(name + length, suffix, strlen(suffix) + 1);
    return bm_store_find(store, name);
}

/* The codes that a scale or zero point belongs to, or NULL. */
static const bm_tensor *owner_of(const bm_store *store, const bm_tensor *tensor, int companion) {
    static const char *const DOTTED[] = {".weight", ".qweight", ".weight_packed", ".blocks", NULL};
    static const char *const JOINED[] = {"_blocks", "", NULL};
    size_t length = strlen(tensor->name) - strlen(COMPANIONS[companion].suffix);
    for (const char *const *suffix = COMPANIONS[companion].suffix[0] == '.' ? DOTTED : JOINED; *suffix; suffix++) {
        const bm_tensor *codes = find_beside(store, tensor->name, length, *suffix);
        if (store->container->self_describing) /* beside any other type, a scale is a parameter of the model's */
            return codes && codes->block_id == BM_GGUF_NVFP4 &&
                           (companion == BM_HAS_SCALE || companion == BM_HAS_INPUT_SCALE)
                       ? codes
                       : NULL;
        if (codes && bm_equal(codes_suffix(codes), *suffix))
            return codes;
    }
    return NULL;
}

/* ---- Holding parts to the layout ---- */

/* Loaders take scales of any float type, and bytes under any name. */
static bool adopt_type(bm_encoding *encoding, bm_part *part, bm_dtype found) {
    bool is_bytes = part->dtype == BM_U8 || part->dtype == BM_I8 || part->dtype == BM_F8_E8M0;
    bool fits = found == part->dtype;
    if (part->content == BM_SHAPE)
        fits = found == BM_I64 || found == BM_I32;
    else if (part->content == BM_SCALES && encoding->grid.scale_type == BM_F8_E8M0)
        fits = found == BM_U8 || found == BM_F8_E8M0;
    else if (part->content == BM_CODES && is_bytes && part->arrangement == BM_BY_ROWS)
        fits = found == BM_U8 || found == BM_I8;
    else if (part->content == BM_OFFSETS && bm_scheme_has_biases(encoding->grid.scheme))
        fits = found == encoding->grid.scale_type;
    else if (part->content != BM_TENSOR_SCALE && bm_dtype_is_plain_float(part->dtype))
        fits = bm_dtype_is_plain_float(found);
    if (fits && part->content == BM_SCALES && bm_dtype_is_plain_float(found))
        encoding->grid.scale_type = found;
    part->dtype = fits ? found : part->dtype;
    return fits;
}

/* Dimensions of 1 aside. */
static bool same_shape(const bm_tensor *tensor, const int64_t *shape, int rank) {
    for (int i = 0, j = 0;; i++, j++) {
        while (i < tensor->rank && tensor->shape[i] == 1)
            i++;
        while (j < rank && shape[j] == 1)
            j++;
        if (i == tensor->rank || j == rank || tensor->shape[i] != shape[j])
            return i == tensor->rank && j == rank;
    }
}

static bool bind_part(bm_recognition *state, int index) {
    bm_stored *item = state->item;
    bm_part *part = &item->encoding.parts[index];
    const bm_tensor *tensor = index ? NULL : state->codes;
    for (int i = 0; !tensor && i < BM_COMPANION_COUNT; i++)
        tensor = state->beside[i] && bm_equal(COMPANIONS[i].suffix, part->suffix) ? state->beside[i] : NULL;
    if (!tensor)
        return bm_fault(state, "has no \"%s\" beside it", part->suffix + 1);
    if (!adopt_type(&item->encoding, part, tensor->dtype))
        return bm_fault(state, "has a \"%s\" of type %s, where %s needs %s", part->suffix + 1,
                        bm_dtype_name(tensor->dtype), bm_scheme_show(item->encoding.grid.scheme).text,
                        bm_dtype_name(part->dtype));
    int64_t shape[BM_MAX_RANK];
    int rank = bm_part_shape(&item->encoding, index, item->stack, item->rows, item->cols, shape);
    item->parts[index] = tensor;
    return same_shape(tensor, shape, rank) ||
           bm_fault(state, "has a \"%s\" of shape %s, where %s on [%lld, %lld] needs %s", part->suffix + 1,
                    bm_show_shape(tensor->shape, tensor->rank).text, bm_scheme_show(item->encoding.grid.scheme).text,
                    (long long)item->rows, (long long)item->cols, bm_show_shape(shape, rank).text);
}

/* `members` chains the tensors that stand beside the codes: an index into the store's, plus one. */
static bool bind_module(bm_recognition *state, const size_t *next, size_t members) {
    const bm_tensor *tensors = state->store->tensors.items;
    bm_stored *item = state->item;
    memset(state->beside, 0, sizeof state->beside);
    bool empty = !state->codes->bytes;
    for (size_t at = members; at; at = next[at - 1]) {
        int companion = companion_in(tensors[at - 1].name);
        empty |= !tensors[at - 1].bytes;
        if (companion >= 0 && companion < BM_COMPANION_COUNT)
            state->beside[companion] = &tensors[at - 1];
    }
    if (empty)
        return bm_fault(state, "is empty, or one of its scales is");
    if (!bm_guess_layout(state))
        return false;
    bm_scheme scheme = item->encoding.grid.scheme;
    if (bm_scheme_has_byte_scales(scheme) && item->cols % scheme.group)
        return bm_fault(state, "has %lld columns, which groups of %d do not divide", (long long)item->cols,
                        scheme.group);
    for (int i = 0; i < item->encoding.part_count; i++)
        if (!bind_part(state, i))
            return false;
    for (size_t at = members; at; at = next[at - 1]) {
        bool bound = false;
        for (int i = 0; i < item->encoding.part_count; i++)
            bound |= item->parts[i] == &tensors[at - 1];
        if (!bound)
            return bm_fault(state, "has a \"%s\" beside it, which bitmill cannot apply to %s",
                            tensors[at - 1].name + strlen(item->name) + 1, bm_scheme_show(scheme).text);
    }
    return true;
}

/* ---- Tensors on their own ---- */

/* Scales beside a matrix of floats were either applied already or should be: nothing tells which. */
static bool is_stray_scale(const bm_store *store, const bm_tensor *tensor) {
    int companion = companion_in(tensor->name);
    if (companion < 0 || COMPANIONS[companion].telling || bm_dtype_is_narrow_float(tensor->dtype))
        return companion >= 0;
    size_t length = strlen(tensor->name) - strlen(COMPANIONS[companion].suffix);
    if (companion == BM_HAS_BLOCK_SCALES)
        return tensor->dtype == BM_U8;
    if (tensor->rank < 2 || (companion != BM_HAS_SCALE && companion != BM_HAS_SCALES))
        return false;
    const bm_tensor *weight = find_beside(store, tensor->name, length, ".weight");
    return weight ? weight->rank == tensor->rank
                  : tensor->dtype == BM_U8 || find_beside(store, tensor->name, length, ".biases") ||
                        find_beside(store, tensor->name, length, ".zero_point");
}

static void describe_plain(const bm_tensor *tensor, const char *suffix, bm_stored *item) {
    bool is_matrix = tensor->rank == 2 || tensor->rank == 3;
    item->encoding = bm_encoding_plain(tensor->dtype, *suffix ? ".weight" : "");
    item->stack = tensor->rank == 3 ? tensor->shape[0] : 0;
    item->rows = is_matrix ? tensor->shape[tensor->rank - 2] : bm_tensor_elements(tensor);
    item->cols = is_matrix ? tensor->shape[tensor->rank - 1] : 1;
}

/* Blocks hold their own scales, and the container states their type. An input scale changes no weight, and is passed
 * over. */
static void describe_blocks(bm_recognition *state, const bm_tensor *tensor) {
    const bm_block_type *type = bm_block_type_by_id(tensor->block_id);
    bm_stored *item = state->item;
    if (!bm_scheme_is_quantized(bm_block_scheme(type)) || !bm_layout_gguf(bm_block_scheme(type), &item->encoding))
        bm_fault(state, "is %s, which bitmill cannot decode", type->name);
    else if (tensor->rank < 2 || tensor->rank > 3 || !bm_ends_with(tensor->name, ".weight"))
        bm_fault(state, "is %s, but is no matrix, which bitmill cannot read", type->name);
    if (item->fault || state->failed)
        return;
    item->format = state->store->framework;
    item->stack = tensor->rank == 3 ? tensor->shape[0] : 0;
    item->rows = tensor->shape[tensor->rank - 2];
    item->cols = tensor->shape[tensor->rank - 1] / type->bytes * type->weights;
    const bm_tensor *scale = find_beside(state->store, item->name, strlen(item->name), ".scale");
    if (!scale || type->id != BM_GGUF_NVFP4)
        return;
    bm_layout_gguf_tensor_scale(item->rows, &item->encoding);
    memset(state->beside, 0, sizeof state->beside);
    state->beside[BM_HAS_SCALE] = scale;
    bind_part(state, 1);
}

static bool add_item(bm_recognition *state, const bm_tensor *tensor, const size_t *next, size_t members,
                     bm_stored_list *list) {
    bool typed = state->store->container->self_describing;
    const char *suffix = typed ? NULL : codes_suffix(tensor), *end = tensor->name + strlen(tensor->name);
    bool quantized = suffix;
    if (!quantized)
        suffix = bm_ends_with(tensor->name, ".weight") ? end - strlen(".weight") : end;
    bm_stored *item = state->item = BM_PUSH(list, state->err);
    if (!item ||
        !(item->name = bm_arena_copy_prefix(state->arena, tensor->name, (size_t)(suffix - tensor->name), state->err)))
        return false;
    item->parts[0] = state->codes = tensor;
    if (tensor->block_id)
        describe_blocks(state, tensor);
    else if (quantized)
        bind_module(state, next, members);
    else if (!typed && is_stray_scale(state->store, tensor))
        bm_fault(state, "belongs to a quantized weight, but no codes stand beside it");
    else
        describe_plain(tensor, suffix, item);
    if (item->fault)
        *item = (bm_stored){.name = item->name, .parts = {tensor}, .fault = item->fault};
    return !state->failed;
}

bool bm_recognise(const bm_store *store, const bm_declaration *declaration, bm_arena *arena, bm_stored_list *list,
                  bm_error *err) {
    const bm_tensor *tensors = store->tensors.items;
    size_t count = store->tensors.count;
    /* For codes, the first tensor beside them; for such a tensor, the next. Each is an index plus one. */
    size_t *next = bm_allocate_zeroed((int64_t)count, sizeof *next, err);
    bool *owned = next ? bm_allocate_zeroed((int64_t)count, sizeof *owned, err) : NULL;
    /* Resolving changes only its note of which entries matched. */
    bm_recognition state = {.store = store, .declaration = (bm_declaration *)declaration, .arena = arena, .err = err};
    bool ok = owned;
    for (size_t i = 0; ok && i < count; i++) {
        int companion = companion_in(tensors[i].name);
        const bm_tensor *owner = companion < 0 ? NULL : owner_of(store, &tensors[i], companion);
        if (owner) {
            owned[i] = true;
            next[i] = next[owner - tensors];
            next[owner - tensors] = i + 1;
        }
    }
    for (size_t i = 0; ok && i < count; i++)
        ok = owned[i] || add_item(&state, &tensors[i], next, next[i], list);
    free(state.widths.items);
    free(owned);
    free(next);
    return ok;
}
