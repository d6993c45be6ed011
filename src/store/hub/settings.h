/* What the environment says about the hub, read as the huggingface_hub package reads it. */
#pragma once

#include "base/memory.h"

typedef struct bm_hub_settings {
    const char *endpoint;                              /* with no final slash */
    const char *token;                                 /* NULL if there is none */
    const char *cache;                                 /* NULL if the user has no home */
    const char *certificate_file, *certificate_folder; /* NULL for libcurl's own */
    const char *plain_proxy; /* from HTTP_PROXY, which libcurl reads in lower case only; or NULL */
    bool offline;
    bool no_links;    /* a snapshot holds its files themselves */
    double timeout;   /* the most seconds to wait for a silent connection */
    int64_t retries;  /* of a request that brings nothing */
    bool is_data_set; /* what is asked for is no model; the caller sets it */
} bm_hub_settings;

/* The strings live in `arena`. */
bool bm_hub_settings_read(bm_hub_settings *settings, bm_arena *arena, bm_error *err);
