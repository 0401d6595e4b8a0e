"""Lets the user read, write and build whole tensors, at any stage."""
