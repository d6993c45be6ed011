/* The choice of operands for products over all tokens: --products, or the fastest that are exact enough. */
#pragma once

#include "jobs/job.h"

#define BM_PRODUCTS_CHOICES "bf16|int16|f32"

/* `coarse` allows 8 significant bits. Their error is lost in that of a scheme under 8 bits, and it does no harm to
 * gradients, which only weigh errors, or to text that is drawn at random. */
bool bm_choose_products(const bm_call *call, bool coarse, bm_dtype *products, bm_error *err);

const char *bm_products_name(bm_dtype products);  /* as in the option */
const char *bm_products_means(bm_dtype products); /* what follows the BLAS's name in a note */
