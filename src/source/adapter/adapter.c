#include "source/adapter/adapter.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "source/adapter/binding.h"
#include "source/tie.h"

#include <stdlib.h>

#define WEIGHTS_FILE "adapter_model.safetensors"

/* ---- Opening ---- */

static const struct {
    const char *file, *advice;
} FOREIGN[] = {
    {"adapter_model.bin", "a PyTorch pickle, which bitmill does not read because loading one can run code; save it "
                          "again with PEFT"},
    {"adapters.safetensors", "an adapter of mlx-lm's, and only PEFT's are merged; use mlx_lm.fuse"},
};

static bool refuse_folder(bm_arena *arena, const char *path, bm_error *err) {
    for (size_t i = 0; i < BM_COUNT(FOREIGN); i++) {
        const char *file = bm_path_join(arena, path, FOREIGN[i].file, err);
        if (file && bm_path_kind_of(file) == BM_PATH_FILE)
            return bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "%s is %s", file, FOREIGN[i].advice);
    }
    return bm_fail(err, BITMILL_ERROR_INPUT, "%s holds no " WEIGHTS_FILE "; give the folder that PEFT saved", path);
}

/* In a folder only the one file is opened, since the base model may lie beside it. */
static bool open_adapter(bm_overlay *overlay, const char *path, const bm_machine *machine, bm_error *err) {
    bool is_folder = bm_path_kind_of(path) == BM_PATH_FOLDER;
    const char *file = is_folder ? bm_path_join(&overlay->arena, path, WEIGHTS_FILE, err) : path;
    if (!file || (is_folder && bm_path_kind_of(file) == BM_PATH_ABSENT && !refuse_folder(&overlay->arena, path, err)))
        return false;
    const bm_store_options options = {.download = true, .memory = machine->memory};
    bm_json *tokenizer = NULL;
    if (!(overlay->adapter = bm_store_open_with(file, options, machine->observer, err)) ||
        !bm_store_load_json(overlay->adapter, BM_ADAPTER_CONFIG, &overlay->config, err) ||
        !bm_store_load_json(overlay->adapter, "tokenizer_config.json", &tokenizer, err))
        return false;
    overlay->has_template = bm_json_get(tokenizer, "chat_template") != NULL;
    bm_json_free(tokenizer);
    return overlay->config ||
           bm_fail(err, BITMILL_ERROR_INPUT,
                   "%s has no " BM_ADAPTER_CONFIG ", which holds the adapter's scale; give the folder that PEFT saved",
                   path);
}

/* ---- Names ---- */

typedef enum part { WHOLE, FACTOR_A, FACTOR_B, TOKENS } part;

typedef struct ending {
    const char *text;
    part part;
    const char *partner; /* the ending of the other factor */
} ending;

static const ending ENDINGS[] = {
    {".lora_A.weight", FACTOR_A, ".lora_B.weight"},
    {".lora_B.weight", FACTOR_B, ".lora_A.weight"},
    {".lora_B.bias", FACTOR_B, ".lora_A.weight"},
    {".lora_embedding_A", FACTOR_A, ".lora_embedding_B"},
    {".lora_embedding_B", FACTOR_B, ".lora_embedding_A"},
    {".trainable_tokens_delta", TOKENS, NULL},
    {"", WHOLE, NULL},
};

static const ending *ending_of(const bm_tensor *tensor) {
    const ending *found = ENDINGS;
    while (!bm_ends_with(tensor->name, found->text))
        found++;
    return found;
}

/* The module that the tensor adapts, or the tensor that it replaces: its name without PEFT's wrappers. */
static bm_name target_of(const bm_tensor *tensor) {
    static const char PREFIX[] = "base_model.model.";
    const char *rest = tensor->name + (bm_starts_with(tensor->name, PREFIX) ? strlen(PREFIX) : 0);
    bm_name path = bm_name_of("%s", rest), target = {{0}};
    path.text[bm_max(0, (int64_t)strlen(rest) - (int64_t)strlen(ending_of(tensor)->text))] = 0;
    for (char *left = path.text; left;) {
        const char *word = strsep(&left, ".");
        if (!bm_has_word("base_layer modules_to_save token_adapter", word))
            target = bm_name_of("%s%s%s", target.text, *target.text ? "." : "", word);
    }
    return target;
}

