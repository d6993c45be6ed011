/* Weight files that config.json names, where no index or file name would lead a loader. */
#pragma once

#include "base/file.h"
#include "base/json.h"

/* The file or index that transformers loads in place of model.safetensors; NULL if the config names none. */
const char *bm_named_main_file(const bm_json *config);

/* Appends the files that hold a tower apart from the model, as OptiQ's MTP layer. The config owns the names. */
bool bm_named_tower_files(const bm_json *config, bm_names *names, bm_error *err);

/* Whether a key of a config names such files, or describes them. */
bool bm_is_key_of_named_files(const char *key);

/* For the config of a checkpoint that is written in other files: removes the key that names the main file, and with
 * `towers` those that name or describe the others. */
void bm_forget_named_files(bm_json *config, bool towers);
