//! Sluice's gRPC protocols.
