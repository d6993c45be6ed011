#include "report/plan.h"

#include "base/quantity.h"
#include "plan/damage.h"
#include "report/footprint.h"
#include "report/loading.h"
#include "report/map.h"
#include "report/pruning.h"
#include "report/scales.h"
#include "report/shares.h"

#include <stdlib.h>

/* What becomes of a source tensor. Of two halves that fare differently, the later here counts. */
typedef enum fate { DROPPED, COPIED, TRANSFORMED, QUANTIZED, FATES } fate;
static const char *const FATE_NAMES[FATES] = {"dropped", "copied", "transformed", "quantized"};

/* `keep` only where the stored scheme really stays. */
static bm_scheme_text label_of(const bm_choice *choice, const bm_weight *weight) {
    bool kept = choice->wish.kind == BM_KEEP && bm_scheme_same_values(choice->scheme, bm_weight_scheme(weight));
    return choice->dropped ? (bm_scheme_text){"drop"} : bm_scheme_show(kept ? choice->wish : choice->scheme);
}

static fate fate_of(const bm_item *item) {
    const bm_tensor *from = item->weight->stored->parts[0];
    bool same = item->slab_count == 1 && item->rank == from->rank &&
                !memcmp(item->shape, from->shape, (size_t)from->rank * sizeof(int64_t)) &&
                bm_equal(bm_name_of("%s%s", item->name, item->encoding.parts[0].suffix).text, from->name);
    return item->action == BM_ROUND ? QUANTIZED : item->action == BM_COPY && same ? COPIED : TRANSFORMED;
}

static bool account(const bm_plan *plan, bm_json *result, bm_error *err) {
    const bm_source *source = plan->source;
    int8_t *fates = bm_allocate((int64_t)source->stored.count, 1, err);
    if (!fates)
        return false;
    memset(fates, -1, source->stored.count);
    for (size_t i = 0; i < source->weights.count; i++) {
        int8_t *known = &fates[source->weights.items[i].stored - source->stored.items];
        *known = (int8_t)(plan->choices[i].dropped && *known <= DROPPED ? DROPPED : COPIED);
    }
    for (const bm_item *item = plan->items.items; item < plan->items.items + plan->items.count; item++) {
        for (int64_t slab = 0; slab < item->slab_count && !bm_item_is_cache_scale(item); slab++) {
            int8_t *known = &fates[bm_matrix_origin(&item->slabs[slab]) - source->stored.items];
            *known = (int8_t)((int)fate_of(item) > *known ? (int)fate_of(item) : *known);
        }
    }
    int64_t counts[FATES] = {0};
    for (size_t i = 0; i < source->stored.count; i++)
        counts[fates[i] < 0 ? TRANSFORMED : fates[i]] += source->stored.items[i].encoding.part_count;
    bm_json *tensors = bm_json_put(result, "source_tensors", bm_json_new_object());
    for (int kind = FATES; kind-- > 0;)
        bm_json_put_integer(tensors, FATE_NAMES[kind], counts[kind]);
    free(fates);
    return true;
}

static bool report_roles(const bm_plan *plan, bm_json *result, bm_error *err) {
    bm_shares shares = {0};
    bool ok = true;
    for (const bm_item *item = plan->items.items; ok && item < plan->items.items + plan->items.count; item++) {
        const bm_choice *choice = bm_plan_choice(plan, item->weight);
        bm_share share = {item->weight->module.role,
                          label_of(choice, item->weight),
                          choice->reason,
                          1,
                          bm_item_rows(item) * item->slabs->cols,
                          bm_item_bytes(plan, item)};
        if (bm_item_is_cache_scale(item))
            share = (bm_share){BM_ROLE_OTHER, {"f32"}, "scales of the FP8 KV cache", 1, 0, share.bytes};
        ok = bm_shares_add(&shares, share, err);
    }
    for (size_t i = 0; ok && i < plan->source->weights.count; i++) {
        const bm_module *module = &plan->source->weights.items[i].module;
        if (plan->choices[i].dropped)
            ok = bm_shares_add(
                &shares,
                (bm_share){module->role, {"drop"}, plan->choices[i].reason, 1, bm_module_parameters(module), 0}, err);
    }
    bm_shares_finish(&shares, result);
    return ok;
}

