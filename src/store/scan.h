/* Reads a table of tensors with a JSON cursor, and words its faults. Anything but plain strings and counts goes to the
 * JSON library. After the first fault every call does nothing, so callers check `failed` once. */
#pragma once

#include "base/json_cursor.h"

typedef struct bm_scan {
    bm_span text, rest;
    const char *path; /* for messages */
    bm_error *err;
    bool failed;
    bool first;          /* nothing has been read from the container that was just opened */
    bm_text key, string; /* the last of each */
} bm_scan;

bm_scan bm_scan_start(bm_span text, const char *path, bm_error *err);

/* for (bm_scan_open(scan, '{'); bm_scan_member(scan);) { read one value } */
void bm_scan_open(bm_scan *scan, char bracket);
bool bm_scan_member(bm_scan *scan);
bool bm_scan_item(bm_scan *scan);

bool bm_scan_key_is(const bm_scan *scan, const char *key);

/* Valid until the next string. */
const char *bm_scan_string(bm_scan *scan);

/* An integer from 0 to 2^63 - 1. */
int64_t bm_scan_count(bm_scan *scan);

/* Any value, as a tree that the caller owns. */
bm_json *bm_scan_value(bm_scan *scan);
void bm_scan_skip(bm_scan *scan);

/* For a fault of meaning: the message is "<path>: " and then this. */
void bm_scan_fail(bm_scan *scan, const char *format, ...) BM_PRINTF(2);

/* Checks that only white space is left, releases the buffers and tells whether all went well. */
bool bm_scan_finish(bm_scan *scan);
