/* The Perl agent's way in. Each op takes its function from the table `PL_ppaddr` when it is compiled,
 * so we change that table before Perl reads the script. That leaves `DB::DB` to the script, and needs
 * no `-d`, which would change how the script is compiled. */
#include "perl.h"

/* Only the first interpreter is traced, since each of Perl's threads has its own and they run at the
 * same time. */
static PerlInterpreter *traced_perl;
static bool has_other_threads;

/* Offsets in the interpreter, as `offsetof` gives them with each version's headers. */
struct interpreter_layout {
    size_t Idefgv;
    size_t Icurcop;
    size_t Icurstackinfo;
};
static const struct interpreter_layout PERL_532 = {192, 224, 240};
static const struct interpreter_layout PERL_536 = {184, 208, 224};

#define VARIABLE_OF(perl, type, name) \
    FIELD_AT(type, perl, (stepdiff_mailbox.version == 532 ? PERL_532 : PERL_536).name)

static bool is_traced(const PerlInterpreter *perl)
{
    if (perl != traced_perl)
        __atomic_store_n(&has_other_threads, true, __ATOMIC_RELAXED);
    return perl == traced_perl && is_tracing;
}

static void report_other_threads(void)
{
    static bool is_reported;
    if (__atomic_load_n(&has_other_threads, __ATOMIC_RELAXED) && !is_reported) {
        is_reported = true;
        report_gap("the Perl script has started threads, and only its first is traced");
    }
}

/* The line on which a function's first statement stands. Perl does not keep that of `sub`. */
static uint32_t first_line_of(const XPVCV *code);

/* Without its package, which may have been freed. */
static const char *name_of(const XPVCV *code)
{
    if (code->xcv_root == NULL)
        return "<file>";
    const HEK *name = code->xcv_gv;
    if (name != NULL && !(code->xcv_flags & CVf_NAMED)) {
        const SV *glob = code->xcv_gv;
        name = type_of(glob) == SVt_PVGV ? ((XPVGV *)glob->sv_any)->xivu_namehek : NULL;
    }
    return name != NULL ? name->hek_key : "__ANON__";
}

/* The place of a statement of the running function `cv`. */
static struct place place_of(SV *cv, const OP *statement)
{
    const XPVCV *code = cv->sv_any;
    const char *file = statement->cop_file != NULL ? statement->cop_file : "";
    /* A frame is known by its function, and by how deep that has recursed. */
    const unsigned depth_shift = 48;
    return (struct place){
        .function = find_function(file, name_of(code), first_line_of(code), false),
        .line = statement->cop_line,
        .frame = (uintptr_t)cv ^ (uint64_t)code->xcv_depth << depth_shift,
    };
}

static void put_variable(PerlInterpreter *perl, enum role role, const char *name, const SV *value)
{
    if (begin_variable(role, name)) {
        put_perl_value(perl, value);
        end_variable();
    }
}

static bool is_in_scope(const PADNAME *name, uint32_t sequence)
{
    if (name->xpadn_flags & PADNAMEt_OUTER)
        return true;
    if (name->xpadn_low == PERL_PADSEQ_INTRO || sequence <= name->xpadn_low)
        return false;
    return sequence <= name->xpadn_high;
}

/* The package variable that an `our` stands for, or null. */
static const SV *package_variable(PerlInterpreter *perl, const PADNAME *name)
{
    const SV *glob = fetch_item(perl, name->xpadn_ourstash, name->xpadn_pv + 1, name->xpadn_len - 1u);
    if (glob == NULL || type_of(glob) != SVt_PVGV || glob->svu_gp == NULL)
        return NULL;
    char sigil = name->xpadn_pv[0];
    return sigil == '$' ? glob->svu_gp->gp_sv : sigil == '@' ? glob->svu_gp->gp_av : glob->svu_gp->gp_hv;
}