bool bm_report_plan(const bm_plan *plan, bm_json *result, bm_error *err) {
    bm_json_put_string(result, "format", plan->format->name);
    bm_json_put_string(result, "family", plan->source->family->name);
    bm_json_put_string(result, "scheme", bm_scheme_show(plan->base).text);
    bm_json_put_string(result, "rounding", plan->options->rounding);
    bm_json_put_integer(result, "files", (int64_t)plan->files.count);
    bm_json_put_integer(result, "tensors", (int64_t)plan->tensors.count);
    bm_json_put_integer(result, "parameters", plan->parameters);
    bm_json_put_integer(result, "bytes", plan->bytes);
    bm_json_put_integer(result, "file_bytes", plan->file_bytes);
    if (plan->aside.file_bytes)
        bm_json_put_integer(result, "unloaded_bytes", plan->aside.file_bytes);
    bm_json_put_real(result, "bits_per_weight",
                     plan->parameters ? 8.0 * (double)plan->bytes / (double)plan->parameters : 0);
    bm_json_put_string(result, "allocator", BM_ALLOCATORS[plan->options->allocator].name);
    bm_report_footprint(plan, result);
    bm_report_pruning(plan->source, result);
    if (plan->options->target_bytes)
        bm_json_put_integer(result, "target_bytes", plan->options->target_bytes);
    if (plan->options->sensitivity)
        bm_json_put_real(result, "predicted_kl", bm_plan_damage(plan));
    return account(plan, result, err) && report_roles(plan, result, err) && bm_report_map(plan, result, err);
}

static void add_module(const bm_plan *plan, size_t index, bool half, bm_json *modules) {
    const bm_weight *weight = &plan->source->weights.items[index];
    const bm_choice *choice = &plan->choices[index];
    bm_json *module = bm_json_new_object();
    bm_json_put_string(module, "name",
                       plan->source->naming && weight->matrix.stored ? weight->stored->name : weight->module.name);
    if (half)
        bm_json_put_string(module, "part", weight->module.leaf);
    bm_json_put_string(module, "role", BM_ROLE_NAMES[weight->module.role]);
    bm_json_put_string(module, "scheme", label_of(choice, weight).text);
    bm_json_put_string(module, "reason",
                       choice->entry ? bm_name_of("%s: %s", choice->reason, choice->entry).text : choice->reason);
    bm_json_append(modules, bm_json_seal(module));
}

static bool holds_same(const bm_plan *plan, size_t a, size_t b) {
    return b < plan->source->weights.count &&
           plan->source->weights.items[a].stored == plan->source->weights.items[b].stored;
}

/* A tensor that fuses gate and up is one entry, or two if its halves fare differently. */
void bm_report_modules(const bm_plan *plan, bm_json *result) {
    const bm_weight *weights = plan->source->weights.items;
    bm_json *modules = bm_json_put(result, "modules", bm_json_new_array());
    for (size_t i = 0; i < plan->source->weights.count; i++) {
        if (!weights[i].module.is_matrix)
            continue;
        size_t other = i; /* the other half is next, or next but for a bias */
        for (size_t near = i > 2 ? i - 2 : 0; near <= i + 2; near++)
            other = near != i && holds_same(plan, i, near) ? near : other;
        bool differs = !bm_equal(label_of(&plan->choices[i], &weights[i]).text,
                                 label_of(&plan->choices[other], &weights[other]).text);
        if (differs || other >= i)
            add_module(plan, i, differs, modules);
    }
    bm_json_put_copy(result, "manifest", plan->documents.manifest);
}

void bm_report_output(const bm_plan *plan, const char *folder, bm_json *result) {
    bm_text text = {0};
    bool loads = bm_describe_loading(plan, folder, &text);
    bm_json_put_string(result, "output", folder);
    bm_json_put_string(result, "load_command", loads && !text.failed ? text.data : NULL);
    bm_json_put_string(result, "loading", !loads && !text.failed ? text.data : NULL);
    bm_text_free(&text);
}

