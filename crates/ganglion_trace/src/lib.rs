//! Trace records of the Ganglion engine, and their export.
