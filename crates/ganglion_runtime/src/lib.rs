//! The ECS schedule that runs the Ganglion engine.
