#include "measure/imatrix.h"

#include "base/sizes.h"

#include <math.h>
#include <stdlib.h>

enum { MOST_ENTRIES = 1 << 20, MOST_MATRICES = 1 << 20, MANY_TOKENS = 1 << 30 };

/* Where llama.cpp holds matrices with the same inputs as one, the sums stand under that one's name. */
static const struct {
    const char *own, *shared;
} SHARED_INPUTS[] = {{"attn_q.weight", "attn_qkv.weight"},
                     {"attn_k.weight", "attn_qkv.weight"},
                     {"attn_v.weight", "attn_qkv.weight"},
                     {"ffn_gate_exps.weight", "ffn_gate_up_exps.weight"},
                     {"ffn_up_exps.weight", "ffn_gate_up_exps.weight"},
                     {"attn_qkv.weight", "attn_qkv_gate.weight"},
                     {"attn_gate.weight", "attn_qkv_gate.weight"},
                     {"ssm_in.weight", "attn_qkv.weight"},
                     {"ffn_gate_up_shexp.weight", "ffn_up_shexp.weight"},
                     {"ffn_gate_up_shexp.weight", "ffn_up.weight"},
                     {"ffn_down_shexp.weight", "ffn_down.weight"}};

static bool is_gguf(const int32_t start[2]) {
    return memcmp(start, "GGUF", 4) == 0;
}

/* A safetensors file starts with a u64 below 2^32, so its second word is never the length of a name. */
static bool is_legacy(const int32_t start[2]) {
    return start[0] > 0 && start[0] <= MOST_ENTRIES && start[1] > 0 && start[1] <= BM_MAX_NAME_BYTES;
}

bool bm_may_be_imatrix(const char *path) {
    bm_error ignored;
    bm_file file = {0};
    int32_t start[2];
    bool may = bm_file_open(&file, path, &ignored) && bm_file_read(&file, 0, start, sizeof start, &ignored) &&
               (is_gguf(start) || is_legacy(start));
    bm_file_close(&file);
    return may;
}

static bool refuse(const bm_imatrix *imatrix, const char *name, const char *fault, bm_error *err) {
    return bm_fail(err, BITMILL_ERROR_INPUT, "%s: %.200s %s; the imatrix is damaged, so download or make it again",
                   imatrix->file.path, name, fault);
}

static bool add_entry(bm_imatrix *imatrix, bm_imatrix_entry entry, bm_error *err) {
    bool reached = false;
    for (int64_t i = 0; i < bm_max(entry.matrices, 1); i++) {
        if (!(entry.counts[i] >= 0 && isfinite(entry.counts[i])))
            return refuse(imatrix, entry.name, "has a count that is negative or no number", err);
        reached |= entry.counts[i] > 0;
    }
    if (!reached) /* a matrix that no token reached gets no entry */
        return refuse(imatrix, entry.name, "counts no token, as where a download did not finish", err);
    if (bm_map_get(&imatrix->by_name, entry.name) >= 0)
        return refuse(imatrix, entry.name, "appears twice", err);
    bm_imatrix_entry *added = BM_PUSH(&imatrix->entries, err);
    if (added)
        *added = entry;
    return added && bm_map_put(&imatrix->by_name, entry.name, (int64_t)imatrix->entries.count - 1, err);
}

/* ---- The two forms ---- */

static bool add_gguf_entry(bm_imatrix *imatrix, const bm_store *store, const bm_tensor *sums, bm_error *err) {
    const char *name =
        bm_arena_copy_prefix(&imatrix->arena, sums->name, strlen(sums->name) - strlen(BM_IMATRIX_SUMS), err);
    if (!name)
        return false;
    const bm_tensor *counts = bm_store_find(store, bm_name_of("%s" BM_IMATRIX_COUNTS, name).text);
    const int64_t values = bm_tensor_elements(sums), matrices = counts ? bm_tensor_elements(counts) : 0;
    if (!counts || sums->dtype != BM_F32 || counts->dtype != BM_F32 || matrices > MOST_MATRICES || values % matrices)
        return refuse(imatrix, name, "does not have F32 sums with a count for each matrix", err);
    float *numbers = bm_arena_allocate(&imatrix->arena, (size_t)matrices, sizeof *numbers, err);
    return numbers && bm_store_read(store, counts, 0, numbers, counts->bytes, err) &&
           add_entry(imatrix, (bm_imatrix_entry){name, sums->offset, values, matrices, numbers}, err);
}

