"""Transforms of exported programs."""
