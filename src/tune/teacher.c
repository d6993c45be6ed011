#include "tune/teacher.h"

bool bm_run_stage_toward(bm_pass *pass, bm_loader *teacher, bm_error *err) {
    if (!teacher->network || teacher->network->stages[pass->stage].layer < 0)
        return bm_pass_run_stage(pass, err);
    bm_pass whole = {teacher, pass->ids, pass->sequences, pass->length, .streams = 1, .stage = pass->stage};
    bool ok = bm_tape_copy(whole.state, pass->state, err) && bm_pass_run_stage(&whole, err) &&
              bm_pass_run_stage(pass, err) && bm_tape_assign(pass->state, whole.state, err);
    bm_pass_end(&whole);
    return ok;
}
