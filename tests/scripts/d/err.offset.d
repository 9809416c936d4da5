// target: ./shop
// says: `factorial` has no offset fff
pid$target:a.out:factorial:fff { trace(1); }
