/* Where products, covariances, factorisations and tuned rounding run: the CPU, or an accelerator with memory of its
 * own. Code that is written against a device runs on either. Its views are of the device's memory, which only the
 * operations here may touch; on the CPU that is ordinary memory, and nothing is ever copied. */
#pragma once

#include "device/driver.h"

#define BM_DEVICE_CHOICES "cpu|cuda"

typedef struct bm_device {
    const bm_driver *driver;
    void *session;
    bm_device_facts facts;            /* zero for the CPU */
    const struct bm_kernels *kernels; /* NULL for an accelerator */
} bm_device;

/* The pool may be NULL, as in matrix/algebra.h. It needs no closing. Call bm_algebra_load before using it. */
bm_device bm_cpu_device(bm_pool *pool, const struct bm_kernels *kernels);
bool bm_device_is_cpu(const bm_device *device);
bm_pool *bm_device_pool(const bm_device *device); /* NULL for an accelerator */

/* Runs tasks that use the device: on the CPU's threads, or for an accelerator one by one, in the caller's queue. */
bool bm_device_run(const bm_device *device, int64_t count, bm_task *task, void *context, bm_error *err);

/* Loads an accelerator's back end. Closing a zeroed device does nothing. */
bool bm_device_open(bm_device *device, const char *name, int threads, bm_error *err);
void bm_device_close(bm_device *device);

/* Threads side by side: see bm_driver. The CPU queues nothing, so there these do nothing. Finishing also follows work
 * that has failed: `ok` says how that went, and its error is kept. */
bool bm_device_use_queue(const bm_device *device, int number, bm_error *err);
bool bm_device_finish(const bm_device *device, bool ok, bm_error *err);

/* ---- Memory ---- */

/* Not initialised. Releasing NULL does nothing. */
void *bm_device_allocate(const bm_device *device, int64_t count, size_t item_size, bm_error *err);
void bm_device_release(const bm_device *device, void *address);

bool bm_device_upload(const bm_device *device, void *to, const void *from, int64_t bytes, bm_error *err);
bool bm_device_download(const bm_device *device, void *to, const void *from, int64_t bytes, bm_error *err);

/* An array of the host's as the device sees it: the array itself on the CPU, otherwise a copy. Zeroed means none. */
typedef struct bm_upload {
    const void *address;
    void *copy;
} bm_upload;

/* `array` may be NULL. bm_upload_close follows, whatever happens. */
bool bm_upload_open(bm_upload *upload, const bm_device *device, const void *array, int64_t count, size_t item_size,
                    bm_error *err);
void bm_upload_close(bm_upload *upload, const bm_device *device);

/* ---- Arithmetic: see bm_driver ---- */

bool bm_device_multiply(const bm_device *device, bm_dtype type, float alpha, bm_view a, bm_view b, float beta,
                        bm_view out, bm_error *err);
bool bm_device_add_gram(const bm_device *device, bm_dtype type, bm_view x, bool whole, bm_view out, bm_error *err);
bool bm_device_solve(const bm_device *device, bm_view triangle, bm_view out, bm_error *err);
bool bm_device_cholesky(const bm_device *device, bm_view out, bool *positive, bm_error *err);
bool bm_device_apply(const bm_device *device, bm_row_op op, bm_error *err);

/* The commonest row operations: out = value; out = a; out += factor a. */
bool bm_device_fill(const bm_device *device, bm_view out, float value, bm_error *err);
bool bm_device_assign(const bm_device *device, bm_view out, bm_view a, bm_error *err);
bool bm_device_add(const bm_device *device, bm_view out, float factor, bm_view a, bm_error *err);

/* One row, seen `rows` times over. */
static inline bm_view bm_view_repeat(const float *row, int64_t rows, int64_t cols) {
    bm_view view = bm_view_of(row, rows, cols);
    view.stride = 0;
    return view;
}

/* The diagonal of a square matrix, as a column. */
static inline bm_view bm_view_diagonal(bm_view square) {
    bm_view view = bm_view_of(square.data, square.rows, 1);
    view.stride = square.stride + 1;
    return view;
}
