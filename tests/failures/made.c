#define _GNU_SOURCE /* NOLINT(*-reserved-identifier,cert-dcl*) */
#include "made.h"

#include <fcntl.h>
#include <ftw.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MOST_ENTRIES = 64, MOST_BYTES = 16 << 20, OPEN_FOLDERS = 8 };

typedef struct {
    char path[256];
    char link[32]; /* a second name, outside the folder; empty for a folder */
    char *data;
    size_t bytes;
} entry;

static entry entries[MOST_ENTRIES];
static int count;
static char contents[MOST_BYTES];
static size_t used;

static void insist(bool done) {
    if (!done)
        abort();
}

static int remove_within(const char *path, const struct stat *facts, int type, struct FTW *place) {
    (void)facts, (void)type;
    return place->level ? remove(path) : 0;
}

/* Listing is avoided where it can be, since a sanitizer holds on to its buffer, and every fork then takes longer. */
void clear_made(void) {
    if (rmdir("made") == 0 || nftw("made", remove_within, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS) != 0)
        insist(mkdir("made", 0777) == 0);
}

static int remember(const char *path, const struct stat *facts, int type, struct FTW *place) {
    if (!place->level)
        return 0;
    insist(count < MOST_ENTRIES);
    entry *e = &entries[count++];
    *e = (entry){.data = contents + used, .bytes = type == FTW_F ? (size_t)facts->st_size : 0};
    snprintf(e->path, sizeof e->path, "%s", path);
    if (type != FTW_F)
        return 0;
    snprintf(e->link, sizeof e->link, "remembered-%d", count);
    insist((used += e->bytes) <= MOST_BYTES && link(path, e->link) == 0);
    const int file = open(path, O_RDONLY);
    insist(file >= 0 && read(file, e->data, e->bytes) == (ssize_t)e->bytes);
    return close(file);
}

void remember_made(void) {
    for (; count; count--)
        unlink(entries[count - 1].link);
    used = 0;
    insist(nftw("made", remember, OPEN_FOLDERS, FTW_PHYS) == 0);
}

void restore_made(void) {
    clear_made();
    for (const entry *e = entries; e < entries + count; e++) {
        insist((*e->link ? link(e->link, e->path) : mkdir(e->path, 0777)) == 0);
        const int file = *e->link ? open(e->path, O_WRONLY | O_TRUNC) : -1;
        insist(!*e->link || (file >= 0 && write(file, e->data, e->bytes) == (ssize_t)e->bytes && close(file) == 0));
    }
}
