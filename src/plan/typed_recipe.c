#include "plan/typed_recipe.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "plan/steps.h"

#include <stdlib.h>

enum { TYPE_IDS = 128 }; /* more than there are, of blocks or of plain types */

/* Where a file may hold several matrices as one. */
static const char *const FUSED[][2] = {{".attn_q.weight", ".attn_qkv.weight"},
                                       {".attn_k.weight", ".attn_qkv.weight"},
                                       {".attn_v.weight", ".attn_qkv.weight"},
                                       {".attn_qkv.weight", ".attn_qkv_gate.weight"},
                                       {".attn_gate.weight", ".attn_qkv_gate.weight"},
                                       {".ffn_gate_exps.weight", ".ffn_gate_up_exps.weight"},
                                       {".ffn_up_exps.weight", ".ffn_gate_up_exps.weight"}};

static const char EMBEDDING[] = "token_embd.weight", HEAD[] = "output.weight";

bm_scheme bm_tensor_scheme(const bm_tensor *tensor) {
    return tensor->block_id                         ? bm_block_scheme(bm_block_type_by_id(tensor->block_id))
           : bm_dtype_is_plain_float(tensor->dtype) ? bm_scheme_plain(tensor->dtype)
                                                    : (bm_scheme){0};
}

static bool is_in_layer(const bm_tensor *tensor) {
    return tensor->rank >= 2 && bm_starts_with(tensor->name, "blk.");
}

void bm_typed_recipe_adopt(bm_plan_options *options, bm_store *store) {
    double weights[2 * TYPE_IDS] = {0}, most = 0;
    for (const bm_tensor *t = store->tensors.items; t < store->tensors.items + store->tensors.count; t++) {
        const bm_block_type *block = t->block_id ? bm_block_type_by_id(t->block_id) : NULL;
        double *sum = &weights[block ? TYPE_IDS + block->id : (int)t->dtype];
        *sum += is_in_layer(t) * (double)bm_tensor_elements(t) * (block ? (double)block->weights / block->bytes : 1);
        options->recipe_base = *sum > most ? bm_tensor_scheme(t) : options->recipe_base;
        most = *sum > most ? *sum : most;
    }
    options->typed_recipe = store;
    options->format = options->recipe_format = bm_format_of_container(store->container);
    options->preset = bm_preset_of_store(store);
    options->base =
        options->recipe_base.kind == BM_KEEP ? bm_scheme_named(options->format->default_scheme) : options->recipe_base;
}

/* Of a matrix that the file holds as several, which here share the first one's type; NULL past the last. */
static const bm_tensor *find_piece(const bm_plan *plan, const bm_weight *weight, const char *name, int index) {
    const bm_store *file = plan->options->typed_recipe;
    const bm_naming *naming = bm_family_naming(plan->source->family, plan->options->recipe_format->convention);
    if (bm_naming_path(naming, &weight->module, 1))
        return index < 2
                   ? bm_store_find(file, bm_name_of("%s.weight", bm_naming_path(naming, &weight->module, index)).text)
                   : NULL;
    const bm_rearrangement *rule = bm_rearrangement_of(&plan->metadata.rearrangements, name);
    return rule && index < rule->cut_count ? bm_store_find(file, bm_cut_name(name, rule->cuts[index].leaf).text) : NULL;
}

const bm_tensor *bm_typed_recipe_find(const bm_plan *plan, const bm_weight *weight) {
    const bm_store *file = plan->options->typed_recipe;
    if (!weight->module.is_matrix || weight->module.role == BM_ROLE_ROUTER || bm_role_is_tower(weight->module.role))
        return NULL;
    /* Whichever of the two models is tied, what gives the logits follows what gives them there. */
    if (weight == bm_source_head(plan->source) && bm_store_find(file, HEAD))
        return bm_store_find(file, HEAD);
    if (weight == plan->source->head || weight == plan->source->embedding)
        return bm_store_find(file, EMBEDDING);
    bm_name name = bm_plan_name_under(plan, plan->options->recipe_format->convention, &weight->module);
    const bm_tensor *found = find_piece(plan, weight, name.text, 0);
    found = found ? found : bm_store_find(file, name.text);
    for (size_t i = 0; !found && i < BM_COUNT(FUSED); i++) {
        int parent = (int)strlen(name.text) - (int)strlen(FUSED[i][0]);
        if (bm_ends_with(name.text, FUSED[i][0]))
            found = bm_store_find(file, bm_name_of("%.*s%s", parent, name.text, FUSED[i][1]).text);
    }
    return found;
}

