//! Lists the kernels that this CPU can run, starting with the ones that the engine would choose.

use ganglion_kernels::Kernels;

#[expect(clippy::print_stdout, reason = "that is its job")]
fn main() {
    println!("{}", Kernels::available().map(Kernels::name).collect::<Vec<_>>().join(" "));
}
