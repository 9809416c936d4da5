// target: ./shop
// root
sdt:sched::sched_process_exec
{
    printf("%s %s %d\n", probename, stringof(args[2]->filename), ((struct task_struct *)arg0) == curthread);
}
