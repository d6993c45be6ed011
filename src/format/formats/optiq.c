/* OptiQ's metadata: a table of widths by module path, beside an ordinary MLX checkpoint. */
#include "format/formats/mlx.h"

enum { FLOAT_BITS = 16 };

static bool detect(const bm_json *manifest) {
    return bm_json_has(manifest, "per_layer");
}

static bool read_manifest(bm_declaration *declaration, bm_error *err) {
    const bm_json *manifest = declaration->facts.manifest, *table = bm_json_get(manifest, "per_layer");
    bm_scheme general = bm_scheme_named("affine4-g64"), *widest = &declaration->facts.base;
    if (!bm_expect(manifest, "per_layer", BM_JSON_OBJECT, err) ||
        !bm_read_number(manifest, "group_size", 1, 1024, &general.group, err))
        return false;
    for (bm_json_member m = bm_json_first(table); m.key; m = bm_json_next(m)) {
        bm_scheme scheme = general;
        if (!bm_json_get(m.value, "bits"))
            return bm_fail(err, BITMILL_ERROR_INPUT, "\"%s\" in \"per_layer\" must be an object with \"bits\"", m.key);
        if (bm_json_get_integer(m.value, "bits", 0) == FLOAT_BITS)
            scheme = bm_unquantized();
        else if (!bm_read_number(m.value, "bits", 2, 8, &scheme.bits, err) ||
                 !bm_read_number(m.value, "group_size", 1, 1024, &scheme.group, err))
            return bm_fail_within(err, "\"%s\"", m.key);
        if (!bm_clauses_add(&declaration->settings, m.key, 0, BM_MATCH_NAME, scheme, err))
            return false;
        *widest = scheme.bits > widest->bits ? scheme : *widest; /* what OptiQ gives the modules that it leaves out */
    }
    double target = bm_json_get_real(manifest, "target_bpw", 0);
    declaration->facts.nominal_bpw = target > 0 ? target : widest->bits;
    bm_scheme commonest = bm_commonest_scheme(&declaration->settings);
    for (size_t i = 0; i < declaration->settings.list.count; i++)
        if (declaration->settings.list.items[i].scheme.bits < 4)
            declaration->facts.method = "OptiQ's range search, below 4 bits";
    return commonest.kind || bm_fail(err, BITMILL_ERROR_INPUT, "\"per_layer\" lists no quantized module");
}

const bm_dialect BM_DIALECT_OPTIQ = {
    .kind = "mlx",
    .format = &BM_FORMAT_MLX,
    .traits = BM_BY_OVERRIDES | BM_FLOATS_NEED_NO_WORD,
    .detect = detect,
    .read = read_manifest,
    .resolve = bm_mlx_resolve,
};

typedef struct {
    bm_json *rows;
    int32_t group;
    int64_t bits, parameters;
    int64_t modules[FLOAT_BITS + 1]; /* by width */
} table;

static void add_row(table *out, const bm_entry *entry) {
    bool packed = bm_scheme_is_packed(entry->scheme);
    int bits = packed ? entry->scheme.bits : FLOAT_BITS;
    bm_json *row = bm_json_put(out->rows, entry->name, bm_json_new_object());
    bm_json_put_integer(row, "bits", bits);
    bm_json_put_integer(row, "group_size", packed ? entry->scheme.group : out->group);
    int64_t parameters = bm_max(entry->stack, 1) * entry->rows * entry->cols;
    out->bits += bits * parameters;
    out->parameters += parameters;
    out->modules[bits]++;
}

/* Linear layers and stacks of experts: no embedding, and none of the per-head matrices of latent attention. */
static bool belongs_in_table(const bm_entry *entry, int32_t group) {
    const bm_module *module = entry->module;
    return bm_is_linear(module) && (module->block || !entry->stack) &&
           (bm_scheme_is_packed(entry->scheme) || (!bm_role_is_tower(module->role) && entry->cols % group == 0));
}

/* The recipe's rows in its order; then the rest in OptiQ's, which is the model's backwards. */
static bool fill_table(const bm_contents *contents, const bm_json *recipe_rows, table *out, bm_error *err) {
    bm_map by_name = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < contents->entry_count; i++)
        ok = bm_map_put(&by_name, contents->entries[i].name, (int64_t)i, err);
    for (bm_json_member m = bm_json_first(recipe_rows); ok && m.key; m = bm_json_next(m))
        if (bm_map_get(&by_name, m.key) >= 0)
            add_row(out, &contents->entries[bm_map_get(&by_name, m.key)]);
    for (size_t i = contents->entry_count; ok && i--;) {
        const bm_entry *entry = &contents->entries[i];
        bool wanted = belongs_in_table(entry, out->group) && (!recipe_rows || bm_scheme_is_packed(entry->scheme));
        if (wanted && !bm_json_has(out->rows, entry->name))
            add_row(out, entry);
    }
    bm_map_free(&by_name);
    return ok;
}

static void put_totals(const bm_contents *contents, const table *totals, bm_json *metadata) {
    int low = contents->nominal_bits[0], high = contents->nominal_bits[1];
    for (int bits = FLOAT_BITS; bits > 0 && !contents->nominal_bits[1]; bits--) {
        high = !high && totals->modules[bits] ? bits : high;
        low = totals->modules[bits] ? bits : low;
    }
    bm_json_put_real(metadata, "achieved_bpw", (double)totals->bits / (double)bm_max(totals->parameters, 1));
    bm_json_put_integer(metadata, "n_high_bits", totals->modules[bm_min(high, FLOAT_BITS)]);
    bm_json_put_integer(metadata, "n_low_bits", totals->modules[bm_min(low, FLOAT_BITS)]);
}

bool bm_optiq_compose(const bm_contents *contents, bm_documents *documents, bm_error *err) {
    const bm_json *recipe = bm_recipe_manifest(contents, &BM_DIALECT_OPTIQ);
    const bm_json *recipe_rows = bm_json_get(recipe, "per_layer");
    bm_json *metadata = recipe ? bm_json_copy(recipe) : bm_json_new_object();
    table totals = {.rows = bm_json_new_object(), .group = bm_main_scheme(contents).group};
    bool ok = fill_table(contents, recipe_rows, &totals, err);
    if (!recipe)
        bm_json_put_string(metadata, "method", "static_mixed_precision");
    bm_json_put_string(metadata, "base_model", contents->base_model ? contents->base_model : "");
    if (!recipe) {
        bm_json_put_string(metadata, "reference", "structural_rules");
        bm_json_put_real(metadata, "target_bpw", contents->nominal_bpw);
    }
    if (!bm_json_equal(totals.rows, recipe_rows))
        put_totals(contents, &totals, metadata);
    if (!recipe)
        bm_json_put_real(metadata, "threshold", 0);
    bm_json_put(metadata, "per_layer", totals.rows);
    return bm_add_manifest(documents, "optiq/metadata.json", metadata, 2, err) && ok;
}
