#include "measure/calibrate.h"

#include "base/sizes.h"
#include "engine/pass.h"
#include "measure/fingerprint.h"
#include "measure/statistics.h"
#include "source/label.h"
#include "store/safetensors.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { COLUMNS = 256, ROWS = 64 }; /* in a task; and summed in F32 before they join the F64 sums */

/* Of one matrix's inputs. */
typedef struct {
    const bm_machine *machine;
    double *squares;           /* [cols]; it owns the memory of the next two */
    float *means;              /* [cols] */
    float *peaks;              /* of each task's columns */
    int64_t rows, wanted_rows; /* measured so far; and of this tape, whose others are filler rows */
    bm_view stretch;
} figures;

typedef struct bm_gatherer {
    const bm_network *network;
    const bm_kernels *kernels;
    bm_tensors tensors;
    bm_map by_name;
    bm_arena arena;
    bm_file file;
    bm_expert_use *use;
    figures latest; /* not for experts, which have their own */

    int32_t layer;
    float cache_peaks[2];
} gatherer;

static const char *const CACHE_FIGURES[] = {"key_peak", "value_peak"};

/* ---- The file's layout, which follows from the network ---- */

static bool declare(gatherer *g, bm_statistic_name name, bm_dtype dtype, int64_t rows, int64_t cols, bm_error *err) {
    if (bm_map_get(&g->by_name, name.text) >= 0)
        return true;
    const char *kept = bm_arena_copy(&g->arena, name.text, err);
    bm_tensor *tensor = kept ? BM_PUSH(&g->tensors, err) : NULL;
    if (!tensor)
        return false;
    *tensor = (bm_tensor){kept, dtype, .rank = rows ? 2 : 1, .shape = {rows ? rows : cols, cols}};
    tensor->bytes = bm_tensor_elements(tensor) * bm_dtype_bytes(dtype);
    return bm_map_put(&g->by_name, kept, (int64_t)g->tensors.count - 1, err);
}

static bool declare_matrix(gatherer *g, const bm_operand *matrix, int64_t experts, bm_error *err) {
    const bm_module *module = &matrix->weight->module;
    return !module->is_matrix ||
           (declare(g, bm_statistic_of_module(module, "mean_square"), BM_F32, experts, matrix->cols, err) &&
            declare(g, bm_statistic_of_module(module, "peak"), BM_F32, 0, bm_max(experts, 1), err));
}

/* The counts come first, so that they are aligned. */
static bool declare_step(gatherer *g, int32_t layer, const bm_step *step, bool counts, bm_error *err) {
    if (counts)
        return !step->experts ||
               declare(g, bm_statistic_of_layer(layer, "experts.tokens"), BM_I64, 0, step->experts, err);
    bool ok =
        !step->experts || declare(g, bm_statistic_of_layer(layer, "experts.saliency"), BM_F32, step->experts, 1, err);
    for (int i = 0; ok && i < bm_step_projections(step); i++)
        ok = declare_matrix(g, step->linears[i].matrix, step->experts, err);
    for (unsigned i = 0; ok && i < BM_COUNT(CACHE_FIGURES); i++)
        ok = !(step->cached >> i & 1) || declare(g, bm_statistic_of_layer(layer, CACHE_FIGURES[i]), BM_F32, 0, 1, err);
    return ok;
}

static bool declare_all(gatherer *g, bm_error *err) {
    const bm_network *network = g->network;
    for (int counts = 1; counts >= 0; counts--)
        for (const bm_stage *stage = network->stages; stage < network->stages + network->stage_count; stage++)
            for (size_t i = 0; i < stage->steps.count; i++)
                if (!declare_step(g, stage->layer, &stage->steps.items[i], counts, err))
                    return false;
    return declare_matrix(g, network->head[0], 0, err);
}

