/* What the files of the bash agent offer each other.
 *
 * A shell has no list of a function's variables, and hundreds of variables in all. So an event has
 * those that its command names, and those that the command before it named, which it may have set. */
#pragma once

#include "api.h"

/* Enough for about 50 variables. */
enum { NAMES_BYTES = 512 };

/* Names of variables, one after another, each with a NUL. That of a special parameter has its `$`. */
struct names {
    char text[NAMES_BYTES];
    size_t bytes;
    bool is_cut;
};

/* names.c */

void clear_names(struct names *names);
void add_name(struct names *names, const char *name, size_t length);
bool has_name(const struct names *names, const char *name, size_t length);
/* Adds the variables that a command expands to `read`, and all that it names to `named`. For a
 * compound command, that is those of its head. Returns a hash of its words. */
uint64_t find_names(const COMMAND *command, struct names *read, struct names *named);

#define FOR_EACH_NAME(name, names) \
    for (const char *name = (names)->text; name < (names)->text + (names)->bytes; \
         name += length_of(name) + 1)

/* variables.c */

void put_shell_variable(enum role role, const char *name);
/* `$1` and so on. */
void put_arguments(void);
/* Reports a read of the environment, if the variable is still as the shell was given it. */
void report_if_inherited(const char *name);
/* The first item of one of bash's own arrays, or null. */
const char *first_item_of(const char *name);
