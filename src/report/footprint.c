#include "report/footprint.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "plan/footprint.h"
#include "report/table.h"

enum { SAMPLE_CONTEXT = 32768 };

/* The keys of "kv_cache_parts", and their words. */
static const char *const PARTS[][2] = {{"full", "full attention"},
                                       {"windowed", "windows"},
                                       {"latent", "latent attention"},
                                       {"pooled", "indexers and pooled entries"},
                                       {"recurrent", "recurrent and convolution states"},
                                       {"padding", "lost to pages of one size"}};

static void report_parts(const bm_footprint *f, bm_json *parts) {
    int64_t bytes[BM_COUNT(PARTS)] = {f->by_kind[BM_CACHE_KEYS] - f->windowed,
                                      f->windowed,
                                      f->by_kind[BM_CACHE_LATENTS],
                                      f->by_kind[BM_CACHE_ENTRIES],
                                      f->by_kind[BM_CACHE_INPUTS] + f->by_kind[BM_CACHE_STATE],
                                      f->cache};
    for (int kind = 0; kind < BM_CACHE_KINDS; kind++)
        bytes[BM_COUNT(PARTS) - 1] -= f->by_kind[kind];
    for (size_t i = 0; i < BM_COUNT(PARTS); i++)
        if (bytes[i] > 0)
            bm_json_put_integer(parts, PARTS[i][0], bytes[i]);
}

void bm_report_footprint(const bm_plan *plan, bm_json *result) {
    const bm_plan_options *options = plan->options;
    const bool described = options->cache_parts.count > 0;
    const bm_footprint sample = bm_footprint_of(plan, SAMPLE_CONTEXT, 1, 0);
    bm_json_put_integer(result, "kv_cache_bytes_per_token",
                        described ? sample.per_token : bm_plan_guess_cache(plan, 1));
    bm_json_put_integer(result, "kv_cache_bytes_at_32768",
                        described ? sample.cache : bm_plan_guess_cache(plan, SAMPLE_CONTEXT));
    if (!options->context)
        return;
    const int64_t weights = bm_plan_resident_bytes(plan);
    const int64_t memory = options->fit_bytes ? options->fit_bytes : bm_plan_least_memory(plan, weights);
    const bm_footprint f = bm_footprint_of(plan, options->context, options->ranks, memory);
    bm_json_put_integer(result, "context", options->context);
    bm_json_put_integer(result, "kv_cache_bytes", f.cache);
    report_parts(&f, bm_json_put(result, "kv_cache_parts", bm_json_new_object()));
    if (!f.appetite.reserve)
        return;
    bm_json *account = bm_json_put(result, "runtime_memory", bm_json_new_object());
    bm_json_put_string(account, "runtime", bm_runtime_release(f.runtime));
    bm_json_put_integer(account, "gpus", bm_max(options->ranks, 1));
    bm_json_put_integer(account, "weight_bytes", weights);
    bm_json_put_integer(account, "work_bytes", f.work);
    bm_json_put_integer(account, "batch_tokens", f.appetite.batch);
    bm_json_put_integer(account, "reserved_bytes", f.reserve);
    bm_json_put_string(account, "reserved_for", f.appetite.reserve);
    bm_json_put_integer(account, "total_bytes", weights + f.cache + f.work + f.reserve);
    if (options->fit_bytes)
        bm_json_put_integer(account, "fit_bytes", options->fit_bytes);
}

static void add_row(bm_table *table, const char *what, int64_t bytes, const char *remark) {
    bm_table_cell(table, "  %s", what);
    bm_table_cell(table, "%s", bm_show_size(bytes).text);
    bm_table_cell(table, "%s", remark);
}

static void show_account(const bm_json *result, const bm_json *account, bm_text *out) {
    const int64_t gpus = bm_json_get_integer(account, "gpus", 1), fit = bm_json_get_integer(account, "fit_bytes", 0);
    const int64_t batch = bm_json_get_integer(account, "batch_tokens", 0);
    bm_text_format(out, "\nMemory in %s, for one sequence of %s tokens", bm_json_get_string(account, "runtime"),
                   bm_show_count(bm_json_get_integer(result, "context", 0)).text);
    bm_text_append(out, gpus > 1 ? bm_name_of(", on each of %d GPUs:\n", (int)gpus).text : ":\n");
    bm_table table = {.columns = "lrl"};
    add_row(&table, "Weights", bm_json_get_integer(account, "weight_bytes", 0), "");
    const char *label = "KV cache";
    for (size_t i = 0; i < BM_COUNT(PARTS); i++) {
        int64_t bytes = bm_json_get_integer(bm_json_get(result, "kv_cache_parts"), PARTS[i][0], 0);
        if (bytes)
            add_row(&table, label, bytes, PARTS[i][1]);
        label = bytes ? "" : label;
    }
    if (batch)
        add_row(&table, "Buffers", bm_json_get_integer(account, "work_bytes", 0),
                bm_name_of("estimated, for its default batch of %s tokens", bm_show_count(batch).text).text);
    add_row(&table, "Reserved", bm_json_get_integer(account, "reserved_bytes", 0),
            bm_json_get_string(account, "reserved_for"));
    add_row(&table, "In all", bm_json_get_integer(account, "total_bytes", 0),
            fit ? bm_name_of("of %s", bm_show_size(fit).text).text : "");
    bm_table_finish(&table, out);
}

void bm_show_footprint(const bm_json *result, bm_text *out) {
    const bm_json *account = bm_json_get(result, "runtime_memory");
    const int64_t per_token = bm_json_get_integer(result, "kv_cache_bytes_per_token", 0);
    if (account)
        show_account(result, account, out);
    else if (bm_json_has(result, "context"))
        bm_text_format(out, "The KV cache takes up to %s for %s tokens\n",
                       bm_show_size(bm_json_get_integer(result, "kv_cache_bytes", 0)).text,
                       bm_show_count(bm_json_get_integer(result, "context", 0)).text);
    else if (per_token && bm_json_get_string(result, "allocator"))
        bm_text_format(out, "The KV cache needs room too: up to %s a token, %s for 32,768 tokens\n",
                       bm_show_size(per_token).text,
                       bm_show_size(bm_json_get_integer(result, "kv_cache_bytes_at_32768", 0)).text);
}
