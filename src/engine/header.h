/* What a self-describing format's header would say of a source. */
#pragma once

#include "format/format.h"
#include "source/source.h"

/* Fills `metadata`, which the caller frees even after a failure. `observer` may be NULL. */
bool bm_describe_in_format(const bm_format *format, const bm_source *source, const char *name, bm_observer *observer,
                           bm_metadata *metadata, bm_error *err);
