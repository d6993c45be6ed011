#include "engine/carry.h"

#include "engine/ops/ops.h"

static int place_of(const bm_carry *carry, const char *owner, int slot) {
    int at = 0;
    while (at < carry->count && !(bm_equal(carry->items[at].owner, owner) && carry->items[at].slot == slot))
        at++;
    return at;
}

void bm_carry_put(bm_builder *b, bm_carried item) {
    bm_carry *carry = b->carry;
    int at = place_of(carry, item.owner, item.slot);
    if (!bm_insist(b, at < BM_MOST_CARRIED, "its layers borrow more than %d values at once", BM_MOST_CARRIED))
        return;
    carry->items[at] = item;
    carry->count += at == carry->count;
}

bm_value bm_carry_get(bm_builder *b, const char *owner, int slot, int64_t width) {
    const bm_carry *carry = b->carry;
    int at = place_of(carry, owner, slot);
    bool found = at < carry->count && carry->items[at].value.width == width;
    bm_insist(b, found,
              "layer %d borrows from an earlier layer of the kind \"%s\" and of its own sizes, and there is none",
              b->layer, owner);
    return found ? carry->items[at].value : (bm_value){BM_STAGE_INPUT, width};
}

bm_value bm_carry_unpack(bm_builder *b, bm_value state) {
    bm_carry *carry = b->carry;
    int64_t first = b->network->residual_width;
    for (bm_carried *item = carry->items; item < carry->items + carry->count; item++) {
        item->value = bm_slice(b, state, first, item->value.width);
        first += item->value.width;
    }
    return carry->count ? bm_slice(b, state, 0, b->network->residual_width) : state;
}

bm_value bm_carry_pack(bm_builder *b, bm_value residual) {
    bm_carry *carry = b->carry;
    int kept = 0;
    for (int i = 0; i < carry->count; i++)
        if (carry->items[i].until > b->layer) {
            residual = bm_join(b, residual, carry->items[i].value);
            carry->items[kept++] = carry->items[i];
        }
    carry->count = kept;
    return residual;
}
