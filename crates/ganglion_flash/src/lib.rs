//! Aligned asynchronous reads from flash for the Ganglion engine.
