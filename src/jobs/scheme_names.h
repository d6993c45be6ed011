/* Options whose scheme depends on the format. */
#pragma once

#include "format/format.h"
#include "jobs/options.h"

/* The scheme that `name` stands for in this format's own tool, where bitmill's of that name is another; or NULL. */
const char *bm_scheme_in_format(const bm_format *format, const char *name);

/* Sets `scheme` so; or, in a format that has presets and no plain integers, to the usual preset of `bits`. */
bool bm_name_main_scheme(const bm_format *format, bm_options *options, bm_observer *observer, bm_error *err);
