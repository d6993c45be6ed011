/* Sources from which no plan makes the model that the user means. */
#pragma once

#include "source/source.h"

/* Fails on an adapter and on F64 weights. Refuses as unsound an adapter that would be left out, and a model with no
 * layers. */
bool bm_vet_source(const bm_source *source, bm_observer *observer, bm_error *err);

/* The part of that which concerns adapters, for a job that copies a model. */
bool bm_vet_adapter(const bm_source *source, bm_observer *observer, bm_error *err);

/* Refuses a self-describing source from whose header no config or tokenizer can be made for another format. */
bool bm_vet_export(const bm_source *source, const bm_format *format, bm_observer *observer, bm_error *err);
