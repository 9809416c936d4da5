// target: ./shop
syscall::close:entry /arg0 == 1234/ { self->watched = 1; printf("%s %s\n", execname, probefunc); }
syscall::close:return /self->watched/ { printf("%d %d\n", arg0, errno == EBADF); }
