/* mlx-lm's checkpoints: a general setting in config.json, and an override for each module path that differs. */
#include "format/formats/mlx.h"

#include "format/manifest/amend.h"

enum { WIDTHS = BM_WIDTH(2) | BM_WIDTH(3) | BM_WIDTH(4) | BM_WIDTH(5) | BM_WIDTH(6) | BM_WIDTH(8) };

static const struct {
    const char *name, *scheme; /* with the mode's default bits and group */
    bm_kind kind;
} MODES[] = {{"affine", "affine4-g64", BM_AFFINE},
             {"mxfp4", "mxfp4", BM_MXFP4},
             {"nvfp4", "nvfp4", BM_NVFP4},
             {"mxfp8", "mxfp8", BM_MXFP8}};

static const char *mode_of(bm_scheme scheme) {
    for (size_t i = 0; i < BM_COUNT(MODES); i++)
        if (MODES[i].kind == scheme.kind)
            return MODES[i].name;
    return NULL;
}

/* ---- Reading ---- */

static bool detect(const bm_json *manifest) {
    return !bm_json_has(manifest, "quant_method") && bm_json_has(manifest, "bits") &&
           bm_json_has(manifest, "group_size");
}

/* Nothing is inherited from the general setting. */
static bool read_setting(const bm_json *setting, bm_scheme *scheme, bm_error *err) {
    const char *mode = bm_json_get(setting, "mode") ? bm_json_get_string(setting, "mode") : "affine";
    size_t i = 0;
    while (i < BM_COUNT(MODES) && !bm_equal(mode, MODES[i].name))
        i++;
    if (i == BM_COUNT(MODES))
        return bm_expect(setting, "mode", BM_JSON_STRING, err) && bm_refuse_feature(err, "MLX mode \"%.100s\"", mode);
    if (bm_json_get_boolean(setting, "global_scale", false))
        return bm_refuse_feature(err, "MLX's \"global_scale\"");
    if (bm_json_get_integer(setting, "bits", 0) == 1)
        return bm_refuse_feature(err, "1-bit weights");
    *scheme = bm_scheme_named(MODES[i].scheme);
    bool fixed = scheme->kind != BM_AFFINE;
    return bm_read_number(setting, "bits", fixed ? scheme->bits : 2, fixed ? scheme->bits : 8, &scheme->bits, err) &&
           bm_read_number(setting, "group_size", fixed ? scheme->group : 1, fixed ? scheme->group : 1024,
                          &scheme->group, err);
}

static bool read_manifest(bm_declaration *declaration, bm_error *err) {
    const bm_json *manifest = declaration->facts.manifest;
    if (!read_setting(manifest, &declaration->facts.base, err))
        return false;
    for (bm_json_member m = bm_json_first(manifest); m.key; m = bm_json_next(m)) {
        bm_json_type type = bm_json_type_of(m.value);
        if (type != BM_JSON_OBJECT && type != BM_JSON_BOOLEAN)
            continue;
        bm_scheme scheme = bm_json_boolean(m.value, false) ? declaration->facts.base : bm_unquantized();
        if ((bm_json_count(m.value) && !read_setting(m.value, &scheme, err)) ||
            !bm_clauses_add(&declaration->settings, m.key, 0, BM_MATCH_NAME, scheme, err))
            return bm_fail_within(err, "\"%s\"", m.key);
    }
    return true;
}

bm_ruling bm_mlx_resolve(bm_declaration *declaration, const bm_module *module) {
    /* Older checkpoints have the published name where mlx-lm now splits or renames. */
    const char *names[] = {module->paths[BM_CONVENTION_MLX][0], module->paths[BM_CONVENTION_MLX][1],
                           module->block ? NULL : module->name, module->joined};
    bm_clause *found = NULL;
    for (size_t i = 0; i < BM_COUNT(names); i++) {
        bm_clause *clause = bm_clauses_named(&declaration->settings, names[i]);
        found = found ? found : clause;
    }
    if (found)
        return bm_ruling_by(found);
    bool quantizable = (bm_is_linear(module) || module->role == BM_ROLE_EMBEDDING) && !bm_role_is_tower(module->role);
    return bm_ruling_of(quantizable ? declaration->facts.base : bm_unquantized());
}

