/* The folder ./made, where a job writes. These run in the middle of the library's calls, and so make none. They abort
 * if they fail. */
#pragma once

void clear_made(void);

/* Remembers its files. Restoring gives each its name and its bytes again, and whoever has one open keeps it. */
void remember_made(void);
void restore_made(void);
