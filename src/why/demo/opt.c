#include "opt.h"
#include <stdlib.h>

void opt_open(struct opt_context *con, int argc, char **argv, int flags)
{
    con->argc = argc;
    con->argv = argv;
    con->next = flags & OPT_KEEP_FIRST ? 0 : 1;
    con->flags = flags;
    con->done_with_options = 0;
    if (getenv("POSIXLY_CORRECT"))
        con->flags |= OPT_STOP_AT_OPERAND;
}

const char *opt_next(struct opt_context *con)
{
    while (con->next < con->argc && !con->done_with_options) {
        const char *word = con->argv[con->next++];
        if (word[0] == '-')
            return word;
        if (con->flags & OPT_STOP_AT_OPERAND)
            con->done_with_options = 1;
    }
    return NULL;
}
