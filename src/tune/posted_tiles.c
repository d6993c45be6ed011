/* A letter has a tile's memory up to its scratch, and there its tensor scale. */
#include "tune/posted_tiles.h"

#include <string.h>

bool bm_post_tile(const bm_tuning_job *job, const bm_step *step, const bm_operand *matrix, bm_tile *tile, float *values,
                  bm_error *err) {
    const bm_linear *linear = bm_expert_linears(step, matrix->expert);
    while (linear->matrix != matrix)
        linear++;
    memcpy(tile->scratch, &tile->tensor_scale, sizeof(float));
    const bm_letter letter = {BM_LETTER_TILE, linear - step->linears,
                              .bytes = (uint8_t *)tile->scratch - tile->codes + (int64_t)sizeof(float),
                              .room = bm_tile_bytes(tile->grid, tile->rows, tile->cols)};
    return bm_team_post(job->machine->team, letter, tile->codes, err) &&
           bm_tuned_tiles_foresee(job->tuned_tiles, matrix->weight, matrix->expert, matrix->first_row, tile, values,
                                  err);
}

bool bm_receive_tile(const bm_tuning_job *job, const bm_step *step, const bm_letter *letter, void *data,
                     bm_error *err) {
    const bm_operand *matrix = step->linears[letter->item].matrix;
    const bm_grid *grid = bm_tuning_grid(job, matrix);
    bm_tile tile = bm_tile_at(data, grid, matrix->rows, matrix->cols);
    memcpy(&tile.tensor_scale, tile.scratch, sizeof(float));
    bm_tuned_tiles_count_rows(job->tuned_tiles, matrix->weight, matrix->expert, matrix->first_row, matrix->rows);
    return bm_tuned_tiles_put(job->tuned_tiles, matrix->weight, matrix->expert, matrix->first_row, &tile, err);
}
