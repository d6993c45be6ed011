/* One HTTP request and its answer, with no redirect followed and nothing tried again. */
#pragma once

#include "base/observer.h"
#include "store/hub/libcurl.h"
#include "store/hub/settings.h"

/* What is wanted: either a document of unknown length, or a part of a file of known size. */
typedef struct bm_wanted {
    bm_text *document;
    char *data;
    int64_t offset, bytes, size;
    const char *commit; /* that the file must come from, if the server names one */
} bm_wanted;

typedef struct bm_exchange {
    const bm_curl *curl;
    const bm_hub_settings *settings;
    const char *url;
    bm_wanted wanted;
    double patience; /* seconds of near silence after which to hang up */
    const atomic_bool *stop[2];

    long status;       /* 0 if no answer came */
    int64_t received;  /* sound bytes at the start of `wanted.data`, even after a fault */
    char fault[400];   /* why an answer that looked good was not, or none came; otherwise empty */
    bool final;        /* trying again would not help */
    double wait;       /* the seconds that the server asked for; negative if it did not */
    char code[64];     /* the hub's X-Error-Code */
    char message[256]; /* the hub's X-Error-Message */
    bm_text next;      /* a redirect's target, or a listing's next page; the caller frees it */
} bm_exchange;

void bm_exchange_run(bm_exchange *exchange, CURL *handle);

bool bm_exchange_is_stopped(const bm_exchange *exchange);

/* Whether `url` has the scheme, host and port of the hub. Only those get the token. */
bool bm_is_on_hub(const bm_hub_settings *settings, const char *url);
