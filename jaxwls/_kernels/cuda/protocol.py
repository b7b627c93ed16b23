"""What the JAX side and the Triton kernels agree on. Importing it does not import Triton."""

import enum
from typing import NamedTuple


class Sharing(enum.IntEnum):
    """Which of an operand's own problems a problem of the batch reads."""

    ABSENT = 0
    SHARED = 1  # its only one
    OWN = 2
    INDEXED = 3  # the one that a table names


class Output(enum.IntEnum):
    """What the first pass stores."""

    COEFFICIENTS = 0  # and the verdict
    SOLUTION = 1
    MOMENTS = 2  # of a range of rows


class Sizes(NamedTuple):
    """Read at run time, from an array, so that one binary serves every n and every batch.

    As scalar arguments they would not do: jax-triton compiles again for each that equals 1.
    """

    problems: int
    n: int
    splits: int = 1  # ranges into which the rows of a problem are cut
    span: int = 0  # rows in a range
    output: int = Output.COEFFICIENTS
