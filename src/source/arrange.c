/* From the way that a module is stored to the logical weights in it: stacks cut up, and a naming's transforms undone.
 */
#include "base/quantity.h"
#include "base/sizes.h"
#include "source/survey.h"
#include "store/overlay.h"

/* An expert's tensors follow those of the expert before it, so its twin is among the last few weights. */
enum { TWIN_DISTANCE = 8 };

static bool holds_floats(const bm_stored *stored) {
    return bm_stored_is_quantized(stored) ||
           (bm_dtype_is_plain_float(stored->parts[0]->dtype) && stored->parts[0]->bytes);
}

/* Codes are held [outputs, inputs] under ".weight" however the floats are published, and so is what was decoded. */
static bool is_from_codes(const bm_stored *stored) {
    return bm_stored_is_quantized(stored) || bm_tensor_is_decoded(stored->parts[0]);
}

static bool push(bm_survey *survey, const bm_weight *weight, bm_error *err) {
    bm_weight *pushed = BM_PUSH(&survey->source->weights, err);
    if (pushed)
        *pushed = *weight;
    return pushed != NULL;
}

static bool describe_and_push(bm_survey *survey, bm_weight weight, bm_role role, bm_error *err) {
    weight.module.rows = weight.matrix.rows;
    weight.module.cols = weight.matrix.cols;
    return bm_survey_describe(survey, &weight.module, role, err) && push(survey, &weight, err);
}

static void make_matrix(bm_weight *weight, bm_matrix matrix) {
    weight->module.is_matrix = true;
    weight->matrix = matrix;
    weight->rank = 2;
    weight->shape[0] = matrix.rows;
    weight->shape[1] = matrix.cols;
}

bool bm_survey_start_weight(bm_survey *survey, const bm_stored *stored, const char *tensor, bm_weight *weight,
                            bm_error *err) {
    const char *suffix = bm_ends_with(tensor, ".weight") ? ".weight" : "";
    *weight = (bm_weight){.module = {.suffix = suffix, .projection = BM_NO_PROJECTION, .expert = -1}, .stored = stored};
    if (bm_stored_is_quantized(stored)) {
        int64_t shape[] = {stored->stack, stored->rows, stored->cols};
        weight->matrix = bm_matrix_of(stored);
        weight->dtype = survey->source->dtype;
        weight->rank = stored->stack ? 3 : 2;
        memcpy(weight->shape, shape + 3 - weight->rank, (size_t)weight->rank * sizeof *shape);
    } else {
        weight->matrix = bm_matrix_column(stored);
        weight->dtype = stored->parts[0]->dtype;
        weight->rank = stored->parts[0]->rank;
        memcpy(weight->shape, stored->parts[0]->shape, sizeof weight->shape);
    }
    weight->module.name = bm_arena_copy_prefix(&survey->source->arena, tensor, strlen(tensor) - strlen(suffix), err);
    return weight->module.name != NULL;
}

/* ---- Stacks of experts ---- */

/* By which side has the hidden size: 1 for a stack of [experts, inputs, outputs], 0 for one of [experts, outputs,
 * inputs], and -1 where both sides have it or neither does. */
static int turn_by_shape(const bm_source *source, const bm_stored *stored, bm_projection projection) {
    int64_t hidden = bm_source_setting(source, BM_HIDDEN_KEYS, 0);
    bool down = projection == BM_DOWN;
    bool fits = (down ? stored->rows : stored->cols) == hidden,
         fits_turned = (down ? stored->cols : stored->rows) == hidden;
    return fits == fits_turned ? -1 : fits_turned;
}

/* The same by the other stacks of its block, which lie as it does. A fused gate and up and their down are never both
 * square. */
static int turn_by_sibling(const bm_survey *survey, const bm_weight *weight, const bm_stack_rule *rule) {
    const bm_source *source = survey->source;
    bm_text name = {0};
    int turn = -1;
    for (size_t i = 0; rule->tensor && turn < 0 && i < source->family->stacks.count; i++) {
        const bm_stack_rule *other = &source->family->stacks.items[i];
        bm_text_clear(&name);
        if (other->bias || !bm_rewrite(rule->tensor, other->tensor, bm_module_tensor(&weight->module).text, &name))
            continue;
        int64_t index = bm_map_get(&survey->by_tensor, bm_text_string(&name));
        const bm_stored *sibling = index < 0 ? NULL : &source->stored.items[index];
        if (sibling && !sibling->fault && !is_from_codes(sibling) && sibling->parts[0]->rank == 3)
            turn = turn_by_shape(source, sibling, other->projection);
    }
    bm_text_free(&name);
    return turn;
}

