"""One module per summary, named after it, that implements `protocol.Summary`."""
