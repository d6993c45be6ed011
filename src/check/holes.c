/* Stretches of a weight file that were never written. A downloader that allocates the whole file first leaves them as
 * zeros under a valid header. Models have zeros too, in padded rows and pruned matrices, but those begin and end with a
 * row, a group or a tensor, and a hole does so anywhere. A few bytes of each matrix are read, and edges are bisected.
 */
#include "check/steps.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "base/sort.h"
#include "source/adapter/adapter.h"

#include <stdlib.h>

enum { SAMPLE = 256, STRIDE = 8 << 20, LONG_RUN = 256 << 10, SHORTEST_RUN = 1024, SAMPLES_OF_BLANK = 8 };

/* An edge may seem this far off, since the numbers beside it have zero bytes of their own. */
enum { SLACK = 3 };

/* A model may have one attention or MLP of zeros, or a few dead experts. Blank matrices that follow one another in a
 * file are a hole once their shares add up to the whole, which the embedding or the head does alone. */
enum { WHOLE_SHARE = 8, BLOCK_SHARE = 4, EXPERT_SHARE = 1 };

/* What downloaders keep beside a file until it is whole, after its name. */
static const char *const MARKERS[] = {".aria2", ".st", ".lftp-pget-status"};

/* One tensor of a matrix. */
typedef struct extent {
    const bm_tensor *tensor;
    const bm_weight *weight;
    bm_content content;
} extent;

typedef struct probing {
    bm_audit *audit;
    uint8_t *scratch;        /* LONG_RUN bytes */
    bool has_values;         /* some matrix is not blank, so the model is no hollow stand-in */
    const bm_weight *hollow; /* where blank matrices first added up to a hole, or NULL */

    /* The file at hand. */
    const bm_input *file;
    const extent *extents; /* by offset */
    size_t count;
    int64_t last;           /* where the previous sample was taken */
    bool was_zero;          /* that sample */
    const bm_weight *blank; /* the previous matrix, if it is zeros */
    int shares;             /* of the blank matrices up to that one */
} probing;

static int compare_places(const void *left, const void *right) {
    const bm_tensor *a = ((const extent *)left)->tensor, *b = ((const extent *)right)->tensor;
    return a->file != b->file ? a->file - b->file : (a->offset > b->offset) - (a->offset < b->offset);
}

/* Gives in `value` the byte that fills the sample at this offset, or -1. */
static bool read_sample(const probing *p, int64_t at, int *value, bm_error *err) {
    if (!bm_input_read(p->file, at, p->scratch, SAMPLE, err))
        return false;
    *value = memcmp(p->scratch, p->scratch + 1, SAMPLE - 1) ? -1 : p->scratch[0];
    return true;
}