static const bm_tensor *find_beside(const bm_store *adapter, const bm_tensor *tensor, const char *other) {
    int stem = (int)(strlen(tensor->name) - strlen(ending_of(tensor)->text));
    return bm_store_find(adapter, bm_name_of("%.*s%s", stem, tensor->name, other).text);
}

static bool blame(const bm_binding *binding, const bm_tensor *tensor, bm_error *err) {
    return bm_fail_within(err, "%s: %s", bm_store_file_of(binding->overlay->adapter, tensor), tensor->name);
}

/* ---- A tied head. PEFT trains it apart from the embedding, so it is given a tensor of its own, which starts as the
 * embedding's bytes. If the two come out the same, bm_source_untie leaves them tied. ---- */

static bool touches_tied_pair(const bm_binding *binding) {
    const bm_store *adapter = binding->overlay->adapter;
    for (size_t i = 0; i < adapter->tensors.count; i++) {
        const bm_tensor *tensor = &adapter->tensors.items[i];
        const bm_name name = bm_name_of("%s%s", target_of(tensor).text, ending_of(tensor)->part ? ".weight" : "");
        if (bm_lora_names("lm_head.weight", name.text) ||
            bm_binding_find(binding, name.text, "") == binding->source->embedding)
            return true;
    }
    return false;
}

static bool add_head(bm_source *source, bm_error *err) {
    bm_store *store = source->store;
    bm_tensor head = *source->embedding->stored->parts[0];
    head.name = bm_starts_with(head.name, "language_model.") ? "language_model.lm_head.weight" : "lm_head.weight";
    bm_tensor *added = BM_PUSH(&store->tensors, err);
    if (added)
        *added = head;
    return added && bm_map_put(&store->by_name, head.name, (int64_t)store->tensors.count - 1, err);
}

/* Says whether the base model's head is its embedding. If so, the source then has both. */
static bool part_head(bm_source *source, const bm_names *family_files, const bm_machine *machine, bool *tied,
                      bm_error *err) {
    bm_machine quiet = *machine;
    quiet.observer = NULL;
    bool ok = bm_source_untie(source, &quiet, err), stored = source->head != NULL;
    *tied = source->tied;
    ok = ok && (!*tied || stored || (add_head(source, err) && bm_source_reload(source, family_files, err)));
    *tied = ok && *tied && source->head && source->embedding;
    return ok;
}

/* What PEFT saves once for both. Only a module of "modules_to_save" and a LoRA are the embedding's alone. */
static bool shares_embedding(const bm_binding *binding, bool is_own) {
    return !is_own || bm_json_get_boolean(binding->settings.config, "ensure_weight_tying", false);
}

/* ---- Whole tensors ---- */

/* Whether the tensor holds other values than transformers' does, or may hold them in another order. */
static bool is_rearranged(const bm_source *source, const bm_weight *weight) {
    const bm_name tensor = bm_module_tensor(&weight->module);
    bool relaid = source->naming || bm_tensor_is_decoded(weight->stored->parts[0]);
    return relaid && (weight->rank > 2 || bm_naming_transforms(source->naming, tensor.text) ||
                      bm_family_has(source->family, BM_SET_TRANSPOSED, tensor.text));
}

