/* GGUF's blocks: the layout of each type, and between tiles and their bytes. */
#pragma once

#include "format/packing/encoding.h"
#include "scheme/tile.h"

/* One U8 part, ".weight", of [N, K / weights of a block * bytes of a block]; K must be whole blocks. False if no GGUF
 * type has the scheme's values. The grid's scheme goes by the type's name, so "int4-g32" gives "q4_0". */
bool bm_layout_gguf(bm_scheme scheme, bm_encoding *encoding);

/* Gives NVFP4 its tensor scale: ".scale", an F32 for each matrix of `rows` rows. */
void bm_layout_gguf_tensor_scale(int64_t rows, bm_encoding *encoding);

/* For bm_pack and bm_unpack. `blocks` is the tile's rows, back to back. */
void bm_pack_blocks(const bm_kernels *kernels, const bm_tile *tile, const bm_block_type *type, uint8_t *blocks);
void bm_unpack_blocks(const bm_kernels *kernels, const uint8_t *blocks, const bm_block_type *type, bm_tile *tile);
