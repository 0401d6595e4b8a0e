"""A virtual accelerator backed by host memory. Importing this package registers nothing."""
