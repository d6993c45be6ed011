/* Lists of layer or expert numbers as people write them: "0-3,7,31-28". */
#pragma once

#include "base/memory.h"
#include "base/text.h"

typedef BM_LIST(int32_t) bm_numbers;

/* Appends the numbers in the order written; a range may count down. */
bool bm_numbers_parse(const char *text, size_t length, bm_numbers *numbers, bm_error *err);
void bm_numbers_show(const bm_numbers *numbers, bm_text *out);

bool bm_numbers_add(bm_numbers *numbers, int32_t number, bm_error *err);
bool bm_numbers_have(const bm_numbers *numbers, int32_t number);