/* Where shapes tell a transposed stack they overrule the family, whose releases differ. */
static bool orient_stack(const bm_survey *survey, const bm_weight *weight, const bm_stack_rule *rule,
                         bool *transposed) {
    bool upright = is_from_codes(weight->stored) || survey->source->store->container->self_describing;
    int turn = upright ? 0 : turn_by_shape(survey->source, weight->stored, rule->projection);
    turn = turn < 0 ? turn_by_sibling(survey, weight, rule) : turn;
    *transposed = turn < 0 ? rule->transposed : turn;
    return survey->source->family->cuts_stacks || (!rule->fused && turn == 0);
}

/* Expert 0's matrix, and the way to the next. False if the tensor is not what the rule describes. */
static bool view_stack(const bm_survey *survey, const bm_stack_rule *rule, bm_weight *weight) {
    const bm_stored *stored = weight->stored;
    bool transposed = false;
    if (weight->rank != (rule->bias ? 2 : 3) || !holds_floats(stored) || weight->shape[0] > INT32_MAX ||
        (rule->bias ? bm_stored_is_quantized(stored) : !orient_stack(survey, weight, rule, &transposed)))
        return false;
    bm_matrix first =
        bm_matrix_rows(rule->bias ? bm_matrix_column(stored) : bm_matrix_of(stored), 0, weight->shape[1], 1);
    weight->matrix = transposed ? bm_matrix_transpose(first) : first;
    weight->stack_stride = weight->shape[1];
    weight->module.stack = (int32_t)weight->shape[0];
    weight->module.is_matrix = !rule->bias;
    return !rule->fused || weight->matrix.rows % 2 == 0;
}

static bool push_stack(bm_survey *survey, const bm_stack_rule *rule, bm_weight weight, bm_error *err) {
    const bm_matrix whole = weight.matrix;
    int halves = rule->fused ? 2 : 1;
    for (int half = 0; half < halves; half++) {
        int64_t rows = whole.rows / halves;
        weight.module.projection = (bm_projection)(rule->projection + half);
        weight.module.leaf = survey->source->family->expert_leaves[weight.module.projection];
        weight.matrix =
            rule->interleaved ? bm_matrix_rows(whole, half, rows, halves) : bm_matrix_rows(whole, half * rows, rows, 1);
        if (half && !weight.stack_rule &&
            !(weight.module.name = bm_arena_format(&survey->source->arena, err, "%s.%s%s", weight.module.block,
                                                   weight.module.leaf, rule->bias ? ".bias" : "")))
            return false;
        if (!describe_and_push(survey, weight, BM_ROLE_EXPERT, err))
            return false;
    }
    return true;
}

/* A stack under one of the family's own names. Quantized parts may have displaced its ".weight", or added one. */
static const bm_stack_rule *find_published_stack(bm_survey *survey, bm_weight *weight) {
    const bm_family *family = survey->source->family;
    bm_name bare = bm_name_of("%s", weight->module.name), full = bm_name_of("%s.weight", weight->module.name);
    for (size_t i = 0; i < family->stacks.count; i++) {
        const bm_stack_rule *rule = &family->stacks.items[i];
        bool suffixed = bm_ends_with(rule->tensor, ".weight");
        bm_weight viewed = *weight;
        bm_text_clear(&survey->scratch);
        if ((suffixed != !!*weight->module.suffix && !is_from_codes(weight->stored)) ||
            !bm_rewrite(rule->tensor, rule->block ? rule->block : "*", suffixed ? full.text : bare.text,
                        &survey->scratch) ||
            !view_stack(survey, rule, &viewed))
            continue;
        if (!rule->block) {
            bm_text_clear(&survey->scratch);
            bm_text_append_bytes(&survey->scratch, bare.text, (size_t)bm_parent_length(bare.text));
        }
        *weight = viewed;
        weight->module.suffix = suffixed ? ".weight" : "";
        weight->stack_rule = rule;
        return rule;
    }
    return NULL;
}

static bool means_experts(const bm_family *family, const char *word) {
    for (int i = 0; i < BM_CONVENTION_COUNT; i++)
        if (bm_equal(word, family->namings[i].experts))
            return true;
    return bm_equal(word, "experts");
}

