/* What every D program can use besides the built-ins. A program may declare these names anew. */

typedef signed char int8_t, __s8;
typedef short int16_t, __s16;
typedef int int32_t, __s32, pid_t, id_t, boolean_t, processorid_t, chipid_t, zoneid_t;
typedef long int64_t, __s64, intptr_t, ssize_t, ptrdiff_t, off_t, offset_t, time_t;
typedef long long longlong_t, hrtime_t;
typedef unsigned char uint8_t, __u8, uchar_t, bool;
typedef unsigned short uint16_t, __u16, ushort_t, ushort, in_port_t;
typedef unsigned int uint32_t, __u32, uint_t, uint, uid_t, gid_t, mode_t, socklen_t, ipaddr_t;
typedef unsigned long uint64_t, __u64, uintptr_t, size_t, ulong_t, ulong;
typedef unsigned long long u_longlong_t;
typedef char *caddr_t;

inline int NULL = 0;

enum {
    DTRACEFLT_UNKNOWN, DTRACEFLT_BADADDR, DTRACEFLT_BADALIGN, DTRACEFLT_ILLOP, DTRACEFLT_DIVZERO,
    DTRACEFLT_NOSCRATCH, DTRACEFLT_KPRIV, DTRACEFLT_UPRIV, DTRACEFLT_TUPOFLOW, DTRACEFLT_BADSTACK,
    DTRACEFLT_BADSIZE, DTRACEFLT_BADINDEX
};

typedef struct {
    pid_t pr_pid;
    pid_t pr_ppid;
    uid_t pr_uid;
    gid_t pr_gid;
    string pr_fname;
    string pr_psargs;
} psinfo_t;

typedef struct {
    id_t pr_lwpid;
} lwpsinfo_t;

typedef struct {
    string fi_name;
    string fi_dirname;
    string fi_pathname;
    offset_t fi_offset;
    int fi_oflags;
} fileinfo_t;

/* A descriptor of the current thread, as a type of its own. */
typedef struct { int unused; } *__descriptor_t;

translator fileinfo_t < __descriptor_t F > {
    fi_name = basename(fd_path((int)F));
    fi_dirname = dirname(fd_path((int)F));
    fi_pathname = fd_path((int)F);
    fi_offset = fd_offset((int)F);
    fi_oflags = fd_flags((int)F);
};

inline fileinfo_t fds[int fd] = xlate < fileinfo_t > ((__descriptor_t)fd);

/* The pid of the current process or of a child that it has just forked, as a type of its own. */
typedef struct { int unused; } *__own_or_child_t;

translator psinfo_t < __own_or_child_t P > {
    pr_pid = (pid_t)P;
    pr_ppid = (pid_t)P == pid ? ppid : pid;
    pr_uid = uid;
    pr_gid = gid;
    pr_fname = execname;
    pr_psargs = execargs;
};

translator lwpsinfo_t < __own_or_child_t T > {
    pr_lwpid = (id_t)T;
};

inline psinfo_t *curpsinfo = xlate < psinfo_t * > ((__own_or_child_t)pid);
inline lwpsinfo_t *curlwpsinfo = xlate < lwpsinfo_t * > ((__own_or_child_t)tid);

/* A task has a number in each pid namespace around it. */
inline id_t __tid_of[struct task_struct *T] = __is_in_first_pid_namespace ? T->pid :
    (&T->thread_pid->numbers[0] + curthread->thread_pid->level)->nr;

translator psinfo_t < struct task_struct *T > {
    pr_pid = __tid_of[T->group_leader];
    pr_ppid = __tid_of[T->real_parent->group_leader];
    pr_uid = T->cred->uid.val;
    pr_gid = T->cred->gid.val;
    pr_fname = T->comm;
};

translator lwpsinfo_t < struct task_struct *T > {
    pr_lwpid = __tid_of[T];
};

/* The conditions and the arguments of the proc provider, in terms of the probes that serve it. */
inline int __first = arg0;
inline string __first_path = copyinstr(arg0);
inline string __second_path = copyinstr(arg1);
inline int __errno = errno;
inline psinfo_t *__child = xlate < psinfo_t * > ((__own_or_child_t)arg0);
inline lwpsinfo_t *__new_thread = xlate < lwpsinfo_t * > ((__own_or_child_t)arg0);
inline int __forks_process = args[1]->pid == args[1]->tgid;
inline psinfo_t *__forked_process = xlate < psinfo_t * > ((__own_or_child_t)__tid_of[args[1]]);
inline lwpsinfo_t *__forked_thread = xlate < lwpsinfo_t * > (args[1]);
inline int __is_last_thread = curthread->signal->live.counter == 0;
inline int __exit_reason = (curthread->exit_code & 0x7f) == 0 ? CLD_EXITED :
    curthread->exit_code & 0x80 ? CLD_DUMPED : CLD_KILLED;
/* A tracer is sent SIGCHLD (17) with CLD_TRAPPED (4) at each stop. An `arg1` of 0 or 1 is no pointer. */
inline int __is_not_for_tracer = arg0 != 17 || (uint64_t)arg1 <= 1 || args[1]->si_code != 4;
inline lwpsinfo_t *__signalled_thread = xlate < lwpsinfo_t * > (args[2]);
inline psinfo_t *__signalled_process = xlate < psinfo_t * > (args[2]);
