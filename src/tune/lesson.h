/* Some text on its way through the original model and the student, a block of stages at a time, and the loss of the
 * current block. The last block's is the KL between their predictions. Any other's is Σ eᵀ F e / |y|² over tokens,
 * where y is the original's output, e is the student's error, and F is the curvature of the KL there. */
#pragma once

#include "tune/curvature.h"
#include "tune/student.h"

/* The caller fills the first part and zeroes the rest. bm_lesson_end follows. */
typedef struct bm_lesson {
    const bm_batch *text;
    bm_pass teacher, student; /* with their loaders, and the latter with its hook and simulation */
    const bm_fisher *fisher;  /* at the block's end, unless it is the last */

    int32_t first, end; /* the block's stages. The teacher stands at its end, and the student at its start */
} bm_lesson;

/* Moves on to a block, which is not before the current one. Each layer run counts as one unit of progress. */
bool bm_lesson_enter(bm_lesson *lesson, bm_student *student, int32_t first, int32_t end, bm_error *err);

/* The block's mean loss on all the text. Each layer and each slice of the head counts as one unit of progress. */
bool bm_lesson_loss(const bm_lesson *lesson, double *loss, bm_error *err);

/* Takes the loss on some windows back through the block. Each layer counts as one unit of progress. */
bool bm_lesson_backward(const bm_lesson *lesson, const int32_t *windows, int64_t count, bm_error *err);

void bm_lesson_end(bm_lesson *lesson);

/* The reserve for text of these sizes, and for taking `count` of its windows back. */
int64_t bm_lesson_bytes(const bm_network *network, const bm_machine *machine, const bm_pass *sizes, int64_t count);
