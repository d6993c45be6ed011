#include "plan/plan_file.h"

#include "base/schema.h"
#include "base/sizes.h"
#include "plan/fold.h"
#include "plan/kept.h"
#include "source/label.h"

enum { VERSION = 1, LARGEST_ALIGNMENT = 1 << 30 };

static const char MARK[] = "bitmill_plan";

static const bm_field FIELDS[] = {{MARK, BM_JSON_INTEGER, true},
                                  {"model", BM_JSON_STRING, false},
                                  {"format", BM_JSON_STRING, true},
                                  {"scheme", BM_JSON_STRING, true},
                                  {"preset", BM_JSON_STRING, false},
                                  {"dtype", BM_JSON_STRING, false},
                                  {"kv_cache", BM_JSON_STRING, false},
                                  {"shard_size", BM_JSON_INTEGER, false},
                                  {"alignment", BM_JSON_INTEGER, false},
                                  {"optiq_target_bpw", BM_JSON_REAL, false},
                                  {"keep_experts", BM_JSON_INTEGER, false},
                                  {"kept_experts", BM_JSON_OBJECT, false},
                                  {"rules", BM_JSON_ARRAY, false},
                                  {"manifest", BM_JSON_OBJECT, false},
                                  {0}};

bool bm_is_plan_file(const bm_json *json) {
    return bm_json_has(json, MARK);
}

static bool read_settings(const bm_json *json, bm_plan_options *options, bm_error *err) {
    const char *dtype = bm_json_get_string(json, "dtype"), *kv_cache = bm_json_get_string(json, "kv_cache");
    bm_scheme cast = {0};
    if (!(options->format = bm_format_find(bm_json_get_string(json, "format"), err)) ||
        !bm_scheme_parse(bm_json_get_string(json, "scheme"), &options->base, err))
        return false;
    if (dtype && !(bm_scheme_parse(dtype, &cast, err) && cast.kind == BM_PLAIN))
        return bm_fail(err, BITMILL_ERROR_INPUT, "\"dtype\" is '%.100s'; expected bf16, f16 or f32", dtype);
    if (kv_cache && !bm_equal(kv_cache, "fp8"))
        return bm_fail(err, BITMILL_ERROR_INPUT, "\"kv_cache\" is '%.100s'; expected fp8, or no such key", kv_cache);
    const char *preset = bm_json_get_string(json, "preset");
    if (preset && !(options->preset = bm_preset_find(options->format, preset)))
        return bm_fail(err, BITMILL_ERROR_INPUT, "\"preset\" is '%.100s', which %s does not have", preset,
                       options->format->name);
    options->recipe_format = options->format;
    options->recipe_base = options->base;
    options->group_given = true;
    options->casts = dtype != NULL;
    options->dtype = cast.dtype;
    options->fp8_kv_cache = kv_cache != NULL;
    options->shard_size = bm_json_get_integer(json, "shard_size", 0);
    options->alignment = bm_json_get_integer(json, "alignment", 0);
    options->nominal_bpw = bm_json_get_real(json, "optiq_target_bpw", 0);
    if (options->alignment < 0 || options->alignment > LARGEST_ALIGNMENT ||
        (options->alignment & (options->alignment - 1)))
        return bm_fail(err, BITMILL_ERROR_INPUT, "\"alignment\" must be a power of two, up to %d", LARGEST_ALIGNMENT);
    return (options->shard_size >= 0 && options->nominal_bpw >= 0 && options->nominal_bpw <= 32) ||
           bm_fail(err, BITMILL_ERROR_INPUT,
                   "\"shard_size\" must be positive, and \"optiq_target_bpw\" a number of bits");
}

static bool read_pruning(const bm_json *json, bm_plan_options *options, bm_error *err) {
    const bm_json *kept = bm_json_get(json, "kept_experts");
    options->keep_experts = bm_json_get_integer(json, "keep_experts", 0);
    options->kept_experts = kept ? bm_json_share(kept) : NULL;
    return (options->keep_experts > 0 && options->keep_experts <= INT32_MAX) ||
           (!kept && !bm_json_get(json, "keep_experts")) ||
           bm_fail(err, BITMILL_ERROR_INPUT, "\"keep_experts\" must be the number of experts that each layer keeps");
}

