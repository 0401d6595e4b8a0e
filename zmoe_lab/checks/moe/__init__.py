"""Checks of mixture-of-experts layers: how tokens are routed, and what becomes of them."""
