/* Reads every scale, zero point and float of a checkpoint once, on all threads, without decoding any codes. */
#include "check/steps.h"

#include "base/sizes.h"
#include "kernels/kernels.h"
#include "scheme/plausible.h"
#include "source/watch.h"

#include <math.h>
#include <stdlib.h>

enum { PIECE = BM_WHOLE_FIELDS_BYTES, SPAN = 64 * PIECE, SCRATCH = 5 * PIECE };

/* A span of one part, and what was seen there. */
typedef struct task {
    const bm_stored *stored;
    int part;
    int64_t offset;
    int64_t bad;                                /* the first unusable element, or -1 */
    bool nonzero;                               /* of scales: some byte is */
    bool infinite;                              /* of a tensor that may be a mask or a bound */
    bool out_of_order;                          /* of a group index */
    float peak;                                 /* of scales and biases: the largest magnitude */
    int64_t flushed;                            /* of E4M3 scales: those that are subnormal */
    float value;                                /* of that element, or of a part that is one number */
    int64_t fields, sum, middles, below, above; /* of zero points as labelled: those at and next to the midpoint */
} task;

typedef struct scan {
    bm_audit *audit;
    BM_LIST(task) tasks;
    uint8_t *memory; /* SCRATCH bytes for each worker */
} scan;

static bm_dtype number_type(const bm_stored *stored, const bm_part *part) {
    return part->content == BM_SCALES ? stored->encoding.grid.scale_type : part->dtype;
}

static bool is_scalar(const bm_stored *stored, const bm_part *part) {
    if (!stored->format)
        return bm_stored_is_attention_scale(stored);
    return part->content == BM_TENSOR_SCALE || part->content == BM_INPUT_SCALE ||
           (part->content == BM_SCALES && part->arrangement == BM_WHOLE);
}

static bool has_zero_fields(const bm_stored *stored, const bm_part *part) {
    return bm_equal(part->suffix, ".qzeros") && stored->rows * stored->encoding.grid.scheme.bits % 32 == 0;
}

/* Codes can be no worse than wrong, unless they are E4M3, which has a NaN. */
static bool is_scanned(const bm_stored *stored, const bm_part *part) {
    if (part->content == BM_CODES && stored->format)
        return bm_grid_element(&stored->encoding.grid) == BM_E4M3;
    return number_type(stored, part) <= BM_F8_E8M0 || part->content >= BM_SHAPE || has_zero_fields(stored, part);
}

/* Whether any lane of the words has all the bits of `exponent`, or any of `forbidden`. Adding its lowest bit to a full
 * exponent carries into the lane's sign. */
static bool any_lane(const uint8_t *bytes, size_t count, uint64_t exponent, uint64_t forbidden) {
    uint64_t lowest = exponent & ~(exponent << 1), sign = (exponent << 1) & ~exponent, carried = 0, seen = 0;
    for (size_t i = 0; i < count; i += sizeof seen) {
        uint64_t word;
        memcpy(&word, bytes + i, sizeof word);
        carried |= (word & exponent) + lowest;
        seen |= word;
    }
    return (carried & sign) || (seen & forbidden);
}

/* `bytes` is padded with zeros to whole words. */
static void scan_floats(const bm_kernels *kernels, task *t, const uint8_t *bytes, size_t count, int64_t at) {
    static const uint64_t EXPONENTS[] = {[BM_BF16] = 0x7f807f807f807f80,
                                         [BM_F16] = 0x7c007c007c007c00,
                                         [BM_F32] = 0x7f8000007f800000,
                                         [BM_F8_E4M3] = 0x7f7f7f7f7f7f7f7f};
    const bm_part *part = &t->stored->encoding.parts[t->part];
    bm_dtype type = part->content == BM_CODES && t->stored->format ? BM_F8_E4M3 : number_type(t->stored, part);
    bool unsigned_scales = part->content == BM_SCALES && type == BM_F8_E4M3, scalar = is_scalar(t->stored, part);
    bool suspect = type == BM_F8_E8M0
                       ? memchr(bytes, 0xff, count) != NULL
                       : any_lane(bytes, count, EXPONENTS[type], unsigned_scales ? 0x8080808080808080 : 0);
    bool may_be_mask = bm_stored_may_be_mask(t->stored);
    t->nonzero |= bytes[0] || memcmp(bytes, bytes + 1, count - 1) != 0;
    size_t size = (size_t)bm_dtype_bytes(type);
    for (size_t i = 0; (suspect || scalar) && t->bad < 0 && i < count; i += size) {
        kernels->widen[type](bytes + i, &t->value, 1);
        /* An FP8 matrix of zeros may have a scale of 0. */
        bool too_low = scalar && (part->content == BM_SCALES ? t->value < 0 : !bm_scale_is_invertible(t->value));
        if (may_be_mask && isinf(t->value))
            t->infinite = true;
        else if (!isfinite(t->value) || (unsigned_scales && signbit(t->value)) || too_low)
            t->bad = (at + (int64_t)i) / (int64_t)size;
    }
}

