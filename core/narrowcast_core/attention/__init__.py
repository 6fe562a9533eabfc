"""Attention: what a call asks for, which keys a query sees, the plain form, and the KV cache."""
