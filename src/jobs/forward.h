/* What the jobs with a forward pass share: opening a model to run it, and getting text to calibrate on. */
#pragma once

#include "jobs/job.h"
#include "jobs/pace.h"
#include "measure/calibrate.h"
#include "measure/statistics.h"
#include "output/journal.h"

/* Zero-initialised means closed. */
typedef struct bm_runnable {
    bm_source *source;
    bm_network *network;
} bm_runnable;

/* bm_runnable_close follows, whatever happens. */
bool bm_runnable_open(bm_runnable *model, const bm_call *call, const char *path, const char *adapter, bm_error *err);
void bm_runnable_close(bm_runnable *model);

enum { BM_HELD_WINDOWS = 8 };

/* Reads --text. Where that fails for want of memory and the pass, which takes `pass_bytes`, would too, the error is the
 * pass's: less text would not help. `what` is as for bm_machine_require. */
bool bm_call_corpus(const bm_call *call, const bm_network *network, int64_t pass_bytes, const char *what,
                    bm_corpus *corpus, bm_error *err);

/* That of the unfinished folder that the job may go on with, and otherwise today's. See output/journal.h. */
int bm_call_edition(const bm_call *call);

/* --window, or its default. */
int64_t bm_window_length(const bm_call *call);

/* --windows; by default 64, or more where the average expert would see few tokens. */
int64_t bm_calibration_count(const bm_call *call, const bm_network *network);

/* Fails, saying why, unless the model can write text for static scales and be run on it, under the cap of a job with a
 * forward pass. It reads no weight. */
bool bm_check_own_peaks(const bm_call *call, const bm_network *network, bm_error *err);

/* Windows spread over --text, or without it the model's own samples. Unless `held` is NULL it gets a few more that
 * share no token with them, or none if the text has none to spare. The caller frees both, whatever happens. */
bool bm_calibration_text(const bm_call *call, const bm_network *network, bm_batch *batch, bm_batch *held,
                         bm_error *err);

/* It goes by tokens, not by the file, so it also covers a pipe, the tokenizer, and text that the model wrote. */
bool bm_digest_calibration(const bm_network *network, const bm_batch *text, bm_digest *digest, bm_error *err);

/* Gets the calibration text, and says how long gathering statistics on it will take: after reading a file, which
 * settles the number of windows, but before the slow work of sampling. */
bool bm_text_to_gather_on(const bm_call *call, const bm_network *network, bm_batch *batch, bm_error *err);

/* Warns of experts that saw few tokens or none. Unless `result` is NULL, puts the counts there under "experts". */
void bm_report_expert_use(const bm_expert_use *use, bm_observer *observer, bm_json *result);

/* Has `gather` write statistics to a temporary path, and opens them. Only a kill leaves the file behind. */
typedef bool bm_gathering(void *context, const char *path, bm_expert_use *use, bm_error *err);
bm_statistics *bm_passing_statistics(const bm_call *call, const bm_source *source, bm_gathering *gather, void *context,
                                     bm_error *err);

/* Without --stats, gets the groundwork's text to gather statistics on, and gives its digest. With `peaks_only`, they
 * will serve static scales and no rounding. */
bool bm_prepare_statistics(const bm_call *call, bool peaks_only, bm_digest *pass, bm_error *err);

/* After that: the statistics of --stats, or else passing ones of that text. The groundwork owns them. */
bm_statistics *bm_call_statistics(const bm_call *call, bool peaks_only, bm_error *err);
