/* What the formats with MLX's tensors share: mlx itself, OptiQ's metadata and the aligned container. */
#pragma once

#include "format/manifest/writing.h"

bool bm_mlx_encode(const char *format, const bm_request *request, bm_encoding *encoding, bm_error *err);
bm_scheme bm_mlx_adapt_affine(bm_scheme scheme, bm_scheme base);

/* The clause for a module's path in mlx-lm, or else `base` for whatever mlx-lm quantizes unasked. */
bm_ruling bm_mlx_resolve(bm_declaration *declaration, const bm_module *module);

/* Adds optiq/metadata.json. */
bool bm_optiq_compose(const bm_contents *contents, bm_documents *documents, bm_error *err);

/* A module's path within the language model, under which mlx-vlm also finds its setting. */
const char *bm_mlx_short_path(const char *path);
