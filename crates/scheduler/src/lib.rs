//! Decides where and when jobs run.
