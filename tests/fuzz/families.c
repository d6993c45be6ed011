/* Reading the built-in families and compiling their expressions would take most of every run. So the linker sends the
 * library's calls here, and each known family is made once. */
#include "model/family.h"

#include "base/sizes.h"

/* NOLINTBEGIN(*-reserved-identifier,cert-dcl*,*-internal-linkage): the linker's names */
bm_family *__real_bm_family_for(const bm_json *config, const bm_names *files, bm_error *err);
bm_family *__wrap_bm_family_for(const bm_json *config, const bm_names *files, bm_error *err);
void __real_bm_family_free(bm_family *family);
void __wrap_bm_family_free(bm_family *family);

static struct {
    bm_name type;
    bm_family *family;
} kept[64];
static size_t kept_count;

bm_family *__wrap_bm_family_for(const bm_json *config, const bm_names *files, bm_error *err) {
    const char *type = bm_json_get_string(config, "model_type");
    bool plain = type && bm_text_config(config) == config && !(files && files->count);
    for (size_t i = 0; plain && i < kept_count; i++)
        if (bm_equal(kept[i].type.text, type))
            return kept[i].family;
    bm_family *family = __real_bm_family_for(config, files, err);
    if (plain && family && family->known && kept_count < BM_COUNT(kept)) {
        kept[kept_count].type = bm_name_of("%s", type);
        kept[kept_count++].family = family;
    }
    return family;
}

void __wrap_bm_family_free(bm_family *family) {
    for (size_t i = 0; i < kept_count; i++)
        if (kept[i].family == family)
            return;
    __real_bm_family_free(family);
}
/* NOLINTEND(*-reserved-identifier,cert-dcl*,*-internal-linkage) */
