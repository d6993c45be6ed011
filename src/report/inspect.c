#include "report/inspect.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "report/shares.h"
#include "report/table.h"

bool bm_report_source(const bm_source *source, bm_json *result, bm_error *err) {
    const bm_store *store = source->store;
    int64_t bytes = 0, parameters = 0;
    bm_shares shares = {0};
    bool ok = true;
    for (size_t i = 0; i < store->tensors.count; i++)
        bytes += store->tensors.items[i].bytes;
    for (size_t i = 0; ok && i < source->weights.count; i++) {
        const bm_weight *weight = &source->weights.items[i];
        bm_share share = {weight->module.role,
                          bm_scheme_show(bm_weight_scheme(weight)),
                          NULL,
                          1,
                          bm_module_parameters(&weight->module),
                          bm_weight_bytes(weight)};
        parameters += share.parameters;
        ok = bm_shares_add(&shares, share, err);
    }
    bm_json_put_string(result, "format", source->format);
    bm_json_put_string(result, "family", source->family->name);
    bm_json_put_boolean(result, "known_family", source->family->known);
    bm_json_put_integer(result, "layers", source->layer_count);
    bm_json_put_integer(result, "experts", source->expert_count);
    bm_json_put_integer(result, "files", (int64_t)store->files.count);
    bm_json_put_integer(result, "tensors", (int64_t)store->tensors.count);
    bm_json_put_integer(result, "parameters", parameters);
    bm_json_put_integer(result, "bytes", bytes);
    bm_json_put_real(result, "bits_per_weight", parameters ? 8.0 * (double)bytes / (double)parameters : 0);
    bm_shares_finish(&shares, result);
    return ok;
}

static void count_rules(const bm_plan_options *recipe, bm_json *result) {
    bm_json *schemes = bm_json_put(result, "schemes", bm_json_new_object());
    for (size_t i = 0; i < recipe->rules.count; i++) {
        const bm_rule *rule = &recipe->rules.items[i];
        bm_scheme_text name = rule->drop ? (bm_scheme_text){"drop"} : bm_scheme_show(rule->scheme);
        bm_json_put_integer(schemes, name.text, bm_json_get_integer(schemes, name.text, 0) + 1);
    }
}

void bm_report_recipe(const bm_plan_options *recipe, bm_json *result) {
    const bm_declared *facts = recipe->recipe_decides ? bm_declaration_facts(recipe->recipe) : NULL;
    bm_json_put_string(result, "format", facts ? facts->kind : recipe->format->name);
    bm_json_put_string(result, "kind", !facts ? "plan" : recipe->nominal_bpw > 0 ? "optiq" : "manifest");
    bm_json_put_integer(result, "entries", facts ? facts->entries : (int64_t)recipe->rules.count);
    bm_json_put_string(result, "scheme", bm_scheme_show(recipe->base).text);
    bm_json_put_string(result, "kv_cache", recipe->fp8_kv_cache ? "fp8" : NULL);
    bm_json_put_string(result, "method", facts ? facts->method : NULL);
    bm_json_put_string(result, "not_written", facts ? facts->unwritable : NULL);
    if (facts)
        bm_declaration_summarise(recipe->recipe, result);
    else
        count_rules(recipe, result);
}

static void add_line(const bm_json *result, const char *key, const char *label, bm_text *out) {
    if (!bm_json_get_string(result, key))
        return;
    bm_text_format(out, "%s: ", label);
    bm_text_append_printable(out, bm_json_get_string(result, key));
    bm_text_append(out, "\n");
}

static void summarise_recipe(const bm_json *result, bm_text *out) {
    static const char *const TITLES[][2] = {
        {"plan", "A saved plan"}, {"optiq", "OptiQ's metadata"}, {"manifest", "A manifest"}};
    size_t kind = 0;
    while (kind + 1 < BM_COUNT(TITLES) && !bm_equal(TITLES[kind][0], bm_json_get_string(result, "kind")))
        kind++;
    bm_text_format(out, "%s for %s, with %s entries\n", TITLES[kind][1], bm_json_get_string(result, "format"),
                   bm_show_count(bm_json_get_integer(result, "entries", 0)).text);
    add_line(result, "scheme", "Main scheme", out);
    add_line(result, "kv_cache", "KV cache", out);
    add_line(result, "method", "Rounded by", out);
    add_line(result, "not_written", "Read, but not written by bitmill", out);
    if (!bm_json_count(bm_json_get(result, "schemes")))
        return;
    bm_table table = {.columns = "lr"};
    bm_table_heading(&table, "scheme|entries");
    for (bm_json_member scheme = bm_json_first(bm_json_get(result, "schemes")); scheme.key;
         scheme = bm_json_next(scheme)) {
        bm_table_cell(&table, "%s", scheme.key);
        bm_table_cell(&table, "%s", bm_show_count(bm_json_integer(scheme.value, 0)).text);
    }
    bm_text_append(out, "\n");
    bm_table_finish(&table, out);
}

void bm_summarise_inspection(const bm_json *result, bm_text *out) {
    if (bm_json_has(result, "entries")) {
        summarise_recipe(result, out);
        return;
    }
    int64_t experts = bm_json_get_integer(result, "experts", 0), files = bm_json_get_integer(result, "files", 0);
    bm_text_append_printable(out, bm_json_get_string(result, "family"));
    bm_text_format(out, "%s, %s layers",
                   bm_json_get_boolean(result, "known_family", false) ? "" : " (new to bitmill: roles are guessed)",
                   bm_show_count(bm_json_get_integer(result, "layers", 0)).text);
    if (experts)
        bm_text_format(out, " with up to %s experts", bm_show_count(experts).text);
    bm_text_format(
        out, ", stored as %s\n%s parameters in %s tensors and %s file%s: %s, %.3f bits per weight\n\n",
        bm_json_get_string(result, "format"), bm_show_count(bm_json_get_integer(result, "parameters", 0)).text,
        bm_show_count(bm_json_get_integer(result, "tensors", 0)).text, bm_show_count(files).text, files == 1 ? "" : "s",
        bm_show_size(bm_json_get_integer(result, "bytes", 0)).text, bm_json_get_real(result, "bits_per_weight", 0));
    bm_shares_show(result, out);
}
