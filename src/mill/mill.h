/* The mill moves a plan's tiles through threads and buffers, within the memory cap. */
#pragma once

#include "base/machine.h"
#include "mill/output.h"

typedef struct bm_mill bm_mill;

/* Fails, saying what it needs, if the work cannot fit in memory. The plan and the machine outlive it. */
bm_mill *bm_mill_new(const bm_plan *plan, const bm_machine *machine, bm_error *err);
void bm_mill_free(bm_mill *mill);

/* Writes every tensor. */
bool bm_mill_run(bm_mill *mill, const bm_output *output, bm_error *err);
