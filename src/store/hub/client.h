/* Requests to a hub that see it through: redirects, waits and retries, over connections that threads share. */
#pragma once

#include "base/observer.h"
#include "store/hub/settings.h"

typedef struct bm_client bm_client;

enum { BM_MOST_CONNECTIONS = 16 };

/* Both arguments outlive the client. */
bm_client *bm_client_new(const bm_hub_settings *settings, bm_observer *observer, bm_error *err);
void bm_client_free(bm_client *client);

/* Makes requests, now and later, fail soon. */
void bm_client_stop(bm_client *client);

/* Closes idle connections beyond `count`, and opens no more than that from now on. */
void bm_client_limit(bm_client *client, int count);

/* A document of the hub's API. If `next_page` is not NULL, it gets the address of the next page, or stays empty.
 * A hub that cannot be reached is BITMILL_ERROR_IO; one that refuses, BITMILL_ERROR_INPUT. */
bool bm_client_get(bm_client *client, const char *url, int64_t retries, bm_text *document, bm_text *next_page,
                   bm_error *err);

bool bm_client_token_was_refused(const bm_client *client);

/* A file on the hub. */
typedef struct bm_remote {
    bm_client *client;
    const char *url, *commit;
    int64_t size;
    bm_text location; /* where `url` last led, used until it fails: the hub rations redirects. Guarded by the client. */
} bm_remote;

bool bm_remote_read(bm_remote *remote, int64_t offset, void *data, int64_t bytes, bm_error *err);
