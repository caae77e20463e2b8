"""Worlds that are rendered by an external simulator process."""
