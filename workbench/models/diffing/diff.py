"""`diff`: where a converted model departs from its source."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError
from workbench.models import measure
from workbench.models.diffing.divergence import (
    Divergence,
    carriers,
    first_divergence,
    is_move,
    unpaired_tail,
)
from workbench.models.diffing.feeding import with_sample, with_sample_of
from workbench.models.diffing.pairing import RELATED, Paired, Pairing
from workbench.models.diffing.pool import distance, plain
from workbench.models.diffing.result import Diff, Pair
from workbench.models.diffing.side import Side, is_data
from workbench.models.diffing.weights import Weights
from workbench.models.graph import Graph
from workbench.models.load import Sample
from workbench.models.rows import maps
from workbench.models.trace import percent

_EFFECTS = 12  # layers whose effect is measured, each by a run of the rest of the source
# A quantised layer diverges if it loses this many times what the median one does, and this much.
_STANDS_OUT, _LARGE = 8, 0.15


def diff(source: Any, converted: Any, inputs: Any, *, converted_inputs: Any = None) -> Diff:
    """Pair the layers of two models by their values, and find the first that computes something else.

    Each is a torch.nn.Module, a loaded model or a path. `inputs` is one sample for the source, which
    the converted model gets too, unless it has `converted_inputs`.
    """
    first = Side(*with_sample(source, inputs))
    model, sample = (
        with_sample_of(converted, first.blobs)
        if converted_inputs is None
        else with_sample(converted, converted_inputs)
    )
    weights = Weights(first.run(), model)
    pairing = Pairing(first, weights, sample)
    pairing.run()
    found = _damaged(pairing) or first_divergence(pairing)
    as_it_is = _as_far_as_it_runs(model, sample)
    pairs = _with_wrong_ones(pairing, found)
    rows = _rows(pairing, pairs, found, as_it_is)
    errors = {y: rows[y].accumulated_error if y in rows else math.inf for y in model.outputs}
    if not found:  # its outputs may go on from the source's
        ends = {y for y, each in pairs.items() if each.match.key in first.model.outputs}
        errors = {y: e for y, e in errors.items() if y in rows} or {
            y: rows[y].accumulated_error for y in ends & rows.keys()
        }
    narrowed = dict(+weights.narrowed)
    cost = max(errors.values(), default=0.0) if narrowed else 0.0
    if narrowed and found:
        restored = _as_far_as_it_runs(pairing.converted.model, sample).blobs
        last = [y for y in model.outputs if y in restored] or list(restored)[-1:]
        cost = max(distance(restored[y], as_it_is.blobs[y]) for y in last)
    by_name = {row.name: row for row in rows.values()}
    shown = rows.get(found.blob or "") if found else None
    return Diff(
        source=first.model.name,
        name=model.name,
        layers=len({node.label for node in model.nodes}),
        rows=tuple((by_name | ({shown.name: shown} if shown else {})).values()),
        output_errors=errors,
        first_divergence=found.node.label if found else None,
        finding=found.finding if found else "",
        suspects=_several(node.label for node in found.stretch) if found else (),
        shown=shown.name if shown else None,
        narrowed=narrowed,
        narrowing_cost=cost,
        notes=() if found else tuple(_notes(pairing)),
    )


def _several(names: Any) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(names))
    return names if len(names) > 1 else ()


def _as_far_as_it_runs(model: Graph, sample: Sample) -> Side:
    side = Side(model, dict(sample))
    with suppress(WorkbenchError):  # the pairing has met it too, and says so
        side.run()
    return side


def _damaged(pairing: Pairing) -> Divergence | None:
    """The first quantised layer that loses far more than the others."""
    quantized = {blob: each for blob, each in pairing.pairs.items() if each.is_quantized}
    errors = [each.match.error for each in quantized.values() if each.match.error > 1e-5]
    usual = float(np.median(errors or [0]))
    for blob, each in quantized.items():
        if each.match.error > max(_STANDS_OUT * usual, _LARGE):
            finding = (
                f"It loses {percent(each.match.error)}, where the median quantised layer loses"
                f" {percent(usual)}. Check its scale, or leave it in float."
            )
            return Divergence(pairing.converted.makers[blob], finding, (), blob, each.match)
    return None


def _with_wrong_ones(pairing: Pairing, found: Divergence | None) -> dict[str, Paired]:
    """From a divergence on, a blob is paired with the one that it most resembles."""
    converted, pairs = pairing.converted, dict(pairing.pairs)
    if not found:
        return pairs
    outputs = [y for y in converted.model.outputs if y in converted.blobs]
    for node in unpaired_tail(converted, outputs, set(pairs)):
        for blob in (y for y in node.outputs if is_data(converted.blobs[y])):
            y, ends = converted.blobs[blob], pairing.source.model.outputs
            matches = pairing.pool.near(y, RELATED, 1, lambda x: x not in pairing.found)
            if blob in outputs and not matches:
                matches = pairing.pool.near(y, math.inf, 1, ends.__contains__)
            if matches and (blob in outputs or node not in found.stretch):
                pairs[blob] = Paired(matches[0], y)
    if found.blob and found.match:
        old = pairs.get(found.blob, Paired(found.match, converted.blobs[found.blob]))
        pairs[found.blob] = replace(old, match=found.match)
    return pairs


def _rows(
    pairing: Pairing, pairs: dict[str, Paired], found: Divergence | None, as_it_is: Side
) -> dict[str, Pair]:
    model, source, rows = as_it_is.model, pairing.source, {}
    carried, effects = carriers(pairing.converted), _effects(pairing)
    for node in model.nodes:
        for blob in node.outputs:
            is_needed = blob in model.outputs or (found and blob == found.blob)
            if blob not in pairs or blob not in as_it_is.blobs:
                continue
            each = pairs[blob]
            is_dull = blob not in carried or (is_move(node) and not each.is_quantized)
            if is_dull and not is_needed and each.match.key not in source.model.outputs:
                continue
            expected = plain(pairing.expected(each.match, each.values))
            actual = node.dequantized(as_it_is.blobs[blob], as_it_is.blobs)
            if actual.shape != expected.shape:
                continue
            is_own = blob in pairing.pairs or (found and blob == found.blob)
            is_lost = np.isnan(actual).any() and not np.isnan(source.blobs[each.match.key]).any()
            rows[blob] = Pair(
                name=node.label,
                layer=node.layer,
                source=source.makers[each.match.key].label,
                shape=actual.shape,
                own_error=each.match.error if is_own else None,
                accumulated_error=math.inf if is_lost else distance(expected, actual),
                effect=effects.get(blob),
                outliers=measure.outliers(model.channels_first(expected))
                if blob in effects
                else (),
                own=maps(expected, plain(each.values), model.channels_first),
                accumulated=maps(expected, plain(actual), model.channels_first),
            )
    return rows


def _effects(pairing: Pairing) -> dict[str, float]:
    """The source's output error, with one quantised layer's own error put into it."""
    source, effects = pairing.source, {}
    lossy = [
        (y, each)
        for y, each in pairing.pairs.items()
        if each.is_quantized and not _only_widens(pairing, y)
    ]
    for blob, each in sorted(lossy, key=lambda item: -item[1].match.error)[:_EFFECTS]:
        exact = source.blobs[each.match.key]
        places = each.match.laid_out(np.arange(exact.size).reshape(exact.shape), each.values.shape)
        values = np.empty(exact.shape)
        values.flat[places.ravel()] = each.values.ravel()
        with suppress(WorkbenchError):
            blobs = source.with_changed(each.match.key, values)
            effects[blob] = measure.worst_error([source.blobs], [blobs], source.model.outputs)
    return effects


def _only_widens(pairing: Pairing, blob: str) -> bool:
    """Its error is that of the integers that it reads, which has been counted."""
    converted = pairing.converted
    *before, node = converted.behind([blob], lambda x: x != blob and x in pairing.pairs)
    return node.layer == "DequantizeLinear" and all(map(is_move, before))


def _notes(pairing: Pairing) -> Iterator[str]:
    source, converted = pairing.source, pairing.converted
    for blob in converted.model.outputs:
        if blob not in pairing.pairs:
            if is_data(converted.blobs[blob]):
                yield f"the output {blob} goes on from where the source ends, and was not compared"
            continue
        match = pairing.pairs[blob].match
        if match.is_transposed:
            yield f"the output {blob} has its axes in another order than the source's {match.key}"
    for blob in source.model.outputs:
        if blob not in pairing.found and is_data(source.blobs[blob]):
            yield f"it stops short of the source's output {blob}"
