/* Some conventions go by a runtime's architectures, which are kin in other ways than families are. Their sections build
 * on each other, and not on those of the families that the file extends. */
#pragma once

#include "model/family.h"

/* A file's section for the convention, or NULL. */
static inline const bm_json *bm_section_for(const bm_json *file, const bm_convention *convention) {
    return bm_json_get(bm_json_get(file, "targets"), convention->target);
}

/* The types of model that such a section is for: its own, else those of the forward pass, else the file's. */
const bm_json *bm_section_types(const bm_json *file, const bm_convention *convention);

/* Adds the sections for the model with this config to the naming, the most particular first and `common` last. */
bool bm_lineage_add(const bm_family *family, const bm_json *config, bm_naming *naming, bm_error *err);

/* A member of the first section that has it, or NULL. */
const bm_json *bm_lineage_setting(const bm_naming *naming, const char *key);

/* The objects of this name, laid over each other member by member. A null removes a member, and those whose keys
 * continue its own after a dot. The caller frees it. */
bm_json *bm_lineage_merged(const bm_naming *naming, const char *key);
