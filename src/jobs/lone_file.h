/* An output that is one file. It is made in a folder beside its place, FILE.partial, as any output is made in its
 * folder: so it has a journal and can be resumed or made in parts. Once checked, it takes its name in one step.
 * Its splits, if it has any, and Ollama's FILE.Modelfile go beside that place. */
#pragma once

#include "jobs/planning.h"

/* If the output names such a file of the plan's format, checks its place and turns the call to that folder. */
bool bm_lone_file_begin(bm_call *call, bm_planning *planning, bm_arena *arena, bm_error *err);

/* Checks the places of the planned files. */
bool bm_lone_file_check(const bm_call *call, const bm_plan *plan, bm_error *err);

/* Does nothing unless the call has completed a lone file. */
bool bm_lone_file_finish(const bm_call *call, bm_error *err);

/* The output as it is opened: a self-describing container's first file, or else the folder. */
const char *bm_call_written(const bm_call *call);

/* The part of bm_lone_file_begin that decides the plan, and touches no file. */
bool bm_lone_file_name(const bm_call *call, bm_plan_options *plan_options, bm_arena *arena, bm_error *err);
