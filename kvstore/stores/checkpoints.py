"""Saving and loading a store."""
