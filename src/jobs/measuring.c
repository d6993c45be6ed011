#include "jobs/measuring.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "jobs/forward.h"
#include "jobs/groundwork.h"

#include <stdlib.h>

/* Every disturbed copy reads the same tokens as the clean one, so a few are enough to rank matrices. */
enum { MEASURED_WINDOWS = 8, MEASURED_LENGTH = 256 };

static bool measure(const bm_call *call, const bm_source *source, bm_measurements *found, bm_error *err) {
    bm_options options = *call->options;
    bm_call shorter = *call;
    options.windows = options.windows ? bm_min(options.windows, MEASURED_WINDOWS) : MEASURED_WINDOWS;
    options.window = options.window ? bm_min(options.window, MEASURED_LENGTH) : MEASURED_LENGTH;
    shorter.options = &options;
    bm_batch batch = {0};
    bm_network *network = bm_network_build(source, err);
    found->tokens = options.windows * options.window;
    if (network)
        bm_note(call->machine.observer,
                "measured allocator: three passes of %s tokens, each with several disturbed copies of the model",
                bm_show_count(found->tokens).text);
    bool ok = network && bm_calibration_text(&shorter, network, &batch, NULL, err) &&
              bm_measure_sensitivity(network, &call->machine, &batch, found->weighted, found->sensitivity,
                                     &found->check, err);
    bm_batch_free(&batch);
    bm_network_free(network);
    return ok;
}

static bool obtain(const bm_call *call, const bm_source *source, bm_measurements *found, bm_error *err) {
    const char *path = call->options->measurements;
    bool weighted = found->weighted;
    if (path && bm_path_kind_of(path) != BM_PATH_ABSENT) {
        if (!bm_measurements_read(found, source, path, err))
            return false;
        if (found->weighted != weighted)
            bm_note(call->machine.observer,
                    "%s was measured for %s rounding; it serves, but a new file would fit this one better", path,
                    found->weighted ? "calibrated" : "plain");
        return true;
    }
    /* Read back, so that this run plans from the very numbers that later ones will. */
    return (!path || bm_call_check_new_file(call, source->store, path, err)) && measure(call, source, found, err) &&
           (!path ||
            (bm_measurements_write(found, source, path, err) && bm_measurements_read(found, source, path, err)));
}

bool bm_call_measure(const bm_call *call, bm_plan_options *plan_options, bm_error *err) {
    const bm_source *source = call->groundwork->source;
    bm_measurements *found = &call->groundwork->measurements;
    if (!found->sensitivity) {
        found->weighted = plan_options->method >= BM_WEIGHTED;
        if (!(found->sensitivity = bm_allocate_zeroed((int64_t)source->weights.count, sizeof(double), err)) ||
            !obtain(call, source, found, err))
            return false;
        bm_note(call->machine.observer,
                "on %d random mixed plans, predicted damage ranks as real KL does with a correlation of %.2f",
                BM_CHECKED_PLANS, found->check.rank_correlation);
    }
    plan_options->sensitivity = found->sensitivity;
    bm_measurements_describe(found, bm_json_put(call->result, "measurements", bm_json_new_object()));
    return true;
}