/* `values` has room for a float a byte. */
static void measure_scales(const bm_kernels *kernels, task *t, const uint8_t *bytes, size_t count, float *values) {
    bm_dtype type = number_type(t->stored, &t->stored->encoding.parts[t->part]);
    t->peak = fmaxf(t->peak, kernels->widen[type](bytes, values, count / (size_t)bm_dtype_bytes(type)));
    for (size_t i = 0; type == BM_F8_E4M3 && i < count; i++)
        t->flushed += bytes[i] > 0 && bytes[i] < 8;
}

static void scan_zeros(const bm_kernels *kernels, task *t, const uint8_t *bytes, size_t count, uint8_t *fields) {
    int bits = t->stored->encoding.grid.scheme.bits;
    uint8_t less = t->stored->encoding.parts[t->part].less_one, middle = (uint8_t)((1 << (bits - 1)) - less);
    size_t field_count = count * 8 / (size_t)bits;
    uint32_t sum = 0, middles = 0, below = 0, above = 0;
    kernels->unpack(bytes, field_count, bits, fields);
    for (size_t i = 0; i < field_count; i++) {
        sum += fields[i];
        middles += fields[i] == middle;
        below += fields[i] == middle - 1;
        above += fields[i] == middle + 1;
    }
    t->fields += (int64_t)field_count;
    t->sum += sum + (int64_t)field_count * less;
    t->middles += middles;
    t->below += below;
    t->above += above;
}

static void scan_integers(task *t, const uint8_t *bytes, size_t count, int64_t at) {
    const bm_stored *stored = t->stored;
    const bm_part *part = &stored->encoding.parts[t->part];
    int64_t groups = bm_scheme_groups(stored->encoding.grid.scheme, stored->cols),
            shape[] = {stored->rows, stored->cols};
    size_t size = (size_t)bm_dtype_bytes(part->dtype);
    int32_t group = stored->encoding.grid.scheme.group;
    for (size_t i = 0; t->bad < 0 && i < count; i += size) {
        int32_t number; /* the low half, of an I64 */
        memcpy(&number, bytes + i, sizeof number);
        t->value = (float)number;
        t->out_of_order |=
            part->content == BM_GROUP_INDEX && number != (group ? (at + (int64_t)i) / (int64_t)size / group : 0);
        if (part->content == BM_SHAPE ? number != shape[i / size % 2] : number < 0 || number >= groups)
            t->bad = (at + (int64_t)i) / (int64_t)size;
    }
}

static bool run_task(void *context, int64_t index, int worker, bm_error *err) {
    const scan *state = context;
    const bm_machine *machine = state->audit->machine;
    task *t = &state->tasks.items[index];
    const bm_tensor *tensor = t->stored->parts[t->part];
    const bm_part *part = &t->stored->encoding.parts[t->part];
    uint8_t *bytes = state->memory + (size_t)worker * SCRATCH;
    for (int64_t at = t->offset, end = bm_min(tensor->bytes, at + SPAN); at < end; at += PIECE) {
        size_t count = (size_t)bm_min(PIECE, end - at);
        if (!bm_store_read(state->audit->model->store, tensor, at, bytes, (int64_t)count, err) ||
            !bm_progress_add(machine->observer, (int64_t)count, err))
            return false;
        memset(bytes + count, 0, sizeof(uint64_t));
        if (part->content >= BM_SHAPE)
            scan_integers(t, bytes, count, at);
        else if (has_zero_fields(t->stored, part))
            scan_zeros(machine->kernels, t, bytes, count, bytes + PIECE);
        else
            scan_floats(machine->kernels, t, bytes, count, at);
        if (part->content == BM_SCALES || (part->content == BM_OFFSETS && bm_dtype_is_plain_float(part->dtype)))
            measure_scales(machine->kernels, t, bytes, count, (float *)(void *)(bytes + PIECE));
    }
    return true;
}

