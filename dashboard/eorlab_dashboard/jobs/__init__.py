"""Job queues and a result cache, shared by all sessions."""