/* "<parent>.experts.<projection>", or a naming's spelling of that, or the bias of either. Leaves the block in
 * `scratch`.
 */
static bool find_plain_stack(bm_survey *survey, bm_weight *weight, bm_stack_rule *rule) {
    const bm_family *family = survey->source->family;
    bm_name name = bm_name_of("%s", weight->module.name);
    *rule = (bm_stack_rule){.bias = bm_ends_with(name.text, ".bias")};
    if (rule->bias)
        name.text[bm_parent_length(name.text)] = 0;
    rule->fused = survey->source->naming && bm_ends_with(name.text, ".gate_up_proj");
    rule->projection = rule->fused ? BM_GATE : bm_family_projection(family, bm_after_last(name.text, '.'));
    name.text[bm_parent_length(name.text)] = 0;
    const char *container = bm_after_last(name.text, '.');
    bm_weight viewed = *weight;
    if (rule->projection == BM_NO_PROJECTION || !means_experts(family, container) || !view_stack(survey, rule, &viewed))
        return false;
    *weight = viewed;
    bm_text_clear(&survey->scratch);
    bm_text_format(&survey->scratch, "%.*sexperts", (int)(container - name.text), name.text);
    return true;
}

/* Only a family tells how a fused gate and up is cut, and experts are of use only with all their projections. */
static bool is_beside_uncut_stack(const bm_survey *survey, const bm_weight *weight) {
    return !survey->source->family->cuts_stacks && bm_survey_beside(survey, weight->module.name, "gate_up_proj");
}

/* `*found` says whether the weight was a stack, and is now pushed. */
static bool try_stack(bm_survey *survey, bm_weight weight, bool *found, bm_error *err) {
    bm_source *source = survey->source;
    bm_stack_rule plain;
    const bm_stack_rule *rule = source->naming ? NULL : find_published_stack(survey, &weight);
    *found = !is_beside_uncut_stack(survey, &weight) && (rule || find_plain_stack(survey, &weight, &plain));
    if (!*found)
        return true;
    if (!bm_text_check(&survey->scratch, err) ||
        !(weight.module.block = bm_arena_copy(&source->arena, bm_text_string(&survey->scratch), err)))
        return false;
    if (!rule && source->naming &&
        !(weight.module.name =
              bm_arena_format(&source->arena, err, "%s.%s%s", weight.module.block,
                              source->family->expert_leaves[plain.projection], plain.bias ? ".bias" : "")))
        return false;
    return push_stack(survey, rule ? rule : &plain, weight, err);
}

/* ---- Experts stored one by one ---- */

/* In "<layers>.3.<block>.17.<leaf>", the second number. */
static int64_t expert_number(const char *name, const char **start, const char **end) {
    return bm_first_number(name, start, end) < 0 ? -1 : bm_first_number(*end + 1, start, end);
}

/* A like tensor of an earlier expert, whose description saves matching every rule again. */
static const bm_weight *find_twin(const bm_source *source, const bm_weight *weight, const char *start,
                                  const char *end) {
    size_t block_length = (size_t)(start - weight->module.name);
    for (size_t back = 1; back <= TWIN_DISTANCE && back <= source->weights.count; back++) {
        const bm_weight *twin = &source->weights.items[source->weights.count - back];
        const char *name = twin->module.name;
        if (twin->module.expert >= 0 && strncmp(name, weight->module.name, block_length) == 0 &&
            bm_equal(strchr(name + block_length, '.'), end) && twin->module.is_matrix == weight->module.is_matrix)
            return twin;
    }
    return NULL;
}