/* ---- Reporting, in the order of the tensors ---- */

static void report_bad(bm_audit *audit, const task *t) {
    const bm_part *part = &t->stored->encoding.parts[t->part];
    const char *name = t->stored->parts[t->part]->name;
    long long at = t->bad;
    if (part->content == BM_INPUT_SCALE)
        return; /* scalars.c knows whether it is an expert's */
    bm_measured_of(audit, t->stored)->damaged |= part->content != BM_INPUT_SCALE && part->content != BM_SHAPE;
    if (part->content == BM_SHAPE)
        bm_report(&audit->findings, BM_WRONG_SHAPE_RECORD, BM_ERROR, name,
                  "element %lld is %.0f, and the matrix is [%lld, %lld]", at, t->value, (long long)t->stored->rows,
                  (long long)t->stored->cols);
    else if (part->content == BM_GROUP_INDEX)
        bm_report(&audit->findings, BM_BAD_GROUP_INDEX, BM_ERROR, name,
                  "element %lld is %.0f, which is the number of no group", at, t->value);
    else
        bm_report(&audit->findings,
                  part->content == BM_CODES && !is_scalar(t->stored, part) ? BM_BAD_WEIGHT : BM_BAD_SCALE, BM_ERROR,
                  name, "element %lld is %s, and must be %s", at,
                  isnan(t->value) ? "NaN" : bm_name_of("%g", t->value).text,
                  !isfinite(t->value)          ? "finite"
                  : is_scalar(t->stored, part) ? "above zero, with a reciprocal that F32 holds"
                                               : "without a sign");
}

static void report_doubtful(bm_audit *audit, const task *t) {
    const char *name = t->stored->parts[t->part]->name;
    if (t->infinite)
        bm_report(&audit->findings, BM_INFINITE_PARAMETER, BM_WARNING, name, "it holds an infinity");
    if (t->stored->encoding.parts[t->part].content == BM_SCALES && !t->nonzero)
        bm_report(&audit->findings, BM_ALL_SCALES_ZERO, BM_WARNING, name,
                  "from byte %lld on, all its scales are zero bytes", (long long)t->offset);
}

static void report_symmetric(bm_audit *audit, const task *t) {
    const char *name = t->stored->parts[t->part]->name;
    int middle = 1 << (t->stored->encoding.grid.scheme.bits - 1);
    int shift = t->above == t->fields ? 1 : t->below == t->fields ? -1 : 0;
    bool less_one = t->stored->encoding.parts[t->part].less_one;
    bm_measured_of(audit, t->stored)->zero_shift = (int8_t)shift;
    bm_measured_of(audit, t->stored)->uneven_zeros |= !shift && t->middles != t->fields;
    if (shift)
        bm_report(&audit->findings, BM_ZEROS_OFF_BY_ONE, BM_ERROR, name,
                  "its fields are %d, but symmetric weights have %d in a layout that stores the zero point %s",
                  middle - less_one + shift, middle - less_one, less_one ? "less one" : "as it is");
    else if (t->middles != t->fields)
        bm_report(&audit->findings, BM_ZEROS_NOT_MIDDLE, BM_ERROR, name,
                  "the weights are declared symmetric, but %lld of %lld zero points are not %d",
                  (long long)(t->fields - t->middles), (long long)t->fields, middle);
}

/* Weights lie evenly about zero, so asymmetric zero points lie evenly about the middle of the range. */
static void report_asymmetric(bm_audit *audit, const task *first, double excess, double fields) {
    double mean = first ? excess / fields : 0;
    if (first && fields >= 4096 && fabs(mean) > 0.7 && fabs(mean) < 1.3 && !audit->original)
        bm_report(&audit->findings, BM_ZEROS_OFF_BY_ONE, BM_WARNING, first->stored->parts[first->part]->name,
                  "as labelled, the model's zero points lie %+.2f from the middle of their range on average, where 0 "
                  "is usual; --source would settle it",
                  mean);
}

