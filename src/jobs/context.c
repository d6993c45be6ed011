#include "jobs/context.h"

#include "base/quantity.h"
#include "base/sizes.h"

enum { USUAL_CONTEXT = 8192 };

bool bm_take_context(bm_plan_options *plan_options, const bm_options *options, const bm_source *source,
                     bm_observer *observer, bm_error *err) {
    bm_name skipped;
    plan_options->cache_parts.count = 0;
    if (!bm_list_cache_parts(source, &plan_options->cache_parts, &skipped, err))
        return false;
    if (!options->fit && !options->context)
        return true;
    if (*skipped.text)
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "%s: bitmill cannot count this model's KV cache: %s. In place of --fit and --context, give the "
                       "weights a --target-size; or describe its layers in a --family file (docs/forward.md)",
                       source->store->path, skipped.text);
    const int64_t longest = bm_source_setting(source, "max_position_embeddings n_positions", INT32_MAX);
    plan_options->context = options->context ? options->context : bm_min(USUAL_CONTEXT, longest);
    if (!options->context)
        bm_note(observer, "with no --context, room is left for %s tokens", bm_show_count(plan_options->context).text);
    if (plan_options->context > longest && !bm_json_get(source->text_config, "rope_scaling"))
        bm_warn(observer, "--context is more than the %s tokens that the model's config allows",
                bm_show_count(longest).text);
    return true;
}
