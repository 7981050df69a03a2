//! Model architectures, checkpoint readers and the pack file of the Ganglion engine.