/* The vocabulary may have grown or shrunk. */
static bool replace(const bm_binding *binding, const bm_weight *weight, const bm_tensor *with, bm_error *err) {
    const bm_source *source = binding->source;
    bm_tensor *tensor = &source->store->tensors.items[weight->stored->parts[0] - source->store->tensors.items];
    if (is_rearranged(source, weight))
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "%s is not laid out as in transformers; start from what `bitmill convert --format dense` makes "
                       "of this model",
                       tensor->name);
    int free_axes =
        weight == source->embedding || weight == source->head || bm_lora_names("lm_head.bias", tensor->name);
    bool floats = bm_dtype_is_plain_float(tensor->dtype) && bm_dtype_is_plain_float(with->dtype);
    bool fits = tensor->rank == with->rank && with->bytes && (floats || tensor->dtype == with->dtype);
    for (int i = free_axes; fits && i < tensor->rank; i++)
        fits = tensor->shape[i] == with->shape[i];
    if (!fits)
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "it is %s %s, and %s is %s %s; give the model that the adapter was trained on",
                       bm_dtype_name(with->dtype), bm_show_shape_of(with).text, tensor->name,
                       bm_dtype_name(tensor->dtype), bm_show_shape_of(tensor).text);
    if (weight->module.stack && weight->matrix.transposed && tensor->shape[1] == tensor->shape[2])
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "the experts are square, so nothing tells their inputs from their outputs; merge the adapter "
                       "with PEFT's merge_and_unload");
    bm_change *change = bm_binding_change(binding, weight);
    if (change->replacement)
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s also takes the place of %s; remove one of them",
                       change->replacement->name, tensor->name);
    change->replacement = with;
    tensor->shape[0] = with->shape[0];
    tensor->bytes = floats ? bm_tensor_elements(tensor) * bm_dtype_bytes(tensor->dtype) : with->bytes;
    return true;
}

/* When PEFT saves embeddings, it adds both copies that it holds of a saved module to the one that it loads. */
static bool is_spare(const bm_store *adapter, const bm_tensor *tensor) {
    static const char *const COPIES[] = {".modules_to_save.", ".original_module."};
    for (size_t i = 0; i < BM_COUNT(COPIES); i++) {
        const char *name = tensor->name, *at = strstr(name, COPIES[i]);
        if (at && bm_store_find(adapter, bm_name_of("%.*s.%s", (int)(at - name), name, at + strlen(COPIES[i])).text))
            return true;
    }
    return false;
}

static bool bind_whole_tensors(const bm_binding *binding, bool tied, bm_error *err) {
    const bm_source *source = binding->source;
    const bm_store *adapter = binding->overlay->adapter;
    for (const bm_tensor *tensor = adapter->tensors.items; tensor < adapter->tensors.items + adapter->tensors.count;
         tensor++) {
        if (ending_of(tensor)->part != WHOLE || is_spare(adapter, tensor))
            continue;
        const bm_weight *weight = bm_binding_find(binding, target_of(tensor).text, "");
        if (!bm_binding_require(binding, weight, err) || !replace(binding, weight, tensor, err))
            return blame(binding, tensor, err);
    }
    const bm_tensor *saved = tied ? bm_binding_change(binding, source->embedding)->replacement : NULL;
    if (!saved)
        return true;
    bm_name module = target_of(saved);
    module.text[bm_parent_length(module.text)] = 0;
    return !shares_embedding(binding, bm_lora_lists(&binding->settings, "modules_to_save", module.text)) ||
           bm_binding_change(binding, source->head)->replacement ||
           (bm_binding_require(binding, source->head, err) && replace(binding, source->head, saved, err)) ||
           blame(binding, saved, err);
}

static bool is_resized(const bm_weight *weight) {
    return weight && !bm_stored_is_quantized(weight->stored) && weight->stored->parts[0]->shape[0] != weight->shape[0];
}

