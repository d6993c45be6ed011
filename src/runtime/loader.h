/* Runtimes resolve a manifest's names in their own ways, which need not be those of the tool that wrote it. */
#pragma once

#include "format/manifest/reader.h"
#include "runtime/runtime.h"

/* Whether the target gives the head the manifest's general setting, and floats where there is none. */
bool bm_head_has_general_setting(const bm_target *target);

/* The name under which the target looks up a matrix's setting: the entry's own, unless it renames or joins it first. */
const char *bm_lookup_name(const bm_target *target, bm_declaration *declaration, const bm_entry *entry);

/* What the runtime takes a matrix of the checkpoint for. With no runtime, what the manifest's own tool does. */
bm_ruling bm_resolve_as(bm_declaration *declaration, const bm_runtime *runtime, const bm_entry *entry);
