/* The experts that each layer keeps, as a saved plan and a result give them: {"1": "0-3,7,9", …}. */
#pragma once

#include "source/source.h"
#include "store/pruning.h"

void bm_kept_experts_write(const bm_pruning *pruning, bm_json *object);

/* [layers][count], ascending, for the caller to free. It must list each of the source's layers that has experts. */
int32_t *bm_kept_experts_read(const bm_json *object, const bm_source *source, int32_t count, bm_error *err);
