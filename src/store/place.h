/* Where a checkpoint's files are, and how to read them. Names are relative to the checkpoint and never leave it. */
#pragma once

#include "base/file.h"
#include "base/observer.h"

/* A side file that was made from a self-describing container's header. */
typedef struct bm_embedded_file {
    const char *name; /* static */
    bm_text text;
} bm_embedded_file;

typedef struct bm_place {
    const char *label;                /* what messages put before a file's name */
    const char *folder;               /* NULL unless all the files are on this machine */
    struct bm_repository *repository; /* NULL unless the model was given by its name on a hub */
    const char *hub_name, *commit;    /* of such a model: "owner/model", and the one commit that is read */
    const char *only;                 /* the file's name, if one file was given in place of its folder */
    const char *wanted;               /* on a hub, the name or the type of one GGUF file among many; or NULL */
    bm_names names;                   /* of the top-level entries but folders, sorted bytewise */
    bm_names folders;                 /* of the top-level folders */
    const char *only_ending; /* if not NULL, of the files that end otherwise, only `names` are part of the checkpoint */
    BM_LIST(bm_embedded_file) embedded;
    bm_arena arena;
} bm_place;

/* `path` is a folder, a file or, if it is neither, a hub name, which may go on with ":TYPE" or a GGUF file's name.
 * Close the place whatever the outcome. */
bool bm_place_open(bm_place *place, const char *path, bm_observer *observer, bm_error *err);
void bm_place_close(bm_place *place);

/* The folder that nothing may be written into: the model's, or its entry in a hub's cache. NULL if it has neither. */
const char *bm_place_home(const bm_place *place);

/* True for a broken link too, so that opening it says what is wrong. */
bool bm_place_has(const bm_place *place, const char *name);

/* Leaves of the files beside a self-describing model only a card and a licence, and not even those if it is one local
 * file among whatever others. */
void bm_place_isolate(bm_place *place, const char *ending);

/* Adds an embedded file, and gives its text to fill. */
bm_text *bm_place_embed(bm_place *place, const char *name, bm_error *err);

/* An open file of a checkpoint, for any number of threads. Zero-initialised means closed. */
typedef struct bm_input {
    char *path;       /* for messages */
    const char *name; /* the end of `path` */
    int64_t size;
    bm_file local;
    struct bm_remote *remote; /* NULL for a file on this machine, as in a hub's cache */
    char *cached_path;
    const char *embedded; /* its bytes, if it is such a file; the place owns them */
} bm_input;

bool bm_input_open(bm_input *input, const bm_place *place, const char *name, bm_error *err);
bool bm_input_read(const bm_input *input, int64_t offset, void *data, int64_t bytes, bm_error *err);
void bm_input_close(bm_input *input);

/* Whether the two hold the same bytes. */
bool bm_inputs_compare(const bm_input *a, const bm_input *b, bool *equal, bm_error *err);

/* Appends all of a text file as UTF-8, as bm_read_text does. */
bool bm_input_read_text(const bm_input *input, int64_t limit, bm_text *text, bm_error *err);

/* Fails if Git left a pointer in place of the file. */
bool bm_input_refuse_pointer(const bm_input *input, bm_error *err);
