"""The type of a field that the host may hold as NumPy between calls of a jitted function."""

from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Array

if TYPE_CHECKING:  # nearly all code meets these fields while it is traced
    AnyArray = Array
else:
    AnyArray = Array | np.ndarray
