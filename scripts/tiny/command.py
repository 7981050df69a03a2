"""What the scripts' command lines share."""

import argparse
from collections.abc import Collection

import torch
import transformers


def chosen(parser: argparse.ArgumentParser, known: Collection[str]) -> argparse.Namespace:
    """Parse a command line that ends with the `names` of the assets to make, and prepare to make them."""
    parser.add_argument("names", nargs="*", default=list(known), help=f"of {', '.join(known)} (default: all)")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in known]:
        parser.error(f"no asset is called {unknown[0]}: choose from {', '.join(known)}")
    # The order of a sum, and so its last bit, depends on the number of threads.
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return args
