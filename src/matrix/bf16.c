#include "matrix/bf16.h"

#include "base/sizes.h"
#include "kernels/kernels.h"
#include "matrix/library.h"

#include <pthread.h>
#include <stdlib.h>

#ifdef __x86_64__
#include <cpuid.h>
#endif

enum { DEPTH = 768 }; /* the most terms of a sum that are converted at a time, so that they stay in the cache */

static struct {
    pthread_once_t once;
    bool usable;
    bm_kernels kernels;
    int (*gemm)(char turn_a, char turn_b, int64_t m, int64_t n, int64_t k, float alpha, const uint16_t *a,
                int64_t a_stride, const uint16_t *b, int64_t b_stride, float beta, float *c, int64_t c_stride);
    int (*threads)(void); /* OpenMP's, for the calling thread */
    void (*set_threads)(int count);
} loaded = {.once = PTHREAD_ONCE_INIT};

/* Keeps the order that the view has in memory, and gives the copy's stride. */
static int64_t narrow(bm_view view, uint16_t *copy) {
    bm_view stored = view.transposed ? bm_view_transpose(view) : view;
    for (int64_t r = 0; r < stored.rows; r++)
        loaded.kernels.narrow[BM_BF16](bm_view_at(stored, r, 0), copy + r * stored.cols, (size_t)stored.cols);
    return stored.cols;
}

static char turn(bm_view view) {
    return view.transposed ? 'T' : 'N';
}

bool bm_bf16_multiply(float alpha, bm_view a, bm_view b, float beta, bm_view out) {
    int64_t depth = bm_round_up(bm_ceil_div(a.cols, bm_ceil_div(a.cols, DEPTH)), 32);
    uint16_t *left = malloc((size_t)((out.rows + out.cols) * depth) * sizeof *left);
    if (!left)
        return false;
    uint16_t *right = left + out.rows * depth;
    int threads = loaded.threads(), status = 0;
    loaded.set_threads(1);
    for (int64_t first = 0; first < a.cols && !status; first += depth) {
        int64_t count = bm_min(depth, a.cols - first);
        int64_t a_stride = narrow(bm_view_cols(a, first, count), left);
        int64_t b_stride = narrow(bm_view_rows(b, first, count), right);
        status = loaded.gemm(turn(a), turn(b), out.rows, out.cols, count, alpha, left, a_stride, right, b_stride,
                             first ? 1 : beta, out.data, out.stride);
    }
    loaded.set_threads(threads);
    free(left);
    return !status;
}

static bool cpu_multiplies_bf16(void) {
#ifdef __x86_64__
    return __builtin_cpu_supports("avx512bf16");
#else
    return false;
#endif
}

bool bm_cpu_has_amx(void) {
#ifdef __x86_64__
    enum { FEATURES = 7, AMX_BF16 = 22 };
    unsigned a = 0, b = 0, c = 0, d = 0;
    return __get_cpuid_count(FEATURES, 0, &a, &b, &c, &d) && (d >> AMX_BF16 & 1);
#else
    return false;
#endif
}

/* oneDNN exports its product but does not declare it in a header, so a release might change what it does. The declared
 * way, the matmul primitive, is the less stable one: 2.6 and 3.13 both export this product, but they share neither the
 * call that describes a matrix nor the one that describes a matmul. */
static bool gives_a_known_product(void) {
    const float a[2 * 3] = {1, 2, 3, 4, 5, 6}, b[2 * 3] = {1, 0, -1, 2, 4, 8};
    float out[2 * 2] = {1, 1, 1, 1};
    return bm_bf16_multiply(2, bm_view_of(a, 2, 3), bm_view_transpose(bm_view_of(b, 2, 3)), 1, bm_view_of(out, 2, 2)) &&
           out[0] == -3 && out[1] == 69 && out[2] == -3 && out[3] == 153;
}

/* A oneDNN built without OpenMP is passed over, because its threads could not be kept to one. */
static void load(void) {
    static const char *const FILES[] = {"libdnnl.so.3", "libdnnl.so.2", NULL};
    void *library = cpu_multiplies_bf16() ? bm_library_open(FILES, NULL, 0) : NULL;
    loaded.usable = library && bm_library_find(library, "dnnl_gemm_bf16bf16f32", &loaded.gemm) &&
                    bm_library_find(library, "omp_get_max_threads", &loaded.threads) &&
                    bm_library_find(library, "omp_set_num_threads", &loaded.set_threads) &&
                    bm_kernels_select(NULL, &loaded.kernels) && gives_a_known_product();
}

const char *bm_bf16_load(void) {
    pthread_once(&loaded.once, load);
    return loaded.usable           ? NULL
           : cpu_multiplies_bf16() ? "they need oneDNN (libdnnl-dev on Debian and Ubuntu)"
                                   : "they need a CPU with AVX-512 BF16";
}
