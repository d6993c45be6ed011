#include "jobs/products.h"

#include "base/text.h"
#include "matrix/algebra.h"
#include "matrix/int16.h"

/* In order of preference. */
static const struct kind {
    bm_dtype type;
    const char *name, *means;
    bool coarse, on_accelerators;
} KINDS[] = {
    {BM_BF16, "bf16", " and oneDNN (BF16)", .coarse = true, .on_accelerators = true},
    {BM_I16, "int16", .means = " and 16-bit products"},
    {BM_F32, "f32", "", .on_accelerators = true},
};

static const char *obstacle_to(const struct kind *kind, const bm_machine *machine) {
    return !machine->accelerator   ? bm_products_load(kind->type)
           : kind->on_accelerators ? NULL
                                   : "they need --device cpu";
}

/* Without AMX, BF16 products are no faster than the more exact int16, which every CPU with BF16 has. */
static bool is_worth_it(const struct kind *kind, const bm_machine *machine, bool coarse) {
    if (kind->type == BM_I16)
        return bm_int16_is_faster();
    return !kind->coarse || (coarse && (machine->accelerator || bm_cpu_has_amx()));
}

bool bm_choose_products(const bm_call *call, bool coarse, bm_dtype *products, bm_error *err) {
    const char *wish = call->options->products;
    const struct kind *kind = KINDS;
    while (kind->type != BM_F32 &&
           (wish ? !bm_equal(wish, kind->name)
                 : !is_worth_it(kind, &call->machine, coarse) || obstacle_to(kind, &call->machine)))
        kind++;
    *products = kind->type;
    const char *obstacle = obstacle_to(kind, &call->machine);
    return !obstacle ||
           bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "--products %s: %s; leave the option out", kind->name, obstacle);
}

static const struct kind *kind_of(bm_dtype products) {
    const struct kind *kind = KINDS;
    while (kind->type != products)
        kind++;
    return kind;
}

const char *bm_products_name(bm_dtype products) {
    return kind_of(products)->name;
}

const char *bm_products_means(bm_dtype products) {
    return kind_of(products)->means;
}
