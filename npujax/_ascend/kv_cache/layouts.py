"""The layouts of Ascend's attention for inference, to and from `[B, S, N, D]` or `[T, N, D]`."""

from typing import Any, NamedTuple

import jax

from npujax._core import checks

NAMES = (
    *("BSH", "BSND", "BNSD", "TND", "NTD"),
    *("BNSD_BSND", "BSH_BNSD", "BSND_BNSD", "NTD_TND", "TND_NTD"),
    *("BSH_NBSD", "BSND_NBSD", "BNSD_NBSD"),
)


# A cache's, by its rank. With five axes, `D` is cut into `C` tiles of width `W`.
OF_CACHES = {3: "BSH", 4: "BNSD", 5: "BNCSW"}


class Axes(NamedTuple):
    """One array's axes, as Ascend spells them. A cache's pages are `B`, and its rows `S`."""

    letters: str
    heads: int

    @property
    def standard_letters(self) -> str:
        return "TND" if "T" in self.letters else "BSND"

    def standard_shape(self, name: str, array: Any, heads_name: str) -> tuple[int, ...]:
        """It also checks the array's rank and its count of heads."""
        checks.rank(name, array, *self.letters)
        size = dict(zip(self.letters, array.shape, strict=True))
        if "H" in size:
            size["N"], size["D"] = self.heads, size["H"] // self.heads
        if "W" in size:
            size["D"] = size["C"] * size["W"]
        if size["N"] != self.heads or size.get("H", 0) % self.heads != 0:
            raise ValueError(
                f"{name} must have {self.heads} heads, as {heads_name} says, but its shape as"
                f" {self.letters} is {array.shape}"
            )
        return tuple(size[letter] for letter in self.standard_letters)

    def to_standard(self, array: jax.Array) -> jax.Array:
        if "H" in self.letters:
            return array.reshape(*array.shape[:2], self.heads, array.shape[2] // self.heads)
        if "W" in self.letters:
            return jax.lax.collapse(array.transpose([self.letters.index(a) for a in "BSNCW"]), 3)
        return array.transpose([self.letters.index(letter) for letter in self.standard_letters])

    def from_standard(self, array: jax.Array) -> jax.Array:
        if "H" in self.letters:
            return jax.lax.collapse(array, 2)
        return array.transpose([self.standard_letters.index(letter) for letter in self.letters])


def of_input_and_output(input_layout: Any) -> tuple[str, str]:
    if isinstance(input_layout, str) and input_layout == "NSD":
        raise NotImplementedError("input_layout='NSD' is not implemented")
    spelled = checks.choice("input_layout", input_layout, *NAMES).split("_")
    return spelled[0], spelled[-1]
