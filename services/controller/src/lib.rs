//! Reports a cluster to the queue and carries out its orders.
