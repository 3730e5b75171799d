"""Zero inflation: with probability z a count is zero, whatever its predictor."""

import numpy as np

from sm_combined.arrays import Floats
from sm_combined.families.density import Density
from sm_combined.families.derivatives import Table, compose, keys
from sm_combined.families.gamma import LARGEST_EXPONENT
from sm_combined.families.parameters import Shapes


class ZeroInflated(Density):
    """A zero has the probability ``z + (1 - z) exp(l)``, and any other count ``(1 - z) exp(l)``."""

    def __init__(self, counts: Density, y: Floats) -> None:
        self._counts, self._zeros, self._positive = counts, np.flatnonzero(y == 0), y > 0

    def terms(self, eta: Floats, shapes: Shapes, order: int, symbols: str) -> Table:
        table = self._counts.terms(eta, shapes, order, symbols.replace("z", ""))
        plain = {name: part.take(self._zeros, axis=1) for name, part in table.items()}
        z = shapes.at(self._zeros).z
        log_total = np.logaddexp(np.log(z), np.log1p(-z) + plain[""])
        # The probability is differentiated over its own value, which keeps everything finite.
        share = np.exp(plain[""] - log_total)
        scaled = compose([share] * 5, plain)
        total = {name: (1 - z) * part for name, part in scaled.items()}
        for name in keys(order, symbols):
            if name not in total:
                total[name] = (name.count("z") == 1) * -scaled[name.replace("z", "")]
                table[name] = np.zeros(eta.shape)
        if "z" in total:
            total["z"] += np.exp(np.minimum(-log_total, LARGEST_EXPONENT))
        one = np.ones(1)
        for name, part in compose([log_total, one, -one, 2 * one, -6 * one], total).items():
            table[name][:, self._zeros] = part
        return table

    def constants(self, shapes: Shapes, symbols: str) -> Table:
        table = self._counts.constants(shapes, symbols.replace("z", ""))
        table[""] = table[""] + self._positive * np.log1p(-shapes.z)
        if "z" in symbols:
            table.update(
                z=self._positive / (shapes.z - 1), zz=self._positive / -((1 - shapes.z) ** 2)
            )
        return table
