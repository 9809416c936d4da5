/* A small option library, after popt. */

enum { OPT_KEEP_FIRST = 2, OPT_STOP_AT_OPERAND = 4 };

struct opt_context {
    int argc;
    char **argv;
    int next;
    int flags;
    int done_with_options;
};

void opt_open(struct opt_context *con, int argc, char **argv, int flags);

/* The next option, or a null pointer. */
const char *opt_next(struct opt_context *con);
