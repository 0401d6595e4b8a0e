"""Collectives on the device.

`backend` applies NCCL's rules, also to the calls that come `from_cpp`, and `gloo` moves the bytes. `flights`
puts each collective on the modelled clock, once its members have exchanged their `arrivals`.
"""
