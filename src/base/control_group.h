/* The limits that Linux's control groups, of version 1 or 2, put on this process: the least of its own group's and of
 * those above it, or INT64_MAX. `root` goes before /proc and /sys, and is "" but in tests. */
#pragma once

#include <stdint.h>

int64_t bm_group_memory(const char *root);
int64_t bm_group_cores(const char *root);
