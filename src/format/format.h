/* A format says how codes, scales and config are named and laid out. Each is one file and one row of list.h. */
#pragma once

#include "base/json.h"
#include "base/observer.h"
#include "format/packing/encoding.h"
#include "model/family.h"
#include "store/store.h"

typedef struct bm_format bm_format;
typedef struct bm_declaration bm_declaration;

/* How quantized experts are stored. */
typedef enum bm_expert_layout {
    BM_EXPERTS_SEPARATE,   /* as 2-D modules "<block>.<expert>.<leaf>" */
    BM_EXPERTS_STACKED,    /* as "<block>.<leaf>" or the naming's word for that, [experts, rows, cols] */
    BM_EXPERTS_INTERLEAVED /* in the family's published stacks, gate and up row by row */
} bm_expert_layout;

/* One matrix, or stack of them, to be stored. */
typedef struct bm_request {
    const bm_module *module;
    int64_t rows, cols; /* as they will be stored, which a naming's split of a matrix can change */
    bm_scheme scheme;   /* quantized */
    bm_scheme base;     /* the plan's main scheme, for formats that fix some choices for the whole model */
    bm_dtype dtype;     /* the model's float type in the output: BF16, F16 or F32 */

    /* The source's encoding, if its codes are to pass through; otherwise NULL. The format then keeps the type of its
     * scales where it can, and refuses if it has no place for them. */
    const bm_encoding *kept;
    const bm_metadata *metadata; /* of a self-describing output; NULL where it is not known yet */
    bool has_bias;               /* told only for NVFP4 */
} bm_request;

/* One matrix, or stack of them, in the output. */
typedef struct bm_entry {
    const char *name;        /* the module's name there */
    const bm_module *module; /* what it is made of; for a stack of separate experts, the first */
    bm_scheme scheme;        /* BM_PLAIN if it is not quantized */
    int64_t stack, rows, cols;
} bm_entry;

/* Everything that a manifest describes. */
typedef struct bm_contents {
    const bm_entry *entries; /* every matrix, quantized or not, in the order of the model's definition */
    size_t entry_count;
    const bm_tensor *tensors; /* every tensor, placed, in the order of the files */
    size_t tensor_count;
    bm_scheme base;
    bool fp8_kv_cache;
    bool by_fused_names;    /* the runtime may look a fused module up under its own name alone */
    bool names_may_change;  /* no family says how loaders rename its modules */
    bool unnamed_head;      /* a loader gives the head the general setting, whatever is listed under its name */
    const char *rounding;   /* "nearest", "search", "weighted" or "tuned" */
    const char *family;     /* the family's name */
    const char *base_model; /* a name for the source that is no local path */
    int64_t alignment;      /* of an aligned container */
    double nominal_bpw;     /* above 0 if a vendor's allocator made the plan: its target, by its own count */
    int nominal_bits[2];    /* that allocator's narrowest and widest candidates; 0 for those in use */

    const bm_declaration *source; /* what the source declares, or NULL */

    /* A recipe's manifest, if it is of this format; otherwise NULL. Its keys, order, patterns and labels are kept as
     * far as they are true of `entries`. */
    const bm_declaration *recipe;
} bm_contents;

typedef struct bm_document {
    const char *path; /* static, within the output folder */
    bm_json *json;    /* owned */
    bm_json_style style;
} bm_document;

/* The JSON files of an output, but for the index. The first is config.json, which the caller starts as the source's
 * without its quantization settings. */
typedef struct bm_documents {
    bm_document items[4];
    int count;
    const bm_json *manifest; /* the format's own: one of the items */
} bm_documents;

/* A mix of schemes that a format's own tool knows by name. */
typedef struct bm_preset {
    const char *name, *base; /* "Q4_K_M", and the scheme of most of its matrices */
    int32_t number;          /* in a file's header */
} bm_preset;

/* What a preset goes by. */
typedef struct bm_preset_case {
    const char *tensor; /* the matrix's name in the output */
    int32_t layer, layers, experts;
    int64_t heads_per_key; /* query heads that share one head of keys */
    bool is_head;          /* it gives the logits, though it may be the embedding too */
    bool calibrated;
    const bm_naming *naming; /* or NULL */
    const bm_names *others;  /* the names of all matrices but routed experts, in the model's order */
} bm_preset_case;

/* What a self-describing container's header is made from. */
typedef struct bm_describing {
    const bm_store *store; /* for its config and side files */
    const bm_family *family;
    const char *name;
    int64_t vocabulary;        /* the embedding's rows */
    const bm_json *arithmetic; /* as engine/summary.h gives it */
    const bm_names *tensors;   /* under the format's names; without routed experts */
    bm_observer *observer;

    /* The arithmetic of the same tensors under another family and config. */
    const void *source;
    bm_json *(*summarise)(const struct bm_describing *model, bm_family *family, const bm_json *config, bm_error *err);
} bm_describing;