/* Publishers save this form under any name, imatrix.dat above all. Tensors with other endings are passed over. */
static bool open_gguf(bm_imatrix *imatrix, bm_error *err) {
    const char *path = imatrix->file.path;
    bm_store *store = bm_store_open_with(path, (bm_store_options){.container = &BM_CONTAINER_GGUF}, NULL, err);
    bool ok =
        store &&
        ((bm_equal(bm_json_get_string(store->metadata.values, "general.type"), "imatrix") && store->files.count == 1) ||
         bm_fail(err, BITMILL_ERROR_INPUT,
                 "%s is a GGUF file, but no imatrix; make one with llama-imatrix or bitmill calibrate", path));
    for (size_t i = 0; ok && i < store->tensors.count; i++)
        ok = !bm_ends_with(store->tensors.items[i].name, BM_IMATRIX_SUMS) ||
             add_gguf_entry(imatrix, store, &store->tensors.items[i], err);
    bm_store_close(store);
    return ok;
}

/* Moves `*at` past the entry. */
static bool add_legacy_entry(bm_imatrix *imatrix, int64_t *at, bm_error *err) {
    const bm_file *file = &imatrix->file;
    int32_t length = 0, numbers[2] = {0}; /* the calls, and the values */
    if (*at + (int64_t)sizeof length <= file->size && !bm_file_read(file, *at, &length, sizeof length, err))
        return false;
    const int64_t name_at = *at + (int64_t)sizeof length, sums_at = name_at + length + (int64_t)sizeof numbers;
    if (length <= 0 || length > BM_MAX_NAME_BYTES || sums_at > file->size)
        return refuse(imatrix, "an entry", "is missing, or has no name", err);
    char *name = bm_arena_allocate(&imatrix->arena, (size_t)length + 1, 1, err);
    float *calls = name ? bm_arena_allocate(&imatrix->arena, 1, sizeof *calls, err) : NULL;
    if (!calls || !bm_file_read(file, name_at, name, length, err) ||
        !bm_file_read(file, name_at + length, numbers, sizeof numbers, err))
        return false;
    *calls = numbers[0] ? (float)numbers[0] : 1;
    *at = sums_at + numbers[1] * (int64_t)sizeof(float);
    if (numbers[1] <= 0 || *at > file->size)
        return refuse(imatrix, name, "is empty, or cut short", err);
    return add_entry(imatrix, (bm_imatrix_entry){name, sums_at, numbers[1], 0, calls}, err);
}

bool bm_imatrix_open(bm_imatrix *imatrix, const char *path, bm_error *err) {
    const char *kept = bm_arena_copy(&imatrix->arena, path, err);
    int32_t start[2];
    if (!kept || !bm_file_open(&imatrix->file, kept, err) || !bm_file_read(&imatrix->file, 0, start, sizeof start, err))
        return false;
    if (is_gguf(start))
        return open_gguf(imatrix, err);
    bool ok = is_legacy(start) || bm_fail(err, BITMILL_ERROR_INPUT, "%s: not an imatrix", path);
    for (int64_t i = 0, at = sizeof *start; ok && i < start[0]; i++)
        ok = add_legacy_entry(imatrix, &at, err);
    return ok;
}

void bm_imatrix_close(bm_imatrix *imatrix) {
    bm_file_close(&imatrix->file);
    free(imatrix->entries.items);
    bm_map_free(&imatrix->by_name);
    bm_arena_free(&imatrix->arena);
}