static bool follow_vocabulary(const bm_binding *binding, const bm_names *family_files, bm_error *err) {
    bm_source *source = binding->source;
    if (!is_resized(source->embedding) && !is_resized(source->head))
        return true;
    int64_t rows = source->embedding ? source->embedding->stored->parts[0]->shape[0] : 0;
    if (!rows || (source->head && source->head->stored->parts[0]->shape[0] != rows))
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "%s would leave the embedding and the head of %s with two vocabularies; give the model that it "
                       "was trained on, or save it with save_embedding_layers=True",
                       binding->overlay->adapter->path, source->store->path);
    bm_json *sections[] = {source->store->config, (bm_json *)source->text_config};
    for (size_t i = 0; i < BM_COUNT(sections); i++)
        if (sections[i] && (sections[i] == source->text_config || bm_json_has(sections[i], "vocab_size")))
            bm_json_put_integer(sections[i], "vocab_size", rows);
    return (!source->config || bm_json_check(source->config, err)) && bm_source_reload(source, family_files, err);
}

/* ---- Factors ---- */

static bool bind_part(const bm_binding *binding, const bm_tensor *tensor, bm_error *err) {
    const bm_store *adapter = binding->overlay->adapter;
    const ending *kind = ending_of(tensor);
    const bm_name module = target_of(tensor);
    if (!bm_dtype_is_plain_float(tensor->dtype))
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "it is %s; save the adapter as BF16, F16 or F32",
                       bm_dtype_name(tensor->dtype));
    if (kind->part == TOKENS)
        return bm_bind_tokens(binding, module.text, tensor, err);
    const bm_tensor *partner = find_beside(adapter, tensor, kind->partner);
    if (!partner)
        return bm_fail(err, BITMILL_ERROR_INPUT, "its %s is missing; save the adapter again", kind->partner + 1);
    const bm_lora_pair pair = {module.text, tensor, partner, find_beside(adapter, tensor, ".lora_B.bias"),
                               .embeds = !bm_ends_with(tensor->name, ".weight")};
    return kind->part == FACTOR_B || bm_bind_pair(binding, &pair, err);
}

static bool bind_parts(const bm_binding *binding, bool tied, bm_error *err) {
    const bm_source *source = binding->source;
    const bm_store *adapter = binding->overlay->adapter;
    for (size_t i = 0; i < adapter->tensors.count; i++) {
        const bm_tensor *tensor = &adapter->tensors.items[i];
        if (ending_of(tensor)->part != WHOLE && !bind_part(binding, tensor, err))
            return blame(binding, tensor, err);
    }
    const bm_update *updates = tied ? bm_binding_change(binding, source->embedding)->updates : NULL;
    if (!updates || !shares_embedding(binding, !updates->overwrites) ||
        bm_binding_change(binding, source->head)->updates)
        return true;
    bm_binding_change(binding, source->head)->updates = updates;
    return bm_binding_require(binding, source->head, err) || bm_fail_within(err, "%s", adapter->path);
}

/* ---- Quantized modules ---- */

static void choose_view(const bm_source *source, const bm_matrix *view, bool *chosen) {
    if (view->stored)
        chosen[view->stored - source->stored.items] = bm_stored_is_quantized(view->stored);
    for (int32_t i = 0; i < view->piece_count; i++)
        choose_view(source, &view->pieces[i], chosen);
}

/* A layer's experts are one unit, so a change to any decodes them all. `layers` has a flag for each. */
static void choose_target(const bm_binding *binding, const bm_tensor *tensor, bool *chosen, bool *layers) {
    const bm_name target = target_of(tensor);
    const bm_weight *weight = bm_binding_find(binding, target.text, ending_of(tensor)->part ? ".weight" : "");
    const char *rest = NULL;
    int64_t layer = weight ? weight->module.layer : bm_binding_layer(binding, target.text, &rest);
    if (weight)
        choose_view(binding->source, &weight->matrix, chosen);
    if (layer >= 0 && layer < binding->source->layer_count &&
        (weight ? weight->module.block && weight->module.is_matrix : strstr(rest, ".experts") != NULL))
        layers[layer] = true;
}

