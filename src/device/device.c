#include "device/device.h"

#include "base/sizes.h"
#include "base/text.h"

#include <dlfcn.h>
#include <stdio.h>

/* The library stays loaded: CUDA's runtime cannot be unloaded safely. It is sought as any shared library is, and the
 * command and libbitmill.so have its folder in their run paths. */
bool bm_device_open(bm_device *device, const char *name, int threads, bm_error *err) {
    char file[64];
    snprintf(file, sizeof file, "libbitmill-%s.so", name);
    void *library = dlopen(file, RTLD_NOW | RTLD_LOCAL);
    const bm_driver *driver = library ? dlsym(library, "bitmill_driver") : NULL;
    if (!driver)
        return bm_fail(
            err, BITMILL_ERROR_UNSUPPORTED,
            "its back end cannot be loaded (%s); build bitmill with -DBITMILL_CUDA=ON, or leave the option out",
            dlerror());
    if (!bm_equal(driver->version, BITMILL_VERSION))
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "%s is of bitmill %s, not %s; install them together", file,
                       driver->version, BITMILL_VERSION);
    if (!driver->open(&device->session, threads, &device->facts, err))
        return false;
    device->driver = driver;
    return true;
}

void bm_device_close(bm_device *device) {
    if (device->driver)
        device->driver->close(device->session);
    *device = (bm_device){0};
}

bool bm_device_use_queue(const bm_device *device, int number, bm_error *err) {
    return bm_device_is_cpu(device) || device->driver->use_queue(device->session, number, err);
}

bool bm_device_finish(const bm_device *device, bool ok, bm_error *err) {
    bm_error later;
    return (bm_device_is_cpu(device) || device->driver->finish(device->session, ok ? err : &later)) && ok;
}

bool bm_device_run(const bm_device *device, int64_t count, bm_task *task, void *context, bm_error *err) {
    if (bm_device_pool(device))
        return bm_pool_run(bm_device_pool(device), count, task, context, err);
    bool ok = true;
    for (int64_t i = 0; ok && i < count; i++)
        ok = task(context, i, 0, err);
    return ok;
}

/* Drivers are spared empty work: an expert may have no tokens. */
static bool is_empty(bm_view view) {
    return !view.rows || !view.cols;
}

void *bm_device_allocate(const bm_device *device, int64_t count, size_t item_size, bm_error *err) {
    return device->driver->allocate(device->session, bm_max(count, 1) * (int64_t)item_size, err);
}

void bm_device_release(const bm_device *device, void *address) {
    if (address)
        device->driver->release(device->session, address);
}

bool bm_device_upload(const bm_device *device, void *to, const void *from, int64_t bytes, bm_error *err) {
    return !bytes || device->driver->copy(device->session, BM_TO_DEVICE, to, from, bytes, err);
}

bool bm_device_download(const bm_device *device, void *to, const void *from, int64_t bytes, bm_error *err) {
    return !bytes || device->driver->copy(device->session, BM_TO_HOST, to, from, bytes, err);
}

bool bm_upload_open(bm_upload *upload, const bm_device *device, const void *array, int64_t count, size_t item_size,
                    bm_error *err) {
    *upload = (bm_upload){.address = array};
    if (!array || bm_device_is_cpu(device))
        return true;
    upload->address = upload->copy = bm_device_allocate(device, count, item_size, err);
    return upload->copy && bm_device_upload(device, upload->copy, array, count * (int64_t)item_size, err);
}

void bm_upload_close(bm_upload *upload, const bm_device *device) {
    bm_device_release(device, upload->copy);
    *upload = (bm_upload){0};
}

bool bm_device_multiply(const bm_device *device, bm_dtype type, float alpha, bm_view a, bm_view b, float beta,
                        bm_view out, bm_error *err) {
    return is_empty(out) || device->driver->multiply(device->session, type, alpha, a, b, beta, out, err);
}

bool bm_device_add_gram(const bm_device *device, bm_dtype type, bm_view x, bool whole, bm_view out, bm_error *err) {
    return device->driver->add_gram(device->session, type, x, whole, out, err);
}

bool bm_device_solve(const bm_device *device, bm_view triangle, bm_view out, bm_error *err) {
    return is_empty(out) || device->driver->solve(device->session, triangle, out, err);
}

bool bm_device_cholesky(const bm_device *device, bm_view out, bool *positive, bm_error *err) {
    return device->driver->cholesky(device->session, out, positive, err);
}

bool bm_device_apply(const bm_device *device, bm_row_op op, bm_error *err) {
    op.kernels = device->kernels;
    return is_empty(bm_row_op_domain(&op)) || device->driver->apply(device->session, &op, err);
}

bool bm_device_fill(const bm_device *device, bm_view out, float value, bm_error *err) {
    return bm_device_apply(device, (bm_row_op){BM_ROWS_FILL, out, .shift = value}, err);
}

bool bm_device_assign(const bm_device *device, bm_view out, bm_view a, bm_error *err) {
    return bm_device_apply(device, (bm_row_op){BM_ROWS_GATHER, out, .a = a}, err);
}

bool bm_device_add(const bm_device *device, bm_view out, float factor, bm_view a, bm_error *err) {
    return bm_device_apply(device, (bm_row_op){BM_ROWS_SCATTER, out, a, .alpha = factor}, err);
}