bool bm_statistics_create(bm_file *file, const char *path, const bm_source *source, bm_tensors *tensors, int64_t tokens,
                          bm_error *err) {
    bm_fingerprint fingerprint;
    if (!bm_fingerprint_of(source, &fingerprint, err))
        return false;
    char version[24], count[24];
    snprintf(version, sizeof version, "%d", BM_STATISTICS_VERSION);
    snprintf(count, sizeof count, "%lld", (long long)tokens);
    bm_json *metadata = bm_json_new_object();
    bm_json_put_string(metadata, "format", BM_STATISTICS_FORMAT);
    bm_json_put_string(metadata, "version", version);
    bm_json_put_string(metadata, "model", bm_source_label(source).text);
    bm_json_put_string(metadata, "model_type", bm_json_get_string(source->text_config, "model_type"));
    if (*fingerprint.text)
        bm_json_put_string(metadata, "fingerprint", fingerprint.text);
    bm_json_put_string(metadata, "tokens", count);
    bm_text header = {0};
    bm_safetensors_header(tensors->items, tensors->count, metadata, &header);
    int64_t size = (int64_t)header.length;
    for (size_t i = 0; i < tensors->count; i++) {
        tensors->items[i].offset = size;
        size += tensors->items[i].bytes;
    }
    bool ok = bm_json_check(metadata, err) && bm_text_check(&header, err) && bm_file_create(file, path, size, err) &&
              bm_file_write(file, 0, header.data, (int64_t)header.length, err);
    bm_json_free(metadata);
    bm_text_free(&header);
    return ok;
}

/* Writes row `index` of a tensor whose rows have `bytes`. */
static bool put(const gatherer *g, bm_statistic_name name, int64_t index, const void *row, int64_t bytes,
                bm_error *err) {
    const bm_letter letter = {BM_LETTER_STATISTIC, bm_map_get(&g->by_name, name.text), index * bytes, .bytes = bytes};
    bm_team *team = g->latest.machine->team;
    return bm_team_follows(team) ? bm_team_post(team, letter, row, err) : bm_gatherer_receive(g, &letter, row, err);
}

bool bm_gatherer_receive(const bm_gatherer *g, const bm_letter *letter, const void *data, bm_error *err) {
    return bm_file_write(&g->file, g->tensors.items[letter->item].offset + letter->offset, data, letter->bytes, err);
}

/* ---- Watching the pass ---- */

enum { COLUMN_BYTES = sizeof(double) + 2 * sizeof(float) };

static bool open_figures(figures *f, const bm_machine *machine, int64_t cols, bm_error *err) {
    *f = (figures){machine, .squares = bm_allocate(cols, COLUMN_BYTES, err)};
    if (!f->squares)
        return false;
    f->means = (float *)(f->squares + cols);
    f->peaks = f->means + cols;
    return true;
}

static bool add_columns(void *context, int64_t index, int worker, bm_error *err) {
    (void)worker, (void)err;
    const figures *f = context;
    const bm_kernels *kernels = f->machine->kernels;
    int64_t first = index * COLUMNS, count = bm_min(COLUMNS, f->stretch.cols - first);
    float peak = f->peaks[index];
    for (int64_t top = 0; top < f->stretch.rows; top += ROWS) {
        float squares[COLUMNS] = {0};
        for (int64_t r = top; r < bm_min(top + ROWS, f->stretch.rows); r++) {
            kernels->accumulate_squares(squares, bm_view_at(f->stretch, r, first), count);
            peak = fmaxf(peak, kernels->peak(bm_view_at(f->stretch, r, first), count));
        }
        for (int64_t c = 0; c < count; c++)
            f->squares[first + c] += squares[c];
    }
    f->peaks[index] = peak;
    return true;
}

static bool add_stretch(void *context, int64_t first, const bm_view *views, bm_error *err) {
    figures *f = context;
    f->stretch = bm_view_rows(views[0], 0, bm_max(bm_min(views[0].rows, f->wanted_rows - first), 0));
    f->rows += f->stretch.rows;
    return bm_pool_run(f->machine->pool, bm_ceil_div(views[0].cols, COLUMNS), add_columns, f, err);
}

/* With `more`, adds to the figures of the inputs before. */
static bool measure(figures *f, const bm_tape *in, int64_t rows, bool more, bm_error *err) {
    f->wanted_rows = rows;
    if (!more) {
        f->rows = 0;
        memset(f->squares, 0, (size_t)in->width * sizeof *f->squares);
        memset(f->peaks, 0, (size_t)bm_ceil_div(in->width, COLUMNS) * sizeof *f->peaks);
    }
    return bm_sweep_run(&(bm_sweep){.tapes = {in}}, add_stretch, f, err);
}

