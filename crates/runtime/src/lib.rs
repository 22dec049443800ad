//! Configuration, logs, TLS, serving and shutdown for every service.
