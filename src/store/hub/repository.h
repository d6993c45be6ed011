/* A model or a data set on a hub, pinned to one commit: its files, and their places in the Hugging Face cache. */
#pragma once

#include "base/file.h"
#include "base/map.h"
#include "store/hub/client.h"

typedef struct bm_hub_file {
    const char *name;
    const char *blob; /* its name in the cache, in hexadecimal; NULL if the hub gave none */
    bool has_sha256;  /* `blob` is the SHA-256 of its contents */
    bm_remote remote;
} bm_hub_file;

typedef struct bm_repository {
    const char *name, *revision; /* "owner/model" and "main" */
    const char *commit;
    bm_hub_settings settings;
    const char *entry;    /* its folder in the cache, which need not exist; NULL if there is no cache */
    const char *snapshot; /* the commit's folder within `entry` */
    bm_client *client;    /* NULL when offline: the snapshot is then all there is, and `files` is empty */
    bm_observer *observer;
    BM_LIST(bm_hub_file) files;
    bm_map by_name;
    bm_arena arena;
} bm_repository;

/* Whether `path` reads as owner/model[@revision]. */
bool bm_is_hub_name(const char *path);

bm_repository *bm_repository_open(const char *path, bm_observer *observer, bm_error *err);
bm_repository *bm_repository_open_data_set(const char *path, bm_observer *observer, bm_error *err);
void bm_repository_close(bm_repository *repository);

/* NULL when absent. */
bm_hub_file *bm_repository_find(const bm_repository *repository, const char *name);

/* Appends the path of a whole copy in the cache, if there is one. */
bool bm_repository_cached(const bm_repository *repository, const bm_hub_file *file, bm_text *path);