static void show_fit(const bm_json *result, bm_text *out) {
    int64_t target = bm_json_get_integer(result, "target_bytes", 0);
    int64_t counted = bm_json_get_integer(result, "file_bytes", 0) - bm_json_get_integer(result, "unloaded_bytes", 0);
    if (target)
        bm_text_format(out, "That fills %.2f%% of the target, %s\n", 100.0 * (double)counted / (double)target,
                       bm_show_size(target).text);
    if (bm_json_has(result, "predicted_kl"))
        bm_text_format(out, "Predicted KL, with %s rounding: %.3g\n",
                       bm_json_get_string(bm_json_get(result, "measurements"), "rounding"),
                       bm_json_get_real(result, "predicted_kl", 0));
    bm_show_footprint(result, out);
}

static void show_totals(const bm_json *result, bm_text *out) {
    int64_t bytes = bm_json_get_integer(result, "file_bytes", 0), files = bm_json_get_integer(result, "files", 0);
    bm_shares_show(result, out);
    bm_show_map(result, out);
    bm_text_format(out, "\n%s: %s (%s bytes) in %s file%s, %.3f bits per weight\nSource tensors:",
                   bm_json_get_string(result, "format"), bm_show_size(bytes).text, bm_show_count(bytes).text,
                   bm_show_count(files).text, files == 1 ? "" : "s", bm_json_get_real(result, "bits_per_weight", 0));
    const char *separator = " ";
    for (bm_json_member kind = bm_json_first(bm_json_get(result, "source_tensors")); kind.key;
         kind = bm_json_next(kind), separator = ", ")
        bm_text_format(out, "%s%s %s", separator, bm_show_count(bm_json_integer(kind.value, 0)).text, kind.key);
    bm_text_append(out, "\n");
    bm_show_pruning(result, out);
    bm_describe_scales(bm_json_get(result, "static_scales"), "Static scales: ", out);
    show_fit(result, out);
}

static void show_line(const char *label, const char *text, bm_text *out) {
    if (!text)
        return;
    bm_text_append(out, label);
    bm_text_append_printable(out, text);
    bm_text_append(out, "\n");
}

static void show_unsound(const char *heading, const bm_json *result, bm_text *out) {
    const bm_json *reasons = bm_json_get(result, "unsound");
    bm_text_append(out, reasons ? heading : "");
    for (size_t i = 0; i < bm_json_count(reasons); i++)
        show_line("  - ", bm_json_string(bm_json_at(reasons, i)), out);
}

void bm_summarise_plan(const bm_json *result, bm_text *out) {
    show_totals(result, out);
    show_line("Saved, for editing and for --recipe, as ", bm_json_get_string(result, "output"), out);
    show_line("Report: ", bm_json_get_string(result, "report"), out);
    show_unsound("`quantize` would refuse this plan, unless given --allow-unsound:\n", result, out);
}

void bm_summarise_output(const bm_json *result, bm_text *out) {
    show_totals(result, out);
    bm_text_format(out, "Took %s and %s of memory\n", bm_show_seconds(bm_json_get_real(result, "seconds", 0)).text,
                   bm_show_memory(bm_json_get_integer(result, "peak_memory", 0)).text);
    if (!bm_json_get_boolean(result, "complete", true)) {
        bm_text_format(out, "Part %s of %s is done; the last to finish completes the folder\n",
                       bm_show_count(bm_json_get_integer(result, "part", 0)).text,
                       bm_show_count(bm_json_get_integer(result, "parts", 0)).text);
        return;
    }
    const bm_json *held = bm_json_get(result, "quality");
    if (held)
        bm_text_format(
            out, "On %s held-out tokens: KL %#.3g (error %#.2g), top-1 agreement %.1f%%, perplexity %.3f from %.3f\n",
            bm_show_count(bm_json_get_integer(held, "tokens", 0)).text, bm_json_get_real(held, "kl", 0),
            bm_json_get_real(held, "kl_standard_error", 0), 100 * bm_json_get_real(held, "top1", 0),
            bm_json_get_real(held, "perplexity", 0), bm_json_get_real(held, "source_perplexity", 0));
    show_line("For less damage in the same bytes, add ", bm_json_get_string(result, "better_with"), out);
    show_line("Written to ", bm_json_get_string(result, "output"), out);
    show_line("Report: ", bm_json_get_string(result, "report"), out);
    show_line("Load it with: ", bm_json_get_string(result, "load_command"), out);
    show_line("", bm_json_get_string(result, "loading"), out);
    show_unsound("It is unsound, and was written only because of --allow-unsound:\n", result, out);
}
