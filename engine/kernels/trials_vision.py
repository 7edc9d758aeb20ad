"""Trials of the operations that only vision models use, at the sizes of the spec's `vision` and `regions`."""

from typing import Any

import torch
from torch import Tensor

from engine.kernels.comparison import expect, rounding, run_both
from engine.kernels.interface import Batch, RegionScores, RowTable, Samples
from engine.kernels.trials import JUNK, Trials, blank_batch, blank_samples, ints
from engine.layers.loader import aligned
from engine.protocol import layout
from engine.protocol.automata import automata_table
from engine.protocol.layout import BINS, COORDINATE_IDS, FEATURE_IDS, PAGE_TOKENS, SIZE_IDS
from engine.protocol.spec import RegionSpec, VisionSpec


class VisionTrials(Trials):
    @property
    def _vision(self) -> VisionSpec:
        assert self._spec.vision
        return self._spec.vision

    @property
    def _regions(self) -> RegionSpec:
        assert self._spec.regions
        return self._spec.regions

    def gather_range(self) -> None:
        """Ids at both ends of the source's range, just outside it, and far outside."""
        source, near = self.normal(7, self._spec.hidden_size), [6, 7, 0, -1, 3, -FEATURE_IDS, SIZE_IDS]
        for first in (0, FEATURE_IDS):
            indices, live = ints([first + each for each in near] + [JUNK]), len(near) if self._lines else 0
            got, wanted = self._both(
                "gather", source, indices, self.normal(8, self._spec.hidden_size), ints([live]), first
            )
            expect("the lines", got[2][:live], wanted[2][:live])

    def normalise(self) -> None:
        width = self._vision.patch_bytes
        pixels = torch.randint(256, (self._lines + 1, width), dtype=torch.uint8, generator=self._generator)
        pixels[:, 0], pixels[:, -1] = 0, 255
        got, wanted = self._both("normalise", pixels, self._padded(aligned(width)), self._live)
        self._expect_live("the pixels", got[1], wanted[1], self._lines)

    def layer_norm(self) -> None:
        """The mean is far from 0, and one line varies so little that eps matters."""
        uses = [(self._vision.hidden_size, 1)]
        if self._spec.layers[0].norm.kind == "layer":
            uses += [(self._spec.hidden_size, 0), (self._spec.hidden_size, 2)]
        for width, count in uses:
            x, updates = self._padded(width) + 3, tuple(self._padded(width) for _ in range(count))
            for each in (x, *updates):
                each[0] /= 16
            gains = (1 + self.normal(width) / 4, self.normal(width))
            got, wanted = self._both("layer_norm", x, updates, *gains, 0.1, self._padded(width), self._live)
            self._expect_live("the sum", got[0], wanted[0], self._lines)
            self._expect_live("the norm", got[5], wanted[5], self._lines)

    def gelu(self) -> None:
        """The second product only copies values that TF32 holds exactly, so the GELU is held to its own rounding."""
        outputs = self._vision.intermediate_size
        self.product(self._vision.hidden_size, outputs, biased=True, gelu=True)
        x, copies = 3 * self._padded(64), torch.eye(64, dtype=self._dtype)[torch.arange(outputs) % 64]
        x[:, :4] = torch.tensor([-60_000.0, -30.0, 30.0, 10_000.0])
        bias = torch.zeros(outputs, dtype=self._dtype)
        self._expect_product(x.bfloat16().to(self._dtype), copies, bias, True, rounding(self._dtype))

    def attend_crops(self, crops: int = 2) -> None:
        """Queries are large, so that each attends to a few keys and the answer is not a mean near 0."""
        spec, live = self._vision, crops * self._vision.patches
        qkv = self.normal(live + spec.patches, 3 * spec.hidden_size)
        qkv[:, : spec.hidden_size] *= 3
        qkv[live:] = torch.nan
        out = torch.full((len(qkv), spec.hidden_size), torch.nan, dtype=self._dtype)
        got, wanted = self._both("attend_crops", qkv, spec.heads, spec.patches, out, ints([live]))
        self._expect_live("the attended values", got[3], wanted[3], live)

    def average(self) -> None:
        """The first line lists as many as fit. No line lists the source's first or last, which are NaN."""
        width, most = self._vision.hidden_size, self._vision.most_sources
        source = self.normal(40, width)
        source[0] = source[-1] = torch.nan
        indices = torch.randint(1, 39, (self._lines + 1, most), dtype=torch.int32, generator=self._generator)
        for line in range(1, self._lines):
            indices[line, line:] = -1
        indices[-1] = JUNK
        got, wanted = self._both("average", source, indices, self._padded(width), self._live)
        self._expect_live("the means", got[2], wanted[2], self._lines)

    def scatter(self) -> None:
        """The padding's index is a stale one, whose line must stay."""
        lines, width = self._lines, self._spec.hidden_size
        indices = torch.randperm(2 * lines + 2, generator=self._generator)[: lines + 1].int()
        got, wanted = self._both("scatter", self._padded(width), indices, self.normal(2 * lines + 2, width), self._live)
        expect("the lines", got[2], wanted[2])

    def fourier(self) -> None:
        """Angles reach several hundred, where float32 itself is good to about 1e-3."""
        spec = self._regions
        sizes = [SIZE_IDS + each for each in (0, BINS * BINS - 1, 1000 * BINS + 700)]
        ids = [*sizes, *(COORDINATE_IDS + each for each in (0, 777, BINS - 1)), spec.coordinate_token, FEATURE_IDS + 9]
        live = len(ids) if self._lines else 0
        shapes = [(1, spec.coordinate_features), (2, spec.size_features)]
        speeds = [30 * torch.randn(shape, generator=self._generator) for shape in shapes]
        out = self.normal(len(ids) + 1, aligned(2 * (spec.coordinate_features + spec.size_features) + 2))
        got, wanted = self._both("fourier", ints([*ids, JUNK]), *speeds, out, ints([live]))
        expect("the waves", got[3][:live], wanted[3][:live], max(rounding(self._dtype), 2e-3))

    def locate(self) -> None:
        got, wanted = self._both("locate", *self.locations())
        expect("the tokens", got[4].tokens, wanted[4].tokens)
        expect("the states", got[4].states, wanted[4].states)
        expect("the row table", got[2].cells, wanted[2].cells)

    def locations(self) -> tuple[RegionScores, Tensor, RowTable, Batch, Samples]:
        """The arguments of `locate`. Scores are whole numbers, so the best is often tied."""
        spec, sample = self._regions, layout.SAMPLE
        coordinate, size, end = spec.coordinate_token, spec.size_token, spec.end_token
        # (LOCATES, STATE, ACTION, the sampler's token, the end's lead over a coordinate)
        cases = [(1, state, sample, 9, lead) for state in (1, 3) for lead in (-1, 0, 1)]
        cases += [(1, state, sample, size, 1) for state in (2, 4, 5)]
        cases += [(1, 0, sample, token, 0) for token in (coordinate, size, 9)]
        cases += [(0, 3, sample, coordinate, 0), (1, 4, layout.NOTHING, size, 0), (1, 4, coordinate, coordinate, 0)]
        cases += [(1, 4, sample, 9, 0)]  # past the live entries, left by an earlier step
        entries = len(cases)
        rows, batch = self._rows(entries, PAGE_TOKENS), blank_batch(entries, entries)
        logits, out = self.normal(entries, self._spec.vocab), blank_samples(entries, entries)
        batch.live_logits.fill_(entries - 1 if self._lines else 0)
        for index, (locates, state, action, token, lead) in enumerate(cases):
            row = entries - 1 - index
            batch.draws[index], out.tokens[index] = ints([row, 6, action, layout.NO_MASK, layout.NO_DRAFT]), token
            rows.cells[row, [layout.LOCATES, layout.STATE]] = ints([locates, state])
            logits[index, coordinate], logits[index, end] = -2, -2 + lead
        coordinates, sizes = (self.normal(entries, bins).round() - 5 for bins in (BINS, 2 * BINS))
        scores = RegionScores(logits, coordinates, sizes, coordinate, size)
        return scores, torch.tensor(automata_table(spec), dtype=torch.int32), rows, batch, out

    def _both(self, operation: str, *arguments: Any) -> tuple[Any, Any]:
        return run_both(self._device, lambda kernels, *rest: getattr(kernels, operation)(*rest), *arguments)
