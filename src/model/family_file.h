/* One family's file: checking it, and adding what it says to a bm_family. */
#pragma once

#include "model/family.h"

/* The caller names the file in an error. */
bool bm_family_file_check(const bm_json *file, bm_error *err);

/* Adds a checked file behind what `family` has already: its rules come later, and its settings only fill gaps.
 * `sets` gathers each set's regular expression. */
bool bm_family_file_add(const bm_json *file, bm_family *family, bm_text sets[BM_SET_COUNT], bm_error *err);