static bool push_single(bm_survey *survey, bm_weight weight, bm_error *err) {
    bm_source *source = survey->source;
    const char *name = weight.module.name, *start = NULL, *end = NULL;
    int64_t expert = expert_number(name, &start, &end);
    const bm_weight *twin = expert >= 0 ? find_twin(source, &weight, start, end) : NULL;
    if (twin) {
        weight.module = twin->module;
        weight.module.name = name;
        weight.module.expert = (int32_t)expert;
        weight.module.rows = weight.matrix.rows;
        weight.module.cols = weight.matrix.cols;
        return push(survey, &weight, err);
    }
    bm_role role = bm_survey_role(survey, name, false);
    if (role == BM_ROLE_NORM && weight.module.is_matrix && !bm_stored_is_quantized(weight.stored))
        weight.module.is_matrix = false;
    if (role == BM_ROLE_EXPERT && expert >= 0 && (weight.module.is_matrix || bm_ends_with(end + 1, ".bias"))) {
        size_t leaf_length = strlen(end + 1) - (weight.module.is_matrix ? 0 : strlen(".bias"));
        weight.module.expert = (int32_t)expert;
        if (!(weight.module.block = bm_arena_copy_prefix(&source->arena, name, (size_t)(start - name - 1), err)) ||
            !(weight.module.leaf = bm_arena_copy_prefix(&source->arena, end + 1, leaf_length, err)))
            return false;
        weight.module.projection = bm_family_projection(source->family, weight.module.leaf);
    }
    return describe_and_push(survey, weight, role, err);
}

/* ---- A naming's transforms ---- */

static const bm_stored *stored_beside(const bm_survey *survey, const char *name, const char *leaf) {
    int64_t index =
        bm_map_get(&survey->by_tensor, bm_name_of("%.*s.%s.weight", bm_parent_length(name), name, leaf).text);
    return index < 0 || survey->source->stored.items[index].fault ? NULL : &survey->source->stored.items[index];
}

/* kv_b_proj again: for each head, its rows of embed_q transposed, and then its rows of unembed_out. */
static bool join_latent(bm_survey *survey, bm_weight weight, const bm_stored *keys, const bm_stored *values,
                        const char *tensor, bm_error *err) {
    bm_source *source = survey->source;
    int64_t heads = keys->stack;
    if (!heads || heads > BM_MAX_EXPERTS || values->stack != heads || keys->rows != values->cols ||
        !holds_floats(keys) || !holds_floats(values))
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s: %s and %s are not two halves of one matrix for each head",
                       source->store->path, keys->name, values->name);
    bm_matrix *pieces = bm_arena_allocate(&source->arena, 2 * (size_t)heads, sizeof *pieces, err);
    if (!pieces || !bm_survey_start_weight(survey, keys, tensor, &weight, err))
        return false;
    for (int64_t head = 0; head < heads; head++) {
        pieces[2 * head] = bm_matrix_transpose(bm_matrix_rows(bm_matrix_of(keys), head * keys->rows, keys->rows, 1));
        pieces[2 * head + 1] = bm_matrix_rows(bm_matrix_of(values), head * values->rows, values->rows, 1);
    }
    make_matrix(&weight, bm_matrix_join(pieces, 2 * (int)heads, false));
    return push_single(survey, weight, err);
}

static bool try_latent(bm_survey *survey, const bm_weight *weight, bool *found, bm_error *err) {
    const char *name = weight->module.name;
    const bm_stored *keys = stored_beside(survey, name, survey->source->naming->convention->halves[0]);
    const bm_stored *values = stored_beside(survey, name, survey->source->naming->convention->halves[1]);
    bm_name tensor = bm_name_of("%.*s.kv_b_proj.weight", bm_parent_length(name), name);
    *found = keys && values && (weight->stored == keys || weight->stored == values) &&
             bm_naming_has(survey->source->naming, BM_NAMING_LATENT, tensor.text);
    return !*found || weight->stored == values || join_latent(survey, *weight, keys, values, tensor.text, err);
}

/* The matrix that is stored as this module of the runtime's; NULL unless it is there and sound. */
static const bm_stored *find_half(bm_survey *survey, const char *path) {
    bm_text_clear(&survey->scratch);
    bm_naming_undo(survey->source->naming, bm_name_of("%s.weight", path).text, &survey->scratch);
    int64_t index = bm_map_get(&survey->by_tensor, bm_text_string(&survey->scratch));
    const bm_stored *stored = index < 0 ? NULL : &survey->source->stored.items[index];
    return stored && !stored->fault && stored->parts[0]->rank == 2 && holds_floats(stored) ? stored : NULL;
}

