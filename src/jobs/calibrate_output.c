#include "jobs/calibrate_output.h"

#include "measure/imatrix_write.h"

#include <errno.h>
#include <stdio.h>
#include <unistd.h>

bool bm_call_wants_imatrix(const bm_call *call) {
    return bm_names_an_imatrix(call->output);
}

static bool move(const char *from, const char *to, bm_error *err) {
    return rename(from, to) == 0 || bm_fail_system(err, errno, "cannot write %s", to);
}

bool bm_publish_statistics(const bm_call *call, const bm_source *source, const bm_batch *batch, const char *draft,
                           bm_error *err) {
    if (!bm_call_wants_imatrix(call))
        return move(draft, call->output, err);
    const char *file = call->options->text; /* imatrices are published, so its folders are left out */
    const bm_imatrix_text text = {file ? bm_after_last(file, '/') : "text written by the model", batch->windows,
                                  batch->length};
    bm_arena arena = {0};
    const char *second = bm_arena_format(&arena, err, "%s.imatrix", draft);
    const bool ok = second && bm_imatrix_write(source, draft, text, second, err) && move(second, call->output, err);
    if (second)
        unlink(ok ? draft : second);
    bm_arena_free(&arena);
    return ok;
}
