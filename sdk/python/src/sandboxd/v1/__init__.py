"""The messages and stubs of the gRPC API, generated when the package is built."""
