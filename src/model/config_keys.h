/* A naming's "config_keys". A runtime's model code reads the keys of a family's release, and takes a default for one
 * that is absent. transformers saves some of them under other names, RoPE's above all. */
#pragma once

#include "model/naming.h"

/* `rules` may be NULL. */
bool bm_check_config_keys(const bm_json *rules, bm_error *err);

/* Writes them into a model's whole config. `naming` may be NULL. */
void bm_add_config_keys(const bm_naming *naming, bm_json *config);
