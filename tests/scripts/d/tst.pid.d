// target: ./shop
pid$target:a.out:factorial:entry { self->n[++self->depth] = arg0; }
pid$target:a.out:factorial:return { printf("%s(%d) = %d\n", probefunc, self->n[self->depth--], arg1); }
pid$target::measure:entry { printf("%s %s\n", probemod, copyinstr(arg0)); }
