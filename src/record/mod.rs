//! Recording: chooses the sites of a run and writes their hits to a trace.
