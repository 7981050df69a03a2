//! The entry point on a desktop and on iOS.

fn main() {
    tavern_game::main();
}
