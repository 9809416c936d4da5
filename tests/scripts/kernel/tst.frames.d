// target: ./shop
// root
sdt:::sched_process_exit { printf("%d %d", stackdepth > 1, caller != 0); stack(1); }
