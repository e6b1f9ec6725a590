"""Philox and the dropout mask."""
