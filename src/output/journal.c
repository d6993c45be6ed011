#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): for F_OFD_SETLK */
#include "output/journal.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>
#include <xxhash.h>

/* These locks belong to the open file, so they also keep apart two jobs of one process. */
#ifndef F_OFD_SETLK
#define F_OFD_SETLK F_SETLK
#define F_OFD_SETLKW F_SETLKW
#endif

/* A line fits in one sector. Slots lie a largest page apart, so that no machine ever writes back another's. */
enum { VERSION = 1, LINE_BYTES = 512, SLOT_BYTES = 65536, CHECK_DIGITS = 16, WORST_FIDELITY = 3, NUMBER_BYTES = 22 };

static const char MAGIC[] = "bitmill-journal ";

/* Slot 0 is the header's. False if another run holds any; a file system without locks cannot say so. */
static bool lock(const bm_file *journal, int command, short type, int first, int last) {
    struct flock range = {.l_type = type,
                          .l_whence = SEEK_SET,
                          .l_start = (off_t)first * SLOT_BYTES,
                          .l_len = (off_t)(last - first + 1) * SLOT_BYTES};
    return fcntl(journal->descriptor, command, &range) == 0 || (errno != EAGAIN && errno != EACCES && errno != EINTR);
}

bool bm_file_is_in_place(const bm_file *file) {
    struct stat opened, named;
    return fstat(file->descriptor, &opened) == 0 && stat(file->path, &named) == 0 && opened.st_ino == named.st_ino;
}

bool bm_journal_acquire(const bm_file *journal, bool *gone, bm_error *err) {
    while (!lock(journal, F_OFD_SETLKW, F_WRLCK, 0, 0))
        if (errno != EINTR)
            return bm_fail_system(err, errno, "%s: cannot lock", journal->path);
    *gone = !bm_file_is_in_place(journal);
    return true;
}

bool bm_journal_open(bm_file *journal, const char *path, bm_error *err) {
    bool gone = false;
    return bm_file_open_shared(journal, path, err) && bm_journal_acquire(journal, &gone, err) &&
           (!gone || bm_fail(err, BITMILL_ERROR_IO,
                             "%s: another bitmill has just finished with this folder; look at what it left", path));
}

void bm_journal_release(const bm_file *journal) {
    lock(journal, F_OFD_SETLK, F_UNLCK, 0, 0);
}

bool bm_journal_claim(const bm_file *journal, int first, int last) {
    return lock(journal, F_OFD_SETLK, F_WRLCK, first + 1, last + 1);
}

void bm_journal_unclaim(const bm_file *journal, int first, int last) {
    lock(journal, F_OFD_SETLK, F_UNLCK, first + 1, last + 1);
}

typedef struct line {
    char text[LINE_BYTES + 1];
} line;

static uint64_t checksum(const char *text, size_t length) {
    return XXH3_64bits(text, length);
}

static bool write_line(const bm_file *journal, int slot, line words, bm_error *err) {
    size_t length = strlen(words.text);
    memset(words.text + length, 0, sizeof words.text - length);
    snprintf(words.text + length, sizeof words.text - length, " %016" PRIx64 "\n", checksum(words.text, length));
    return bm_file_write(journal, (int64_t)slot * SLOT_BYTES, words.text, LINE_BYTES, err) &&
           bm_file_sync(journal, err);
}

/* Gives the line as it is, and in `*sound` whether its checksum holds. */
static bool read_line(const bm_file *journal, int slot, line *words, bool *sound, bm_error *err) {
    *words = (line){{0}};
    if (pread(journal->descriptor, words->text, LINE_BYTES, (off_t)slot * SLOT_BYTES) < 0)
        return bm_fail_system(err, errno, "%s: cannot read", journal->path);
    const char *check = strrchr(words->text, ' ');
    *sound = check && strlen(check) == CHECK_DIGITS + 2 &&
             strtoull(check, NULL, 16) == checksum(words->text, (size_t)(check - words->text));
    return true;
}

static void take_word(char **at, char *word, size_t size) {
    *at += strspn(*at, " ");
    size_t length = strcspn(*at, " ");
    snprintf(word, size, "%.*s", (int)length, *at);
    *at += length;
}

