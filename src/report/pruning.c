#include "report/pruning.h"

#include "plan/kept.h"
#include "report/card_frame.h"

void bm_report_pruning(const bm_source *source, bm_json *result) {
    const bm_pruning *pruning = source->store->pruning;
    if (!pruning)
        return;
    bm_json *entry = bm_json_put(result, "pruning", bm_json_new_object());
    bm_json_put_integer(entry, "source_experts", pruning->experts);
    bm_json_put_integer(entry, "experts", pruning->count);
    if (pruning->chosen)
        bm_kept_experts_write(pruning, bm_json_put(entry, "kept_experts", bm_json_new_object()));
}

void bm_show_pruning(const bm_json *result, bm_text *out) {
    const bm_json *entry = bm_json_get(result, "pruning");
    if (entry)
        bm_text_format(out, "Pruned to %lld of each layer's %lld experts%s\n",
                       (long long)bm_json_get_integer(entry, "experts", 0),
                       (long long)bm_json_get_integer(entry, "source_experts", 0),
                       bm_json_has(entry, "kept_experts") ? "" : "; `quantize` will measure which");
}

void bm_describe_pruning(const bm_source *source, bm_text *out) {
    const bm_pruning *pruning = source->store->pruning;
    if (pruning)
        bm_text_format(out,
                       BM_PRUNED_LINE
                       "each layer keeps %d of its %d routed experts. It may have lost most on subjects and "
                       "languages unlike the text on which they were chosen\n",
                       pruning->count, pruning->experts);
}
