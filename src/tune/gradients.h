/* The one backward pass, from the last layer to the first. It finds the curvature for tuned rounding, the prices for
 * the measured allocator, or both. Neither depends on a plan. */
#pragma once

#include "output/output.h"
#include "output/workfile.h"
#include "tune/covariance.h"
#include "tune/curvature.h"
#include "tune/sensitivity.h"

typedef struct bm_gradient_job {
    const bm_network *network;
    const bm_machine *machine;
    const bm_batch *text;
    const bm_effort *effort; /* one with gradients, if there is a path */
    bm_dtype products;

    bm_price *prices; /* by weight, zeroed; or NULL */
    bm_method pricing;

    /* The file that keeps the curvature, and from which a killed pass goes on. With no path, there is neither. */
    const char *path;
    bm_digest origin;  /* of the text and the source's bytes */
    bool spares_other; /* a file there that is not of this job is left alone, and the pass goes without */
    bm_output *output; /* or NULL. Its journal counts the layers too, as its first */
    int64_t beside;    /* bytes that the disk must have room for as well */

    bm_team *team; /* that shares the pass, or NULL. A follower has only an empty path, and its prices mean nothing */
} bm_gradient_job;

/* Zero-initialised means closed. */
typedef struct bm_gradients {
    bm_workfile file;
    bm_curvature curvature; /* its reader gives it a `space` */
} bm_gradients;

typedef struct bm_gradient_cost {
    int64_t reserve, outside; /* bytes of a workspace, and those of them that are not taken from it */
    int64_t expert_bytes;     /* what each further expert that runs at once adds to the pass's own needs */
    int64_t file_bytes;       /* 0 without a path */
    int64_t kept_bytes;       /* of the layers' inputs, which the pass keeps until it ends */
} bm_gradient_cost;

/* From shapes alone. Of the text it reads only the sizes, and of `prices` and `path` only whether they are there. */
bool bm_gradient_cost_of(const bm_gradient_job *job, bm_gradient_cost *cost, bm_error *err);

/* Goes on below the layers that any earlier run of the job has recorded in the file. That takes a forward pass as far
 * as those only if their inputs are no longer beside it. bm_gradients_close follows, whatever happens. */
bool bm_take_gradients(const bm_gradient_job *job, bm_gradients *gradients, bm_error *err);
void bm_gradients_close(bm_gradients *gradients);

/* The Hessian of a tied head's inputs, from the file. bm_covariance_free follows. */
bool bm_gradients_head_inputs(const bm_gradients *gradients, int64_t hidden, bm_covariance *covariance, bm_error *err);

/* What products of this type hold outside the workspace. */
int64_t bm_products_bytes(const bm_machine *machine, bm_dtype products);
