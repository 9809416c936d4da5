/* What the agent uses of Perl 5.32 to 5.36, built with threads. The names are Perl's own, and a
 * structure ends after the last field that we need. */
#pragma once

#include "../agent.h"

typedef struct sv SV;
typedef struct op OP;

typedef struct {
    uint32_t hek_hash;
    /* Negative if the key is a scalar, as in a tied hash. */
    int32_t hek_len;
    char hek_key[];
} HEK;

typedef struct he {
    struct he *hent_next;
    HEK *hent_hek;
    SV *hent_val;
} HE;

typedef struct {
    SV *gp_sv;
    void *unused[3];
    SV *gp_hv;
    SV *gp_av;
} GP;

/* A scalar, an array, a hash, a glob or a function. */
struct sv {
    /* One of the bodies below. Perl allocates only the part of it that the type uses. */
    void *sv_any;
    uint32_t sv_refcnt;
    uint32_t sv_flags;
    union {
        char *svu_pv;
        SV *svu_rv;
        SV **svu_array;
        HE **svu_hash;
        GP *svu_gp;
    };
};

typedef struct {
    void *unused[2];
    size_t xpv_cur;
    size_t xpv_len;
    int64_t xiv_iv;
    double xnv_nv;
} XPVNV;

typedef struct {
    void *unused[2];
    ptrdiff_t xav_fill;
} XPVAV;

typedef struct {
    void *unused[2];
    size_t xhv_keys;
    size_t xhv_max;
} XPVHV;

typedef struct {
    /* With its sigil. Null for a temporary. */
    char *xpadn_pv;
    /* Set for a variable that `our` declares. */
    SV *xpadn_ourstash;
    void *xpadn_type;
    /* It is in scope in the statements whose `cop_seq` is above the first and up to the second. */
    uint32_t xpadn_low;
    uint32_t xpadn_high;
    uint32_t xpadn_refcnt;
    int xpadn_gen;
    uint8_t xpadn_len;
    uint8_t xpadn_flags;
} PADNAME;
enum { PADNAMEt_OUTER = 1 };
#define PERL_PADSEQ_INTRO UINT32_MAX

typedef struct {
    ptrdiff_t xpadnl_fill;
    PADNAME **xpadnl_alloc;
} PADNAMELIST;

typedef struct {
    ptrdiff_t xpadl_max;
    /* The names, and then an array of values for each depth of recursion. */
    void **xpadl_alloc;
} PADLIST;

typedef struct {
    void *unused_before_start[5];
    OP *xcv_start;
    /* Null for the code of a file. */
    OP *xcv_root;
    /* A `HEK` if the function is `CVf_NAMED`, and otherwise its glob. Null if that has been freed. */
    void *xcv_gv;
    char *xcv_file;
    PADLIST *xcv_padlist;
    SV *xcv_outside;
    uint32_t xcv_outside_seq;
    uint32_t xcv_flags;
    int32_t xcv_depth;
} XPVCV;
enum { CVf_NAMED = 0x8000 };

typedef struct {
    void *unused[4];
    HEK *xivu_namehek;
} XPVGV;

enum { SVt_PVGV = 9, SVt_PVAV = 11, SVt_PVHV, SVt_PVCV, SVTYPEMASK = 0xff };
enum {
    SVf_IOK = 0x100,
    SVf_NOK = 0x200,
    SVf_POK = 0x400,
    SVf_ROK = 0x800,
    SVf_OK = 0xff00,
    SVs_OBJECT = 0x100000,
    SVs_GMG = 0x200000,
    SVs_RMG = 0x800000,
};
#define SVf_IVisUV 0x80000000u
enum {
    PERL_MAGIC_sv = '\0',
    PERL_MAGIC_regdata = 'D',
    PERL_MAGIC_env = 'E',
    PERL_MAGIC_tied = 'P',
    PERL_MAGIC_tiedscalar = 'q',
    PERL_MAGIC_taint = 't',
};

static inline uint32_t type_of(const SV *sv)
{
    return sv->sv_flags & SVTYPEMASK;
}

typedef struct {
    SV **Istack_sp;
    OP *Iop;
    SV **Icurpad;
    SV **Istack_base;
} PerlInterpreter;

typedef OP *OpFunction(PerlInterpreter *perl);

struct op {
    OP *op_next;
    OP *op_sibparent;
    OpFunction *op_ppaddr;
    size_t op_targ;
    uint16_t op_type_and_bits;
    uint8_t op_flags;
    uint8_t op_private;
    /* From here on, only for the op that starts a statement. */
    uint32_t cop_line;
    size_t cop_stashoff;
    char *cop_file;
    uint32_t cop_hints;
    uint32_t cop_seq;
};
enum { OPf_MOD = 0x20, OPf_SPECIAL = 0x80, OPpLVAL_DEFER = 0x40, OPpEXISTS_SUB = 0x40 };

/* A multideref op has a list of actions, and then their arguments. */
enum { OP_AUX_OFFSET = 48 };
enum {
    MDEREF_ACTION_MASK = 0xf,
    MDEREF_HV_gvhv_helem = 13,
    MDEREF_INDEX_MASK = 0x30,
    MDEREF_INDEX_const = 0x10,
    MDEREF_INDEX_padsv = 0x20,
};

typedef struct {
    uint8_t cx_type;
    uint8_t blk_gimme;
    uint16_t unused_half;
    int32_t blk_oldsaveix;
    int32_t blk_oldsp;
    char unused_rest[92];
} PERL_CONTEXT;
enum { CXt_SUB = 9, CXt_FORMAT, CXt_EVAL, CXTYPEMASK = 0xf, CXp_MULTICALL = 0x10 };
enum { G_VOID = 1, G_SCALAR, G_WANT = 3 };

typedef struct stackinfo {
    SV *si_stack;
    PERL_CONTEXT *si_cxstack;
    struct stackinfo *si_prev;
    struct stackinfo *si_next;
    int32_t si_cxix;
} PERL_SI;

enum { HV_FETCH_JUST_SV = 0x20 };

IMPORT OpFunction *PL_ppaddr[];
IMPORT const char *const PL_op_name[];
IMPORT SV PL_sv_placeholder;

IMPORT SV *Perl_find_runcv(PerlInterpreter *, uint32_t *);
IMPORT const char *Perl_sv_reftype(PerlInterpreter *, const SV *, int is_class_wanted);
IMPORT void *Perl_mg_find(const SV *, int type);
IMPORT SV **Perl_hv_common(PerlInterpreter *, SV *hash, SV *key_scalar, const char *key, size_t length,
                           int flags, int action, SV *value, uint32_t hash_of_key);
