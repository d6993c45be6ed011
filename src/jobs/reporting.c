#include "jobs/reporting.h"

#include "base/sizes.h"
#include "jobs/lone_file.h"
#include "jobs/reproduce.h"
#include "prune/prune.h"
#include "report/page.h"
#include "source/label.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

/* What an open checkpoint takes in memory for each of its tensors, at the most while its headers are read. */
enum { OPEN_BYTES_PER_TENSOR = 1024 };

/* ---- The file ---- */

/* The page may go in the output folder, or in one that is made on the way to it. */
static bool check_place(bm_arena *arena, const bm_call *call, const bm_store *model, const char *file, bm_error *err) {
    const char *path = call->options->report, *name = bm_after_last(file, '/');
    const char *parent = bm_path_parent(arena, file, err);
    const char *output = call->command->needs_output ? bm_path_resolve(arena, call->output, err) : "";
    if (!parent || !output)
        return false;
    if (bm_equal(parent, output) && (!bm_ends_with(name, ".html") || bm_store_has_file(model, name)))
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "%s could replace a file of the output; give --report a name of its own that ends in .html",
                       path);
    if (bm_path_kind_of(parent) == BM_PATH_ABSENT && bm_path_within(output, parent) && !bm_path_within(output, file))
        return true;
    return bm_call_check_new_file(call, model, path, err) &&
           (access(parent, W_OK) == 0 || bm_fail_system(err, errno, "%s: cannot write there", path));
}

bool bm_reporting_check(const bm_call *call, const bm_store *model, bm_error *err) {
    if (!call->options->report)
        return true;
    bm_arena arena = {0};
    const char *file = bm_path_resolve(&arena, call->options->report, err);
    bool ok = file && check_place(&arena, call, model, file, err);
    if (ok && bm_ends_with(call->options->report, "/"))
        ok = bm_fail(err, BITMILL_ERROR_INPUT, "%s names a folder; --report names a file", call->options->report);
    bm_arena_free(&arena);
    return ok;
}

bm_json *bm_reporting_start(const bm_call *call, const bm_source *model, bm_error *err) {
    bm_text command = {0};
    bm_append_command(call, model, &command);
    bm_json *page = bm_text_check(&command, err) ? bm_page_new(call->command->name, command.data) : NULL;
    bm_text_free(&command);
    if (bm_json_check(page, err))
        return page;
    bm_json_free(page);
    return NULL;
}

bool bm_reporting_finish(const bm_call *call, const bm_json *page, bm_error *err) {
    if (!page)
        return true;
    bm_json_put_string(call->result, "report", call->options->report);
    return bm_page_write(page, call->options->report, err);
}

static bool compare(const bm_call *call, bm_pairs *pairs, bm_error *err) {
    bool ok = true;
    for (size_t i = 0; ok && i < pairs->model->weights.count; i++) {
        const bm_weight *weight = &pairs->model->weights.items[i];
        bm_matrix misfit; /* the page shows it as not measured */
        ok = !weight->module.is_matrix || bm_pairs_add(pairs, weight, &misfit, err);
    }
    return ok && bm_pairs_compare(pairs, &call->machine, err);
}

static bool require_page(const bm_call *call, const bm_source *model, int64_t more, bm_error *err) {
    return bm_machine_require(&call->machine, bm_page_bytes(model) + more, "the report", err);
}

/* ---- plan and quantize ---- */

bool bm_reporting_check_memory(const bm_call *call, const bm_plan *plan, bm_error *err) {
    if (!call->options->report)
        return true;
    int64_t worker = 0, pairs = 0;
    for (size_t i = 0; i < plan->source->weights.count; i++) {
        const bm_weight *weight = &plan->source->weights.items[i];
        worker = bm_max(worker, weight->module.is_matrix ? bm_pair_bytes(&weight->matrix) : 0);
        pairs += 2 * bm_max(weight->module.stack, 1) * (int64_t)sizeof(bm_pair);
    }
    return require_page(call, plan->source, worker + pairs + (int64_t)plan->tensors.count * OPEN_BYTES_PER_TENSOR, err);
}

