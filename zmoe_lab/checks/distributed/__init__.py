"""Checks that the ranks work together: the same collectives on the same buckets, and no rank lost.

`common` lines up the ranks' calls so that they can be compared.
"""