bool bm_journal_read_header(const bm_file *journal, bm_journal_header *header, bm_error *err) {
    line words;
    bool sound = false;
    *header = (bm_journal_header){0};
    if (!read_line(journal, 0, &words, &sound, err))
        return false;
    char *at = words.text + strlen(MAGIC);
    long version = bm_starts_with(words.text, MAGIC) ? strtol(at, &at, 10) : 0;
    if (version > VERSION)
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "%s is of version %ld, from a later bitmill; go on with that one, or remove the folder",
                       journal->path, version);
    if (!sound || version != VERSION)
        return true;
    take_word(&at, header->job.text, sizeof header->job.text);
    long parts = strtol(at, &at, 10);
    header->start = strtoull(at, &at, 16);
    take_word(&at, header->commit, sizeof header->commit);
    char edition[CHECK_DIGITS + 2];
    take_word(&at, edition, sizeof edition); /* the first wrote none, so this is its checksum, which ends the line */
    header->edition = *at == ' ' ? (int)strtol(edition, NULL, 10) : 1;
    if (bm_equal(header->commit, "-"))
        *header->commit = '\0';
    header->parts = parts > 0 && parts <= BM_MOST_PARTS ? (int)parts : 0;
    return true;
}

bool bm_journal_clear(const bm_file *journal, bm_error *err) {
    return (ftruncate(journal->descriptor, 0) == 0 || bm_fail_system(err, errno, "%s: cannot write", journal->path)) &&
           bm_file_sync(journal, err);
}

bool bm_journal_write_header(const bm_file *journal, bm_journal_header *header, bm_error *err) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    const int64_t moment[] = {now.tv_sec, now.tv_nsec, getpid()};
    header->start = XXH3_64bits(moment, sizeof moment);
    line words;
    snprintf(words.text, sizeof words.text, "%s%d %s %d %016" PRIx64 " %s %d", MAGIC, VERSION, header->job.text,
             header->parts, header->start, *header->commit ? header->commit : "-", header->edition);
    return write_line(journal, 0, words, err);
}

static int lanes_in_use(const bm_progress_record *record) {
    int lanes = BM_LANES;
    while (lanes && !record->rows[lanes - 1])
        lanes--;
    return lanes;
}

bool bm_progress_is_begun(const bm_progress_record *record) {
    return lanes_in_use(record) || record->layers || record->done;
}

static bool is_possible(const bm_progress_record *record) {
    bool possible = record->layers >= 0 && record->fidelity >= 0 && record->fidelity <= WORST_FIDELITY;
    for (int lane = 0; lane < BM_LANES; lane++)
        possible &= record->rows[lane] >= 0 && record->rows[lane] <= INT64_MAX / 2;
    return possible;
}

bool bm_journal_read(const bm_file *journal, const bm_journal_header *header, int part, bm_progress_record *record,
                     bm_error *err) {
    line words;
    bool sound = false;
    *record = (bm_progress_record){0};
    if (!read_line(journal, part + 1, &words, &sound, err))
        return false;
    char *at = words.text;
    if (sound)
        *strrchr(at, ' ') = '\0'; /* or the checksum would pass for a field that the line leaves out */
    if (sound && strtoull(at, &at, 16) == header->start) {
        record->source.place = strtoull(at, &at, 16);
        record->source.state = strtoull(at, &at, 16);
        for (int lane = 0; lane < BM_LANES && (!lane || *at == ','); lane++)
            record->rows[lane] = strtoll(at + 1, &at, 10);
        record->layers = strtoll(at, &at, 10);
        record->fidelity = (int)strtol(at, &at, 10);
        char status[8];
        take_word(&at, status, sizeof status);
        record->done = bm_equal(status, "done");
        record->source.stamp = strtoull(at, &at, 16);
        record->source.content = strtoull(at, &at, 16);
    }
    if (!is_possible(record))
        *record = (bm_progress_record){0};
    return true;
}

bool bm_journal_write(const bm_file *journal, const bm_journal_header *header, int part,
                      const bm_progress_record *record, bm_error *err) {
    line words;
    char rows[BM_LANES * NUMBER_BYTES] = "0";
    for (int lane = 0, length = 0; lane < lanes_in_use(record); lane++)
        length += snprintf(rows + length, NUMBER_BYTES, "%s%" PRId64, lane ? "," : "", record->rows[lane]);
    snprintf(words.text, sizeof words.text,
             "%016" PRIx64 " %016" PRIx64 " %016" PRIx64 " %s %" PRId64 " %d %s %016" PRIx64 " %016" PRIx64,
             header->start, record->source.place, record->source.state, rows, record->layers, record->fidelity,
             record->done ? "done" : "going", record->source.stamp, record->source.content);
    return write_line(journal, part + 1, words, err);
}
