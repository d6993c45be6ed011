#include "report/card.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "report/card_frame.h"
#include "report/groups.h"
#include "report/loading.h"
#include "report/markdown.h"
#include "report/pruning.h"
#include "report/scales.h"
#include "report/scores.h"
#include "rounding/search.h"
#include "source/label.h"
#include "store/overlay.h"

#include <stdlib.h>

/* ---- The rounding ---- */

/* A treatment is a bm_method, or this. */
enum { CARRIED = BM_METHOD_COUNT, TREATMENTS };

/* A rounding that lacks its data for a matrix falls back on the next simpler one. */
static int treatment_of(const bm_making *making, const bm_item *item, int64_t slab) {
    bm_method method = making->plan->options->method;
    if (item->action == BM_REPACK)
        return CARRIED;
    if (making->tuned_tiles && bm_tuned_tiles_has(making->tuned_tiles, item, slab))
        return BM_TUNED;
    if (method == BM_NEAREST || !bm_search_covers(&item->encoding.grid))
        return BM_NEAREST;
    if (BM_METHODS[method].covers)
        return BM_METHODS[method].covers(&item->encoding.grid) ? (int)method : BM_NEAREST;
    bool weighted = method >= BM_WEIGHTED && making->statistics && !bm_item_has_other_inputs(item) &&
                    bm_statistics_cover(making->statistics, &item->weight->module);
    return weighted ? BM_WEIGHTED : BM_SEARCH;
}

void bm_describe_rounding(const bm_making *making, const char *quote, bm_text *out) {
    const bm_plan *plan = making->plan;
    int64_t counts[TREATMENTS] = {0};
    for (const bm_item *item = plan->items.items; item < plan->items.items + plan->items.count; item++)
        for (int64_t slab = 0; (item->action == BM_ROUND || item->action == BM_REPACK) && slab < item->slab_count;
             slab++)
            counts[treatment_of(making, item, slab)]++;
    const char *separator = "";
    for (int kind = CARRIED; kind-- > 0;) {
        if (!counts[kind])
            continue;
        bm_text_format(out, "%s%s%s%s for %s %s", separator, quote, BM_METHODS[kind].name, quote,
                       bm_show_count(counts[kind]).text, counts[kind] == 1 ? "matrix" : "matrices");
        separator = "; ";
    }
    if (counts[CARRIED])
        bm_text_format(out, "%sthe source's own codes for %s %s", separator, bm_show_count(counts[CARRIED]).text,
                       counts[CARRIED] == 1 ? "matrix" : "matrices");
    else if (!*separator)
        bm_text_append(out, "none: no matrix is quantized");
}

/* ---- The recipe ---- */

static bool same_row(const bm_group *a, const bm_group *b) {
    return a->module->role == b->module->role && a->dropped == b->dropped &&
           (a->dropped || bm_scheme_equal(a->scheme, b->scheme));
}

/* "0-3, 7", and clears `marks`, which has one more item than there are layers. */
static void append_layers(bool *marks, int32_t layers, bm_text *out) {
    const char *separator = "";
    for (int32_t layer = 0; layer < layers; layer++) {
        int32_t first = layer;
        for (; marks[layer]; layer++)
            marks[layer] = false;
        if (layer == first)
            continue;
        bm_text_format(out, layer - first > 1 ? "%s%d-%d" : "%s%d", separator, first, layer - 1);
        separator = ", ";
    }
}

/* The row of `first` and of all like it, which it marks as listed. */
static void append_row(const bm_groups *groups, const bm_group *first, bool *listed, bool *marks, bm_text *out) {
    int64_t parameters = 0, bytes = 0;
    for (const bm_group *group = first; group < bm_groups_end(groups); group++) {
        if (!same_row(first, group))
            continue;
        listed[group - groups->list.items] = true;
        parameters += group->parameters;
        bytes += group->bytes;
        if (group->layer >= 0)
            marks[group->layer] = true;
    }
    bm_text_format(out, first->dropped ? "| %s | left out%.0s | " : "| %s | `%s` | ",
                   BM_ROLE_NAMES[first->module->role], bm_scheme_show(first->scheme).text);
    append_layers(marks, groups->source->layer_count, out);
    bm_text_format(out, " | %s | %s | %.2f |\n", bm_show_count(parameters).text, bm_show_size(bytes).text,
                   8.0 * (double)bytes / (double)bm_max(parameters, 1));
}

static bool append_recipe(const bm_plan *plan, bm_text *out, bm_error *err) {
    bm_groups groups = {0};
    bool *listed = NULL, *marks = NULL;
    bool ok = bm_groups_of_plan(&groups, plan, err) &&
              (listed = bm_arena_allocate(&groups.arena, groups.list.count, sizeof *listed, err)) &&
              (marks = bm_arena_allocate(&groups.arena, (size_t)plan->source->layer_count + 1, sizeof *marks, err));
    bm_text_append(out, "\n### Recipe\n\n| Role | Scheme | Layers | Parameters | Size | Bits a weight |\n"
                        "|---|---|---|--:|--:|--:|\n");
    for (bm_role role = 0; ok && role < BM_ROLE_COUNT; role++)
        for (size_t i = 0; i < groups.list.count; i++)
            if (groups.list.items[i].module->role == role && !listed[i])
                append_row(&groups, &groups.list.items[i], listed, marks, out);
    if (plan->fp8_kv_cache)
        bm_text_append(out, "\nIt declares an FP8 KV cache.\n");
    bm_groups_free(&groups);
    return ok;
}

/* ---- The section ---- */

