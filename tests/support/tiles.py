"""Intel's tile instructions in portable ones, as its manual describes them.

What the hardware would refuse, such as shapes that do not match, traps.
"""

from llvmlite import ir
from numba.core import cgutils

from samebits.backends.cpu.kernels import amx
from samebits.backends.cpu.kernels.chain import at
from samebits.backends.cpu.runtime import codegen as g

BYTES = ir.VectorType(g.I8, 64)


class EmulatedTiles(amx.Tiles):
    terms = 4  # the products that go into each sum; fewer make a faulty CPU

    def __init__(self, b):
        super().__init__(b)
        self.config = cgutils.alloca_once(b, g.I8, 64)
        self.registers = [cgutils.alloca_once(b, BYTES, 16) for _ in range(8)]

    def emit(self, instruction, *operands):
        b = self.b
        tiles = [x.constant for x in operands if x.type == g.I8]
        if instruction == "ldtilecfg":
            g.write(b, self.config, g.read(b, operands[0], BYTES))
            self.require(b.load(self.config), "==", g.I8(1))
            for tile in range(8):
                self.require(self.rows(tile), "<=", g.I64(16))
                self.require(self.width(tile), "<=", g.I64(64))
        elif instruction == "tilerelease":
            g.write(b, self.config, BYTES(None))
        elif instruction == "tilezero":
            for row in range(16):
                g.write(b, at(b, self.registers[tiles[0]], row), BYTES(None))
        elif instruction in ("tileloadd64", "tilestored64"):
            self.require(self.rows(tiles[0]), ">", g.I64(0))
            with cgutils.for_range(b, self.rows(tiles[0])) as row:
                ends = [at(b, self.registers[tiles[0]], row.index)]
                ends.insert("load" in instruction, at(b, operands[1], row.index, operands[2]))
                cgutils.raw_memcpy(b, *ends, self.width(tiles[0]), 1)
        else:
            self.multiply(*tiles, signs=instruction[4:6])

    def multiply(self, sums, x, weights, signs):
        b, wide = self.b, ir.VectorType(g.I32, 64)
        assert len({sums, x, weights}) == 3
        self.require(self.rows(sums), "==", self.rows(x))
        self.require(self.width(sums), "==", self.width(weights))
        self.require(self.width(x), "==", b.mul(self.rows(weights), g.I64(4)))
        with (
            cgutils.for_range(b, self.rows(sums)) as row,
            cgutils.for_range(b, self.rows(weights)) as k,
        ):
            words = b.bitcast(at(b, self.registers[x], row.index), g.I32.as_pointer())
            repeated = b.bitcast(g.splat(b, b.load(at(b, words, k.index))), BYTES)
            operands = repeated, b.load(at(b, self.registers[weights], k.index))
            widen = [b.sext if sign == "s" else b.zext for sign in signs]
            products = b.mul(widen[0](operands[0], wide), widen[1](operands[1], wide))
            place = at(b, self.registers[sums], row.index)
            total = g.read(b, place, g.WORDS)
            for term in range(self.terms):
                total = b.add(total, g.pick(b, products, products, range(term, 64, 4)))
            g.write(b, place, total)

    def rows(self, tile):
        return self.b.zext(g.read(self.b, at(self.b, self.config, 48 + tile), g.I8), g.I64)

    def width(self, tile):
        return self.b.zext(g.read(self.b, at(self.b, self.config, 16 + 2 * tile), g.I16), g.I64)

    def require(self, left, relation, right):
        with self.b.if_then(self.b.not_(self.b.icmp_unsigned(relation, left, right))):
            g.call(self.b, "llvm.trap", ir.VoidType())


def emulate(terms):
    EmulatedTiles.terms = terms
    amx.Tiles, amx.is_usable = EmulatedTiles, lambda: True
