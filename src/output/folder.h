/* The output folder before a job touches it: whether it may. */
#pragma once

#include "store/store.h"

#include <sys/stat.h>

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

/* What weight files end in until they are whole. */
#define BM_PARTIAL ".partial"

/* The work that a job keeps until the folder is finished. docs/reference/journal.md says what each holds. */
#define BM_GRADIENTS_FILE "bitmill.gradients" BM_PARTIAL
#define BM_INPUTS_FILE "bitmill.inputs" BM_PARTIAL
#define BM_STREAMS_FILE "bitmill.streams" BM_PARTIAL
#define BM_TEXT_FILE "bitmill.text" BM_PARTIAL
#define BM_TRAINING_FILE "bitmill.training" BM_PARTIAL

/* Removes one such file, or all that the folder holds. It is no failure if there is none. */
bool bm_remove_work_file(const char *path, bm_error *err);
bool bm_folder_remove_work(const char *folder, bm_error *err);

/* The folder is apart from the source, and is new, empty, unfinished or `force`d. */
bool bm_folder_check_place(const char *folder, const bm_store *source, bool force, bm_error *err);

/* The same for a job that will copy the source's side files. It also fails, before any slow work, on most of what
 * bm_older_find would. */
bool bm_folder_check(const char *folder, const bm_store *source, bool force, bm_error *err);

/* It holds nothing but what a job leaves that has not got as far as its journal's header. */
bool bm_folder_check_unused(const char *folder, bm_error *err);
