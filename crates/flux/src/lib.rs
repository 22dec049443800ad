//! Reads Flux's graphs and jobspecs.
