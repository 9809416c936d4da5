// target: ./shop
pid$target:a.out:factorial:0 { printf("%s:%s %d\n", probefunc, probename, arg0); }