static bool read_manifest(const bm_json *folded, bm_plan_options *options, bm_error *err) {
    bm_json *manifest = folded ? bm_unfold(folded, err) : NULL;
    bool ok = !folded || (manifest && bm_declaration_read(manifest, "its \"manifest\"", &options->recipe, err));
    bm_json_free(manifest);
    return ok;
}

bool bm_plan_file_read(const bm_json *json, const char *path, bm_plan_options *options, bm_error *err) {
    const bm_json *rules = bm_json_get(json, "rules");
    bool ok = bm_json_check_version(json, MARK, VERSION, err) && bm_json_conforms(json, FIELDS, "the plan", err) &&
              bm_json_all_strings(rules, "\"rules\"", err) && read_settings(json, options, err) &&
              read_pruning(json, options, err) && read_manifest(bm_json_get(json, "manifest"), options, err);
    for (size_t i = 0; ok && i < bm_json_count(rules); i++)
        ok = bm_plan_options_add_rule(options, bm_json_string(bm_json_at(rules, i)), "the plan's rule", true, err);
    if (!ok && err->status == BITMILL_ERROR_USAGE)
        err->status = BITMILL_ERROR_INPUT; /* the wrong word was in a file */
    return ok || bm_fail_within(err, "%s", path);
}

/* Only a recipe's manifest has anything that the rules would not give again. Offsets follow from the rest, and as they
 * all differ they would keep it from folding. */
static bool put_manifest(const bm_plan *plan, bm_json *file, bm_error *err) {
    const bm_declaration *recipe = plan->options->recipe;
    if (!recipe || !bm_equal(bm_declaration_facts(recipe)->kind, plan->format->name))
        return true;
    const bm_json *whole = plan->documents.manifest;
    bm_json *manifest = whole == plan->documents.items[0].json ? bm_json_new_object() : bm_json_copy(whole);
    for (const char *const *key = BM_QUANTIZATION_KEYS; *key && !bm_json_count(manifest); key++)
        if (bm_json_get(whole, *key)) /* of config.json, only the settings */
            bm_json_put_copy(manifest, *key, bm_json_get(whole, *key));
    for (bm_json_member tensor = bm_json_first(bm_json_get(manifest, "tensors")); plan->alignment && tensor.key;
         tensor = bm_json_next(tensor))
        bm_json_put_integer(tensor.value, "offset", 0);
    bm_json *folded = bm_json_check(manifest, err) ? bm_fold(manifest, err) : NULL;
    bm_json_free(manifest);
    if (folded)
        bm_json_put(file, "manifest", folded);
    return folded != NULL;
}

bool bm_plan_file_write(const bm_plan *plan, const char *path, bm_error *err) {
    const bm_plan_options *options = plan->options;
    bm_json *file = bm_json_new_object();
    bm_json_put_integer(file, MARK, VERSION);
    bm_json_put_string(file, "model", bm_source_label(plan->source).text);
    bm_json_put_string(file, "format", plan->format->name);
    bm_json_put_string(file, "scheme", bm_scheme_show(plan->base).text);
    if (options->preset)
        bm_json_put_string(file, "preset", options->preset->name);
    if (options->casts)
        bm_json_put_string(file, "dtype", bm_scheme_show(bm_scheme_plain(plan->dtype)).text);
    if (plan->fp8_kv_cache)
        bm_json_put_string(file, "kv_cache", "fp8");
    if (options->shard_size)
        bm_json_put_integer(file, "shard_size", options->shard_size);
    if (plan->alignment)
        bm_json_put_integer(file, "alignment", plan->alignment);
    if (options->nominal_bpw > 0 && plan->format->nominal_rounding)
        bm_json_put_real(file, "optiq_target_bpw", options->nominal_bpw);
    const bm_pruning *pruning = plan->source->store->pruning;
    if (pruning)
        bm_json_put_integer(file, "keep_experts", pruning->count);
    if (pruning && pruning->chosen)
        bm_kept_experts_write(pruning, bm_json_put(file, "kept_experts", bm_json_new_object()));
    bool ok = bm_plan_as_rules(plan, bm_json_put(file, "rules", bm_json_new_array()), err) &&
              put_manifest(plan, file, err) && bm_json_save(file, path, err);
    bm_json_free(file);
    return ok;
}