/* No other format keeps words of codes under the name of the weight. */
static bool owns(const bm_store *store) {
    for (size_t i = 0; i < store->tensors.count; i++)
        if (store->tensors.items[i].dtype == BM_U32 && bm_ends_with(store->tensors.items[i].name, ".weight"))
            return true;
    return false;
}

const bm_dialect BM_DIALECT_MLX = {
    .kind = "mlx",
    .format = &BM_FORMAT_MLX,
    .traits = BM_BY_OVERRIDES | BM_FLOATS_NEED_NO_WORD | BM_SCALES_MEAN_QUANTIZED,
    .tensors_decide = true,
    .detect = detect,
    .read = read_manifest,
    .resolve = bm_mlx_resolve,
    .own_key = "quantization",
    .owns = owns,
};

/* ---- Writing ---- */

bool bm_mlx_encode(const char *format, const bm_request *request, bm_encoding *encoding, bm_error *err) {
    bm_scheme scheme = request->scheme;
    const bm_encoding *kept = request->kept;
    bool good_group = scheme.group == 32 || scheme.group == 64 || scheme.group == 128;
    if (scheme.kind == BM_AFFINE && (!(WIDTHS & BM_WIDTH(scheme.bits)) || !good_group))
        return bm_cannot_store(format, request, "affine takes 2, 3, 4, 5, 6 or 8 bits in groups of 32, 64 or 128", err);
    if (!mode_of(scheme) || scheme.activations)
        return bm_cannot_store(format, request, "it holds affineB-gG, mxfp4, nvfp4 and mxfp8, for weights only", err);
    if (scheme.f32_scales && scheme.kind != BM_AFFINE)
        return bm_cannot_store(format, request, "only affine schemes have float scales", err);
    if (kept && kept->grid.tensor_scale)
        return bm_cannot_store(format, request, "MLX's nvfp4 has no place for the source's tensor scale", err);
    bm_dtype floats = scheme.f32_scales ? BM_F32 : request->dtype;
    *encoding = bm_layout_mlx(scheme, kept && bm_scheme_is_integer(kept->grid.scheme) ? kept->grid.scale_type : floats);
    encoding->grid.input_type = floats;
    return bm_require_whole_groups(request, err);
}

static bool encode(const bm_request *request, bm_encoding *encoding, bm_error *err) {
    return request->scheme.decoded ? bm_encode_decoded(request, encoding, err)
                                   : bm_mlx_encode("mlx", request, encoding, err);
}

bm_scheme bm_mlx_adapt_affine(bm_scheme scheme, bm_scheme base) {
    if (!bm_scheme_is_packed(scheme))
        return scheme;
    bm_scheme affine = bm_adapt_integer(scheme, base, BM_AFFINE, WIDTHS);
    affine.group = !affine.group ? 64 : affine.group >= 128 ? 128 : affine.group >= 64 ? 64 : 32;
    affine.f32_scales = scheme.f32_scales;
    return affine;
}

static bm_scheme adapt(bm_scheme scheme, bm_scheme base) {
    if (scheme.kind == BM_AFFINE || !mode_of(scheme) || scheme.decoded)
        return bm_mlx_adapt_affine(scheme, base);
    return bm_scheme_named(mode_of(scheme));
}

static void put_setting(bm_json *setting, bm_scheme scheme, bool with_mode) {
    bm_json_put_integer(setting, "group_size", scheme.group);
    bm_json_put_integer(setting, "bits", scheme.bits);
    if (with_mode || scheme.kind != BM_AFFINE)
        bm_json_put_string(setting, "mode", mode_of(scheme));
}

static void prune(bm_amendment *amendment) {
    bm_prune_keys(amendment, amendment->manifest);
}

/* A module in float needs no word: it has no scales. */
static bool declare(bm_amendment *amendment, const bm_entry *entry) {
    if (bm_scheme_is_packed(entry->scheme))
        put_setting(bm_json_put(amendment->manifest, entry->name, bm_json_new_object()), entry->scheme,
                    amendment->draft->facts.base.kind != BM_AFFINE);
    return true;
}

