/* A config may tie the head to the embedding although the checkpoint stores another one, as after fine-tuning. */
#pragma once

#include "base/machine.h"
#include "source/source.h"

/* Whether loaders would put the embedding in place of the stored head, going by the source's config. */
bool bm_source_loaders_tie(const bm_source *source);

/* Compares the two, and if they differ makes the source an untied one, with a note. Of a model that is streamed from a
 * hub, it compares some bands of rows. Call it before anything else uses the source. */
bool bm_source_untie(bm_source *source, const bm_machine *machine, bm_error *err);
