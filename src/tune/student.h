/* The model that tuned rounding has written, under the parameters that training tries: those of scaling.h for each of
 * the layers' tuned matrices, and one for each channel of a norm, whose gain they multiply likewise. Codes are read
 * from the output each time, and parameters from a file, stage after stage. The embedding and the head stay as they
 * are. */
#pragma once

#include "tune/job.h"

typedef struct bm_student bm_student;

/* From shapes alone. It borrows the job. */
bm_student *bm_student_new(const bm_tuning_job *job, bm_error *err);
void bm_student_free(bm_student *student);

/* The place of a stage's first parameter, and the bytes that the stages before it take in the output. The stage may be
 * one beyond the last. */
int64_t bm_student_first_parameter(const bm_student *student, int32_t stage);
int64_t bm_student_bytes_before(const bm_student *student, int32_t stage);

/* What it takes beside a backward pass of so many tokens, and how much of that is not from the workspace. */
int64_t bm_student_bytes(const bm_student *student, int64_t tokens, int64_t *outside);

/* Makes `loader` give the student's values. The parameters start the file, and `source` is an ordinary loader. */
void bm_student_open(bm_student *student, const bm_file *file, bm_loader *source, bm_loader *loader);

/* Takes the gradient of `count` parameters from `first`. */
typedef bool bm_learning(void *context, int64_t first, int64_t count, const float *gradient, bm_error *err);

/* The hook of every pass through that loader. Going backward, it calls `learn` for each matrix and norm that it
 * reaches. */
bm_hook bm_student_hook(bm_student *student, bm_learning *learn, void *context);

/* Gives the tokens of a pass that has just begun the student's rows of the embedding. */
bool bm_student_embed(bm_student *student, bm_pass *pass, bm_error *err);

/* Writes the numbers that the parameters stand for into the file, from the float at `to` and in their order. */
bool bm_student_settle(bm_student *student, int64_t to, bm_error *err);

/* Puts those into the output, which may hold any of them already. */
bool bm_student_write(bm_student *student, int64_t from, bm_error *err);

/* Tells the mill that the output has the norms, from this run or an earlier one. */
void bm_student_claim_norms(const bm_student *student);