/* `*found` says whether the module is one of a matrix's two halves. The first pushes that matrix. */
static bool try_halves(bm_survey *survey, const bm_stored *stored, bool *found, bm_error *err) {
    bm_source *source = survey->source;
    bm_name path = bm_name_of("%s", stored->name), paths[3];
    if (bm_ends_with(path.text, ".weight"))
        path.text[bm_parent_length(path.text)] = 0;
    if (!bm_naming_halves(source->naming, path.text, 1, paths) &&
        !bm_naming_halves(source->naming, path.text, 2, paths))
        return true;
    const bm_stored *first = find_half(survey, paths[1].text), *second = find_half(survey, paths[2].text);
    *found = first && second && first->rows == second->rows && first->cols == second->cols;
    if (!*found || stored != first)
        return true;
    bm_matrix *pieces = bm_arena_allocate(&source->arena, 2, sizeof *pieces, err);
    bm_weight weight;
    bm_text_clear(&survey->scratch);
    bm_naming_undo(source->naming, bm_name_of("%s.weight", paths[0].text).text, &survey->scratch);
    if (!pieces || !bm_survey_start_weight(survey, first, bm_text_string(&survey->scratch), &weight, err))
        return false;
    pieces[0] = bm_matrix_of(first);
    pieces[1] = bm_matrix_of(second);
    make_matrix(&weight, bm_matrix_join(pieces, 2, false));
    return push_single(survey, weight, err);
}

/* A stack's matrices, each under its number. */
static bool push_pile(bm_survey *survey, const bm_weight *pile, bm_error *err) {
    const int64_t rows = pile->shape[1];
    bool ok = true;
    for (int64_t i = 0; ok && i < pile->shape[0]; i++) {
        bm_weight weight;
        ok = bm_survey_start_weight(survey, pile->stored,
                                    bm_name_of("%s.%lld.weight", pile->module.name, (long long)i).text, &weight, err);
        make_matrix(&weight, bm_matrix_rows(bm_matrix_of(pile->stored), i * rows, rows, 1));
        ok = ok && push_single(survey, weight, err);
    }
    return ok;
}

static void undo_transforms(const bm_source *source, const char *tensor, bm_weight *weight) {
    const bm_naming *naming = source->naming;
    if (weight->module.is_matrix && bm_naming_has(naming, BM_NAMING_PADDED, tensor)) {
        int64_t rows = bm_source_setting(source, "vocab_size_per_layer_input", INT64_MAX);
        make_matrix(weight, bm_matrix_rows(weight->matrix, 0, bm_min(rows, weight->matrix.rows), 1));
    }
    if (weight->rank == 3 && holds_floats(weight->stored) && bm_naming_has(naming, BM_NAMING_GROUPED, tensor))
        make_matrix(weight, bm_matrix_of(weight->stored));
    if (weight->rank == 3 && weight->shape[2] == 1 && bm_naming_has(naming, BM_NAMING_CONV, tensor)) {
        weight->shape[2] = weight->shape[1];
        weight->shape[1] = 1;
    }
    if (weight->dtype == BM_I32 && bm_naming_has(naming, BM_NAMING_INT32, tensor))
        weight->dtype = BM_I64;
    if (weight->rank == 1 && bm_naming_has(naming, BM_NAMING_ADD_ONE, tensor))
        weight->matrix.addend = -1;
    if (bm_naming_has(naming, BM_NAMING_DECAY, tensor) || bm_naming_has(naming, BM_NAMING_RATE, tensor))
        weight->matrix.function = bm_naming_has(naming, BM_NAMING_DECAY, tensor) ? BM_LOG_OF_NEGATED : BM_LOG;
}

/* ---- A container's rearrangements ---- */

static bool restore_columns(const bm_source *source, bm_weight *weight, bm_error *err) {
    const char *name = weight->stored->parts[0]->name;
    const bm_rearrangement *rule = bm_rearrangement_of(&source->store->metadata.rearrangements, name);
    if (!rule || !rule->columns.outer)
        return true;
    weight->matrix.column_order = &rule->columns_back;
    return bm_order_fits(&rule->columns, weight->matrix.cols) ||
           bm_fail(err, BITMILL_ERROR_INPUT, "%s: the shape of %s does not agree with the model's settings",
                   source->store->path, name);
}

/* The stored module that is one cut of the rule's tensor, in the layer of `beside`; NULL unless it is there and fits.
 */
static const bm_stored *find_cut(const bm_survey *survey, const bm_rearrangement *rule, int cut, const char *beside) {
    bm_text published = {0};
    bm_naming_undo(survey->source->naming, bm_cut_name(beside, rule->cuts[cut].leaf).text, &published);
    int64_t index = bm_map_get(&survey->by_tensor, bm_text_string(&published));
    const bm_stored *stored = index < 0 ? NULL : &survey->source->stored.items[index];
    bm_text_free(&published);
    return stored && !stored->fault && !stored->stack && holds_floats(stored) && stored->rows == bm_cut_rows(rule, cut)
               ? stored
               : NULL;
}

