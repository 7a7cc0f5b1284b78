"""Our own protocol: batches of tensors, and the ring in shared memory."""
