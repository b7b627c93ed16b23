"""How a problem ended, as users see it."""

import enum


class Status(enum.IntEnum):
    """How one problem ended. The `status` arrays hold these values as int8.

    `OK`: the minimum is unique. `RANK_DEFICIENT`: it is not, and the result has the least norm.
    `INVALID_INPUT`: the problem held a bad value, and its results are NaN.

    >>> import jaxwls
    >>> _, status = jaxwls.solve([[1, 2], [2, 4]], [5, 10], return_status=True)
    >>> jaxwls.Status(status).name
    'RANK_DEFICIENT'
    """

    OK = 0
    RANK_DEFICIENT = 1
    INVALID_INPUT = 2