const char *bm_mlx_short_path(const char *path) {
    static const char WRAPPED[] = "language_model.";
    return bm_starts_with(path, WRAPPED) ? path + strlen(WRAPPED) : path;
}

/* mlx-vlm looks a setting up under the path of the module that it builds, after it has renamed and joined, and then
 * under the short path, which a recipe may have brought. */
static void declare_paths(const bm_contents *contents, bm_json *settings, bm_scheme general) {
    for (const bm_entry *entry = contents->entries; entry < contents->entries + contents->entry_count; entry++) {
        const bm_module *module = entry->module;
        const char *const *paths = module->paths[BM_CONVENTION_MLX];
        const char *path = module->joined ? module->joined : bm_equal(paths[1], entry->name) ? paths[1] : paths[0];
        if (module->role == BM_ROLE_MTP || !bm_scheme_is_packed(entry->scheme))
            continue;
        bool listed = bm_json_has(settings, path);
        if (listed ? !bm_equal(path, entry->name)
                   : bm_json_has(settings, bm_mlx_short_path(path)) || !bm_scheme_same_values(entry->scheme, general))
            put_setting(bm_json_put(settings, path, bm_json_new_object()), entry->scheme, general.kind != BM_AFFINE);
    }
}

/* OptiQ names every module, under a general setting of 4 bits. */
static void put_optiq_settings(const bm_contents *contents, bm_scheme main, bm_json *settings) {
    put_setting(settings, bm_scheme_integer(BM_AFFINE, 4, main.kind == BM_AFFINE ? main.group : 64), true);
    for (size_t i = 0; i < contents->entry_count; i++) {
        const bm_entry *entry = &contents->entries[i];
        if (!bm_scheme_is_packed(entry->scheme))
            continue;
        bm_json *setting = bm_json_put(settings, entry->name, bm_json_new_object());
        bm_json_put_integer(setting, "bits", entry->scheme.bits);
        put_setting(setting, entry->scheme, false);
    }
}

static bool compose(const bm_contents *contents, bm_documents *documents, bm_error *err) {
    static const bm_amender AMENDER = {&BM_DIALECT_MLX, prune, declare};
    bm_json *config = bm_config_document(documents, 4);
    documents->items[0].style = (bm_json_style){.indent = 4, .sorted_levels = 1, .ascii = true};
    bm_scheme main = bm_main_scheme(contents);
    if (!main.kind)
        return true;
    const bm_json *recipe = bm_recipe_manifest(contents, &BM_DIALECT_MLX);
    bool optiq = contents->nominal_bpw > 0 || bm_recipe_manifest(contents, &BM_DIALECT_OPTIQ);
    bm_json *settings =
        bm_json_put(config, "quantization", recipe && !optiq ? bm_json_copy(recipe) : bm_json_new_object());
    if (optiq)
        put_optiq_settings(contents, main, settings);
    else if (!recipe || !bm_scheme_same_values(contents->recipe->facts.base, contents->base))
        put_setting(settings, main, true);
    bm_scheme general;
    if (!bm_amend(&AMENDER, contents, settings, NULL, err) || !read_setting(settings, &general, err))
        return false;
    declare_paths(contents, settings, general);
    bm_json_put_copy(config, "quantization_config", settings);
    return optiq ? bm_optiq_compose(contents, documents, err) : bm_json_check(config, err);
}

const bm_format BM_FORMAT_MLX = {
    .name = "mlx",
    .container = &BM_CONTAINER_SAFETENSORS,
    .default_scheme = "affine4-g64",
    .bits_kind = BM_AFFINE,
    .convention = &BM_CONVENTIONS[BM_CONVENTION_MLX],
    .experts = BM_EXPERTS_STACKED,
    .keeps_f32_scales = true,
    .nominal_rounding = "optiq",
    .quantizes_ends = true,
    .metadata = "mlx",
    .encode = encode,
    .adapt = adapt,
    .compose = compose,
};