/* All that `my`, `our` and `state` have declared, and `$_`. */
static void put_variables(PerlInterpreter *perl, const XPVCV *code, const OP *statement)
{
    const PADLIST *pads = code->xcv_padlist;
    ptrdiff_t depth = code->xcv_depth > 0 ? code->xcv_depth : 1;
    if (stepdiff_mailbox.value_depth == NO_VALUES || pads == NULL || depth > pads->xpadl_max)
        return;
    const PADNAMELIST *names = pads->xpadl_alloc[0];
    const SV *pad = pads->xpadl_alloc[depth];
    ptrdiff_t last = pad != NULL ? ((XPVAV *)pad->sv_any)->xav_fill : 0;
    for (ptrdiff_t index = 1; index <= names->xpadnl_fill && index <= last; index++) {
        const PADNAME *name = names->xpadnl_alloc[index];
        if (name == NULL || name->xpadn_pv == NULL || name->xpadn_len < 2 || name->xpadn_pv[0] == '&')
            continue;
        if (!is_in_scope(name, statement->cop_seq))
            continue;
        bool is_global = name->xpadn_ourstash != NULL || (name->xpadn_flags & PADNAMEt_OUTER);
        const SV *value = name->xpadn_ourstash ? package_variable(perl, name) : pad->svu_array[index];
        if (value != NULL)
            put_variable(perl, is_global ? GLOBAL : LOCAL, name->xpadn_pv, value);
    }
    const SV *topic = VARIABLE_OF(perl, SV *, Idefgv)->svu_gp->gp_sv;
    if (topic != NULL && (topic->sv_flags & SVf_OK))
        put_variable(perl, GLOBAL, "$_", topic);
}

static void report_statement(PerlInterpreter *perl)
{
    const OP *statement = perl->Iop;
    SV *cv = Perl_find_runcv(perl, NULL);
    if (cv == NULL)
        return;
    report_other_threads();
    const XPVCV *code = cv->sv_any;
    struct place place = place_of(cv, statement);
    if (place.function == NOT_TRACED)
        return;
    if (code->xcv_root != NULL && code->xcv_start == statement) {
        begin_event(MESSAGE_CALL, place);
        const SV *arguments = VARIABLE_OF(perl, SV *, Idefgv)->svu_gp->gp_av;
        if (arguments != NULL)
            put_variable(perl, PARAMETER, "@_", arguments);
        end_event();
    }
    begin_event(MESSAGE_STATEMENT, place);
    put_variables(perl, code, statement);
    end_event();
}

/* The context of the function that a return would leave. Null if it would leave an `eval`, or a
 * function that is called as `sort` calls one, whose result is not on the stack. */
static const PERL_CONTEXT *returning_context(PerlInterpreter *perl)
{
    const PERL_SI *stack = VARIABLE_OF(perl, PERL_SI *, Icurstackinfo);
    for (int32_t index = stack->si_cxix; index >= 0; index--) {
        const PERL_CONTEXT *context = &stack->si_cxstack[index];
        unsigned type = context->cx_type & CXTYPEMASK;
        if (type == CXt_SUB && !(context->cx_type & CXp_MULTICALL))
            return context;
        if (type == CXt_SUB || type == CXt_EVAL || type == CXt_FORMAT)
            break;
    }
    return NULL;
}

/* The result is known only after the op has run, and by then the function's variables are gone. */
static OP *run_return(PerlInterpreter *perl, OpFunction *original)
{
    const PERL_CONTEXT *context = is_traced(perl) ? returning_context(perl) : NULL;
    if (context == NULL)
        return original(perl);
    unsigned wanted = context->blk_gimme & G_WANT;
    int32_t below = context->blk_oldsp;
    struct place place = place_of(Perl_find_runcv(perl, NULL), VARIABLE_OF(perl, OP *, Icurcop));

    OP *next = original(perl);

    if (place.function == NOT_TRACED)
        return next;
    SV **first = perl->Istack_base + below + 1;
    ptrdiff_t count = perl->Istack_sp + 1 - first;
    begin_event(MESSAGE_RETURN, place);
    if (wanted == G_SCALAR && count == 1) {
        put_variable(perl, RESULT, "return", *first);
    } else if (wanted > G_SCALAR && count >= 0 && begin_variable(RESULT, "return")) {
        begin_container(TAG_TUPLE, (uint64_t)count);
        for (ptrdiff_t index = 0; index < count && begin_item(); index++)
            put_perl_value(perl, first[index]);
        end_container();
        end_variable();
    }
    end_event();
    return next;
}