static bool record(const gatherer *g, const figures *f, const bm_operand *matrix, bm_error *err) {
    const bm_module *module = &matrix->weight->module;
    for (int64_t c = 0; c < matrix->cols; c++)
        if (!isfinite(f->means[c] = (float)(f->squares[c] / (double)bm_max(f->rows, 1))))
            return bm_fail(
                err, BITMILL_ERROR_INPUT,
                "%s: the inputs of %s are not finite, so earlier weights or scales are damaged; try bitmill check",
                g->network->source->store->path, module->name);
    float peak = g->kernels->peak(f->peaks, bm_ceil_div(matrix->cols, COLUMNS));
    int64_t index = bm_max(matrix->expert, 0);
    return !module->is_matrix || (put(g, bm_statistic_of_module(module, "mean_square"), index, f->means,
                                      matrix->cols * (int64_t)sizeof(float), err) &&
                                  put(g, bm_statistic_of_module(module, "peak"), index, &peak, sizeof peak, err));
}

void bm_expert_use_add(bm_expert_use *use, int32_t layer, int32_t expert, int64_t tokens) {
    if (!use->experts++ || tokens < use->least) {
        use->least = tokens;
        use->least_layer = layer;
        use->least_expert = expert;
    }
    use->most = bm_max(use->most, tokens);
    use->idle += !tokens;
    use->starved += tokens && tokens < BM_FEW_TOKENS;
}

static bool count_tokens(void *context, const bm_mixture *mixture, bm_error *err) {
    const gatherer *g = context;
    const bm_step *step = mixture->step;
    const int32_t layer = bm_expert_down(step, 0)->matrix->weight->module.layer;
    for (int32_t expert = 0; expert < step->experts; expert++)
        bm_expert_use_add(g->use, layer, expert, mixture->routed[expert]);
    return put(g, bm_statistic_of_layer(layer, "experts.tokens"), 0, mixture->routed,
               step->experts * (int64_t)sizeof *mixture->routed, err);
}

static bool watch_expert_inputs(const gatherer *g, const bm_product *product, bm_error *err) {
    figures own;
    bool ok = open_figures(&own, g->latest.machine, product->matrix->cols, err) &&
              measure(&own, product->in, product->routed[0], false, err) && record(g, &own, product->matrix, err);
    free(own.squares);
    return ok;
}

static bool watch_product(void *context, const bm_product *product, int stream, float *values, bm_error *err) {
    (void)values;
    gatherer *g = context;
    if (stream)
        return true;
    if (product->routed)
        return watch_expert_inputs(g, product, err);
    /* The groups of a layer's grouped projection come one after another, and share their figures. */
    bool more = product->matrix->first_row > 0 && product->matrix->weight->module.layer >= 0;
    return (product->same_inputs || measure(&g->latest, product->in, product->in->rows, more, err)) &&
           record(g, &g->latest, product->matrix, err);
}

typedef struct {
    const bm_kernels *kernels;
    const bm_product *product;
    double sum;
} contribution;

static bool add_contributions(void *context, int64_t first, const bm_view *views, bm_error *err) {
    (void)err;
    contribution *c = context;
    for (int64_t r = 0; r < bm_min(views[0].rows, c->product->routed[0] - first); r++) {
        const float *row = bm_view_at(views[0], r, 0);
        const double share = c->product->shares[0][first + r];
        c->sum += share * share * c->kernels->dot(row, row, views[0].cols);
    }
    return true;
}

static bool watch_expert(void *context, const bm_product *product, const bm_tape *out, bm_error *err) {
    const gatherer *g = context;
    contribution c = {g->kernels, .product = product};
    if (!bm_sweep_run(&(bm_sweep){.tapes = {out}}, add_contributions, &c, err))
        return false;
    const float mean = (float)fmin(c.sum / (double)bm_max(product->routed[0], 1), FLT_MAX);
    return put(g, bm_statistic_of_layer(product->matrix->weight->module.layer, "experts.saliency"),
               product->matrix->expert, &mean, sizeof mean, err);
}