/* ---- A model's matrices ---- */

bool bm_imatrix_name(const bm_source *source, const bm_module *module, bm_name *name, bm_error *err) {
    if (source->as_stored) { /* a stack that is not of experts has sums for each head, and is rounded without them */
        const bm_weight *weight = bm_source_find(source, bm_module_tensor(module).text);
        *name = module->block || (weight && weight->rank == 2) ? bm_module_tensor(module) : (bm_name){{0}};
        return true;
    }
    const bm_naming *naming = &source->family->namings[BM_CONVENTION_GGUF];
    const bm_name published = module->block ? bm_naming_stack(naming, module) : bm_module_tensor(module);
    bm_text renamed = {0};
    bm_naming_rename(naming, published.text, &renamed);
    const bool ok = bm_text_check(&renamed, err);
    const bool named = ok && !bm_equal(bm_text_string(&renamed), published.text) &&
                       !bm_naming_transforms(naming, bm_module_tensor(module).text);
    *name = bm_name_of("%s", named ? bm_text_string(&renamed) : "");
    bm_text_free(&renamed);
    return ok;
}

static int64_t find_index(const bm_imatrix *imatrix, const bm_source *source, const bm_module *module,
                          const char *name) {
    int64_t index = bm_map_get(&imatrix->by_name, name);
    for (size_t i = 0; index < 0 && i < BM_COUNT(SHARED_INPUTS); i++) {
        const int parent = (int)strlen(name) - (int)strlen(SHARED_INPUTS[i].own);
        if (bm_ends_with(name, SHARED_INPUTS[i].own))
            index = bm_map_get(&imatrix->by_name, bm_name_of("%.*s%s", parent, name, SHARED_INPUTS[i].shared).text);
    }
    const bool is_head = source->tied && module->role == BM_ROLE_EMBEDDING;
    return index < 0 && is_head ? bm_map_get(&imatrix->by_name, "output.weight") : index;
}

bool bm_imatrix_find(const bm_imatrix *imatrix, const bm_source *source, const bm_module *module, int64_t matrices,
                     const bm_imatrix_entry **entry, bm_error *err) {
    bm_name name;
    *entry = NULL;
    if (!bm_imatrix_name(source, module, &name, err))
        return false;
    const int64_t index = *name.text ? find_index(imatrix, source, module, name.text) : -1;
    if (index < 0)
        return true;
    const bm_imatrix_entry *found = *entry = &imatrix->entries.items[index];
    return (found->values == matrices * module->cols && (!found->matrices || found->matrices == matrices)) ||
           bm_fail(err, BITMILL_ERROR_INPUT,
                   "%s: %s has %lld sums, but in %s it is %lld x %lld inputs; take the imatrix of that model",
                   imatrix->file.path, found->name, (long long)found->values, source->store->path, (long long)matrices,
                   (long long)module->cols);
}

bool bm_imatrix_read(const bm_imatrix *imatrix, const bm_imatrix_entry *entry, int64_t first, int64_t count,
                     float *means, bm_error *err) {
    const int64_t size = (int64_t)sizeof *means, each = entry->values / bm_max(entry->matrices, 1);
    if (!bm_file_read(&imatrix->file, entry->offset + first * size, means, count * size, err))
        return false;
    for (int64_t i = 0; i < count; i++) {
        const float tokens = entry->counts[(first + i) / each];
        means[i] = tokens > 0 ? means[i] / tokens : 0;
        if (!(means[i] >= 0 && isfinite(means[i])))
            return refuse(imatrix, entry->name, "has a sum that is negative or no number", err);
    }
    return true;
}

int64_t bm_imatrix_tokens(const bm_imatrix_entry *entry, int64_t matrix) {
    return entry->matrices ? (int64_t)fmin(entry->counts[matrix], MANY_TOKENS) : MANY_TOKENS;
}
