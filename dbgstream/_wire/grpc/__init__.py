"""gRPC calls on HTTP/2, whatever their messages."""
