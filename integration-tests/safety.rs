//! Under default settings no tenant stalls another, and gangs stay whole.

mod repair;
mod stalls;