static void mark_pieces(const bm_plan *plan, const bm_weight *weight, bool *used) {
    bm_name name = bm_plan_name_under(plan, plan->options->recipe_format->convention, &weight->module);
    const bm_tensor *piece = NULL;
    for (int i = 0; (piece = find_piece(plan, weight, name.text, i)); i++)
        used[piece - plan->options->typed_recipe->tensors.items] = true;
}

static bool refuse_type(const bm_store *file, const bm_tensor *first, bm_tally modules, bm_error *err) {
    return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                   "%s: %s is %s, and bitmill writes no codebook or ternary type, as the recipe asks for %s. In place "
                   "of --recipe, --target-size %lld gives the best file of that size; or beside it, --scheme Q2_K or "
                   "another gives those matrices, and the recipe's main type, a type that bitmill has",
                   file->path, first->name, bm_block_type_by_id(first->block_id)->name, bm_tally_show(&modules).text,
                   (long long)bm_store_bytes(file));
}

bool bm_typed_recipe_vet(const bm_plan *plan, bm_observer *observer, bm_error *err) {
    const bm_store *file = plan->options->typed_recipe;
    const bm_tensor *tensors = file->tensors.items, *unwritable = NULL;
    bm_tally refused = {0}, absent = {0}, unused = {0};
    bool *used = bm_allocate_zeroed((int64_t)file->tensors.count, sizeof *used, err), any = false;
    if (!used)
        return false;
    for (size_t i = 0; i < plan->source->weights.count; i++) {
        const bm_weight *weight = &plan->source->weights.items[i];
        const bm_tensor *tensor = bm_typed_recipe_find(plan, weight);
        bool ruled = plan->choices[i].rank >= BM_RANK_RULES;
        if (tensor) {
            used[tensor - tensors] = true;
            mark_pieces(plan, weight, used);
        }
        any |= tensor && is_in_layer(tensor);
        if (!tensor && !ruled && weight->module.is_matrix && bm_role_is_body(weight->module.role))
            bm_tally_add(&absent, weight->module.name);
        if (tensor && tensor->block_id && bm_tensor_scheme(tensor).kind == BM_KEEP && !ruled &&
            !plan->options->group_given) {
            unwritable = unwritable ? unwritable : tensor;
            bm_tally_add(&refused, weight->module.name);
        }
    }
    for (size_t i = 0; i < file->tensors.count; i++)
        if (!used[i] && tensors[i].block_id && is_in_layer(&tensors[i]))
            bm_tally_add(&unused, tensors[i].name);
    free(used);
    if (!any)
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "%s has none of the matrices of %s; take a file of the same kind of model", file->path,
                       plan->source->store->path);
    if (unwritable)
        return refuse_type(file, unwritable, refused, err);
    if (absent.count)
        bm_warn(observer, "not in the recipe, and so given %s: %s",
                plan->options->preset ? plan->options->preset->name : bm_scheme_show(plan->base).text,
                bm_tally_show(&absent).text);
    if (unused.count)
        bm_warn(observer, "entries of the recipe match nothing in this model: %s", bm_tally_show(&unused).text);
    if (bm_json_has(file->metadata.values, "quantize.imatrix.file") && !plan->options->calibrated)
        bm_note(observer,
                "the recipe's own model was rounded with an imatrix; to do as well, pass one as --stats, or --text");
    return true;
}
