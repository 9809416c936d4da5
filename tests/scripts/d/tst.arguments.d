// args: -C -D STEP=2 4 word
#define TWICE(n) ((n) * STEP)
tick-1ms /++ticks == TWICE($1)/ { printf("%d %s %s\n", ticks, $$1, $$2); exit(0); }
