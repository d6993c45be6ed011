/* The fuzzer runs in a folder that holds the fixtures of seeds.py. An input is one byte, which picks one of the
 * target's jobs, and then an archive, which is unpacked into ./in. */
#pragma once

#include "base/text.h"

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define REQUIRE(condition) ((condition) ? (void)0 : broken(#condition, __FILE__, __LINE__))

static inline _Noreturn void broken(const char *condition, const char *file, int line) {
    fprintf(stderr, "%s:%d: this does not hold: %s\n", file, line, condition);
    abort();
}

/* ---- archive.c ---- */

/* Each file of an archive is "\n\f", a letter, its name, "\n" and its contents. The letter says how they are written,
 * so that lengths, offsets and checksums can stay right while the fuzzer changes the rest:
 *
 *     r  as they are
 *     s  the JSON of a safetensors header, which gets its length before it and room for its tensors after it
 *     t  a safetensors file from lines of `NAME DTYPE SIZE... [= HEX...]`, and a line `{...}` of metadata. The
 *        elements' bits after `=` each fill an equal stretch of the tensor
 *     z  a number, for as many zero bytes
 *     j  a journal's lines, which get their slots and checksums
 *
 * Gives whether the files are small enough to be read through. */
bool unpack_archive(const uint8_t *data, size_t size);

/* ---- mutator.c ---- */

void load_words(const char *path);

/* Unless the pattern is empty, each input is one of its files with a few changes, in the same order on every run. */
void load_script(const char *pattern);

/* ---- targets.c ---- */

typedef struct fuzz_job {
    const char *words; /* as for call_words */
    bool reads_weights;
    void (*run)(void); /* in place of `words`, for a parser that is much quicker alone */
} fuzz_job;

typedef struct fuzz_target {
    const char *name;
    const fuzz_job *jobs;
    size_t job_count;
} fuzz_target;

extern bool verbose; /* print each job and its outcome */

const fuzz_target *find_target(const char *name);
void run_job(const fuzz_job *job);

/* ---- libFuzzer's ---- */

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed);
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t capacity);
