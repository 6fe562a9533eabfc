"""The operations. Each has a shape rule, checks, and the plain form that backends must match."""