static bool put_expert_use(const bm_call *call, const bm_making *making, bm_json *entry, bm_error *err) {
    const bm_source *source = making->plan->source;
    bm_statistics *opened = NULL;
    if (source->expert_count && !making->statistics && call->options->stats &&
        !(opened = bm_statistics_open(call->options->stats, source, call->machine.observer, err)))
        return false;
    const bm_statistics *statistics = opened ? opened : making->statistics;
    for (int32_t layer = 0; statistics && source->expert_count && layer < source->layer_count; layer++)
        bm_page_add_expert_tokens(entry, bm_statistics_expert_tokens(statistics, layer), source->expert_count);
    bm_statistics_close(opened);
    return true;
}

static bool write_plan(const bm_call *call, const bm_making *making, const bm_pairs *compared, bm_error *err) {
    const bm_plan *plan = making->plan;
    bm_json *page = require_page(call, plan->source, 0, err) ? bm_reporting_start(call, plan->source, err) : NULL;
    bm_json *entry = page ? bm_page_add_plan(page, plan, compared, err) : NULL;
    bm_text rounding = {0};
    if (compared)
        bm_describe_rounding(making, "", &rounding);
    if (entry) {
        bm_json_put_string(entry, "rounding", rounding.data);
        bm_page_put_quality(entry, making->quality);
    }
    bool ok = entry && bm_text_check(&rounding, err) && put_expert_use(call, making, entry, err) &&
              bm_reporting_finish(call, page, err);
    bm_text_free(&rounding);
    bm_json_free(page);
    return ok;
}

bool bm_reporting_plan(const bm_call *call, const bm_making *making, bool carried_out, bm_error *err) {
    if (!call->options->report)
        return true;
    if (!carried_out)
        return write_plan(call, making, NULL, err);
    bm_source *output = bm_source_open(bm_call_written(call), &call->options->families, NULL, err);
    bm_pairs pairs = {.model = output, .source = making->plan->source};
    bool ok = output && compare(call, &pairs, err) && write_plan(call, making, &pairs, err);
    free(pairs.list.items);
    bm_source_close(output);
    return ok || bm_fail_within(err, "%s is complete, but its report was not written", call->output);
}

/* ---- eval ---- */

static bool check_against(const bm_call *call, const char *model, bm_error *err) {
    bm_store *store = bm_store_open(model, NULL, err);
    bool ok = store && bm_reporting_check(call, store, err);
    bm_store_close(store);
    return ok;
}

bool bm_reporting_begin(const bm_call *call, bm_json **page, bm_error *err) {
    *page = NULL;
    if (!call->options->report)
        return true;
    bool ok = !call->options->source || check_against(call, call->options->source, err);
    for (size_t i = 0; ok && i < call->model_count; i++)
        ok = check_against(call, call->models[i], err);
    return ok && (*page = bm_reporting_start(call, NULL, err));
}

bool bm_reporting_add(const bm_call *call, bm_json *page, const bm_source *model, const bm_source *source,
                      const bm_quality *quality, const bm_json *figures, bm_error *err) {
    if (!page)
        return true;
    bm_pairs pairs = {.model = model, .source = source};
    bm_source *alike = NULL; /* a pruned model is compared with the experts that it kept */
    bool ok = !source || model->expert_count >= source->expert_count ||
              ((pairs.source = alike = bm_call_open(call, call->options->source, call->options->adapter, err)) &&
               bm_source_prune_like(alike, model, call->machine.kernels, &call->options->families, err));
    ok = ok && (!source || compare(call, &pairs, err)) && require_page(call, model, 0, err);
    bm_json *entry = ok ? bm_page_add_checkpoint(page, model, source ? &pairs : NULL, err) : NULL;
    free(pairs.list.items);
    bm_source_close(alike);
    if (!entry)
        return false;
    if (source)
        bm_json_put_string(page, "source", bm_source_label(source).text);
    bm_json_put_copy(entry, "name", bm_json_get(figures, "name"));
    bm_page_put_quality(entry, quality ? figures : NULL);
    for (int64_t layer = 0; quality && model->expert_count && layer < model->layer_count; layer++)
        bm_page_add_expert_tokens(entry, quality->expert_tokens + layer * model->expert_count, model->expert_count);
    return true;
}
