/* Reports on a server: its sessions, or with --profile its counters. */
#include "opt.h"
#include <stdio.h>
#include <string.h>

static void show_profile(void)
{
    puts("profile: 1042 requests, 3 errors");
}

static void show_sessions(void)
{
    puts("sessions: none");
}

int main(int argc, char **argv)
{
    struct opt_context con = {0};
    const char *option = NULL;
    int profile = 0;

    /* The program's own name is kept, and so is the first operand. */
    opt_open(&con, argc, argv, OPT_KEEP_FIRST);
    while ((option = opt_next(&con)))
        if (strcmp(option, "--profile") == 0)
            profile = 1;
    if (profile)
        show_profile();
    else
        show_sessions();
    return 0;
}
