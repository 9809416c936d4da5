/* What the agent uses of bash 5. bash exports all of it, for loadable builtins. The names are its own,
 * and a structure ends after the last field that we need. */
#pragma once

#include "../agent.h"

typedef struct {
    char *word;
} WORD_DESC;

typedef struct word_list {
    struct word_list *next;
    WORD_DESC *word;
} WORD_LIST;

enum r_instruction {
    r_output_direction,
    r_input_direction,
    r_inputa_direction,
    r_appending_to,
    r_reading_until,
    r_reading_string,
    r_deblank_reading_until = 8,
    r_err_and_out = 10,
    r_input_output,
    r_output_force,
};

typedef struct redirect {
    struct redirect *next;
    void *redirector;
    int rflags;
    int flags;
    enum r_instruction instruction;
    /* For the instructions that are not listed above, it may be a number. */
    WORD_DESC *filename;
} REDIRECT;

enum command_type {
    cm_for,
    cm_case,
    cm_simple = 4,
    cm_select,
    cm_arith = 10,
    cm_cond,
    cm_arith_for,
};

typedef struct {
    enum command_type type;
    int flags;
    int line;
    REDIRECT *redirects;
    /* One of the structures below, by `type`. */
    void *value;
} COMMAND;

/* Each of those starts so. */
typedef struct {
    int flags;
    int line;
} COMMAND_HEAD;

/* Also for `select`. */
typedef struct {
    COMMAND_HEAD head;
    WORD_DESC *name;
    WORD_LIST *map_list;
    COMMAND *action;
} FOR_COM;

typedef struct {
    COMMAND_HEAD head;
    WORD_LIST *init;
    WORD_LIST *test;
    WORD_LIST *step;
    COMMAND *action;
} ARITH_FOR_COM;

typedef struct {
    COMMAND_HEAD head;
    WORD_DESC *word;
} CASE_COM;

typedef struct {
    COMMAND_HEAD head;
    WORD_LIST *words;
    REDIRECT *redirects;
} SIMPLE_COM;

typedef struct {
    COMMAND_HEAD head;
    WORD_LIST *exp;
} ARITH_COM;

typedef struct cond_com {
    COMMAND_HEAD head;
    int type;
    WORD_DESC *op;
    struct cond_com *left;
    struct cond_com *right;
} COND_COM;

typedef struct {
    char *name;
    /* Text, an array or a hash table, by `attributes`. */
    char *value;
    char *exportstr;
    void *dynamic_value;
    void *assign_func;
    int attributes;
} SHELL_VAR;

enum {
    att_array = 0x4,
    att_assoc = 0x40,
    att_nameref = 0x800,
    att_invisible = 0x1000,
    att_imported = 0x8000,
};

typedef struct {
    int64_t ind;
    char *value;
} ARRAY_ELEMENT;

typedef struct bucket_contents {
    struct bucket_contents *next;
    char *key;
    char *data;
} BUCKET_CONTENTS;

typedef struct {
    BUCKET_CONTENTS **bucket_array;
    int nbuckets;
    int nentries;
} HASH_TABLE;

enum { SUBSHELL_COMSUB = 0x4, SUBSHELL_PROCSUB = 0x20 };
/* The arguments of `jump_to_top_level` for a fatal error, and for a failure under `set -e`. */
enum { FORCE_EOF = 1, ERREXIT = 4 };

IMPORT void *shell_variables, *global_variables;
IMPORT char **shell_environment;
/* `$0` to `$9`, and the further arguments. */
IMPORT char *dollar_vars[10];
IMPORT WORD_LIST *rest_of_args;
IMPORT int last_command_exit_value, breaking, continuing, read_but_dont_execute;
IMPORT int funcnest, sourcelevel, evalnest, running_trap, subshell_level, subshell_environment;

/* Unlike `find_variable`, it does not compute a variable such as RANDOM. */
IMPORT SHELL_VAR *var_lookup(const char *name, void *context);
IMPORT char *array_reference(void *array, int64_t index);
/* Stops once `visit` returns less than 0. */
IMPORT void array_walk(void *array, int (*visit)(ARRAY_ELEMENT *, void *), void *data);
OPTIONAL COMMAND_HEAD *find_function_def(const char *name);
