/* The file in which tuned rounding keeps its backward pass. It says itself what it is of and how far it has come, so it
 * serves any output whose job has the same key. */
#include "base/quantity.h"
#include "base/sizes.h"
#include "output/digest.h"
#include "output/joining.h"

/* After the gradients, within one sector. */
typedef struct {
    char key[sizeof(bm_digest) - 1];
    int64_t layers;
} trailer;

enum { TRAILER_BYTES = 64 };
_Static_assert(sizeof(trailer) <= TRAILER_BYTES, "a trailer fits its place");

static bool write_trailer(const bm_file *file, const trailer *end, bm_error *err) {
    return bm_file_write(file, file->size - TRAILER_BYTES, end, sizeof *end, err);
}

static bool read_trailer(const bm_file *file, trailer *end, bm_error *err) {
    return bm_file_read(file, file->size - TRAILER_BYTES, end, sizeof *end, err);
}

static bool create(bm_output *output, const char *path, int64_t size, bm_error *err) {
    const char *folder = bm_path_parent(&output->arena, path, err);
    int64_t free_bytes = 0, needed = size + output->plan->file_bytes;
    bm_file_close(&output->gradients);
    bool ok = folder && bm_file_create(&output->gradients, path, size, err) && bm_sync_folder(folder, err) &&
              bm_free_disk(folder, &free_bytes, err);
    bm_file_close(&output->gradients);
    if (ok && needed > free_bytes)
        return bm_fail(err, BITMILL_ERROR_IO,
                       "%s: the output and its gradients need %s, and the disk has %s free; free some space, or start "
                       "again with --force --effort fast",
                       folder, bm_show_size(needed).text, bm_show_size(free_bytes).text);
    return ok && bm_file_open_to_write(&output->gradients, path, true, err);
}

const bm_file *bm_output_gradients(bm_output *output, bm_digest key, int64_t bytes, int64_t *layers, bm_error *err) {
    const char *path = output->to->gradients ? output->to->gradients : output->gradients_path;
    const int64_t size = bm_round_up(bytes, TRAILER_BYTES) + TRAILER_BYTES;
    bm_file *file = &output->gradients;
    trailer end = {0};
    key = bm_digest_more(key, output->to->pass.text, sizeof(bm_digest));
    key = bm_digest_more(key, &output->progress.source.content, sizeof output->progress.source.content);
    if (bm_path_kind_of(path) == BM_PATH_FILE &&
        !(bm_file_open_to_write(file, path, true, err) && (file->size != size || read_trailer(file, &end, err))))
        return NULL;
    bool serves = memcmp(end.key, key.text, sizeof end.key) == 0 && end.layers > 0;
    *layers = end.layers = serves ? end.layers : 0;
    memcpy(end.key, key.text, sizeof end.key);
    return serves || (create(output, path, size, err) && write_trailer(file, &end, err)) ? file : NULL;
}

bool bm_output_record_gradients(bm_output *output, int64_t layers, bm_error *err) {
    bm_progress_record progress = output->progress;
    trailer end;
    if (!bm_output_flush(output, err) || !read_trailer(&output->gradients, &end, err))
        return false;
    end.layers = layers;
    progress.layers = bm_max(progress.layers, layers);
    return write_trailer(&output->gradients, &end, err) && bm_output_record(output, progress, err);
}
