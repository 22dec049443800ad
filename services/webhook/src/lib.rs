//! Claims pods and suspends Jobs at admission.
