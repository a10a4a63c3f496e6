"""The catalog: which versions exist, and which blobs they and the open uploads hold."""