static size_t first_ending_after(const probing *p, int64_t offset) {
    size_t low = 0;
    for (size_t high = p->count; low < high;) {
        size_t middle = (low + high) / 2;
        if (p->extents[middle].tensor->offset + p->extents[middle].tensor->bytes > offset)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

static bool is_ragged(const extent *e, int64_t edge) {
    const bm_tensor *tensor = e->tensor;
    bm_scheme scheme = e->weight->stored->encoding.grid.scheme;
    int64_t unit = tensor->rank ? tensor->shape[tensor->rank - 1] * bm_dtype_bits(tensor->dtype) / 8 : 0;
    if (e->content == BM_CODES && e->weight->stored->format && scheme.group)
        unit = bm_min(unit, scheme.group * scheme.bits / 8);
    int64_t within = unit > 0 && edge > tensor->offset ? (edge - tensor->offset) % unit : 0;
    return within > SLACK && within < unit - SLACK;
}

/* Rows of zeros may pad a matrix's codes, but its scales then begin with those of the rows that are real. */
static bool find_lost_scales(const probing *p, const extent *e, int64_t edge, bool *lost, bm_error *err) {
    const bm_tensor *scales = e->weight->stored->format ? bm_stored_part(e->weight->stored, BM_SCALES) : NULL;
    int first = -1, middle = -1;
    bool follow = e->content == BM_CODES && edge > e->tensor->offset + SAMPLE && scales &&
                  scales->file == e->tensor->file && scales->offset > edge && scales->bytes >= 2 * (int64_t)SAMPLE;
    bool ok = !follow || (read_sample(p, scales->offset, &first, err) &&
                          read_sample(p, scales->offset + scales->bytes / 2, &middle, err));
    *lost = !first && !middle;
    return ok;
}

/* `zeros` and `data` are samples on either side of an edge. */
static bool judge_edge(probing *p, int64_t zeros, int64_t data, bm_error *err) {
    for (int value; llabs(zeros - data) > 1;) {
        int64_t middle = zeros + (data - zeros) / 2;
        if (!read_sample(p, middle, &value, err))
            return false;
        *(value ? &data : &zeros) = middle;
    }
    bool begins = data < zeros;
    int64_t edge = begins ? zeros : zeros + SAMPLE, run = 0;
    size_t at = first_ending_after(p, edge);
    bool lost = false;
    if (at < p->count && begins && !find_lost_scales(p, &p->extents[at], edge, &lost, err))
        return false;
    if (at == p->count || !(lost || is_ragged(&p->extents[at], edge)))
        return true;
    int64_t bytes = bm_min(LONG_RUN, begins ? p->file->size - edge : edge);
    if (!bm_input_read(p->file, begins ? edge : edge - bytes, p->scratch, bytes, err))
        return false;
    while (run < bytes && !p->scratch[begins ? run : bytes - 1 - run])
        run++;
    size_t beyond = first_ending_after(p, begins ? edge + run : edge - run);
    if (run >= SHORTEST_RUN && (run == bytes || (begins ? beyond - at : at - beyond) >= 2))
        bm_report(&p->audit->findings, BM_FILE_UNFINISHED, BM_ERROR, p->file->name,
                  "it holds only zeros %s byte %s, in the middle of %s, as a download does that did not finish",
                  begins ? "from" : "before", bm_show_count(edge).text, p->extents[at].tensor->name);
    return true;
}

static bool step_to(probing *p, int64_t at, int *value, bm_error *err) {
    if (!read_sample(p, at, value, err))
        return false;
    int64_t last = p->last;
    bool crossed = p->was_zero != !*value;
    p->last = at;
    p->was_zero = !*value;
    return !crossed || judge_edge(p, *value ? last : at, *value ? at : last, err);
}

static int share_of(const bm_source *model, const bm_weight *weight, const bm_weight *before) {
    const bm_module *module = &weight->module;
    if (weight == model->embedding || (weight == model->head && !model->tied))
        return WHOLE_SHARE;
    bool same_block = before && !strncmp(module->name, before->module.name, (size_t)bm_parent_length(module->name) + 1);
    return same_block || !bm_role_is_body(module->role) ? 0 : module->block ? EXPERT_SHARE : BLOCK_SHARE;
}

/* `value` fills the tensor's last bytes, unless it is -1. */
static bool check_blank(probing *p, const extent *e, int value, bm_error *err) {
    int other = value;
    for (int i = 0; value >= 0 && other == value && i < SAMPLES_OF_BLANK; i++)
        if (!read_sample(p, e->tensor->offset + (e->tensor->bytes - SAMPLE) / SAMPLES_OF_BLANK * i, &other, err))
            return false;
    bool blank = value >= 0 && other == value, zeros = blank && !value;
    p->has_values |= !blank;
    p->shares = zeros ? p->shares + share_of(p->audit->model, e->weight, p->blank) : 0;
    p->blank = zeros ? e->weight : NULL;
    p->hollow = p->hollow || p->shares < WHOLE_SHARE ? p->hollow : e->weight;
    if (blank && !p->audit->original)
        bm_report(&p->audit->findings, BM_BLANK_MATRIX, BM_WARNING, e->tensor->name,
                  "its %s are all the same: each byte is 0x%02X, wherever it was sampled",
                  e->weight->stored->format ? "codes" : "weights", value);
    return true;
}

static bool probe_file(probing *p, bm_error *err) {
    int value = -1;
    for (const extent *e = p->extents; e < p->extents + p->count; e++) {
        int64_t tail = e->tensor->offset + e->tensor->bytes - SAMPLE;
        if (e->content != BM_CODES || e->tensor->bytes < SAMPLE)
            continue;
        for (int64_t at = e->tensor->offset + STRIDE; at < tail; at += STRIDE)
            if (!step_to(p, at, &value, err))
                return false;
        if (!step_to(p, tail, &value, err) || !check_blank(p, e, value, err))
            return false;
    }
    return p->file->size < SAMPLE || step_to(p, p->file->size - SAMPLE, &value, err);
}

void bm_check_markers(bm_audit *audit) {
    const bm_store *store = audit->model->store;
    for (size_t i = 0; store->folder && i < store->files.count * BM_COUNT(MARKERS); i++) {
        const char *name = store->files.items[i / BM_COUNT(MARKERS)].name;
        bm_name marker = bm_name_of("%s%s", name, MARKERS[i % BM_COUNT(MARKERS)]);
        if (bm_store_has_file(store, marker.text))
            bm_report(&audit->findings, BM_FILE_UNFINISHED, BM_ERROR, name,
                      "%s lies beside it, which its downloader removes when the file is whole", marker.text);
    }
}

bool bm_check_holes(bm_audit *audit, bm_error *err) {
    const bm_source *model = audit->model;
    BM_LIST(extent) extents = {0};
    probing p = {.audit = audit, .scratch = bm_allocate(LONG_RUN, 1, err)};
    bool ok = p.scratch, remote = false;
    for (size_t i = 0; ok && i < model->weights.count; i++) {
        const bm_weight *weight = &model->weights.items[i];
        const bm_stored *stored = bm_stored_in_files(model, weight->stored);
        bool wanted = weight->module.is_matrix && !(i && weight[-1].stored == weight->stored);
        for (int part = 0; ok && wanted && part < stored->encoding.part_count; part++) {
            bm_content content = stored->encoding.parts[part].content;
            extent *e = content <= BM_OFFSETS ? BM_PUSH(&extents, err) : NULL;
            if (e)
                *e = (extent){stored->parts[part], weight, content};
            ok = e || content > BM_OFFSETS;
        }
    }
    if (ok)
        bm_sort(extents.items, extents.count, sizeof *extents.items, compare_places);
    for (size_t first = 0, end = 0; ok && first < extents.count; first = end) {
        int32_t file = extents.items[first].tensor->file;
        while (end < extents.count && extents.items[end].tensor->file == file)
            end++;
        p = (probing){audit,
                      p.scratch,
                      p.has_values,
                      p.hollow,
                      .file = &model->store->files.items[file],
                      .extents = extents.items + first,
                      .count = end - first};
        remote |= p.file->remote != NULL;
        ok = p.file->remote || probe_file(&p, err);
    }
    const bm_tensor *hollow = p.hollow && p.has_values ? p.hollow->stored->parts[0] : NULL;
    if (hollow && !bm_found(&audit->findings, BM_FILE_UNFINISHED))
        bm_report(&audit->findings, BM_FILE_UNFINISHED, BM_ERROR, model->store->files.items[hollow->file].name,
                  "it holds only zeros in and before %s, as a download does that did not finish", hollow->name);
    if (remote)
        bm_report_skipped(&audit->findings, "whether codes are blank or files have holes: V2 P1",
                          "on a hub, each sample would be a request");
    free(extents.items);
    free(p.scratch);
    return ok;
}