struct bm_format {
    const char *name;
    const char *default_scheme;
    bm_kind bits_kind; /* what --bits means; BM_KEEP if nothing */
    const bm_container *container;
    const bm_convention *convention; /* whose names and layouts it has; NULL for the published ones */
    bm_expert_layout experts;
    bool keeps_column_order;      /* it can declare columns that are out of group order */
    bool keeps_f32_scales;        /* its F32 scales in a 16-bit model are a choice, which a recipe passes on */
    const char *nominal_rounding; /* if it records a nominal_bpw, the rounding that goes with one; otherwise NULL */
    bool has_compressor_presets;  /* llm-compressor writes it, so NVFP4 and the like mean that tool's presets */
    bool fuses_units;             /* its runtimes need a unit's members to share one scheme and one tensor scale */
    bool quantizes_ends;          /* embedding and head get the chosen scheme by default */
    bool experts_only;            /* it quantizes routed experts, all of a model's or none, and nothing else */
    const char *metadata;         /* the "format" in a safetensors header: "pt" or "mlx" */
    const char *kv_scales[2];     /* what follows "<attention>." in the names of K and V scales; NULL if it has none */
    int kv_scale_rank;            /* 0 or 1: the shape of one */

    /* How the format stores this, or an error that says why it cannot and what it can. The caller names the module.
     * A ":decoded" scheme gives the grid to round on, and one plain BF16 part. */
    bool (*encode)(const bm_request *request, bm_encoding *encoding, bm_error *err);

    /* The scheme of this format that is closest to one from any format: of the same bits and group if there is one,
     * and never narrower unless nothing is as wide. */
    bm_scheme (*adapt)(bm_scheme scheme, bm_scheme base);

    /* Writes the format's settings into the documents. Fails if it cannot declare this mix of schemes. */
    bool (*compose)(const bm_contents *contents, bm_documents *documents, bm_error *err);

    /* The rest may be NULL. `candidates` are the schemes that an allocator chooses among, ended by NULL, and `fit` is
     * the scheme that takes the place of one whose blocks do not divide a width. */
    const char *const *candidates;
    bm_scheme (*fit)(bm_scheme scheme, int64_t cols);

    /* Its presets, the default first and NULL past the last; and what one of them gives a matrix. */
    const bm_preset *(*preset_at)(size_t index);
    bm_scheme (*apply_preset)(const bm_preset *preset, const bm_preset_case *matrix);

    /* With a self-describing container, these take the place of `compose` and of a dialect. `admits` fails for a model
     * that it has no description of. `interpret` gives an open store a config and a tokenizer from its metadata. */
    bool (*admits)(const bm_store *store, const bm_family *family, bm_error *err);
    bool (*describe)(const bm_describing *model, bm_metadata *metadata, bm_error *err);
    bool (*interpret)(bm_store *store, const bm_names *family_files, bm_observer *observer, bm_error *err);

    /* Appends the model's chat template, if it has one, for the container's index. False if that cannot state it. */
    bool (*write_chat)(const bm_store *store, const bm_metadata *metadata, bm_text *out);
};

/* NULL past the last one. */
const bm_format *bm_format_at(size_t index);

/* A wrong name is a usage error that lists the choices. */
const bm_format *bm_format_find(const char *name, bm_error *err);

/* The preset of this name in any case, among those of `format` or else of all formats; or NULL. */
const bm_preset *bm_preset_find(const bm_format *format, const char *name);

/* The format whose self-describing files end as `path` does, or NULL. */
const bm_format *bm_format_of_file(const char *path);

/* The format of a self-describing container, or NULL. */
const bm_format *bm_format_of_container(const bm_container *container);

/* The preset that a self-describing store is labelled with, if bitmill has it; otherwise NULL. */
const bm_preset *bm_preset_of_store(const bm_store *store);

/* Calls the `interpret` of the store's format, if it has one. */
bool bm_format_interpret(bm_store *store, const bm_names *family_files, bm_observer *observer, bm_error *err);

/* The format of a model that is not quantized. */
const bm_format *bm_format_of_floats(void);

/* Whether the format has names for this family's tensors. */
bool bm_format_suits(const bm_format *format, const bm_family *family);

/* Whether modules of this kind are ever quantized in the format. */
static inline bool bm_format_reaches(const bm_format *format, const bm_module *module) {
    return module->block || !format->experts_only;
}

/* Removes every format's quantization settings from a config.json, at the top and in its text section. */
void bm_strip_quantization(bm_json *config);

/* The keys under which a config holds such settings, ended by NULL. */
extern const char *const BM_QUANTIZATION_KEYS[];