static void report_all(const scan *state) {
    bm_audit *audit = state->audit;
    const task *first_asymmetric = NULL, *reported = NULL;
    double excess = 0, fields = 0;
    for (size_t i = 0; i < state->tasks.count; i++) {
        const task *t = &state->tasks.items[i];
        bm_scheme scheme = t->stored->encoding.grid.scheme;
        bm_content content = t->stored->encoding.parts[t->part].content;
        if (content == BM_TENSOR_SCALE)
            bm_measured_of(audit, t->stored)->tensor_scale = t->value;
        if (content == BM_INPUT_SCALE)
            bm_measured_of(audit, t->stored)->input_scale = t->value;
        float *peak = &bm_measured_of(audit, t->stored)->peaks[content == BM_OFFSETS];
        *peak = fmaxf(*peak, t->peak);
        bm_measured_of(audit, t->stored)->flushed_scales += t->flushed;
        if (t->bad >= 0 && !(reported && reported->stored == t->stored && reported->part == t->part))
            report_bad(audit, reported = t);
        report_doubtful(audit, t);
        if (t->out_of_order && t->bad < 0 && !t->stored->reordered)
            bm_report(&audit->findings, BM_UNDECLARED_ORDER, BM_ERROR, t->stored->parts[t->part]->name,
                      "it puts columns out of group order, but the config declares no activation order");
        if (t->fields && bm_scheme_is_symmetric(scheme))
            report_symmetric(audit, t);
        if (t->fields && bm_scheme_has_zero_points(scheme) && scheme.bits <= 4) {
            first_asymmetric = first_asymmetric ? first_asymmetric : t;
            excess += (double)t->sum - (double)t->fields * ((1 << scheme.bits) - 1) / 2;
            fields += (double)t->fields;
        }
    }
    report_asymmetric(audit, first_asymmetric, excess, fields);
}

static bool list_tasks(scan *state, bm_stretches *stretches, int64_t *bytes, bm_error *err) {
    const bm_source *model = state->audit->model;
    for (size_t i = 0; i < model->stored.count; i++) {
        const bm_stored *stored = &model->stored.items[i];
        for (int part = 0; part < stored->encoding.part_count; part++) {
            int64_t size = is_scanned(stored, &stored->encoding.parts[part]) ? stored->parts[part]->bytes : 0;
            if (size && !bm_store_add_stretch(model->store, stored->parts[part], 0, size, stretches, err))
                return false;
            *bytes += size;
            for (int64_t offset = 0; offset < size; offset += SPAN) {
                task *t = BM_PUSH(&state->tasks, err);
                if (!t)
                    return false;
                *t = (task){.stored = stored, .part = part, .offset = offset, .bad = -1};
            }
        }
    }
    return true;
}

bool bm_check_scan(bm_audit *audit, bm_error *err) {
    const bm_machine *machine = audit->machine;
    scan state = {.audit = audit};
    bm_stretches stretches = {0};
    int64_t bytes = 0;
    bool ok =
        list_tasks(&state, &stretches, &bytes, err) &&
        bm_machine_require(
            machine, SCRATCH + (stretches.count && bm_store_is_remote(audit->model->store) ? BM_LEAST_READ_AHEAD : 0),
            "checking this model's values", err);
    int workers = (int)bm_max(1, bm_min(bm_pool_size(machine->pool), bm_machine_room(machine) / 4 / SCRATCH));
    int64_t ahead = bm_max(BM_LEAST_READ_AHEAD, bm_min(BM_MOST_READ_AHEAD, bm_machine_room(machine) / 2));
    if (ok)
        bm_progress_start(machine->observer, "reading scales and floats", "bytes", bytes);
    ok = ok && (state.memory = bm_allocate(workers, SCRATCH, err)) &&
         bm_store_expect(audit->model->store, &stretches, bm_read_ahead_shape_for(ahead, 0, workers), err) &&
         bm_pool_run_on(machine->pool, workers, (int64_t)state.tasks.count, run_task, &state, err) &&
         bm_store_expect(audit->model->store, &(bm_stretches){0}, (bm_read_ahead_shape){0}, err);
    if (ok)
        report_all(&state);
    free(stretches.items);
    free(state.memory);
    free(state.tasks.items);
    return ok;
}
