/* bitmill_describe manual|bash|zsh|fish FILE */
#include "describe.h"

#include <string.h>

static const struct {
    const char *name;
    void (*write)(FILE *out);
} KINDS[] = {{"manual", describe_manual}, {"bash", describe_bash}, {"zsh", describe_zsh}, {"fish", describe_fish}};

int main(int argc, char **argv) {
    for (size_t i = 0; argc == 3 && i < sizeof KINDS / sizeof *KINDS; i++) {
        if (strcmp(argv[1], KINDS[i].name) != 0)
            continue;
        FILE *out = fopen(argv[2], "w");
        if (out)
            KINDS[i].write(out);
        bool written = out && !ferror(out);
        if (out && fclose(out) == 0 && written)
            return 0;
        perror(argv[2]);
        return 1;
    }
    fputs("usage: bitmill_describe manual|bash|zsh|fish FILE\n", stderr);
    return 2;
}
