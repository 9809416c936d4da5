// args: -x nspec=2
BEGIN { kept = speculation(); dropped = speculation(); }
BEGIN { speculate(kept); printf("kept\n"); }
BEGIN { speculate(dropped); printf("dropped\n"); }
BEGIN { printf("first\n"); discard(dropped); }
BEGIN { commit(kept); }
BEGIN { exit(0); }
