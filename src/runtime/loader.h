/* Runtimes resolve a manifest's names in their own ways, which need not be those of the tool that wrote it. */
#pragma once

#include "format/manifest/reader.h"
#include "runtime/runtime.h"

/* What the runtime takes a matrix of the checkpoint for. With no runtime, what the manifest's own tool does. */
bm_ruling bm_resolve_as(bm_declaration *declaration, const bm_runtime *runtime, const bm_entry *entry);
