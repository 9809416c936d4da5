/* Perl's values. Nothing is converted, and no magic and no overloading runs, so a value that only
 * code could tell is shown as that. */
#include "perl.h"

/* A hash that has shrunk can have many empty buckets. */
enum { MAX_BUCKETS = 4096 };

static void put_scalar(PerlInterpreter *perl, const SV *scalar);

bool is_tied(const SV *container)
{
    return (container->sv_flags & SVs_RMG)
        && (Perl_mg_find(container, PERL_MAGIC_tied) || Perl_mg_find(container, PERL_MAGIC_regdata));
}

SV *fetch_item(PerlInterpreter *perl, SV *hash, const char *key, size_t length)
{
    SV **item = Perl_hv_common(perl, hash, NULL, key, length, 0, HV_FETCH_JUST_SV, NULL, 0);
    return item != NULL ? *item : NULL;
}

static void put_array(PerlInterpreter *perl, enum value_tag tag, const SV *array)
{
    ptrdiff_t count = ((XPVAV *)array->sv_any)->xav_fill + 1;
    begin_container(tag, (uint64_t)count);
    for (ptrdiff_t index = 0; index < count && begin_item(); index++)
        put_scalar(perl, array->svu_array[index]);
    end_container();
}

/* Perl's own iterator would disturb an `each` of the script's. */
static void put_hash(PerlInterpreter *perl, enum value_tag tag, const SV *hash)
{
    const XPVHV *body = hash->sv_any;
    begin_container(tag, body->xhv_keys);
    bool has_room = hash->svu_hash != NULL;
    for (size_t bucket = 0; has_room && bucket <= body->xhv_max && bucket < MAX_BUCKETS; bucket++) {
        for (const HE *entry = hash->svu_hash[bucket]; entry && has_room; entry = entry->hent_next) {
            if (entry->hent_val == &PL_sv_placeholder || entry->hent_hek->hek_len < 0)
                continue;
            has_room = begin_item();
            if (has_room) {
                put_string(TAG_TEXT, entry->hent_hek->hek_key, (size_t)entry->hent_hek->hek_len);
                put_scalar(perl, entry->hent_val);
            }
        }
    }
    end_container();
}

static void put_referent(PerlInterpreter *perl, const SV *target)
{
    bool is_container = type_of(target) == SVt_PVAV || type_of(target) == SVt_PVHV;
    if (!is_container)
        put_opaque(Perl_sv_reftype(perl, target, false), NULL);
    else if (is_tied(target))
        put_literal("<tied>");
    else if (type_of(target) == SVt_PVAV)
        put_array(perl, TAG_LIST, target);
    else
        put_hash(perl, TAG_MAP, target);
}

static void put_reference(PerlInterpreter *perl, const SV *target)
{
    if (!(target->sv_flags & SVs_OBJECT)) {
        put_referent(perl, target);
        return;
    }
    begin_object(Perl_sv_reftype(perl, target, true));
    if (begin_field(""))
        put_referent(perl, target);
    end_container();
}

/* Under `-T` each tainted scalar has magic that runs when it is read, but which leaves its value. */
static bool is_computed(const SV *scalar)
{
    return (scalar->sv_flags & SVs_GMG)
        && (!Perl_mg_find(scalar, PERL_MAGIC_taint) || Perl_mg_find(scalar, PERL_MAGIC_tiedscalar)
            || Perl_mg_find(scalar, PERL_MAGIC_sv));
}

static void put_scalar(PerlInterpreter *perl, const SV *scalar)
{
    /* `@_` does not own its items, so one may have been freed. */
    if (scalar != NULL && (scalar->sv_refcnt == 0 || type_of(scalar) == SVTYPEMASK)) {
        put_omitted();
        return;
    }
    uint32_t flags = scalar != NULL ? scalar->sv_flags : 0;
    const XPVNV *body = scalar != NULL ? scalar->sv_any : NULL;
    if (scalar != NULL && is_computed(scalar))
        put_literal("<magical>");
    else if (flags & SVf_ROK)
        put_reference(perl, scalar->svu_rv);
    else if (flags & SVf_POK)
        put_string(TAG_TEXT, scalar->svu_pv, body->xpv_cur);
    else if ((flags & SVf_IOK) && (flags & SVf_IVisUV))
        put_unsigned((uint64_t)body->xiv_iv);
    else if (flags & SVf_IOK)
        put_signed(body->xiv_iv);
    else if (flags & SVf_NOK)
        put_float(body->xnv_nv);
    else if (flags & SVf_OK)
        put_opaque(Perl_sv_reftype(perl, scalar, false), NULL);
    else
        put_literal("undef");
}

void put_perl_value(PerlInterpreter *perl, const SV *value)
{
    uint32_t type = value != NULL ? type_of(value) : 0;
    if (type != SVt_PVAV && type != SVt_PVHV)
        put_scalar(perl, value);
    else if (is_tied(value))
        put_literal("<tied>");
    else if (type == SVt_PVAV)
        put_array(perl, TAG_TUPLE, value);
    else
        put_hash(perl, TAG_PAIRS, value);
}
