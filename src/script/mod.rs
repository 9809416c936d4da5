//! SystemTap scripts: lexer, parser, checker, interpreter and built-ins.
