"""Seeded GGUF files with the shapes of large mixtures. docs/synthetic-models.md explains how they are built."""