/* Defines `hook_NAME`, which calls `before` and then the op's own function. */
#define HOOK_BEFORE(name, before) \
    static OpFunction *real_##name; \
    static OP *hook_##name(PerlInterpreter *perl) \
    { \
        if (is_traced(perl)) \
            before(perl); \
        return real_##name(perl); \
    }

HOOK_BEFORE(nextstate, report_statement)
HOOK_BEFORE(dbstate, report_statement)
HOOK_BEFORE(helem, before_hash_element)
HOOK_BEFORE(exists, before_exists)
HOOK_BEFORE(multideref, before_multideref)

static OpFunction *real_leavesub, *real_return;

static OP *hook_leavesub(PerlInterpreter *perl)
{
    return run_return(perl, real_leavesub);
}

static OP *hook_return(PerlInterpreter *perl)
{
    return run_return(perl, real_return);
}

static uint32_t first_line_of(const XPVCV *code)
{
    const OP *start = code->xcv_root != NULL ? code->xcv_start : NULL;
    if (start != NULL && (start->op_ppaddr == hook_nextstate || start->op_ppaddr == hook_dbstate))
        return start->cop_line;
    return 1;
}

/* Ops are found by name, since their numbers change with each version. Every version has these. */
static OpFunction *replace_op(const char *name, OpFunction *hook)
{
    size_t number = 0;
    while (!is_equal(PL_op_name[number], name))
        number++;
    OpFunction *real = PL_ppaddr[number];
    PL_ppaddr[number] = hook;
    return real;
}

WRAP(int, perl_parse, PerlInterpreter *perl, void *init, int argc, char **argv, char **environment)
{
    if (traced_perl == NULL) {
        traced_perl = perl;
        real_nextstate = replace_op("nextstate", hook_nextstate);
        real_dbstate = replace_op("dbstate", hook_dbstate);
        real_helem = replace_op("helem", hook_helem);
        real_exists = replace_op("exists", hook_exists);
        real_multideref = replace_op("multideref", hook_multideref);
        real_leavesub = replace_op("leavesub", hook_leavesub);
        real_return = replace_op("return", hook_return);
    }
    return original_perl_parse(perl, init, argc, argv, environment);
}

/* Perl has opened the script by now, and has not run any of it. */
WRAP(void, Perl_lex_start, PerlInterpreter *perl, SV *line, void *file, uint32_t flags)
{
    static bool knows_main_script;
    const char *name = VARIABLE_OF(perl, OP *, Icurcop)->cop_file;
    if (perl == traced_perl && !knows_main_script && name != NULL) {
        knows_main_script = true;
        find_function(name, "<file>", 1, true);
    }
    original_Perl_lex_start(perl, line, file, flags);
}

static bool is_in_eval(PerlInterpreter *perl)
{
    for (const PERL_SI *stack = VARIABLE_OF(perl, PERL_SI *, Icurstackinfo); stack; stack = stack->si_prev) {
        for (int32_t index = 0; index <= stack->si_cxix; index++) {
            if ((stack->si_cxstack[index].cx_type & CXTYPEMASK) == CXt_EVAL)
                return true;
        }
    }
    return false;
}

static void report_error(PerlInterpreter *perl, enum message_kind kind, const SV *error)
{
    begin_event(kind, INNERMOST_PLACE);
    put_variable(perl, RESULT, "error", error);
    end_event();
}

/* Every `die` ends here, Perl's own included. */
WRAP(void, Perl_die_unwind, PerlInterpreter *perl, SV *error)
{
    if (is_traced(perl)) {
        report_error(perl, MESSAGE_RAISE, error);
        if (!is_in_eval(perl))
            report_error(perl, MESSAGE_UNCAUGHT, error);
    }
    original_Perl_die_unwind(perl, error);
}
