#include "jobs/advice.h"

#include "model/forward.h"
#include "rounding/search.h"

static bool has_coarse_codes(const bm_plan *plan) {
    for (const bm_item *item = plan->items.items; item < plan->items.items + plan->items.count; item++)
        if (item->action == BM_ROUND && bm_search_covers(&item->encoding.grid) && item->encoding.grid.scheme.bits < 8)
            return true;
    return false;
}

static bool has_forward_pass(const bm_source *source) {
    bm_forward forward;
    bm_error none;
    bool found = bm_forward_find(source->family, source->config, &forward, &none) && forward.section;
    bm_forward_free(&forward);
    return found;
}

/* Whoever names a rounding has chosen. A target helps where the format can mix widths, and the user has not done so. */
void bm_advise(const bm_call *call, const bm_plan *plan) {
    const bm_options *options = call->options;
    if (options->rounding || options->text || options->part || !has_coarse_codes(plan))
        return;
    const bool runs = has_forward_pass(plan->source);
    const bool mixes = !options->recipe && !options->allocator && !bm_options_have_target(options) &&
                       (plan->format->quantizes_ends || plan->format->candidates) && bm_scheme_is_integer(plan->base);
    if (runs && mixes)
        bm_json_put_string(call->result, "better_with",
                           bm_name_of("--text FILE --target-size %lld", (long long)plan->file_bytes).text);
    else if (runs || plan->options->method == BM_NEAREST)
        bm_json_put_string(call->result, "better_with", runs ? "--text FILE" : "--rounding search");
}