/* The data that the rounding, or the choice of experts, went by. Tuning takes text even where statistics are given. */
static void append_calibration(const bm_making *making, bm_text *out) {
    const bm_plan *plan = making->plan;
    const bool rounded = plan->options->method >= BM_WEIGHTED && (making->tuned_tiles || making->statistics);
    if (!rounded && !(plan->source->store->pruning && !plan->options->kept_experts))
        return;
    bm_text_append(out, "- **Calibration:** ");
    if (making->statistics_file && !making->tuned_tiles) {
        bm_text_append(out, "the statistics of ");
        bm_markdown_file_name(making->statistics_file, out);
    } else {
        bm_text_append(out, making->texts.count ? "the text of " : "text that the base model wrote");
        bm_markdown_file_names(making->texts, out);
    }
    bm_text_append(out, "\n");
}

static const char BASE_MODEL[] = "- **Base model:** ";

static bm_name base_of(const bm_making *making) {
    return making->base_model ? bm_name_of("%s", making->base_model) : bm_source_label(making->plan->source);
}

static void append_base(const bm_making *making, bm_text *out) {
    const bm_source *source = making->plan->source;
    bm_text_append(out, BASE_MODEL);
    bm_markdown_code(base_of(making).text, out);
    if (source->declaration) {
        bm_text_append(out, ", itself quantized, as ");
        bm_markdown_code(source->format, out);
    }
}

static void append_facts(const bm_making *making, bm_text *out) {
    const bm_plan *plan = making->plan;
    bm_text_append(out, "## About this checkpoint\n\n");
    append_base(making, out);
    if (plan->source->store->overlay) {
        bm_text_append(out, "\n- **Adapter:** ");
        bm_markdown_code(bm_store_label(plan->source->store->overlay->adapter).text, out);
        bm_text_append(out, ", a LoRA, merged before rounding");
    }
    bm_text_format(out, "\n- **Format:** `%s`, written by bitmill %s\n- **Rounding:** ", plan->format->name,
                   BITMILL_VERSION);
    bm_describe_rounding(making, "`", out);
    bm_text_append(out, "\n");
    bm_describe_pruning(plan->source, out);
    append_calibration(making, out);
    bm_describe_scales(making->scales, "- **Static scales:** ", out);
    bm_text_format(out, "- **Size:** %s (%s bytes) of weight files; %.3f bits per weight over %s parameters, ",
                   bm_show_size(plan->file_bytes).text, bm_show_count(plan->file_bytes).text,
                   8.0 * (double)plan->bytes / (double)bm_max(plan->parameters, 1),
                   bm_show_count(plan->parameters).text);
    bm_text_append(out, "scales included\n");
    bm_describe_score(&(bm_card_score){.figures = making->quality}, out);
}

/* The section's last part. */
static const char LOADING[] = "### Loading\n";

static void append_loading(const bm_plan *plan, bm_text *out) {
    bm_text text = {0};
    bm_text_format(out, "\n%s\n", LOADING);
    if (bm_describe_loading(plan, "MODEL", &text)) {
        bm_text_format(out, "With this folder's path%s for `MODEL`:\n\n```sh\n%s\n```\n",
                       bm_loads_from_hub(plan) ? ", or its name on a hub," : "", bm_text_string(&text));
    } else {
        bm_text_append_printable(out, bm_text_string(&text));
        bm_text_append(out, ".\n");
    }
    out->failed |= text.failed;
    bm_text_free(&text);
}

bool bm_card_mark_unsound(const void *reasons, const bm_text *old, bm_text *card, bm_error *err) {
    bm_text ending = {0};
    bm_text_format(&ending,
                   "%s\n**This checkpoint is unsound.** bitmill wrote it only because of `--allow-unsound`:\n\n",
                   LOADING);
    for (size_t i = 0; i < bm_json_count(reasons); i++) {
        bm_text_append(&ending, "- ");
        bm_markdown_code(bm_json_string(bm_json_at(reasons, i)), &ending);
        bm_text_append(&ending, "\n");
    }
    bm_card_replace_ending(old, LOADING, bm_text_string(&ending), card);
    bool ok = bm_text_check(&ending, err) && bm_text_check(card, err);
    bm_text_free(&ending);
    return ok;
}

static bm_card_facts facts_of(const bm_plan *plan, const char *base) {
    return (bm_card_facts){base, bm_scheme_is_quantized(plan->base) && !plan->source->store->overlay,
                           plan->format->convention ? plan->format->convention->framework : NULL,
                           plan->format->container->name};
}

bool bm_card_compose(const bm_making *making, bm_observer *observer, bm_text *card, bm_error *err) {
    const bm_plan *plan = making->plan;
    bm_name base = base_of(making);
    bm_card_facts facts = facts_of(plan, base.text);
    bm_text section = {0};
    append_facts(making, &section);
    bool ok = append_recipe(plan, &section, err);
    append_loading(plan, &section);
    ok = ok && bm_text_check(&section, err) &&
         bm_card_frame(plan->source->store, &facts, section.data, observer, card, err);
    bm_text_free(&section);
    return ok;
}

bool bm_card_name_base(const void *making, const bm_text *old, bm_text *card, bm_error *err) {
    const bm_name base = base_of(making);
    const bm_card_facts facts = facts_of(((const bm_making *)making)->plan, base.text);
    bm_text line = {0}, named = {0};
    append_base(making, &line);
    bm_text_append(&line, "\n");
    bm_card_replace_line(old, BASE_MODEL, bm_text_string(&line), &named);
    bm_card_reframe(&named, &facts, card);
    bool ok = bm_text_check(&line, err) && bm_text_check(&named, err) && bm_text_check(card, err);
    bm_text_free(&line);
    bm_text_free(&named);
    return ok;
}
