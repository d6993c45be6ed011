/* Merging a LoRA, as PEFT saves it, into a source as it is read. See docs/adapters.md. */
#pragma once

#include "base/machine.h"
#include "source/source.h"

/* Call it before anything else uses the source, since the adapter may add a head or tokens. `path` is a folder, its
 * adapter_model.safetensors or a hub name. Fails unless every tensor of the adapter finds its place. */
bool bm_source_merge(bm_source *source, const char *path, const bm_names *family_files, const bm_machine *machine,
                     bm_error *err);

/* The module as the files hold it: `stored` itself, unless it was decoded for an adapter. */
const bm_stored *bm_stored_in_files(const bm_source *source, const bm_stored *stored);
