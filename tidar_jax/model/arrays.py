"""The type of a field that may be a NumPy array between calls of a jitted function."""

from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Array

if TYPE_CHECKING:  # nearly all code sees these fields as traced arrays
    AnyArray = Array
else:
    AnyArray = Array | np.ndarray
