#include "base/error.h"

#include "base/cap.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local bool shortage;
static _Thread_local char blamed[512]; /* empty if it was memory */

void bm_shortage_set(bool short_of_memory) {
    shortage = short_of_memory;
    if (!shortage)
        *blamed = '\0';
}

bool bm_shortage(void) {
    return shortage;
}

void bm_shortage_blame(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(blamed, sizeof blamed, format, arguments);
    va_end(arguments);
    shortage = true;
}

bool bm_shortage_check(bm_error *err) {
    return !shortage || (*blamed ? bm_fail(err, BITMILL_ERROR_INPUT, "%s", blamed) : bm_fail_memory(err));
}

void bm_error_set_memory(bm_error *err) {
    shortage = true;
    if (!bm_cap_explain(err))
        bm_error_set(err, BITMILL_ERROR_MEMORY, "out of memory; close other programs or lower --memory");
}

static void append(bm_error *err, const char *separator, const char *text) {
    size_t used = strlen(err->message);
    snprintf(err->message + used, sizeof err->message - used, "%s%s", separator, text);
}

void bm_error_set(bm_error *err, bitmill_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(err->message, sizeof err->message, format, arguments);
    va_end(arguments);
    err->status = status;
}

void bm_error_set_system(bm_error *err, int errno_value, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(err->message, sizeof err->message, format, arguments);
    va_end(arguments);
    err->status = errno_value == ENOMEM ? BITMILL_ERROR_MEMORY : BITMILL_ERROR_IO;
    shortage |= errno_value == ENOMEM;

    char cause[256] = "unknown error";
    strerror_r(errno_value, cause, sizeof cause);
    append(err, ": ", cause);
    if (errno_value == ENOSPC || errno_value == EDQUOT)
        append(err, "; ", "the disk is full: free some space or write elsewhere");
}

void bm_error_prefix(bm_error *err, const char *format, ...) {
    bm_error inner = *err;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(err->message, sizeof err->message, format, arguments);
    va_end(arguments);
    append(err, ": ", inner.message);
}