static bool decode_targets(const bm_binding *binding, const bm_names *family_files, int64_t memory, bm_error *err) {
    const bm_source *source = binding->source;
    const bm_store *adapter = binding->overlay->adapter;
    bool *chosen = bm_allocate_zeroed((int64_t)source->stored.count + source->layer_count, sizeof *chosen, err);
    if (!chosen)
        return false;
    bool *layers = chosen + source->stored.count;
    bool ends = source->embedding && source->tied && touches_tied_pair(binding), packed = false;
    for (size_t i = 0; i < source->stored.count; i++)
        packed |= bm_stored_is_quantized(&source->stored.items[i]);
    for (size_t i = 0; packed && i < adapter->tensors.count; i++)
        choose_target(binding, &adapter->tensors.items[i], chosen, layers);
    for (const bm_weight *weight = source->weights.items; weight < source->weights.items + source->weights.count;
         weight++) {
        int32_t layer = weight->module.layer;
        if ((weight->module.block && layer >= 0 && layer < source->layer_count && layers[layer]) ||
            (ends && (weight == source->embedding || weight == source->head)))
            choose_view(source, &weight->matrix, chosen);
    }
    bool ok = bm_binding_decode(binding, chosen, family_files, memory, err);
    free(chosen);
    return ok;
}

/* ---- All of it ---- */

static bool bind(bm_binding *binding, const bm_names *family_files, const bm_machine *machine, bm_error *err) {
    bm_source *source = binding->source;
    if (source->store->container->self_describing || (source->naming && !source->family->known))
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "%s has a runtime's own names and layouts, and an adapter has transformers'; start from the "
                       "release that it was trained on",
                       source->store->path);
    if (!decode_targets(binding, family_files, machine->memory, err))
        return false;
    bool tied = source->embedding && touches_tied_pair(binding);
    if (tied && !part_head(source, family_files, machine, &tied, err))
        return false;
    return bind_whole_tensors(binding, tied, err) && follow_vocabulary(binding, family_files, err) &&
           bind_parts(binding, tied, err);
}

static void note_merge(const bm_store *store, const char *path, bm_observer *observer) {
    const char *base = bm_json_get_string(store->overlay->config, "base_model_name_or_path");
    int64_t changed = 0;
    for (size_t i = 0; i < store->tensors.count; i++)
        changed += bm_overlay_change(store, &store->tensors.items[i]) != NULL;
    bm_note(observer, "the adapter %s%s%.200s%s is merged into %s tensor%s of %s", path, base ? " (trained on " : "",
            base ? base : "", base ? ")" : "", bm_show_count(changed).text, changed == 1 ? "" : "s", store->path);
    if (store->overlay->module_count)
        bm_note(observer, "%s quantized module%s decoded for that, and so count%s as floats",
                bm_show_count(store->overlay->module_count).text, store->overlay->module_count == 1 ? " is" : "s are",
                store->overlay->module_count == 1 ? "s" : "");
    if (bm_store_place_of(store, "tokenizer_config.json") != &store->place)
        bm_note(observer, "the tokenizer that was saved with the adapter takes the place of the model's");
}

bool bm_source_merge(bm_source *source, const char *path, const bm_names *family_files, const bm_machine *machine,
                     bm_error *err) {
    bm_store *store = source->store;
    bm_overlay *overlay = store->overlay = bm_allocate_zeroed(1, sizeof *overlay, err);
    if (!overlay)
        return false;
    overlay->kernels = *machine->kernels;
    overlay->changes =
        bm_arena_allocate(&overlay->arena, store->tensors.count + 1, sizeof(bm_change), err); /* a head */
    bm_binding binding = {.source = source, .overlay = overlay};
    bool ok = overlay->changes && open_adapter(overlay, path, machine, err) &&
              (bm_lora_settings_read(&binding.settings, overlay->config, err) ||
               bm_fail_within(err, "%s: " BM_ADAPTER_CONFIG, path)) &&
              bind(&binding, family_files, machine, err) &&
              bm_overlay_prepare(store, bm_pool_size(machine->pool), machine->memory, err);
    bm_lora_settings_free(&binding.settings);
    if (ok)
        note_merge(store, path, machine->observer);
    return ok;
}
