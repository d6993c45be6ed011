/* A model card's YAML front matter, from which a hub takes the model's library, tags, parent and scores. */
#pragma once

#include "report/excerpt.h"

/* What the front matter must say of an output. */
typedef struct bm_card_facts {
    const char *base; /* the source's label; it becomes `base_model` if it is a name on a hub */
    bool quantized;
    const char *library; /* its `library_name` and tag, if transformers is not what loads it; otherwise NULL */
    const char *container;
} bm_card_facts;

/* Gives the lines between the fences and takes the front matter off `text`; or a span of NULLs. */
bm_excerpt bm_front_matter_take(bm_excerpt *text);

/* Appends the source's `matter` between fences, less what is true only of the source and with the `facts`. All else
 * stays byte for byte, unless it is JSON. False if it is in a form that cannot be edited, and was appended as it is. */
bool bm_front_matter_append(bm_excerpt matter, const bm_card_facts *facts, bm_text *out);
