"""The gRPC port: a thin adapter on the store."""
