"""What the HTTP and gRPC ports both do with a request."""