static bool watch_output(void *context, int32_t layer, const bm_step *step, const bm_tape *out, bm_error *err) {
    gatherer *g = context;
    float peak = 0;
    bool ok = !step->cached || bm_tape_peak(out, &peak, err);
    if (layer != g->layer)
        memset(g->cache_peaks, 0, sizeof g->cache_peaks);
    g->layer = layer;
    for (unsigned i = 0; ok && i < BM_COUNT(CACHE_FIGURES); i++)
        if (step->cached >> i & 1) {
            g->cache_peaks[i] = fmaxf(g->cache_peaks[i], peak);
            ok = put(g, bm_statistic_of_layer(layer, CACHE_FIGURES[i]), 0, &g->cache_peaks[i], sizeof peak, err);
        }
    return ok;
}

static int64_t widest_input(const bm_network *network) {
    int64_t widest = network->hidden;
    for (const bm_stage *stage = network->stages; stage < network->stages + network->stage_count; stage++)
        for (size_t i = 0; i < stage->steps.count; i++) {
            const bm_step *step = &stage->steps.items[i];
            for (int p = 0; p < bm_step_projections(step); p++)
                widest = bm_max(widest, step->linears[p].matrix->cols);
        }
    return widest;
}

int64_t bm_gatherer_bytes(const bm_network *network, int64_t tokens) {
    return bm_sweep_floats(tokens, widest_input(network), 0) * (int64_t)sizeof(float);
}

bm_gatherer *bm_gatherer_new(const bm_network *network, const bm_machine *machine, int64_t tokens, const char *path,
                             bm_expert_use *use, bm_error *err) {
    gatherer *g = bm_allocate(1, sizeof *g, err);
    if (!g)
        return NULL;
    *use = (bm_expert_use){0};
    *g = (gatherer){network, machine->kernels, .use = use};
    if (open_figures(&g->latest, machine, widest_input(network), err) && declare_all(g, err) &&
        (!path || bm_statistics_create(&g->file, path, network->source, &g->tensors, tokens, err)))
        return g;
    bm_gatherer_free(g);
    return NULL;
}

bm_hook bm_gatherer_hook(bm_gatherer *g) {
    return (bm_hook){g,
                     watch_product,
                     .output = watch_output,
                     .expert_output = watch_expert,
                     .before_experts = count_tokens,
                     .at_once = true};
}

const bm_file *bm_gatherer_file(const bm_gatherer *g) {
    return &g->file;
}

bm_expert_use *bm_gatherer_use(const bm_gatherer *g) {
    return g->use;
}

bool bm_gatherer_finish(bm_gatherer *g, const bm_tape *states, bm_error *err) {
    return measure(&g->latest, states, states->rows, false, err) && record(g, &g->latest, g->network->head[0], err) &&
           bm_file_sync(&g->file, err);
}

void bm_gatherer_free(bm_gatherer *g) {
    if (!g)
        return;
    bm_file_close(&g->file);
    bm_map_free(&g->by_name);
    free(g->tensors.items);
    free(g->latest.squares);
    bm_arena_free(&g->arena);
    free(g);
}

bool bm_calibrate(const bm_network *network, const bm_machine *machine, const bm_batch *batch, const char *path,
                  bm_expert_use *use, bm_error *err) {
    bm_workspace space = {0};
    bm_loader loader = {0};
    bm_pass pass = {&loader, batch->ids, batch->windows, .length = batch->length};
    int64_t tokens = pass.sequences * pass.length;
    int64_t reserve = bm_pass_bytes(network, machine, &pass) + bm_gatherer_bytes(network, tokens);
    gatherer *g = bm_gatherer_new(network, machine, tokens, path, use, err);
    pass.hook = bm_gatherer_hook(g);
    bool ok = g && bm_workspace_open(&space, machine, reserve, "calibrating this model", err) &&
              bm_loader_open(&loader, network, &space, false, err);
    if (ok)
        bm_progress_start(machine->observer, "calibrating", "layers", network->stage_count - 2);
    ok = ok && bm_pass_run(&pass, err) && bm_gatherer_finish(g, pass.state, err);
    bm_pass_end(&pass);
    bm_loader_close(&loader);
    bm_workspace_close(&space);
    bm_gatherer_free(g);
    return ok;
}
