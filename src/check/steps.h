/* The checks, by subject. Private to this folder. */
#pragma once

#include "check/check.h"
#include "check/pairs.h"

/* A size to read at once, which holds whole fields of every width from 2 to 8 bits. */
enum { BM_WHOLE_FIELDS_BYTES = 3 * 5 * 7 * 2048 };

/* Of headers and configs. */
bool bm_check_declared(bm_audit *audit, bm_error *err);              /* declared.c: C1 to C3, and X1's stale config */
bool bm_check_copies(bm_audit *audit, bm_error *err);                /* copies.c: C1 and C3 between a config's copies */
bool bm_check_rope_keys(bm_audit *audit, bm_error *err);             /* rope_keys.c: C3 */
bool bm_check_structure(bm_audit *audit, bm_error *err);             /* structure.c: C4, F1, S1, G1, G2 */
bool bm_check_complete(bm_audit *audit, bm_error *err);              /* complete.c: T1 and V1 */
bool bm_check_described(bm_audit *audit, bool *done, bm_error *err); /* described.c: T1 and T3, if it can */
void bm_check_ends(bm_audit *audit);                                 /* outline.c: T1's embedding and head */
void bm_check_outline(bm_audit *audit);                    /* outline.c: T1 and T3, where described.c cannot */
bool bm_check_siblings(bm_audit *audit, bm_error *err);    /* siblings.c: T1, likewise */
void bm_check_transforms(bm_audit *audit);                 /* norms.c: X3 */
void bm_check_files(bm_audit *audit);                      /* packaging.c: P1 */
bool bm_check_named_files(bm_audit *audit, bm_error *err); /* packaging.c: P1 */
bool bm_check_side_files(bm_audit *audit, bm_error *err);  /* packaging.c: P2 */
bool bm_check_templates(bm_audit *audit, bm_error *err);   /* templates.c: P2 */
bool bm_check_metadata(bm_audit *audit, bm_error *err);    /* metadata.c: in place of all that concern other files */
void bm_check_drift(bm_audit *audit);                      /* drift.c: T2, with the original */
void bm_check_markers(bm_audit *audit);                    /* holes.c: P1 */

/* Of values. */
bool bm_check_holes(bm_audit *audit, bm_error *err);   /* holes.c: P1, and V2's blank matrices */
bool bm_check_scan(bm_audit *audit, bm_error *err);    /* scan.c: V2 and V3; fills `measured` */
bool bm_check_scalars(bm_audit *audit, bm_error *err); /* scalars.c: F2 and V1, from `measured` */
bool bm_check_norms(bm_audit *audit, bm_error *err);   /* norms.c: X3's hint */
bool bm_check_against(bm_audit *audit, bm_error *err); /* against.c: T1, V2, V3 and X1 to X3, with the original */

static inline const bm_stored *bm_entry_stored(const bm_audit *audit, size_t entry) {
    return &audit->model->stored.items[audit->stored_at.items[entry]];
}

static inline bm_measured *bm_measured_of(const bm_audit *audit, const bm_stored *stored) {
    return &audit->measured[stored - audit->model->stored.items];
}

/* The tensor of this content, or NULL. */
static inline const bm_tensor *bm_stored_part(const bm_stored *stored, bm_content content) {
    int part = bm_encoding_find(&stored->encoding, content);
    return part < 0 ? NULL : stored->parts[part];
}

/* For each entry, the first one that must share its tensor scale: a fused set, or one expert's gate and up. The caller
 * frees it. */
size_t *bm_scale_leaders(const bm_audit *audit, bm_error *err);

/* Whether the runtime will add 1 to the model's norms, as it does if a convolution is still in PyTorch's layout. */
bool bm_runtime_will_shift(const bm_source *model);

/* Whether an expert is declared to have static activations, and has no scale for them. */
bool bm_lacks_input_scale(const bm_audit *audit, const bm_entry *entry);

/* Gives a copy of the config the keys that it has lost, and the source's settings of the arithmetic. Counts them. */
int64_t bm_restore_config(const bm_audit *audit, bm_json *config);

/* A damaged file counts as absent, and is a finding unless `findings` is NULL. */
bool bm_load_side_json(const bm_store *store, const char *name, bm_findings *findings, bm_json **json, bm_error *err);

/* Whether a weight is a tower's, in a file that the model's loader does not open: it takes model*.safetensors. */
static inline bool bm_is_set_aside(const bm_source *model, const bm_weight *weight) {
    return model->naming && model->naming->convention->aside_file && bm_role_is_tower(weight->module.role) &&
           !bm_starts_with(model->store->files.items[weight->stored->parts[0]->file].name, "model");
}

/* Whether a side file is for people or for git, and is rightly different in a quantized model. */
static inline bool bm_is_about_model(const char *name) {
    return *name == '.' || bm_ends_with(name, ".md");
}
