/* What the machine offers this process, container limits included. */
#pragma once

#include <stdint.h>

int bm_usable_cores(void);
int64_t bm_available_memory(void);

/* This process's resident bytes: now, and at most so far. */
int64_t bm_resident_memory(void);
int64_t bm_peak_memory(void);

/* Hands freed memory back to the system, so that the resident figure counts only what is in use. */
void bm_trim_memory(void);

/* Asks for huge pages under a large block that is about to be touched all over, where the system has to be asked. */
void bm_advise_huge_pages(void *memory, int64_t bytes);

/* Lifts the soft limit on open files as far as needed and allowed: a checkpoint can have hundreds of shards. */
void bm_allow_open_files(int64_t count);

/* From an arbitrary start, and never going back. */
double bm_seconds(void);
