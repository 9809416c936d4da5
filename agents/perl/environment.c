/* Reads of `%ENV`. Perl copies the environment into that at its start, and never calls `getenv`. */
#include "perl.h"

static void report_if_environment(PerlInterpreter *perl, SV *hash, const SV *key)
{
    if (hash == NULL || type_of(hash) != SVt_PVHV || !(hash->sv_flags & SVs_RMG))
        return;
    if (!Perl_mg_find(hash, PERL_MAGIC_env) || is_tied(hash) || !(key->sv_flags & SVf_POK))
        return;
    size_t length = ((XPVNV *)key->sv_any)->xpv_cur;
    const SV *value = fetch_item(perl, hash, key->svu_pv, length);
    bool is_set = value != NULL && (value->sv_flags & SVf_POK);
    report_getenv(key->svu_pv, is_set ? value->svu_pv : NULL);
}

/* An argument of a function could be assigned to, but is mostly read. */
static bool is_assigned(const OP *op)
{
    return (op->op_flags & OPf_MOD) && !(op->op_private & OPpLVAL_DEFER);
}

/* The hash and the key are on the stack. */
void before_hash_element(PerlInterpreter *perl)
{
    if (!is_assigned(perl->Iop))
        report_if_environment(perl, perl->Istack_sp[-1], perl->Istack_sp[0]);
}

void before_exists(PerlInterpreter *perl)
{
    if (!(perl->Iop->op_private & OPpEXISTS_SUB))
        report_if_environment(perl, perl->Istack_sp[-1], perl->Istack_sp[0]);
}

/* Perl compiles `$ENV{NAME}` and `$ENV{$name}` into this op. Its arguments are indexes into the pad. */
void before_multideref(PerlInterpreter *perl)
{
    const size_t *items = FIELD_AT(size_t *, perl->Iop, OP_AUX_OFFSET);
    size_t key_kind = items[0] & MDEREF_INDEX_MASK;
    if ((items[0] & MDEREF_ACTION_MASK) != MDEREF_HV_gvhv_helem || is_assigned(perl->Iop))
        return;
    if (key_kind != MDEREF_INDEX_const && key_kind != MDEREF_INDEX_padsv)
        return;
    const SV *glob = perl->Icurpad[items[1]];
    if (type_of(glob) == SVt_PVGV && glob->svu_gp != NULL)
        report_if_environment(perl, glob->svu_gp->gp_hv, perl->Icurpad[items[2]]);
}
