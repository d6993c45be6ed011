/* Files for installation, made from the tables of commands and options when the project is built. */
#pragma once

#include "../commands.h"

#include <stdio.h>

void describe_manual(FILE *out);
void describe_bash(FILE *out);
void describe_zsh(FILE *out);
void describe_fish(FILE *out);
