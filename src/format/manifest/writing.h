/* What the formats' writers share. */
#pragma once

#include "base/sizes.h"
#include "format/manifest/reader.h"
#include "format/packing/layout.h"

#define BM_WRITER "bitmill-" BITMILL_VERSION /* for fields that name a tool's version */
#define BM_WIDTH(bits) (1U << (bits))

/* ---- Encoding ---- */

/* Always fails: "<format> cannot store <scheme>: <why>". */
bool bm_cannot_store(const char *format, const bm_request *request, const char *why, bm_error *err);

/* Each fails with the reason. */
bool bm_require_whole_groups(const bm_request *request, bm_error *err);

/* GGUF's counterpart, for a scheme that has a block type. The one above refuses the schemes that only GGUF has. */
bool bm_require_whole_blocks(const bm_request *request, bm_error *err);
bool bm_require_linear(const char *format, const bm_request *request, bm_error *err);

/* Integer weights with F16 scales and float activations, in a linear layer whose sides are multiples of `side`. */
bool bm_require_qweight(const char *format, const bm_request *request, unsigned widths, int side, bm_error *err);

/* A ":decoded" scheme is stored alike in every format. */
bool bm_encode_decoded(const bm_request *request, bm_encoding *encoding, bm_error *err);

/* An integer scheme of this kind for any quantized one: the narrowest of `widths` that is as wide, with its group. */
bm_scheme bm_adapt_integer(bm_scheme scheme, bm_scheme base, bm_kind kind, unsigned widths);

/* For formats of one width: a module that the recipe made wider than the rest stays in float. */
static inline bool bm_was_raised_past(bm_scheme scheme, bm_scheme base, int bits) {
    return scheme.bits > bits && scheme.bits > base.bits && bm_scheme_is_packed(base);
}

/* ---- Composing ---- */

/* The plan's main scheme if anything has it, otherwise the first packed entry's; `keep` if nothing is packed. */
bm_scheme bm_main_scheme(const bm_contents *contents);

/* Whether every packed entry has this scheme. */
bool bm_is_uniform(const bm_contents *contents, bm_scheme scheme);
bool bm_has_packed_head(const bm_contents *contents);

/* What follows the layer's number: "self_attn.q_proj". NULL outside the decoder's layers. */
const char *bm_name_in_layer(const bm_entry *entry);

/* A tied head has no entry, yet loaders build it as a linear layer: adds it to a list of exclusions that lacks it. */
void bm_exclude_tied_head(const bm_contents *contents, bm_json *exclusions);

/* The recipe's manifest if it is of this dialect; otherwise NULL. */
const bm_json *bm_recipe_manifest(const bm_contents *contents, const bm_dialect *dialect);

/* Sets the style of config.json, and gives it. */
bm_json *bm_config_document(bm_documents *documents, int indent);

/* Takes `json`, which becomes the format's own manifest. */
bool bm_add_manifest(bm_documents *documents, const char *path, bm_json *json, int indent, bm_error *err);

/* Removes the keys that name another tool's run or a path on its machine. */
void bm_remove_run_settings(bm_json *manifest);

/* The member under `key`, made first if it is absent or null. */
bm_json *bm_member(bm_json *object, const char *key, bm_json *(*make)(void));

/* Appends a regular expression for this module, and with `below` for those within it, under any prefix that a runtime
 * gives the language model. */
void bm_append_expression(bm_text *out, const char *name, bool below);
