/* A monitoring daemon: it runs a program once, in surroundings of its own making. */
#include <signal.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    if (argc < 2 || chdir("/") != 0)
        return 2;
    umask(077);
    signal(SIGPIPE, SIG_IGN);
    setenv("MONITOR_NAME", "samba", 1);
    setenv("MONITOR_INTERVAL", "60", 1);
    setenv("POSIXLY_CORRECT", "1", 1);
    setenv("TZ", "UTC", 1);
    unsetenv("HOME");

    pid_t child = fork();
    if (child == 0) {
        execv(argv[1], argv + 1);
        _exit(127);
    }
    int status;
    return child > 0 && waitpid(child, &status, 0) == child && status == 0 ? 0 : 1;
}
