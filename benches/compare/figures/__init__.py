"""The tables and plots of docs/performance.md, docs/evaluation.md and the README."""