static bool join_cuts(bm_survey *survey, const bm_rearrangement *rule, const bm_stored *const cuts[], bm_error *err) {
    bm_source *source = survey->source;
    int64_t grain = bm_cut_grain(rule), count = bm_cut_rows(rule, -1) / grain;
    bm_matrix *pieces = bm_arena_allocate(&source->arena, (size_t)count, sizeof *pieces, err);
    bm_weight weight;
    bm_text_clear(&survey->scratch);
    bm_naming_undo(source->naming, bm_cut_name(cuts[0]->parts[0]->name, rule->leaf).text, &survey->scratch);
    if (!pieces || !bm_survey_start_weight(survey, cuts[0], bm_text_string(&survey->scratch), &weight, err))
        return false;
    for (int cut = 0; cut < rule->cut_count; cut++)
        for (int64_t row = 0; row < cuts[cut]->rows; row += grain)
            pieces[bm_cut_source_row(rule, cut, row) / grain] = bm_matrix_rows(bm_matrix_of(cuts[cut]), row, grain, 1);
    make_matrix(&weight, count == 1 ? *pieces : bm_matrix_join(pieces, (int)count, false));
    return push_single(survey, weight, err);
}

/* `*found` says whether the module is a cut of a matrix. The first cut pushes that. */
static bool try_cuts(bm_survey *survey, const bm_stored *stored, bool *found, bm_error *err) {
    const bm_rearrangements *rules = &survey->source->store->metadata.rearrangements;
    for (const bm_rearrangement *rule = rules->items; rule < rules->items + rules->count; rule++) {
        const bm_stored *cuts[BM_MOST_CUTS] = {0};
        bool whole = true;
        *found = false;
        for (int cut = 0; !rule->foreign && cut < rule->cut_count; cut++) {
            cuts[cut] = find_cut(survey, rule, cut, stored->parts[0]->name);
            whole &= cuts[cut] && cuts[cut]->cols == stored->cols;
            *found |= cuts[cut] == stored;
        }
        if ((*found &= whole))
            return cuts[0] != stored || join_cuts(survey, rule, cuts, err);
    }
    return true;
}

bool bm_survey_arrange(bm_survey *survey, size_t index, bm_error *err) {
    const bm_source *source = survey->source;
    const bm_stored *stored = &source->stored.items[index];
    const char *tensor = survey->tensors[index], *start = NULL, *end = NULL;
    bm_weight weight;
    bool found = false, single = expert_number(tensor, &start, &end) >= 0;
    if (!bm_survey_start_weight(survey, stored, tensor, &weight, err) ||
        (!single && weight.rank >= 2 && !try_stack(survey, weight, &found, err)) ||
        (!found && source->naming && source->naming->convention->halves[0] && weight.rank == 3 &&
         !try_latent(survey, &weight, &found, err)) ||
        (!found && source->naming && weight.rank == 2 && !try_halves(survey, stored, &found, err)) ||
        (!found && source->naming && weight.rank == 2 && !try_cuts(survey, stored, &found, err)))
        return false;
    if (found)
        return true;
    if (weight.rank == 3 && weight.shape[0] <= BM_MAX_EXPERTS && holds_floats(stored) &&
        bm_naming_has(source->naming, BM_NAMING_PILED, tensor))
        return push_pile(survey, &weight, err);
    bool renamed = source->naming && !single && !bm_role_is_tower(bm_survey_role(survey, weight.module.name, true));
    if (weight.rank == 2 && holds_floats(stored) &&
        (bm_stored_is_quantized(stored) ||
         (*weight.module.suffix && !bm_family_has(source->family, BM_SET_NOT_MATRIX, tensor)))) {
        bool transposed =
            !is_from_codes(stored) && !renamed && bm_family_has(source->family, BM_SET_TRANSPOSED, tensor);
        make_matrix(&weight, transposed ? bm_matrix_transpose(bm_matrix_of(stored)) : bm_matrix_of(stored));
    }
    if (renamed)
        undo_transforms(source, tensor, &weight);
    return restore_columns(source, &weight, err) && push_single(survey, weight, err);
}
