"""Print jaxwls beside its peers as Markdown tables, on JAX's default device.

Usage: python -m benchmarks [section ...]
"""

import argparse
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU

import jax

import jaxwls

from . import accuracy, inference, interfaces, overheads, pytorch, stacks, structure, training

SECTIONS = {
    "stacks": stacks.float32,
    "peers": stacks.peers,
    "between": stacks.between,
    "float64": stacks.float64,
    "accuracy": accuracy.by_condition,
    "hard": overheads.hard_batches,
    "small": overheads.small_fits,
    "startup": overheads.startup,
    "compiling": overheads.new_shapes,
    "structure": structure.from_shapes,
    "training": training.ratios,
    "pytorch": pytorch.steps,
    "series": structure.series,
    "scaling": structure.scaling,
    "inference": inference.statistics,
    "interfaces": interfaces.sweep,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sections", nargs="*", help=f"by default all of: {', '.join(SECTIONS)}")
parser.add_argument("--chart", metavar="FILE", help="only draw time against error")
parser.add_argument("--nist", metavar="FOLDER", help="only count digits on NIST's problems")
args = parser.parse_args()
if unknown := set(args.sections) - set(SECTIONS):
    parser.error(f"unknown sections {sorted(unknown)}; choose from {', '.join(SECTIONS)}")

print(f"jax {jax.__version__}, {jax.devices()[0].device_kind}, back end {jaxwls.backend_name()}")
if args.chart:
    accuracy.chart(args.chart)
elif args.nist:
    accuracy.nist(args.nist)
else:
    for name in args.sections or SECTIONS:
        SECTIONS[name]()
