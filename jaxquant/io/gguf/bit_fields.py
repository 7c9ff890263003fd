"""The ways in which GGUF's blocks hold their numbers. Each can be read and written."""

from typing import NamedTuple, Protocol

import numpy as np


class Field(Protocol):
    def read(self, blocks: np.ndarray) -> np.ndarray:
        """From a vector of blocks to `[blocks, n]`."""

    def write(self, blocks: np.ndarray, values: np.ndarray) -> None:
        """The bits that it writes must be zero beforehand."""


class Plain(NamedTuple):
    name: str

    def read(self, blocks: np.ndarray) -> np.ndarray:
        return blocks[self.name]

    def write(self, blocks: np.ndarray, values: np.ndarray) -> None:
        blocks[self.name] = values


class Negated(NamedTuple):
    name: str

    def read(self, blocks: np.ndarray) -> np.ndarray:
        return -blocks[self.name]

    def write(self, blocks: np.ndarray, values: np.ndarray) -> None:
        blocks[self.name] = -values


class Signed(NamedTuple):
    """Bytes in two's complement, which are read as codes from 0 to 255."""

    name: str

    def read(self, blocks: np.ndarray) -> np.ndarray:
        return blocks[self.name] ^ 128

    def write(self, blocks: np.ndarray, values: np.ndarray) -> None:
        blocks[self.name] = values ^ 128


class Packed(NamedTuple):
    """Each `run` bytes hold `run` values in their lowest bits, as many in the next, and so on."""

    name: str
    bits: int
    run: int

    def read(self, blocks: np.ndarray) -> np.ndarray:
        data = blocks[self.name]
        runs = data.reshape(len(data), data.shape[1] // self.run, self.run)
        fields = [runs >> shift & 2**self.bits - 1 for shift in range(0, 8, self.bits)]
        return np.stack(fields, 2).reshape(len(data), data.shape[1] * 8 // self.bits)

    def write(self, blocks: np.ndarray, values: np.ndarray) -> None:
        fields = values.reshape(len(blocks), -1, 8 // self.bits, self.run)
        for i, shift in enumerate(range(0, 8, self.bits)):
            blocks[self.name] |= fields[:, :, i].reshape(len(blocks), -1) << shift


class InEachByte(NamedTuple):
    name: str
    bits: int
    shift: int

    def read(self, blocks: np.ndarray) -> np.ndarray:
        return blocks[self.name] >> self.shift & 2**self.bits - 1

    def write(self, blocks: np.ndarray, values: np.ndarray) -> None:
        blocks[self.name] |= values << self.shift


class Split(NamedTuple):
    """The low bits of each value lie in one field, and its high bits in another."""

    low: Packed | InEachByte
    high: Field

    def read(self, blocks: np.ndarray) -> np.ndarray:
        return self.high.read(blocks) << self.low.bits | self.low.read(blocks)

    def write(self, blocks: np.ndarray, values: np.ndarray) -> None:
        self.low.write(blocks, values & 2**self.low.bits - 1)
        self.high.write(blocks, values >> self.low.bits)


class Halves(NamedTuple):
    """Each field holds half of the values."""

    first: Field
    second: Field

    def read(self, blocks: np.ndarray) -> np.ndarray:
        return np.hstack([half.read(blocks) for half in self])

    def write(self, blocks: np.ndarray, values: np.ndarray) -> None:
        for half, own in zip(self, np.hsplit(values, 2), strict=True):
            half.write(blocks, own)
