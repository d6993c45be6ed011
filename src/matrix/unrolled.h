/* In place of `for`, where the count is a constant once its function is inlined, so that arrays stay in registers.
 * Given a number, Clang unrolls by that before it inlines, and leaves a loop. */
#pragma once

#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)") for
#else
#define UNROLLED _Pragma("GCC unroll 24") for
#endif
