//! Serves the scheduler over gRPC.
